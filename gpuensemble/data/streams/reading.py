"""Reading batches, and making sure that each pass gets the same ones."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.spill import release
from gpuensemble.data import column_labels, frames
from gpuensemble.data.arrays import host_columns, on_host
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.features import read_features
from gpuensemble.data.sparse import is_sparse

Argument = TypeVar("Argument")

SAME_ROWS = (
    "The data is read several times, and must give the same rows in the same batches each time: "
    "return a fresh iterable, and seed or drop any shuffling."
)


class RowBatch(NamedTuple):
    """Some rows as the user gave them. There may be none."""

    label: str  # what messages call it
    X: TableLike
    y: ArrayLike = None
    sample_weight: ArrayLike = None

    def has_rows(self) -> bool:
        return any(part is not None and _length(part) != 0 for part in self[1:])

    def vectors(self, n_rows: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the columns of y and of the weights, on the host. What is absent has none."""

        def columns(given: ArrayLike, name: str) -> list[np.ndarray]:
            if given is not None and (length := _length(given)) != n_rows:
                raise ValueError(
                    f"{name} has {length} entries in {self.label}, but X {n_rows} rows."
                )
            return [] if given is None else host_columns(given)

        return columns(self.y, "y"), columns(self.sample_weight, "sample_weight")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            error.add_note(f"This is about {self.label}.")
            raise


class Schema(NamedTuple):
    """The columns that every batch has."""

    names: list[column_labels.Label] | None
    n_features: int
    encoding: Encoding
    fitting: bool  # as for `read_features`

    def select(self, batch: RowBatch) -> TableLike:
        """Return the batch's X with just these columns, which a frame may have in any order."""
        check_is_dense(X := batch.X)
        if self.names is not None and frames.is_frame(X):
            with batch.named_in_errors():
                X = column_labels.match(X, self.names, "X")
        shape: tuple[int, ...] = np.shape(X) if type(X) is list else getattr(X, "shape", ())
        if len(shape) == 2 and shape[1] != self.n_features:
            raise ValueError(
                f"X has {shape[1]} columns in {batch.label}, but had {self.n_features} before."
            )
        return X

    def read(self, batch: RowBatch) -> np.ndarray:
        X = self.select(batch)
        with batch.named_in_errors():
            return on_host(read_features(X, "X", self.encoding, fitting=self.fitting))


class Fingerprint(NamedTuple):
    """What tells one batch from another."""

    n_rows: int
    of_vectors: int
    of_matrix: int | None  # None while the encoding is still being learned

    @classmethod
    def of(cls, matrix: np.ndarray, vectors: Iterable[np.ndarray]) -> "Fingerprint":
        return cls(len(matrix), _digest(vectors), _digest([matrix]))


class StreamPart(NamedTuple):
    """All that the reader of one part of a source needs."""

    schema: Schema
    fingerprints: list[Fingerprint]  # of the batches that have rows
    categorical: dict[int, np.ndarray]  # by feature, values that replace those read, for every row
    is_kept: np.ndarray | None = None  # by row; None if all are

    @property
    def n_rows(self) -> int:
        """The number of rows that are kept."""
        if self.is_kept is None:
            return sum(one.n_rows for one in self.fingerprints)
        return int(np.count_nonzero(self.is_kept))

    def blocks(self, batches: Iterable[RowBatch]) -> Iterator[np.ndarray]:
        """Yield the rows that are kept, as `Pages.blocks` does."""
        begin = 0
        for matrix, _ in self.read_again(batches):
            rows = slice(begin, begin := begin + len(matrix))
            for feature, values in self.categorical.items():
                matrix[:, feature] = values[rows]
                release(values[rows])
            if self.is_kept is None:
                yield matrix
            elif (is_kept := self.is_kept[rows]).any():
                yield matrix.T.compress(is_kept, 1).T if np.isfortran(matrix) else matrix[is_kept]

    def read_again(self, batches: Iterable[RowBatch]) -> Iterator[tuple[np.ndarray, Fingerprint]]:
        for batch, before in zip_longest(filter(RowBatch.has_rows, batches), self.fingerprints):
            if batch is None or before is None:
                raise ValueError(
                    f"A later pass gave {'fewer' if batch is None else 'more'} batches than the "
                    f"first, which gave {len(self.fingerprints)}. {SAME_ROWS}"
                )
            matrix = self.schema.read(batch)
            targets, weights = batch.vectors(len(matrix))
            now = Fingerprint.of(matrix, targets + weights)
            if now[:2] != before[:2] or before.of_matrix not in (None, now.of_matrix):
                raise ValueError(f"The data of {batch.label} differs between passes. {SAME_ROWS}")
            yield matrix, now


def check_is_dense(X: TableLike) -> None:
    if is_sparse(X) or frames.is_sparse_frame(X):
        raise TypeError(
            "A sparse X cannot be streamed. Pass it whole to fit, without memory_limit: it then "
            "takes memory only for its entries."
        )


def _length(x: ArrayLike) -> int | None:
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
