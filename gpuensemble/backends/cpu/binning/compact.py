"""Binned rows in a form that any backend can take up again, for sending them to other machines."""

from collections.abc import Iterator

import numpy as np

from gpuensemble.backends.cpu.binning import encode
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages

BLOCK_CELLS = 1 << 18


def compact(X: np.ndarray, edges: Edges) -> np.ndarray:
    """The bin indices, with one column for each feature, as (n_features, n_rows)."""
    with ThreadPool(1) as thread_pool:
        return encode.encode_columns(thread_pool, X, edges).columns[:, : len(X)].copy()


def as_pages(parts: list[np.ndarray], edges: Edges) -> Pages:
    """Rows that have those bin indices: each value is the upper end of its bin."""
    values = [np.r_[np.nan, own, np.inf] for own in np.split(edges.values, edges.start[1:-1])]
    size = max(BLOCK_CELLS // len(values), 4 * encode.BLOCK)

    def blocks() -> Iterator[np.ndarray]:
        for part in parts:
            for begin in range(0, part.shape[1], size):
                columns = zip(values, part[:, begin : begin + size], strict=True)
                yield np.stack([own.take(indices) for own, indices in columns]).T

    return Pages(blocks, (sum(part.shape[1] for part in parts), len(values)), MemoryBudget())
