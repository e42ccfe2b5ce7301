"""A Dask collection as the source of a streamed fit. Each partition is a run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends import check_device, choose_backend, cuda
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.frames import is_dask
from gpuensemble.data.streams.reading import Run
from gpuensemble.data.streams.sample import Sample
from gpuensemble.data.streams.sources import Batch, LocalSource, Result
from gpuensemble.data.streams.stream import Stream, stand_in
from gpuensemble.distributed import partitions
from gpuensemble.distributed.partitions import Parcel
from gpuensemble.distributed.session import Session, threads_here

# A pass has this many tasks under way for each thread of the cluster.
TASKS_PER_THREAD = 2


class Placement(NamedTuple):
    """The arguments of `choose_backend`, for each worker to choose its own."""

    device: str
    n_jobs: int | None

    def backend(self, like: Any = None) -> Backend:
        """In a task: the worker's backend. `like` is a partition as it was given."""
        X = like if cuda.owns(like) else np.empty(0)
        return choose_backend(self.device, X, threads_here(self.n_jobs))


@dataclass
class ClusterSource:
    session: Session
    batches: list[Any]  # futures
    # Whether vectors were computed with these rows, and no pass has yet noted what the rows are.
    is_unconfirmed: bool
    placement: Placement = field(init=False)  # set by `backend_for`
    devices: set[str] = field(default_factory=set)  # those on which trees have been grown

    def map(
        self, function: Callable[[Iterable[Batch], Any], Result], arguments: Sequence[Any] | None
    ) -> Iterator[Result]:
        session = self.session
        tasks = (task for _, task in self._tasks(function, arguments or [None] * len(self.batches)))
        under_way = deque(islice(tasks, TASKS_PER_THREAD * max(sum(session.workers().values()), 1)))
        while under_way:
            result = session.result(under_way.popleft())
            under_way.extend(islice(tasks, 1))
            if self.is_unconfirmed and not under_way:
                self._confirm()
            yield result

    def fold(
        self,
        function: Callable[[Iterable[Batch], Any], Result],
        arguments: Sequence[Any],
        join: Callable[[Result, Result], Result],
    ) -> Result:
        """Each worker joins its own results, so the client gets no more than one from each."""
        session = self.session
        totals: dict[str, Any] = {}
        for holder, task in self._tasks(function, arguments):
            if holder in totals:
                task = session.submit(_join, [totals[holder], task], join, near=holder)
            totals[holder] = task
        return reduce(join, map(session.result, totals.values()))

    def _tasks(
        self, function: Callable[[Iterable[Batch], Any], Any], arguments: Sequence[Any]
    ) -> Iterator[tuple[str, Any]]:
        """For each partition, its worker and a task there, which starts when it is asked for."""
        shared = self.session.submit(Parcel, [], function)
        for batch, holder, argument in zip(self.batches, self.holders(), arguments, strict=True):
            yield holder, self.session.submit(_on_run, [batch, shared], argument, near=holder)

    def holders(self) -> list[str]:
        """For each partition, a worker that has it. Lost ones are waited for."""
        while True:
            self.session.wait(self.batches)
            places = self.session.client.who_has(self.batches)
            if all(places.values()):
                return [min(places[batch.key]) for batch in self.batches]

    def _confirm(self) -> None:
        if gone := self.session.first_workers - set(self.session.workers()):
            raise RuntimeError(
                f"The worker at {min(gone)} left while X and y were being computed. Parts that "
                "were computed again might not match the others, so the fit stops. Start it again."
            )
        self.is_unconfirmed = False


def _on_run(batch: Batch, function: Parcel, argument: Any) -> Any:
    return function.content([batch], argument)


def _join(one: Result, other: Result, join: Callable[[Result, Result], Result]) -> Result:
    return join(one, other)


def cluster_of(X: Any) -> ClusterSource | None:
    """The source of a stream whose rows are on a cluster."""
    return X.source if isinstance(X, Stream) and isinstance(X.source, ClusterSource) else None


def backend_for(device: str, X: Any, n_jobs: int | None) -> Backend:
    """`choose_backend`, also for a stream. With a cluster, `device` is for the workers."""
    if (cluster := cluster_of(X)) is not None:
        check_device(device)
        cluster.placement, device = Placement(device, n_jobs), "cpu"
    return choose_backend(device, stand_in(X), n_jobs)


def device_name(backend: Backend, X: Any) -> str:
    """For `device_`: where the trees were grown."""
    cluster = cluster_of(X)
    return ", ".join(sorted(cluster.devices)) if cluster and cluster.devices else backend.name


@contextmanager
def on_cluster(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments of `fit`, with sources for the Dask tables and the other collections in memory.

    All are computed in one go, so that they stem from the same results of the tasks they share.
    """
    with Session() as session:
        from dask import delayed

        pieces, with_vectors = {}, set()
        for table_name in filter(lambda name: is_dask(arguments.get(name)), ["X", "X_val"]):
            X, suffix = arguments[table_name], table_name[1:]
            partitions.check_is_table(X, table_name)
            own = (f"{name}{suffix}" for name in ("y", "sample_weight", "offset", "groups"))
            vectors = [name for name in own if is_dask(arguments.get(name))]
            tables = partitions.partitions_of(X, table_name, is_alone=not vectors)
            label = delayed(_as_batch, pure=False)
            pieces[table_name] = [
                label(table, Parcel(f"partition {i}")) for i, table in enumerate(tables)
            ]
            for name in vectors:
                pieces[name] = partitions.vector_pieces(arguments[name], name, X, tables)
                with_vectors.add(table_name)
        futures = iter(session.compute([piece for own in pieces.values() for piece in own]))
        given = dict(arguments)
        for name, own_pieces in pieces.items():
            parts = list(islice(futures, len(own_pieces)))
            if name.startswith("X"):
                given[name] = ClusterSource(session, parts, name in with_vectors)
            else:
                given[name] = partitions.joined(list(map(session.result, parts)))
        del futures, parts
        yield given


def _as_batch(table: Any, label: Parcel) -> Batch:
    return Batch(label.content, table)


def runs_of(X: Stream, numbers: list[int]) -> Stream:
    """Some of a stream's runs as one, to be sent to the worker that will give it its source."""
    runs = [X.runs[number] for number in numbers]
    columns = {
        feature: np.concatenate([column[:0], *(run.columns[feature] for run in runs)])
        for feature, column in X.runs[0].columns.items()
    }
    masks = [run.is_kept for run in runs if run.is_kept is not None]
    prints = [one for run in runs for one in run.prints]
    run = Run(X.layout, prints, columns, np.concatenate(masks) if masks else None)
    nowhere: Any = None
    return replace(X, source=nowhere, runs=[run], sampled=Sample(*(x[:0] for x in X.sampled)))


def with_batches(X: Stream, batches: Sequence[Batch], n_jobs: int) -> Stream:
    """What `runs_of` gave, on its worker."""
    return replace(X, source=LocalSource(lambda: batches), n_jobs=n_jobs)
