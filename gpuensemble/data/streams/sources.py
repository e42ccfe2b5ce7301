"""Where streamed rows come from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gpuensemble.backends.protocol.pages import Budget
from gpuensemble.backends.spill import release
from gpuensemble.data import frames
from gpuensemble.data.arrays import as_host_table
from gpuensemble.data.sparse import is_sparse

Result = TypeVar("Result")

# The size of the blocks that we cut ourselves, and the most that they take of a budget.
BLOCK_BYTES = 64 << 20
BLOCK_SHARE = 1 / 32
LEAST_BLOCK_BYTES = 512 << 10  # so that a limit that is far too low is refused quickly
# What a pass may collect without a limit. With less room, there are more passes.
WORKING_BYTES = 1 << 30


class Batch(NamedTuple):
    """Some rows as the user gave them. There may be none."""

    label: str  # what messages call it
    X: Any
    y: Any = None
    sample_weight: Any = None


class Source(Protocol):
    """Batches in *runs*. A run is some consecutive batches that one process reads in order."""

    def map(
        self, function: Callable[[Iterable[Batch], Any], Result], arguments: Sequence[Any] | None
    ) -> Iterable[Result]:
        """`function(batches, argument)` of each run, in order. Without arguments, each gets None.

        The function, the arguments and the results can be pickled.
        """

    def fold(
        self,
        function: Callable[[Iterable[Batch], Any], Result],
        arguments: Sequence[Any],
        join: Callable[[Result, Result], Result],
    ) -> Result:
        """The results of `map` joined, in any order. `join` changes neither of the two."""


class LocalSource(NamedTuple):
    """One run, in this process."""

    batches: Callable[[], Iterable[Batch]]

    def map(
        self, function: Callable[[Iterable[Batch], Any], Result], arguments: Sequence[Any] | None
    ) -> Iterable[Result]:
        return [function(self.batches(), arguments[0] if arguments else None)]

    def fold(
        self,
        function: Callable[[Iterable[Batch], Any], Result],
        arguments: Sequence[Any],
        join: Callable[[Result, Result], Result],
    ) -> Result:
        return function(self.batches(), arguments[0])


def block_bytes(budget: Budget) -> int:
    return min(BLOCK_BYTES, int(budget.limit * BLOCK_SHARE)) if budget.limit else BLOCK_BYTES


def working_bytes(budget: Budget, share: float) -> int:
    return int(budget.limit * share) + 1 if budget.limit else WORKING_BYTES


def of_batches(make_batches: Any, needs_y: bool) -> LocalSource:
    """The source behind `fit_batches`."""
    if not callable(make_batches):
        raise TypeError(
            "make_batches must be a function that returns a fresh iterable of batches each time, "
            f"such as `lambda: batches`; got a {type(make_batches).__name__}."
        )

    def batches() -> Iterator[Batch]:
        for number, item in enumerate(make_batches()):
            parts = item if isinstance(item, tuple | list) else (item,)
            if len(parts) > 3 or not parts or (needs_y and (len(parts) < 2 or parts[1] is None)):
                raise TypeError(
                    f"A batch must be (X, y) or (X, y, sample_weight), and batch {number} is not."
                )
            yield Batch(f"batch {number}", *parts)

    return LocalSource(batches)


def of_table(X: Any, budget: Budget) -> LocalSource:
    """An array or a frame, a block at a time. A mapped file's pages are let go after each."""
    check_is_dense(X)
    table = as_host_table(X)
    n_rows, n_columns = table.shape
    # A block may be held as it is mapped, as it is converted, and without the rows left out.
    n_bytes = min(max(block_bytes(budget), LEAST_BLOCK_BYTES), BLOCK_BYTES)
    size = max(n_bytes // (3 * 8 * n_columns), 1)

    def batches() -> Iterator[Batch]:
        for begin in range(0, n_rows, size):
            rows = slice(begin, min(begin + size, n_rows))
            block = frames.frame_rows(table, rows) if frames.is_frame(table) else table[rows]
            yield Batch(f"rows {rows.start:,} to {rows.stop - 1:,}", block)
            # Under mode "c", the only copy of the user's changes is in those pages.
            if isinstance(X, np.memmap) and X.mode not in (None, "c"):
                release(block, is_shared=True)

    return LocalSource(batches)


def check_is_dense(X: Any) -> None:
    if is_sparse(X):
        raise TypeError(
            "A sparse X cannot be streamed. Pass it whole to fit, without memory_limit: it then "
            "takes memory only for its entries."
        )
