"""Methods that answer row by row, given more rows than should be in memory at once."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

import numpy as np

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends.protocol import memory
from gpuensemble.base.dask import dask_module
from gpuensemble.data.arrays import as_vector, on_host, target_columns
from gpuensemble.data.frames import is_dask

Method = TypeVar("Method", bound=Callable[..., Array])


def by_rows(method: Method) -> Method:
    """Let a method answer a Dask collection lazily, and a large array block by block."""

    @wraps(method)
    def dispatch(self: EstimatorLike, X: TableLike, *args: object, **kwargs: object) -> Array:
        if not isinstance(X, np.ndarray):
            if is_dask(X):
                return dask_module("predict").lazy_answer(self, method.__name__, X, args, kwargs)
        elif X.nbytes > memory.BLOCK_BYTES and _would_be_copied(self, X):
            return _in_blocks(lambda *a, **k: method(self, *a, *args, **k), X, **kwargs)
        return method(self, X, *args, **kwargs)

    return cast(Method, dispatch)


def _would_be_copied(model: EstimatorLike, X: np.ndarray) -> bool:
    is_read_in_place = X.dtype in (np.float32, np.float64) and model._encoding.is_plain
    return X.ndim == 2 and X.dtype.kind in "biuf" and not is_read_in_place


def _in_blocks(
    call: Callable[..., Array], X: np.ndarray, offset: ArrayLike = None, **kwargs: object
) -> Array:
    from gpuensemble.data.streams.sources import of_table

    if offset is not None:
        columns = [on_host(as_vector(part, "offset", len(X))) for part in target_columns(offset)]
        offset = np.column_stack(columns)
    results, begin = [], 0
    for batch in of_table(X, memory.MemoryBudget()).batches():
        rows = slice(begin, begin := begin + len(batch.X))
        own = {} if offset is None else {"offset": offset[rows]}
        results.append(call(batch.X, **kwargs, **own))
    if isinstance(results[0], list):
        return [np.concatenate(parts) for parts in zip(*results, strict=True)]
    return np.concatenate(results)
