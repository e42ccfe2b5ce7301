"""Rows that are not in memory at once, as backends see them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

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
