"""Rows that are not in memory at once, as backends see them."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

# What rows are binned for. "any forest" has the finest bins, and each class counts as an output.
Use = Literal["boosting", "validation", "forest", "any forest"]


class Budget(NamedTuple):
    """The memory that a fit may take on its device, and where the rest of its bins goes."""

    limit: int | None = None  # in bytes
    folder: str | None = None  # for temporary files; None for the system's
    spent: int = 0  # the bytes of the user's memory_limit that are not part of `limit`
    enough: int = 0  # a memory_limit that the fit will accept, whatever its bins turn out to be

    def require(self, n_bytes: int) -> None:
        """Refuse a limit below that."""
        if self.limit is not None and self.limit < n_bytes:
            enough = max(self.spent + n_bytes, self.enough)
            raise ValueError(
                f"memory_limit allows {self.spent + self.limit:,} bytes, but this fit needs "
                "more, for its buffers and the state of each row. Raise the limit to at least "
                f"{enough:,} ({-(-enough // 10**6):,} MB), or use fewer rows."
            )


class Pages(NamedTuple):
    """A dense matrix that comes in blocks of rows. `encode` and `forest_workspace` take one."""

    # Each call starts over. The blocks are consecutive, on the host, of any strides, and not empty.
    # Each is float32 or float64, and is valid until the next is asked for.
    blocks: Callable[[], Iterable[np.ndarray]]
    shape: tuple[int, int]
    budget: Budget


def blocks_of(
    X: Any, from_host: Callable[[np.ndarray], Any], most_bytes: int = sys.maxsize
) -> Iterator[tuple[int, Any]]:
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
