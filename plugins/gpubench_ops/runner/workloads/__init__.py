"""Scripts that run in the measured environment's own Python, so they import nothing else from gpubench."""
