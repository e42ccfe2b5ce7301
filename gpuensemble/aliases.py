"""Type aliases. Those that stand for `Any` name what Python's types cannot express."""

from typing import Any, TypeAlias

import numpy as np

# The Array API standard has no static types.
Array: TypeAlias = Any  # an array of a backend's own; `np.ndarray` is always on the host
Namespace: TypeAlias = Any
Device: TypeAlias = Any
DType: TypeAlias = Any

# A rule or a kernel runs on Python's, Numba's and CUDA's scalars, on SIMD vectors and on arrays.
Int: TypeAlias = Any
Float: TypeAlias = Any
Bool: TypeAlias = Any
IntPointer: TypeAlias = Any  # a flat array, or its address in a kernel
FloatPointer: TypeAlias = Any
BoolPointer: TypeAlias = Any

# What users pass, from whichever library.
TableLike: TypeAlias = Any  # an array, sparse matrix, data frame, Dask collection or batches
ArrayLike: TypeAlias = Any  # a list, array or series, or a table of targets
EstimatorLike: TypeAlias = Any  # anything with scikit-learn's interface
Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None
