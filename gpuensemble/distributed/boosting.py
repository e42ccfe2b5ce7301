"""Boosting on a cluster: each worker runs a `Booster` on the rows that it holds.

The client keeps the loop over rounds, and so decides when to stop.
"""

import time
import warnings
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.shards import Communicator, Shard
from gpuensemble.base.progress import STEP_SECONDS
from gpuensemble.boosting.loop import Booster, Part, Setup, Task
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.settings import Settings
from gpuensemble.data.streams.sources import Batch
from gpuensemble.data.streams.stream import Stream
from gpuensemble.distributed.session import threads_here
from gpuensemble.distributed.source import (
    ClusterSource,
    Placement,
    cluster_of,
    runs_of,
    with_batches,
)
from gpuensemble.distributed.workers import Crew, Post, WorkerLost

# How often a booster starts over after losing a worker.
MOST_RESTARTS = 3


def make_booster(
    task: Task, settings: Settings, train: Part, validation: Part | None
) -> "Booster | RemoteBooster":
    """One that works where the training rows are."""
    setup = Setup.of(task, settings, train.rows)
    if (cluster := cluster_of(train.X)) is None:
        return Booster(task, setup, train, validation)
    return RemoteBooster(cluster, task, setup, train, validation)


class _Piece(NamedTuple):
    """One worker's rows of a `Part`."""

    part: Part  # a stream in it has no source yet
    spans: list[tuple[int, int]]  # of its rows among all
    n_batches: int

    @classmethod
    def of(cls, task: Task, whole: Part, X: Matrix, spans: list[Any], n_batches: int) -> "_Piece":
        return cls(Part(X, whole.rows.take(task.backend, _numbers(spans))), spans, n_batches)


def _numbers(spans: list[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(*span) for span in spans)])


class _News(NamedTuple):
    """What a worker tells after some rounds."""

    train_scores: list[float]  # of those rounds
    validation_raw: np.ndarray | None  # of its own rows


