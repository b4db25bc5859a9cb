"""Convolution shapes of real models, as test datasets for Composable Kernel."""
