"""Time to load a model."""
