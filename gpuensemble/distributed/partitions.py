"""Dask arrays and frames as partitions of whole rows."""

from typing import Generic, TypeVar

import numpy as np
from dask import delayed
from dask.delayed import Delayed

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.data.arrays import host_columns, join_columns
from gpuensemble.data.frames import Series, is_reordered

Content = TypeVar("Content")


class Opaque(Generic[Content]):
    """Hides a task's argument from Dask, which would search containers for keys and copy them."""

    def __init__(self, content: Content) -> None:
        self.content = content


def is_array(collection: TableLike) -> bool:
    return hasattr(collection, "numblocks")


def of_table(X: TableLike, name: str, is_alone: bool) -> list[Delayed]:
    if getattr(X, "ndim", None) != 2:
        what = f"has {X.ndim} dimension(s)" if is_array(X) else f"is a {type(X).__name__}"
        raise ValueError(f"{name} should be a 2D Dask array or a Dask DataFrame; it {what}.")
    return partitions_of(X, name, is_alone)


def partitions_of(collection: TableLike, name: str, is_alone: bool = False) -> list[Delayed]:
    """Return a `Delayed` for each partition.

    Unless a frame `is_alone`, its graph is left as it is. Optimised apart, X and y would
    each repeat a shuffle or a random draw that they share, and their rows might no longer match.
    """
    if is_array(collection):
        whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        # Optimised, the graph of a persisted array would no longer keep its futures alive.
        return whole_rows.to_delayed(optimize_graph=False).ravel().tolist()
    if not hasattr(collection, "divisions"):
        raise TypeError(f"{name} is a Dask {type(collection).__name__}, not an array or a frame.")
    return collection.to_delayed(optimize_graph=is_alone)


def of_vector(vector: ArrayLike, name: str, X: TableLike, tables: list[Delayed]) -> list[Delayed]:
    """Return the delayed `host_columns` of each partition of a target or the like.

    `tables` are the partitions of the X that it belongs to.
    """
    parts = partitions_of(vector, name)
    read = delayed(_read_piece, pure=False)
    if is_array(X) or is_array(vector) or len(parts) != len(tables):
        return [read(part, None, Opaque(name)) for part in parts]
    return [
        read(part, table.index, Opaque(name)) for part, table in zip(parts, tables, strict=True)
    ]


def _read_piece(part: ArrayLike, index: Series | None, name: Opaque[str]) -> list[np.ndarray]:
    if index is not None and is_reordered(part.index, index):
        raise ValueError(
            f"By their indexes, a partition of {name.content} has its rows in another order than "
            "that of X. Take both from one frame, and persist that frame rather than its parts."
        )
    return host_columns(part)


def join(pieces: list[list[np.ndarray]]) -> ArrayLike:
    """Concatenate a vector's partitions. An empty one may have any dtype, so it is left out."""
    return join_columns([piece for piece in pieces if len(piece[0])] or pieces)
