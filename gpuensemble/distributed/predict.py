"""Predictions for a Dask collection, partition by partition."""

import copy
import math
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
from array_api_compat import is_cupy_array

from gpuensemble.data.arrays import as_array, target_columns
from gpuensemble.data.frames import is_dask
from gpuensemble.data.streams.reading import on_host
from gpuensemble.distributed import partitions
from gpuensemble.distributed.partitions import Parcel, is_array


class _Question:
    """A model as it is now, and what it is asked. One task holds it, so a worker gets it once."""

    def __init__(
        self, model: Any, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        model._check_fitted()
        self.model, self.method, self.arguments = copy.copy(model), method, arguments
        self.keywords = keywords
        if model.n_jobs is None:  # Dask runs a partition on each thread
            self.model.n_jobs = 1

    def ask(self, X: Any, **more: Any) -> Any:
        return getattr(self.model, self.method)(X, *self.arguments, **self.keywords, **more)

    def tasks(self, X: Any, tables: list[Any], offset: Any) -> tuple[Any, list[Any]]:
        """An answer without rows, and the delayed answer for each of the partitions of X."""
        from dask import delayed

        nothing = _without_rows(self.ask(self._made_up_row(X)), X._meta)
        held = delayed(Parcel((self, nothing)), name=f"model-{uuid4().hex}", traverse=False)
        offsets = [None] * len(tables) if offset is None else _aligned(offset, X)
        answer = delayed(_answer, name=self.method.strip("_"), pure=False)
        return nothing, [answer(held, *both) for both in zip(tables, offsets, strict=True)]

    def _made_up_row(self, X: Any) -> Any:
        """Its answer has the dtype and the shape of all, and wrong columns are refused at once."""
        if is_array(X):
            return np.zeros((1, X.shape[1]), X.dtype)
        takes_nan = self.model.__sklearn_tags__().input_tags.allow_nan
        return X._meta.reset_index(drop=True).reindex([0]) if takes_nan else X._meta_nonempty


def _without_rows(answer: Any, meta: Any) -> Any:
    if isinstance(answer, list):
        return [_without_rows(part, meta) for part in answer]
    if is_cupy_array(meta) and answer.dtype.kind in "biuf":
        return np.empty_like(meta, answer.dtype, shape=(0, *answer.shape[1:]))
    return answer[:0]


def _answer(held: Parcel, table: Any, offset: Any) -> Any:
    question, nothing = held.content
    if table.shape[0] == 0 and (offset is None or len(offset) == 0):
        return nothing
    return question.ask(table) if offset is None else question.ask(table, offset=offset)


def _aligned(offset: Any, X: Any) -> list[Any]:
    """The part of an offset for each partition of X."""
    import dask.array

    sizes = _sizes(X)
    if not is_dask(offset):
        columns = [on_host(column) for column in target_columns(as_array(offset, "offset"))]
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


def _sizes(collection: Any) -> tuple[float, ...]:
    return collection.chunks[0] if is_array(collection) else (math.nan,) * collection.npartitions


def lazy_answer(
    model: Any, method: str, X: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """What a method that answers row by row returns for a Dask collection."""
    question = _Question(model, method, arguments, keywords)
    partitions.check_is_table(X, "X")
    offset = question.keywords.pop("offset", None)
    tables = partitions.partitions_of(X, "X", is_alone=not is_dask(offset))
    nothing, answers = question.tasks(X, tables, offset)
    as_array = partial(_as_dask_array, question.method, _sizes(X))
    if not isinstance(nothing, list):
        return as_array(nothing, answers)
    return [as_array(meta, [answer[i] for answer in answers]) for i, meta in enumerate(nothing)]


def _as_dask_array(method: str, sizes: tuple[float, ...], meta: Any, blocks: list[Any]) -> Any:
    from dask.array import Array
    from dask.highlevelgraph import HighLevelGraph

    name, rest = f"{method}-{uuid4().hex}", meta.shape[1:]
    layer = {(name, i, *[0] * len(rest)): block.key for i, block in enumerate(blocks)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=blocks)
    return Array(graph, name, (sizes, *((size,) for size in rest)), meta=meta)


def collect(
    model: Any, method: str, X: Any, y: Any, sample_weight: Any, offset: Any = None
) -> tuple[np.ndarray, Any, Any]:
    """For a score: a method's answer, y and the weights, computed in one go and brought here."""
    import dask

    partitions.check_is_table(X, "X")
    vectors = {"y": y, "sample_weight": sample_weight}
    tables = partitions.partitions_of(
        X, "X", is_alone=not any(map(is_dask, [*vectors.values(), offset]))
    )
    _, answers = _Question(model, method, (), {}).tasks(X, tables, offset)
    pieces = {
        name: partitions.vector_pieces(vector, name, X, tables)
        for name, vector in vectors.items()
        if is_dask(vector)
    }
    answers = list(map(dask.delayed(on_host, pure=False), answers))
    answers, pieces = dask.compute(answers, pieces, optimize_graph=False)
    if (answer := np.concatenate(answers)).shape[0] == 0:
        raise ValueError("X has 0 sample(s) in all its partitions, while 1 is required.")
    vectors |= {name: partitions.joined(own) for name, own in pieces.items()}
    return answer, vectors["y"], vectors["sample_weight"]
