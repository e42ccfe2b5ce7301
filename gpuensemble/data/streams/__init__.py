"""Rows that are never in memory at once. Only their targets, weights and levels are.

A `Source` holds them as they were given, `open_stream` surveys it, and the resulting `Stream`
stands in for X throughout a fit.
"""
