"""Sharing out a forest's trees among a cluster's workers, each of which gets all rows, binned.

These are ordinary tasks, which Dask runs again if their worker is lost.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic

import numpy as np
from distributed import Future

from gpuensemble.backends.cpu.binning.compact import as_pages, compact
from gpuensemble.backends.jobs import count_threads
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.base.progress import STEP_SECONDS
from gpuensemble.data.matrix import MakeGrower, Result
from gpuensemble.data.streams.reading import RowBatch, StreamPart
from gpuensemble.distributed.source import DaskSource, Placement

# So that a worker has its next task when it finishes one.
TASKS_PER_WORKER = 2


def grow_trees(
    source: DaskSource,
    parts: list[StreamPart],
    edges: Edges,
    make_grower: MakeGrower[Result],
    trees: range,
) -> Iterator[Result]:
    """As `Features.grow_trees`."""
    session, placement = source.session, source.placement
    binned = [
        session.submit(_bin_rows, [batch], part, edges)
        for batch, part in zip(source.partitions, parts, strict=True)
        if part.n_rows
    ]
    grower = session.submit(_make_grower, binned, placement, edges, make_grower)
    del binned  # Dask drops them once they are in the grower
    session.wait([grower])
    workers = session.workers() or {"": 1}
    n_tasks = TASKS_PER_WORKER * len(workers)
    under_way: deque[tuple[str, int, Future]] = deque()

    def submit(address: str, wanted: int) -> None:
        nonlocal trees
        least = count_threads(placement.n_jobs, workers[address])
        size = max(min(wanted, len(trees) // n_tasks) // least, 1) * least
        batch, trees = trees[:size], trees[size:]
        if batch:
            task = session.submit(_WorkerGrower.grow, [grower], batch, near=address)
            under_way.append((address, len(batch), task))

    for address in list(workers) * TASKS_PER_WORKER:
        submit(address, 1)
    while under_way:
        address, n_trees, task = under_way.popleft()
        tables, seconds, device = session.result(task)
        source.devices.add(device)
        submit(address, int(n_trees * STEP_SECONDS / max(seconds, 1e-6)))
        yield from tables


def _bin_rows(batch: RowBatch, part: StreamPart, edges: Edges) -> list[np.ndarray]:
    return [compact(block, edges) for block in part.blocks([batch])]


class _WorkerGrower(Generic[Result]):
    """All that trees are grown from. The copy on each worker gets ready at its first use."""

    def __init__(
        self, binned: list[np.ndarray], placement: Placement, edges: Edges, make: MakeGrower[Result]
    ) -> None:
        self._arguments = binned, placement, edges, make
        self._lock = threading.Lock()  # a task uses all its worker's threads
        self._ready: tuple[Backend, Callable[[range], Iterable[Result]]] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _WorkerGrower, self._arguments

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self._arguments[0])

    def grow(self, trees: range) -> tuple[list[Result], float, str]:
        """Return the trees, the seconds that they took, and the name of the device."""
        binned, placement, edges, make = self._arguments
        with self._lock:
            if self._ready is None:
                with (backend := placement.backend()).active():
                    self._ready = backend, make(backend, as_pages(binned, edges))
            (backend, grow), began = self._ready, time.perf_counter()
            with backend.active():
                return list(grow(trees)), time.perf_counter() - began, backend.name


def _make_grower(*arguments: Any) -> _WorkerGrower[object]:
    *by_part, placement, edges, make = arguments
    return _WorkerGrower([block for part in by_part for block in part], placement, edges, make)
