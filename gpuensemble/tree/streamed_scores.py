"""Scores of fitted trees for streamed rows, computed where those are."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.data.streams.stream import Stream
from gpuensemble.model.table import TreeTable


def add_scores(
    backend: Backend, table: TreeTable, X: Matrix | Stream, raw: Array, first: int, stop: int
) -> None:
    """As `Predictor.add`."""
    if not isinstance(X, Stream):
        table.predictor(backend).add(backend, X, raw, first, stop)
        return
    (scores,) = streamed_scores(table, X, [range(first, stop)], backend.to_host(raw)[None])
    raw[...] = backend.from_host(scores)


def streamed_scores(
    table: TreeTable, X: Stream, groups: list[range], raw: np.ndarray
) -> np.ndarray:
    """In one pass, `raw[i]` plus the scores of the trees `groups[i]`. `raw` may be overwritten."""
    parts = list(X.map(partial(_add, table, groups, X.n_jobs), raw))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _add(
    table: TreeTable,
    groups: list[range],
    n_jobs: int | None,
    blocks: Iterable[np.ndarray],
    raw: np.ndarray,
) -> np.ndarray:
    raw, backend, begin = np.require(raw, requirements="W"), backend_of(raw, n_jobs), 0
    with backend.active():
        for block in blocks:
            rows = slice(begin, begin := begin + len(block))
            for trees, scores in zip(groups, raw, strict=True):
                own = np.ascontiguousarray(scores[:, rows])
                table.predictor(backend).add(backend, block, own, trees.start, trees.stop)
                scores[:, rows] = own
    return raw
