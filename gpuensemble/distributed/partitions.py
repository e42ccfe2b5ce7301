"""Dask arrays and frames as partitions of whole rows."""

from typing import Any

import numpy as np

from gpuensemble.data.arrays import Columns, target_columns
from gpuensemble.data.frames import is_reordered
from gpuensemble.data.streams.reading import on_host


class Parcel:
    """Hides a task's argument from Dask, which would search containers for keys and copy them."""

    def __init__(self, content: Any) -> None:
        self.content = content


def is_array(collection: Any) -> bool:
    return hasattr(collection, "numblocks")


def check_is_table(X: Any, name: str) -> None:
    if getattr(X, "ndim", None) != 2:
        what = f"has {X.ndim} dimension(s)" if is_array(X) else f"is a {type(X).__name__}"
        raise ValueError(f"{name} should be a 2D Dask array or a Dask DataFrame; it {what}.")


def partitions_of(collection: Any, name: str, is_alone: bool = False) -> list[Any]:
    """A `Delayed` for each partition.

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


def vector_pieces(vector: Any, name: str, X: Any, tables: list[Any]) -> list[Any]:
    """For each partition of a target or the like, its columns on the host, delayed.

    `tables` are the partitions of the X that it belongs to.
    """
    from dask import delayed

    parts = partitions_of(vector, name)
    read = delayed(_read_piece, pure=False)
    if is_array(X) or is_array(vector) or len(parts) != len(tables):
        return [read(part, None, Parcel(name)) for part in parts]
    return [
        read(part, table.index, Parcel(name)) for part, table in zip(parts, tables, strict=True)
    ]


def _read_piece(part: Any, index: Any, name: Parcel) -> list[np.ndarray]:
    if index is not None and is_reordered(part.index, index):
        raise ValueError(
            f"By their indexes, a partition of {name.content} has its rows in another order than "
            "that of X. Take both from one frame, and persist that frame rather than its parts."
        )
    return [on_host(column) for column in target_columns(part)]


def joined(pieces: list[list[np.ndarray]]) -> Any:
    """The vector in memory. An empty partition may have any dtype, so it has no say."""
    pieces = [piece for piece in pieces if len(piece[0])] or pieces
    columns = Columns(map(np.concatenate, zip(*pieces, strict=True)))
    return columns if len(columns) > 1 else columns[0]
