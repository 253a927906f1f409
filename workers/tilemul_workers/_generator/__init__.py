"""Writes the C kernels at build time. It needs the standard library and cffi alone."""
