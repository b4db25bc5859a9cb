"""Finds and reads GGUF model files."""
