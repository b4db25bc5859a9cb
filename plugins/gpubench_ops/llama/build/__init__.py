"""Builds llama.cpp: sources, toolchains and the build cache."""
