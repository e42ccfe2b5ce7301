"""Sharing out a forest's trees among a cluster's workers, each of which gets all rows, binned.

These are ordinary tasks, which Dask runs again if their worker is lost.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Edges, Matrix
from gpuensemble.base.progress import STEP_SECONDS, Progress
from gpuensemble.data.streams.reading import Run
from gpuensemble.data.streams.sources import Batch, Result
from gpuensemble.data.streams.stream import Stream
from gpuensemble.distributed.session import threads_for
from gpuensemble.distributed.source import ClusterSource, Placement, cluster_of
from gpuensemble.model.forest_table import ForestTable

# Grows the trees of the given numbers.
Grow = Callable[[range], Iterable[ForestTable]]
# Gets ready for that, on all the rows. It can be pickled.
Prepare = Callable[[Backend, Matrix], Grow]

# So that a worker has its next task when it finishes one.
TASKS_PER_WORKER = 2


def grow_trees(
    backend: Backend,
    X: Matrix | Stream,
    bins: Bins,
    prepare: Prepare,
    numbers: range,
    progress: Progress,
    least: int,
) -> Iterator[ForestTable]:
    """The trees in order: grown here, a multiple of `least` at a time, or on the cluster of X."""
    if (cluster := cluster_of(X)) is not None:
        yield from _share_out(cluster, X, bins.as_edges(), prepare, numbers)
        return
    grow = prepare(backend, X)
    for trees in progress.batches(numbers, least):
        yield from grow(trees)


def grow_on_few_rows(
    backend: Backend, X: Matrix | Stream, grow: Callable[[Backend, Matrix], Result]
) -> Result:
    """`grow(backend, the rows as one matrix)`, here or on a worker of the cluster of X."""
    if not isinstance(X, Stream):
        return grow(backend, X)
    if (cluster := cluster_of(X)) is None:
        return grow(backend, backend.from_host(X.gather()))
    task = cluster.session.submit(_grow_on_few_rows, [], cluster.placement, X.gather(), grow)
    result, device = cluster.session.result(task)
    cluster.devices.add(device)
    return result


def _grow_on_few_rows(
    placement: Placement, rows: np.ndarray, grow: Callable[[Backend, Matrix], Result]
) -> tuple[Result, str]:
    with (backend := placement.backend()).active():
        return grow(backend, backend.from_host(rows)), backend.name


def _share_out(
    cluster: ClusterSource, X: Stream, edges: Edges, prepare: Prepare, numbers: range
) -> Iterator[ForestTable]:
    session, placement = cluster.session, cluster.placement
    codes = [
        session.submit(_bin_rows, [batch], run, edges)
        for batch, run in zip(cluster.batches, X.runs, strict=True)
        if run.n_rows
    ]
    nursery = session.submit(_make_nursery, codes, placement, edges, prepare)
    del codes  # Dask drops them once they are in the nursery
    session.wait([nursery])
    workers = session.workers() or {"": 1}
    n_tasks = TASKS_PER_WORKER * len(workers)
    under_way: deque[tuple[str, Any]] = deque()

    def order(address: str, wanted: int) -> None:
        nonlocal numbers
        least = threads_for(placement.n_jobs, workers[address])
        size = max(min(wanted, len(numbers) // n_tasks) // least, 1) * least
        trees, numbers = numbers[:size], numbers[size:]
        if trees:
            under_way.append((address, session.submit(_grow, [nursery], trees, near=address)))

    for address in list(workers) * TASKS_PER_WORKER:
        order(address, 1)
    while under_way:
        address, task = under_way.popleft()
        tables, seconds, device = session.result(task)
        cluster.devices.add(device)
        order(address, int(sum(map(len, tables)) * STEP_SECONDS / max(seconds, 1e-6)))
        yield from tables


def _bin_rows(batch: Batch, run: Run, edges: Edges) -> list[np.ndarray]:
    from gpuensemble.backends.cpu.binning.compact import compact

    return [compact(block, edges) for block in run.blocks([batch])]


class _Nursery:
    """All that trees are grown from. The copy on each worker gets ready at its first use."""

    def __init__(
        self, codes: list[np.ndarray], placement: Placement, edges: Edges, prepare: Prepare
    ) -> None:
        self._arguments = codes, placement, edges, prepare
        self._lock = threading.Lock()  # a task uses all its worker's threads
        self._ready: tuple[Backend, Grow] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Nursery, self._arguments

    def __sizeof__(self) -> int:
        return sum(part.nbytes for part in self._arguments[0])

    def grow(self, trees: range) -> tuple[list[ForestTable], float, str]:
        """Also returns the seconds that it took, and the name of the device."""
        with self._lock:
            backend, grow = self._ready = self._ready or self._get_ready()
            began = time.perf_counter()
            with backend.active():
                return list(grow(trees)), time.perf_counter() - began, backend.name

    def _get_ready(self) -> tuple[Backend, Grow]:
        from gpuensemble.backends.cpu.binning.compact import as_pages

        codes, placement, edges, prepare = self._arguments
        pages = as_pages(codes, edges)
        with (backend := placement.backend()).active():
            return backend, prepare(backend, pages)


def _make_nursery(*arguments: Any) -> _Nursery:
    *by_run, placement, edges, prepare = arguments
    return _Nursery([part for parts in by_run for part in parts], placement, edges, prepare)


def _grow(nursery: _Nursery, trees: range) -> tuple[list[ForestTable], float, str]:
    return nursery.grow(trees)
