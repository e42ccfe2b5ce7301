"""Dask: its collections as input, and its workers as the shards of a fit."""
