"""Plain versions of the primitives that exist to spare a GPU its waits and its memory."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.boosting import BoostingWorkspace
from gpuensemble.backends.protocol.matrices import Matrix, slice_rows
from gpuensemble.backends.reductions import exact_sum


class Synchronous:
    """The base class of backends. The CUDA one replaces all but `map_rows`."""

    def free_bytes(self) -> int:
        return sys.maxsize

    def from_host_for_cuts(self: Any, X: np.ndarray) -> Array:
        return self.from_host(X)

    def deferred_to_host(self: Any, x: Array) -> Deferred[np.ndarray]:
        on_host = self.to_host(x)
        return lambda: on_host

    def deferred_sum(self, x: Array) -> Deferred[float]:
        total = exact_sum(x)
        return lambda: total

    def node_weights(self: Any, workspace: BoostingWorkspace) -> Array:
        return self.from_host(workspace.current_tree().weights)

    def map_rows(
        self: Any, work: Callable[[Backend, Matrix], Array], X: Matrix, out: Array, most_rows: int
    ) -> None:
        for begin in range(0, X.shape[0], most_rows):
            rows = slice(begin, min(begin + most_rows, X.shape[0]))
            out[rows, ...] = work(self, slice_rows(X, rows))
