"""Dask: its collections as input, and its workers as the shards of a fit.

Dask is imported by the functions that need it, which run only once a collection has been passed.
"""
