"""Parses what llama.cpp's programs print."""
