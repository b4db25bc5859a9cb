"""llama-server, as its clients see it."""
