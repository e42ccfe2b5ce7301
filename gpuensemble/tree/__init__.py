"""Binning, the grower, and the node table that every model is stored as."""
