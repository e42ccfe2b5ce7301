"""The statistics and arithmetic of the engine, each written once for all backends.

A rule is a plain function with positional arguments and one result. It uses operators, other rules
and the functions of `ops`, every integer is int64 and every float is float64. That lets the same
definition run on whole arrays, under Numba and inside a CUDA kernel.

*Pointwise* rules have no branches and take scalars or arrays. *Table* rules branch and loop over
small flat arrays; they run on one thread of a kernel, or on the host for the portable backend.
"""
