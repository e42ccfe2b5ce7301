"""Methods that answer row by row, given more rows than should be in memory at once."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from gpuensemble.backends.protocol.pages import Budget
from gpuensemble.data.arrays import as_vector, target_columns
from gpuensemble.data.frames import is_dask
from gpuensemble.data.streams import sources
from gpuensemble.data.streams.reading import on_host
from gpuensemble.distributed.predict import lazy_answer

Method = TypeVar("Method", bound=Callable[..., Any])


def by_rows(method: Method) -> Method:
    """The method answers a Dask collection lazily, and a large array block by block."""

    @wraps(method)
    def for_any_size(self: Any, X: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(X, np.ndarray):
            if is_dask(X):
                return lazy_answer(self, method.__name__, X, arguments, keywords)
        elif X.nbytes > sources.BLOCK_BYTES and _would_be_copied(self, X):
            return _in_blocks(lambda *a, **k: method(self, *a, *arguments, **k), X, **keywords)
        return method(self, X, *arguments, **keywords)

    return cast(Method, for_any_size)


def _would_be_copied(model: Any, X: np.ndarray) -> bool:
    is_read_in_place = X.dtype in (np.float32, np.float64) and model._encoding.is_plain
    return X.ndim == 2 and X.dtype.kind in "biuf" and not is_read_in_place


def _in_blocks(ask: Callable[..., Any], X: np.ndarray, offset: Any = None, **keywords: Any) -> Any:
    if offset is not None:
        columns = [on_host(as_vector(part, "offset", len(X))) for part in target_columns(offset)]
        offset = np.column_stack(columns)
    answers, begin = [], 0
    for batch in sources.of_table(X, Budget()).batches():
        rows = slice(begin, begin := begin + len(batch.X))
        answers.append(
            ask(batch.X, **keywords, **{} if offset is None else {"offset": offset[rows]})
        )
    if isinstance(answers[0], list):
        return [np.concatenate(parts) for parts in zip(*answers, strict=True)]
    return np.concatenate(answers)
