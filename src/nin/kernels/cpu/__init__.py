"""Numba kernels for channels-last tensors on a CPU."""
