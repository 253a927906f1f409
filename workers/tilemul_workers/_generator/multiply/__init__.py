"""Writes the C of the multiplication kernels."""
