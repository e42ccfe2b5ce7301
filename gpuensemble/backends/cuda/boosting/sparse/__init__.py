"""Boosting for sparse matrices, in time and memory that follow their entries."""
