"""Rows that are never in memory at once. Only their targets, weights and categories are.

A `BatchSource` holds them as they were given, and `open_stream` scans it into `StreamedFeatures`.
This package is imported only by a fit or a prediction that reads in batches.
"""
