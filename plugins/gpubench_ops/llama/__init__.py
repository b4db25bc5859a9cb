"""llama.cpp: its source, builds, flags, output and model files."""
