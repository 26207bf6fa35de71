"""Kernels in order, with the memory that they use."""
