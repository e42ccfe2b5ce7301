"""Where streamed rows come from."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.protocol import memory
from gpuensemble.backends.spill import release
from gpuensemble.data.arrays import as_host_table, host_columns, join_columns
from gpuensemble.data.matrix import Result, Source, host_rows
from gpuensemble.data.streams.reading import Argument, RowBatch, check_is_dense

LEAST_BLOCK_BYTES = 512 << 10  # so that a limit that is far too low is refused quickly

# What a pass calls for each part of a source, with its batches and its argument.
Reader = Callable[[Iterable[RowBatch], Argument], Result]


class BatchSource(Source):
    """Batches in *parts*, each of which one process reads in order. This class has one part."""

    n_parts = 1
    features_type: type | None = None  # a subclass of `StreamedFeatures` to open it as

    def __init__(self, batches: Callable[[], Iterable[RowBatch]]) -> None:
        self.batches = batches

    def map(
        self, read: Reader[Argument, Result], arguments: Sequence[Argument]
    ) -> Iterable[Result]:
        """Read each part, in order. The function, arguments and results can be pickled."""
        return [read(self.batches(), arguments[0])]

    def reduce(
        self,
        read: Reader[Argument, Result],
        arguments: Sequence[Argument],
        join: Callable[[Result, Result], Result],
    ) -> Result:
        """Join the results of `map`, in any order. `join` changes neither of its arguments."""
        return read(self.batches(), arguments[0])


def of_batches(make_batches: Callable[[], Iterable[TableLike]], needs_y: bool) -> BatchSource:
    """Return the source behind `fit_batches`."""
    if not callable(make_batches):
        raise TypeError(
            "make_batches must be a function that returns a fresh iterable of batches each time, "
            f"such as `lambda: batches`; got a {type(make_batches).__name__}."
        )

    def batches() -> Iterator[RowBatch]:
        for number, item in enumerate(make_batches()):
            parts = item if isinstance(item, tuple | list) else (item,)
            if len(parts) > 3 or not parts or (needs_y and (len(parts) < 2 or parts[1] is None)):
                raise TypeError(
                    f"A batch must be (X, y) or (X, y, sample_weight), and batch {number} is not."
                )
            yield RowBatch(f"batch {number}", *parts)

    return BatchSource(batches)


def groups_of_batches(batches: Iterable[TableLike]) -> ArrayLike:
    """Join the query ids of a ranker's batches."""
    pieces = []
    for number, item in enumerate(batches):
        if (
            not isinstance(item, tuple | list)
            or len(item) != 4
            or item[1] is None
            or item[3] is None
        ):
            raise TypeError(
                f"A ranker's batch must be (X, y, sample_weight, groups), and batch {number} is "
                "not. The weights may be None. Or pass groups, with the query ids of all rows."
            )
        columns, n_rows = host_columns(item[3]), len(host_columns(item[1])[0])
        if len(columns[0]) != n_rows:
            raise ValueError(
                f"groups has {len(columns[0])} entries in batch {number}, but y has {n_rows}."
            )
        if n_rows:  # copies, as the next batch may come in the same memory
            pieces.append([column.copy() for column in columns])
    return join_columns(pieces) if pieces else np.empty(0)


def of_table(X: TableLike, budget: memory.MemoryBudget) -> BatchSource:
    """Read an array or a frame a block at a time. A mapped file's pages are freed after each."""
    check_is_dense(X)
    table = as_host_table(X)
    n_rows, n_columns = table.shape
    # A block may be held as it is mapped, as it is converted, and without the rows left out.
    n_bytes = min(max(budget.block_bytes, LEAST_BLOCK_BYTES), memory.BLOCK_BYTES)
    size = max(n_bytes // (3 * 8 * n_columns), 1)

    def batches() -> Iterator[RowBatch]:
        for begin in range(0, n_rows, size):
            rows = slice(begin, min(begin + size, n_rows))
            block = host_rows(table, rows)
            yield RowBatch(f"rows {rows.start:,} to {rows.stop - 1:,}", block)
            # Under mode "c", the only copy of the user's changes is in those pages.
            if isinstance(X, np.memmap) and X.mode not in (None, "c"):
                release(block, is_shared=True)

    return BatchSource(batches)
