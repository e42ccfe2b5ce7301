"""A Dask collection as the source of a streamed fit. Each partition is a part."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import NamedTuple

import numpy as np
from distributed import Future

from gpuensemble.aliases import TableLike
from gpuensemble.backends import choose_backend, cuda
from gpuensemble.backends.jobs import count_threads
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.matrix import Result
from gpuensemble.data.streams.reading import Argument, RowBatch
from gpuensemble.data.streams.sources import BatchSource, Reader
from gpuensemble.distributed.internals import worker_threads
from gpuensemble.distributed.partitions import Opaque
from gpuensemble.distributed.session import Session

# A pass has this many tasks under way for each thread of the cluster.
TASKS_PER_THREAD = 2


class Placement(NamedTuple):
    """The arguments of `choose_backend`, for each worker to choose its own."""

    device: str
    n_jobs: int | None

    def n_threads(self) -> int:
        """In a task: what `n_jobs` means on this worker, whose threads stand for cores."""
        return count_threads(self.n_jobs, worker_threads())

    def backend(self, like: TableLike = None) -> Backend:
        """In a task: the worker's backend. `like` is a partition as it was given."""
        X = like if cuda.owns(like) else np.empty(0)
        return choose_backend(self.device, X, self.n_threads())


class DaskSource(BatchSource):
    placement: Placement  # set when the backend is chosen

    def __init__(
        self, session: Session, partitions: list[Future], features_type: type, is_unconfirmed: bool
    ) -> None:
        self.session, self.partitions = session, partitions
        self.n_parts, self.features_type = len(partitions), features_type
        # Whether vectors were computed with these rows, and no pass has yet fingerprinted the rows.
        self.is_unconfirmed = is_unconfirmed
        self.devices: set[str] = set()  # those on which trees have been grown

    def map(
        self, read: Reader[Argument, Result], arguments: Sequence[Argument]
    ) -> Iterator[Result]:
        session = self.session
        tasks = (task for _, task in self._tasks(read, arguments))
        under_way = deque(islice(tasks, TASKS_PER_THREAD * max(sum(session.workers().values()), 1)))
        while under_way:
            result = session.result(under_way.popleft())
            under_way.extend(islice(tasks, 1))
            if self.is_unconfirmed and not under_way:
                self._confirm()
            yield result

    def reduce(
        self,
        read: Reader[Argument, Result],
        arguments: Sequence[Argument],
        join: Callable[[Result, Result], Result],
    ) -> Result:
        """Each worker joins its own results, so the client gets no more than one from each."""
        totals: dict[str, Future] = {}
        for holder, task in self._tasks(read, arguments):
            if holder in totals:
                task = self.session.submit(join, [totals[holder], task], near=holder)
            totals[holder] = task
        return reduce(join, map(self.session.result, totals.values()))

    def _tasks(
        self, read: Reader[Argument, Result], arguments: Sequence[Argument]
    ) -> Iterator[tuple[str, Future]]:
        """Yield each partition's worker and a task there, which starts when it is asked for."""
        shared = self.session.submit(Opaque, [], read)
        for batch, holder, argument in zip(self.partitions, self.holders(), arguments, strict=True):
            yield holder, self.session.submit(_read, [batch, shared], argument, near=holder)

    def holders(self) -> list[str]:
        """Return a worker that has each partition. Lost ones are waited for."""
        while True:
            self.session.wait(self.partitions)
            places = self.session.client.who_has(self.partitions)
            if all(places.values()):
                return [min(places[batch.key]) for batch in self.partitions]

    def _confirm(self) -> None:
        if gone := self.session.first_workers - set(self.session.workers()):
            raise RuntimeError(
                f"The worker at {min(gone)} left while X and y were being computed. Parts that "
                "were computed again might not match the others, so the fit stops. Start it again."
            )
        self.is_unconfirmed = False


def _read(batch: RowBatch, read: Opaque[Reader[Argument, Result]], argument: Argument) -> Result:
    return read.content([batch], argument)
