"""Predictions for a Dask collection, partition by partition."""

import copy
import math
from functools import partial
from uuid import uuid4

import dask
import dask.array
import numpy as np
from array_api_compat import is_cupy_array
from dask.array.utils import meta_from_array
from dask.delayed import Delayed, delayed
from dask.highlevelgraph import HighLevelGraph

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.data.arrays import as_array, host_columns, on_host
from gpuensemble.data.frames import is_dask
from gpuensemble.distributed import partitions
from gpuensemble.distributed.partitions import Opaque, is_array


class _Request:
    """A model as it is now, and a call of its method. One task holds it, so it is sent once."""

    def __init__(
        self,
        model: EstimatorLike,
        method: str,
        arguments: tuple[object, ...],
        keywords: dict[str, ArrayLike],
    ) -> None:
        model._check_fitted()
        self.model, self.method, self.arguments = copy.copy(model), method, arguments
        self.keywords = keywords
        if model.n_jobs is None:  # Dask runs a partition on each thread
            self.model.n_jobs = 1

    def call(self, X: TableLike, **more: ArrayLike) -> Array:
        return getattr(self.model, self.method)(X, *self.arguments, **self.keywords, **more)

    def tasks(
        self, X: TableLike, tables: list[Delayed], offset: ArrayLike
    ) -> tuple[Array, list[Delayed]]:
        """Return a result without rows, and the delayed result for each partition of X."""
        empty = _without_rows(self.call(self._made_up_row(X)), is_array(X) and meta_from_array(X))
        held = delayed(Opaque((self, empty)), name=f"model-{uuid4().hex}", traverse=False)
        offsets = [None] * len(tables) if offset is None else _aligned(offset, X)
        answer = delayed(_answer, name=self.method.strip("_"), pure=False)
        return empty, [answer(held, *both) for both in zip(tables, offsets, strict=True)]

    def _made_up_row(self, X: TableLike) -> TableLike:
        """Its answer has the dtype and the shape of all, and wrong columns are refused at once."""
        if is_array(X):
            return np.zeros((1, X.shape[1]), X.dtype)
        from dask.dataframe.dispatch import make_meta, meta_nonempty  # which needs pandas

        meta = make_meta(X)
        takes_nan = self.model.__sklearn_tags__().input_tags.allow_nan
        return meta.reset_index(drop=True).reindex([0]) if takes_nan else meta_nonempty(meta)


def _without_rows(answer: Array, meta: Array) -> Array:
    if isinstance(answer, list):
        return [_without_rows(part, meta) for part in answer]
    if is_cupy_array(meta) and answer.dtype.kind in "biuf":
        return np.empty_like(meta, answer.dtype, shape=(0, *answer.shape[1:]))
    return answer[:0]


def _answer(held: Opaque[tuple[_Request, Array]], table: TableLike, offset: ArrayLike) -> Array:
    request, empty = held.content
    if table.shape[0] == 0 and (offset is None or len(offset) == 0):
        return empty
    return request.call(table) if offset is None else request.call(table, offset=offset)


def _aligned(offset: ArrayLike, X: TableLike) -> list[Delayed]:
    """Partition an offset as X is."""
    sizes = _sizes(X)
    if not is_dask(offset):
        columns = host_columns(as_array(offset, "offset"))
        offset = dask.array.from_array(np.column_stack(columns), name=False)
    elif math.isnan(sum(sizes) + sum(_sizes(offset))) and len(_sizes(offset)) == len(sizes):
        return partitions.partitions_of(offset, "offset")
    if math.isnan(sum(sizes) + sum(_sizes(offset))):
        raise ValueError(
            "The sizes of the partitions are not known, so offset must be a Dask collection with "
            f"the {len(sizes)} partition(s) of X."
        )
    if len(offset) != len(X):
        raise ValueError(f"offset has {len(offset)} entries, but there are {len(X)} rows.")
    return partitions.partitions_of(offset.rechunk({0: sizes}), "offset")


def _sizes(collection: TableLike) -> tuple[float, ...]:
    return collection.chunks[0] if is_array(collection) else (math.nan,) * collection.npartitions


def lazy_answer(
    model: EstimatorLike,
    method: str,
    X: TableLike,
    arguments: tuple[object, ...],
    keywords: dict[str, ArrayLike],
) -> Array:
    """Call a method that answers row by row on each partition, and return a Dask array."""
    request = _Request(model, method, arguments, keywords)
    offset = request.keywords.pop("offset", None)
    tables = partitions.of_table(X, "X", is_alone=not is_dask(offset))
    empty, answers = request.tasks(X, tables, offset)
    as_array = partial(_as_dask_array, request.method, _sizes(X))
    if not isinstance(empty, list):
        return as_array(empty, answers)
    return [as_array(meta, [answer[i] for answer in answers]) for i, meta in enumerate(empty)]


def _as_dask_array(
    method: str, sizes: tuple[float, ...], meta: Array, blocks: list[Delayed]
) -> Array:
    name, rest = f"{method}-{uuid4().hex}", meta.shape[1:]
    layer = {(name, i, *[0] * len(rest)): block.key for i, block in enumerate(blocks)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=blocks)
    return dask.array.Array(graph, name, (sizes, *((size,) for size in rest)), meta=meta)


def collect(
    model: EstimatorLike,
    method: str,
    X: TableLike,
    offset: ArrayLike,
    vectors: dict[str, ArrayLike],
) -> tuple[ArrayLike, ...]:
    """Compute a method's result and vectors such as y in one go, and bring them here."""
    is_alone = not any(map(is_dask, [*vectors.values(), offset]))
    tables = partitions.of_table(X, "X", is_alone)
    _, answers = _Request(model, method, (), {}).tasks(X, tables, offset)
    pieces = {
        name: partitions.of_vector(vector, name, X, tables)
        for name, vector in vectors.items()
        if is_dask(vector)
    }
    answers = list(map(delayed(on_host, pure=False), answers))
    answers, pieces = dask.compute(answers, pieces, optimize_graph=False)
    if (answer := np.concatenate(answers)).shape[0] == 0:
        raise ValueError("X has 0 sample(s) in all its partitions, while 1 is required.")
    vectors |= {name: partitions.join(own) for name, own in pieces.items()}
    return np.asfortranarray(answer), *vectors.values()
