"""Compiling kernels, passing their arguments, and running them on threads."""
