"""Finding bin edges, and binning values."""
