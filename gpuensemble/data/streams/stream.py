"""The matrix of a streamed fit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import move
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.pages import Budget, Pages
from gpuensemble.backends.spill import release
from gpuensemble.data.dummies import DummyFrame
from gpuensemble.data.streams.reading import Layout, Run
from gpuensemble.data.streams.sample import Sample
from gpuensemble.data.streams.sources import Batch, LocalSource, Result, Source


@dataclass(frozen=True, eq=False)
class Stream:
    """Rows of a source, as trees take them. Only the categorical columns are at hand."""

    source: Source
    runs: list[Run]  # one for each of the source's, with or without rows
    dtype: np.dtype[Any]  # holds the values of every block
    budget: Budget
    n_jobs: int | None  # for each process that reads
    sampled: Sample  # among all the source's rows

    @cached_property
    def starts(self) -> list[int]:
        """The number of each run's first row, and then that of all rows."""
        return np.cumulative_sum([run.n_rows for run in self.runs], include_initial=True).tolist()

    @property
    def layout(self) -> Layout:
        return self.runs[0].layout

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts[-1], self.layout.n_features

    @property
    def pages(self) -> Pages:
        """For a backend in this process."""
        source, (run,) = self.source, self.runs
        assert isinstance(source, LocalSource)
        return Pages(lambda: run.blocks(source.batches()), self.shape, self.budget)

    def map(self, function: Callable[..., Result], *by_row: np.ndarray | None) -> Iterator[Result]:
        """One pass: `function(blocks, *its part of by_row)` for each run that keeps rows."""
        parts = zip(self.runs, *map(self.by_run, by_row), strict=True)
        answers = self.source.map(partial(_apply, function), list(parts))
        return (answer for run, answer in zip(self.runs, answers, strict=True) if run.n_rows)

    def fold(
        self,
        function: Callable[..., Result],
        join: Callable[[Result, Result], Result],
        *by_row: np.ndarray | None,
    ) -> Result:
        """The results of `map` joined, as `Source.fold` does it."""
        parts = zip(self.runs, *map(self.by_run, by_row), strict=True)
        return self.source.fold(partial(_apply, function), list(parts), partial(_join, join))

    def by_run(self, by_row: np.ndarray | None) -> list[Any]:
        """A host array whose last axis is by row, cut into the runs' parts."""
        return [None if by_row is None else by_row[..., a:b] for a, b in pairwise(self.starts)]

    def take(self, rows: np.ndarray) -> "Stream":
        """The rows of those ascending numbers."""
        is_taken = np.zeros(self.shape[0], dtype=np.bool_)
        is_taken[rows] = True
        runs = []
        for run, is_kept in zip(self.runs, self.by_run(is_taken), strict=True):
            if run.is_kept is not None:
                is_kept, among_kept = run.is_kept.copy(), is_kept
                is_kept[run.is_kept] = among_kept
            runs.append(run._replace(is_kept=is_kept))
        return replace(self, runs=runs)

    def gather(self) -> np.ndarray:
        """All the rows as one matrix, for when few are kept."""
        return np.concatenate(list(self.map(_gather)))

    def column(self, feature: int) -> np.ndarray:
        return self._take_values(feature, list(map(_kept, self.runs)))

    def set_column(self, feature: int, values: np.ndarray) -> None:
        for run, part in zip(self.runs, self.by_run(values), strict=True):
            run.columns[feature][_kept(run)] = part
            release(run.columns[feature])

    def with_own_columns(self) -> "Stream":
        """The same rows, with copies of the columns that `set_column` changes."""
        runs = [
            run._replace(columns={feature: x.copy() for feature, x in run.columns.items()})
            for run in self.runs
        ]
        return replace(self, runs=runs)

    def sample(self, feature: int) -> np.ndarray:
        """Some values of a column, which need not be of rows that are kept."""
        if feature not in self.runs[0].columns:
            return self.sampled.values[:, feature]
        return self._take_values(feature, [slice(None)] * len(self.runs))[self.sampled.rows]

    def _take_values(self, feature: int, rows: list[Any]) -> np.ndarray:
        columns = [run.columns[feature] for run in self.runs]
        values = np.concatenate([column[own] for column, own in zip(columns, rows, strict=True)])
        for column in columns:
            release(column)
        return values


def _gather(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([block.copy() for block in blocks])


def _kept(run: Run) -> Any:
    return slice(None) if run.is_kept is None else run.is_kept


def _apply(function: Callable[..., Any], batches: Iterable[Batch], arguments: Any) -> Any:
    run, *parts = arguments
    return function(run.blocks(batches), *parts) if run.n_rows else None


def _join(join: Callable[[Any, Any], Any], one: Any, other: Any) -> Any:
    return other if one is None else one if other is None else join(one, other)


def for_backend(X: Matrix | Stream) -> Matrix | Pages:
    """X as a backend's `encode` and `forest_workspace` take it."""
    return X.pages if isinstance(X, Stream | DummyFrame) else X


def stand_in(X: Matrix | Stream) -> Matrix:
    """For the choice of a backend, an array of X's shape where X lives. It takes no memory."""
    return np.broadcast_to(np.float32(0), X.shape) if isinstance(X, Stream | DummyFrame) else X


def column_of(backend: Backend, X: Matrix | Stream, feature: int) -> Array:
    """A categorical column of the training rows, on the backend's device."""
    return move(X.column(feature), backend) if isinstance(X, Stream) else X[:, feature]


def set_column(backend: Backend, X: Matrix | Stream, feature: int, values: Array) -> None:
    if isinstance(X, Stream):
        X.set_column(feature, backend.to_host(values))
    else:
        X[:, feature] = backend.xp.astype(values, X.dtype)
