"""llama.cpp's peak memory by context, ubatch and KV type."""
