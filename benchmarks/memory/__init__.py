"""Predicted and sampled memory against the real thing."""
