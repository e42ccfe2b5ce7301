"""Passes over the rows of a source."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.spill import release
from gpuensemble.data.matrix import Features, Result
from gpuensemble.data.streams.reading import RowBatch, StreamPart
from gpuensemble.data.streams.sample import StreamSample
from gpuensemble.data.streams.sources import BatchSource


@dataclass(eq=False)
class Stream(Features):
    """The rows of a source, read again for each use. Only the categorical columns are at hand."""

    source: BatchSource
    parts: list[StreamPart]  # one for each of the source's, with or without rows
    common_dtype: np.dtype  # holds the values of every block
    n_jobs: int | None  # for each process that reads
    sampled: StreamSample  # among all the source's rows
    budget: MemoryBudget

    @property
    def _matrix(self) -> np.ndarray:
        """The `placeholder`. As an attribute, it would be pickled at full size."""
        shape = self.starts[-1], self.parts[0].schema.n_features
        return np.broadcast_to(self.common_dtype.type(0), shape)

    @cached_property
    def starts(self) -> list[int]:
        """The index of each part's first row, and then the number of all rows."""
        return np.cumulative_sum([one.n_rows for one in self.parts], include_initial=True).tolist()

    @property
    def matrix(self) -> Pages:
        return Pages(lambda: self.parts[0].blocks(self.source.batches()), self.shape, self.budget)

    def map(self, function: Callable[..., Result], *by_row: np.ndarray | None) -> Iterator[Result]:
        """Make one pass: `function(blocks, *its slices of by_row)` for each part that has rows."""
        results = self.source.map(partial(_apply, function), self._arguments(by_row))
        return (result for part, result in zip(self.parts, results, strict=True) if part.n_rows)

    def reduce(
        self,
        function: Callable[..., Result],
        join: Callable[[Result, Result], Result],
        *by_row: np.ndarray | None,
    ) -> Result:
        """Join the results of `map`, in any order."""
        read = partial(_apply, function)
        return self.source.reduce(read, self._arguments(by_row), partial(_join, join))

    def _arguments(self, by_row: Iterable[np.ndarray | None]) -> list[tuple[Array, ...]]:
        return list(zip(self.parts, *map(self._by_part, by_row), strict=True))

    def _by_part(self, by_row: np.ndarray | None) -> list[Array]:
        return [None if by_row is None else by_row[..., a:b] for a, b in pairwise(self.starts)]

    def _take(self, rows: np.ndarray) -> Self:
        is_taken = np.zeros(self.shape[0], dtype=np.bool_)
        is_taken[rows] = True
        parts = []
        for part, is_kept in zip(self.parts, self._by_part(is_taken), strict=True):
            if part.is_kept is not None:
                is_kept, among_kept = part.is_kept.copy(), is_kept
                is_kept[part.is_kept] = among_kept
            parts.append(part._replace(is_kept=is_kept))
        return replace(self, parts=parts)

    def _categorical(self, feature: int, rows: list[np.ndarray | slice]) -> np.ndarray:
        columns = [part.categorical[feature] for part in self.parts]
        values = np.concatenate([column[own] for column, own in zip(columns, rows, strict=True)])
        for column in columns:
            release(column)
        return values

    def sample(self, feature: int) -> np.ndarray:
        """Return some values of a column, which need not be of rows that are kept."""
        if feature not in self.parts[0].categorical:
            return self.sampled.values[:, feature]
        return self._categorical(feature, [slice(None)] * len(self.parts))[self.sampled.rows]


def _apply(
    function: Callable[..., Array], batches: Iterable[RowBatch], arguments: tuple[Array, ...]
) -> Array:
    part, *by_row = arguments
    return function(part.blocks(batches), *by_row) if part.n_rows else None


def _join(join: Callable[[Array, Array], Array], one: Array, other: Array) -> Array:
    return other if one is None else one if other is None else join(one, other)
