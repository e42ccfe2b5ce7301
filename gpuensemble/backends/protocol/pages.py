"""Rows that are not in memory at once, as backends see them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.memory import MemoryBudget

# What rows are binned for. "any forest" has the finest bins, and each class counts as an output.
Use = Literal["boosting", "validation", "forest", "any forest"]


class Pages(NamedTuple):
    """A dense matrix that comes in blocks of rows. `encode` and `forest_workspace` take one."""

    # Each call starts over. The blocks are consecutive, on the host, of any strides, and not empty.
    # Each is float32 or float64, and is valid until the next is asked for.
    blocks: Callable[[], Iterable[np.ndarray]]
    shape: tuple[int, int]
    budget: MemoryBudget


def blocks_of(
    X: Matrix | Pages, from_host: Callable[[np.ndarray], Array], most_bytes: int = sys.maxsize
) -> Iterator[tuple[int, Array]]:
    """Each block on the device, with its first row. A matrix that is there already is one block.

    A block of more than `most_bytes` is cut into several.
    """
    if not isinstance(X, Pages):
        yield 0, X
        return
    n_rows, n_features = X.shape
    first = 0
    for block in X.blocks():
        # Kernels check no bounds.
        if block.shape[1] != n_features or first + len(block) > n_rows:
            raise ValueError(f"The blocks of rows do not make up a matrix of shape {X.shape}.")
        step = max(most_bytes // (n_features * block.itemsize), 1)
        for begin in range(0, len(block), step):
            yield first + begin, from_host(block[begin : begin + step])
        first += len(block)
    if first < n_rows:
        raise ValueError(f"The blocks of rows ended after {first:,} of {n_rows:,} rows.")
