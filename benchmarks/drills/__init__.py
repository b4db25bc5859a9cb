"""Whole nights of real programs with a planted fault, and whether it is named."""
