"""The primitives as Numba kernels, for NumPy arrays."""
