"""Peak memory by batch size, and the formula through it."""
