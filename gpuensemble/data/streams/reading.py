"""Reading a run of batches again, and making sure that it is still the same."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from gpuensemble.backends import backend_of
from gpuensemble.backends.spill import release
from gpuensemble.data import column_labels, frames
from gpuensemble.data.arrays import target_columns
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.features import read_features
from gpuensemble.data.streams.sources import Batch, check_is_dense

SAME_ROWS = (
    "The data is read several times, and must give the same rows in the same batches each time: "
    "return a fresh iterable, and seed or drop any shuffling."
)


class Layout(NamedTuple):
    """The columns that every batch has."""

    names: list[Any] | None
    n_features: int
    encoding: Encoding
    fitting: bool  # as for `read_features`

    def columns_of(self, batch: Batch) -> Any:
        """The batch's X with just these columns, which a frame may have in any order."""
        check_is_dense(X := batch.X)
        if self.names is not None and frames.is_frame(X):
            with about(batch):
                X = column_labels.match(X, self.names, "X")
        shape: Any = np.shape(X) if type(X) is list else getattr(X, "shape", ())
        if len(shape) == 2 and shape[1] != self.n_features:
            raise ValueError(
                f"X has {shape[1]} columns in {batch.label}, but had {self.n_features} before."
            )
        return X

    def read(self, batch: Batch) -> np.ndarray:
        X = self.columns_of(batch)
        with about(batch):
            return on_host(read_features(X, "X", self.encoding, fitting=self.fitting))


class Print(NamedTuple):
    """What tells a batch from another."""

    n_rows: int
    of_vectors: int
    of_matrix: int | None  # None while the encoding is still being learned

    @classmethod
    def of(cls, matrix: np.ndarray, vectors: Iterable[np.ndarray]) -> "Print":
        return cls(len(matrix), _digest(vectors), _digest([matrix]))


class Run(NamedTuple):
    """All that the reader of a run needs."""

    layout: Layout
    prints: list[Print]  # of the batches that have rows
    columns: dict[int, np.ndarray]  # by feature, values that replace those read, for every row
    is_kept: np.ndarray | None = None  # by row; None if all are

    @property
    def n_rows(self) -> int:
        """How many rows are kept."""
        if self.is_kept is None:
            return sum(one.n_rows for one in self.prints)
        return int(np.count_nonzero(self.is_kept))

    def blocks(self, batches: Iterable[Batch]) -> Iterator[np.ndarray]:
        """The rows that are kept, as `Pages.blocks` has them."""
        begin = 0
        for matrix, _ in self.read_again(batches):
            rows = slice(begin, begin := begin + len(matrix))
            for feature, values in self.columns.items():
                matrix[:, feature] = values[rows]
                release(values[rows])
            if self.is_kept is None:
                yield matrix
            elif (is_kept := self.is_kept[rows]).any():
                yield matrix.T.compress(is_kept, 1).T if np.isfortran(matrix) else matrix[is_kept]

    def read_again(self, batches: Iterable[Batch]) -> Iterator[tuple[np.ndarray, Print]]:
        for batch, before in zip_longest(filter(has_rows, batches), self.prints):
            if batch is None or before is None:
                raise ValueError(
                    f"A later pass gave {'fewer' if batch is None else 'more'} batches than the "
                    f"first, which gave {len(self.prints)}. {SAME_ROWS}"
                )
            matrix = self.layout.read(batch)
            targets, weights = vectors_of(batch, len(matrix))
            now = Print.of(matrix, targets + weights)
            if now[:2] != before[:2] or before.of_matrix not in (None, now.of_matrix):
                raise ValueError(f"The data of {batch.label} differs between passes. {SAME_ROWS}")
            yield matrix, now


def has_rows(batch: Batch) -> bool:
    return any(part is not None and _length(part) != 0 for part in batch[1:])


def vectors_of(batch: Batch, n_rows: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The columns of y and of the weights, on the host. What is absent has none."""

    def columns(given: Any, name: str) -> list[np.ndarray]:
        if given is None:
            return []
        if (length := _length(given)) != n_rows:
            raise ValueError(f"{name} has {length} entries in {batch.label}, but X {n_rows} rows.")
        return [on_host(column) for column in target_columns(given)]

    return columns(batch.y, "y"), columns(batch.sample_weight, "sample_weight")


def on_host(x: Any) -> np.ndarray:
    check_is_dense(x)
    if isinstance(x, np.ndarray):
        return x
    with (backend := backend_of(x)).active():
        return backend.to_host(x)


@contextmanager
def about(batch: Batch) -> Iterator[None]:
    """Let an error say which batch it is about."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note(f"This is about {batch.label}.")
        raise


def _length(x: Any) -> int | None:
    shape = (len(x),) if isinstance(x, list | tuple) else getattr(x, "shape", None)
    return len(x) if shape is None and hasattr(x, "__len__") else shape[0] if shape else None


def _digest(arrays: Iterable[np.ndarray]) -> int:
    digest = xxh3_64()
    for x in arrays:
        if x.dtype.hasobject:
            digest.update(repr(x.tolist()).encode())
        else:
            is_by_column = x.ndim == 2 and x.strides[0] < x.strides[1]
            digest.update(np.ascontiguousarray(x.T if is_by_column else x).view(np.uint8).data)
    return digest.intdigest()
