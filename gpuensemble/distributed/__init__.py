"""Dask: its collections as input, and its workers as the shards of a fit.

Only `gpuensemble.base.dask` imports this package, once a collection has been passed.
"""
