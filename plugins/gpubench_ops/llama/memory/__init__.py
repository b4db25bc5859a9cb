"""Predicts the memory of a llama.cpp run."""
