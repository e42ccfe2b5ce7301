"""Rows that are not in memory at once, as backends see them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np


class Budget(NamedTuple):
    """The memory that a fit may take on its device, and where the rest of its bins goes."""

    limit: int | None = None  # in bytes
    folder: str | None = None  # for temporary files; None for the system's


class Pages(NamedTuple):
    """A dense matrix that comes in blocks of rows. `encode` and `forest_workspace` take one."""

    # Each call starts over. The blocks are consecutive, on the host, of any strides, and not empty.
    # Each is float32 or float64, and is valid until the next is asked for.
    blocks: Callable[[], Iterable[np.ndarray]]
    shape: tuple[int, int]
    budget: Budget


def blocks_of(X: Any, from_host: Callable[[np.ndarray], Any]) -> Iterator[tuple[int, Any]]:
    """Each block on the device, with its first row. A matrix that is there already is one block."""
    if not isinstance(X, Pages):
        yield 0, X
        return
    n_rows, n_features = X.shape
    first = 0
    for block in X.blocks():
        # Kernels check no bounds.
        if block.shape[1] != n_features or first + len(block) > n_rows:
            raise ValueError(f"The blocks of rows do not make up a matrix of shape {X.shape}.")
        yield first, from_host(block)
        first += len(block)
    if first < n_rows:
        raise ValueError(f"The blocks of rows ended after {first:,} of {n_rows:,} rows.")
