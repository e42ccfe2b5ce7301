"""Growing boosted trees with array operations: the definition that the kernels must match."""
