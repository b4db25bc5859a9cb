"""Scripts that run in the measured environment's own Python, which need not have gpubench."""