class RemoteBooster:
    """Stands in for a `Booster`. Rounds are ordered in lots, or once something depends on them."""

    def __init__(
        self, cluster: ClusterSource, task: Task, setup: Setup, train: Part, validation: Part | None
    ) -> None:
        self._cluster, self._task, self._setup = cluster, task, setup
        self._train, self._validation = train, validation
        self.n_rounds = self._first_round = 0 if task.earlier is None else task.earlier.n_rounds
        self._scores: list[float] = []  # of the rounds that the workers have done
        self._crew: Crew | None = None
        self._lot_size, self._n_restarts = 0, 0

    def add_round(self) -> None:
        self.n_rounds += 1
        # Where every round is followed by a question, the question brings it about.
        if self._n_owed > self._lot_size:
            self._catch_up()

    def train_scores(self) -> list[float]:
        if self._n_owed:
            self._catch_up()
        return self._scores

    @property
    def validation_raw(self) -> np.ndarray:
        assert self._validation is not None
        news = self._catch_up(with_validation=True)
        raw = np.empty((self._task.loss.n_outputs, self._validation.rows.n_rows))
        for spans, own in zip(self._validation_spans, news, strict=True):
            if spans:
                raw[:, _numbers(spans)] = own.validation_raw
        return raw

    def finish(self, n_rounds: int) -> Model:
        model = self._call("finish", self.n_rounds, n_rounds)[0]
        self.discard()
        return model._replace(loss=self._task.loss)

    @property
    def _n_owed(self) -> int:
        return self.n_rounds - self._first_round - len(self._scores)

    def _catch_up(self, with_validation: bool = False) -> list[_News]:
        n_owed, began = self._n_owed, time.perf_counter()
        news = self._call("advance", self.n_rounds, len(self._scores), with_validation)
        self._scores += news[0].train_scores
        if n_owed:
            self._lot_size = int(n_owed * STEP_SECONDS / (time.perf_counter() - began))
        return news

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        """A new crew grows the same trees again, since nothing depends on who has which rows."""
        while True:
            try:
                if self._crew is None:
                    self._crew = Crew(self._cluster.session, self._posts())
                    self._cluster.devices.update(self._crew.start())
                return self._crew.call(method, *arguments)
            except WorkerLost as error:
                self.discard()
                self._n_restarts += 1
                if self._n_restarts > MOST_RESTARTS:
                    error.add_note(f"The fit has started over {MOST_RESTARTS} times, and gives up.")
                    raise
                message = f"{error} The fit grows its {len(self._scores)} round(s) again."
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def discard(self) -> None:
        if self._crew is not None:
            self._crew.dismiss()
        self._crew = None

    def _posts(self) -> dict[str, Post]:
        task, train, validation = self._task, self._train, self._validation
        parts = [train] if validation is None else [train, validation]
        held = [_runs_by_worker(part.X) for part in parts]
        addresses = sorted({address for runs in held for address in runs})
        batches: dict[str, list[Any]] = defaultdict(list)
        pieces: dict[str, list[_Piece]] = defaultdict(list)
        for part, runs in zip(parts, held, strict=True):
            cluster, n_rows = cluster_of(part.X), part.rows.n_rows
            even = pairwise(n_rows * i // len(addresses) for i in range(len(addresses) + 1))
            for address, (begin, end) in zip(addresses, even, strict=True):
                if cluster is None:  # validation rows that the client holds
                    X, spans, own = part.X[begin:end], [(begin, end)] * (begin < end), []
                else:
                    own = runs.get(address, [])
                    X, spans = runs_of(part.X, own), [tuple(part.X.starts[i : i + 2]) for i in own]
                    batches[address] += [cluster.batches[i] for i in own]
                pieces[address].append(_Piece.of(task, part, X, spans, len(own)))
        self._validation_spans = [pieces[address][-1].spans for address in addresses]
        nowhere: Any = None
        common = task._replace(backend=nowhere), self._setup, train.rows.n_rows
        return {
            address: Post(
                batches[address], _Hand, (self._cluster.placement, *common, *pieces[address])
            )
            for address in addresses
        }


def _runs_by_worker(X: Matrix | Stream) -> dict[str, list[int]]:
    """The numbers of the runs that keep rows, by the worker that holds them."""
    runs = defaultdict(list)
    if (cluster := cluster_of(X)) is not None:
        for number, address in enumerate(cluster.holders()):
            if X.starts[number] < X.starts[number + 1]:
                runs[address].append(number)
    return runs


class _Hand:
    """A worker's side of a `RemoteBooster`."""

    def __init__(
        self,
        batches: list[Batch],
        placement: Placement,
        task: Task,
        setup: Setup,
        n_rows: int,
        train: _Piece,
        validation: _Piece | None = None,
    ) -> None:
        backend = placement.backend(like=batches[0].X)
        self._task, self._setup, self._n_rows = task._replace(backend=backend), setup, n_rows
        self._spans, n_jobs = train.spans, threads_here(placement.n_jobs)
        self._parts = [_with_batches(train.part, batches[: train.n_batches], n_jobs)]
        self._validates = validation is not None and len(validation.spans) > 0
        if validation is not None and self._validates:
            self._parts.append(_with_batches(validation.part, batches[train.n_batches :], n_jobs))

    def join(self, peers: Communicator) -> str:
        """Bin the rows, and return the name of the device."""
        task, backend = self._task, self._task.backend
        shard = Shard(peers, _numbers(self._spans), self._n_rows, 2 + np.diff(task.edges.start))
        with backend.active():
            train, *validation = (
                Part(
                    X if isinstance(X, Stream) else backend.from_host(X),
                    rows.on_device(backend, None if i else shard),
                )
                for i, (X, rows) in enumerate(self._parts)
            )
            del self._parts  # Dask may now spill the partitions
            self._booster = Booster(task, self._setup, train, validation[0] if validation else None)
        return backend.name

    def advance(self, n_rounds: int, n_told: int, with_validation: bool) -> _News:
        """Go on until the model has that many rounds."""
        booster, backend = self._booster, self._task.backend
        with backend.active():
            while booster.n_rounds < n_rounds:
                booster.add_round()
            is_asked = with_validation and self._validates
            raw = backend.to_host(booster.validation_raw) if is_asked else None
            return _News(booster.train_scores()[n_told:], raw)

    def finish(self, n_rounds: int, n_kept: int) -> Model | None:
        """All have the same model, and the first sends it."""
        self.advance(n_rounds, 0, with_validation=False)
        if self._booster.shard is not None and self._booster.shard.peers.rank > 0:
            return None
        with self._task.backend.active():
            return self._booster.finish(n_kept)


def _with_batches(part: Part, batches: list[Batch], n_jobs: int) -> Part:
    if not isinstance(part.X, Stream):
        return part
    return part._replace(X=with_batches(part.X, batches, n_jobs))
