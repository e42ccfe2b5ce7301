"""Boosting on a cluster: each worker runs a `Booster` on the rows that it holds.

The client keeps the loop over rounds, and so decides when to stop.
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
from distributed import Future

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.shards import Communicator, Shard
from gpuensemble.base.progress import STEP_SECONDS
from gpuensemble.boosting.loop import Booster, DerivedParameters, Plan
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.matrix import Features
from gpuensemble.data.streams.features import StreamedFeatures
from gpuensemble.data.streams.reading import RowBatch, StreamPart
from gpuensemble.data.streams.sample import StreamSample
from gpuensemble.data.streams.sources import BatchSource
from gpuensemble.distributed.source import DaskSource, Placement
from gpuensemble.distributed.workers import WorkerGroup, WorkerLost, WorkerSpec

# How often a booster starts over after losing a worker.
MOST_RESTARTS = 3


class RemoteBooster:
    """A proxy for a `Booster`. It batches rounds, and flushes them when a result is read."""

    def __init__(
        self,
        source: DaskSource,
        trainer: Callable[..., Any],
        plan: Plan,
        derived: DerivedParameters,
        train: Dataset,
        *validation: Dataset,
    ) -> None:
        self._source, self._trainer, self._plan, self._derived = source, trainer, plan, derived
        self._datasets = [train, *validation]
        self.n_rounds = self._first_round = 0 if plan.earlier is None else plan.earlier.n_rounds
        self._scores: list[float] = []  # of the rounds that the workers have done
        self._workers: WorkerGroup | None = None
        self._batch_size, self._n_restarts = 0, 0

    def add_round(self) -> None:
        self.n_rounds += 1
        if self._n_pending > self._batch_size:
            self._flush()

    def train_scores(self) -> list[float]:
        if self._n_pending:
            self._flush()
        return self._scores

    @property
    def validation_raws(self) -> list[np.ndarray]:
        by_worker = self._flush(with_validation=True)
        raws = [np.empty((self._plan.loss.n_outputs, data.n_rows)) for data in self._datasets[1:]]
        for by_set, parts in zip(self._validation_spans, by_worker, strict=True):
            held = [(raw, spans) for raw, spans in zip(raws, by_set, strict=True) if spans]
            for (raw, spans), part in zip(held, parts, strict=True):
                raw[:, _indices(spans)] = part
        return raws

    def finish(self, n_rounds: int) -> Checkpoint:
        model = self._call("finish", self.n_rounds, n_rounds)[0]
        self.discard()
        return replace(model, loss=self._plan.loss)

    def discard(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None

    @property
    def _n_pending(self) -> int:
        return self.n_rounds - self._first_round - len(self._scores)

    def _flush(self, with_validation: bool = False) -> list[list[np.ndarray]]:
        """Run the pending rounds, and return each worker's raw validation scores if asked."""
        n_pending, began = self._n_pending, time.perf_counter()
        results = self._call("advance", self.n_rounds, len(self._scores), with_validation)
        self._scores += results[0][0]
        if n_pending:
            self._batch_size = int(n_pending * STEP_SECONDS / (time.perf_counter() - began))
        return [raw for _, raw in results]

    def _call(self, method: str, *arguments: object) -> list[Any]:
        """New workers grow the same trees again, since nothing depends on who has which rows."""
        while True:
            try:
                if self._workers is None:
                    self._workers = WorkerGroup(self._source.session, self._worker_specs())
                    self._source.devices.update(self._workers.start())
                return self._workers.call(method, *arguments)
            except WorkerLost as error:
                self.discard()
                self._n_restarts += 1
                if self._n_restarts > MOST_RESTARTS:
                    error.add_note(f"The fit has started over {MOST_RESTARTS} times, and gives up.")
                    raise
                message = f"{error} The fit grows its {len(self._scores)} round(s) again."
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _worker_specs(self) -> dict[str, WorkerSpec]:
        backend = self._plan.backend
        held = [_parts_by_worker(data.features) for data in self._datasets]
        addresses = sorted({address for parts in held for address in parts})
        common = self._plan._replace(backend=cast(Backend, None)), self._derived
        common_arguments = self._source.placement, self._trainer, *common, self._datasets[0].n_rows
        specs, self._validation_spans = {}, []
        for rank, address in enumerate(addresses):
            futures, shards = [], []
            for data, parts in zip(self._datasets, held, strict=True):
                if parts:
                    shard, own = _ShardData.of_parts(backend, data, parts.get(address, []))
                    futures += own
                else:  # validation rows that the client holds
                    begin, end = (data.n_rows * i // len(addresses) for i in (rank, rank + 1))
                    spans = [(begin, end)] * (begin < end)
                    shard = _ShardData(data.take(backend, _indices(spans)), spans, 0)
                shards.append(shard)
            self._validation_spans.append([shard.spans for shard in shards[1:]])
            specs[address] = WorkerSpec(futures, _WorkerBooster, (*common_arguments, *shards))
        return specs


def _indices(spans: list[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(*span) for span in spans)])


def _parts_by_worker(X: Features) -> dict[str, list[int]]:
    """Return the indices of the parts that keep rows, by the worker that holds them."""
    parts = defaultdict(list)
    if isinstance(X, StreamedFeatures) and isinstance(X.source, DaskSource):
        for index, address in enumerate(X.source.holders()):
            if X.starts[index] < X.starts[index + 1]:
                parts[address].append(index)
    return parts


class _ShardData(NamedTuple):
    """One worker's rows of a dataset."""

    data: Dataset  # streamed features have no source yet
    spans: list[tuple[int, int]]  # of its rows among all
    n_batches: int

    @classmethod
    def of_parts(
        cls, backend: Backend, data: Dataset, indices: list[int]
    ) -> tuple["_ShardData", list[Future]]:
        """Join those parts into one, and return their partitions too."""
        X = cast(StreamedFeatures, data.features)
        parts, all_spans = [X.parts[i] for i in indices], list(pairwise(X.starts))
        categorical = {
            feature: np.concatenate([column[:0], *(part.categorical[feature] for part in parts)])
            for feature, column in X.parts[0].categorical.items()
        }
        masks = [part.is_kept for part in parts if part.is_kept is not None]
        fingerprints = [one for part in parts for one in part.fingerprints]
        is_kept = np.concatenate(masks) if masks else None
        joined = StreamPart(X.parts[0].schema, fingerprints, categorical, is_kept)
        no_sample = StreamSample(*(x[:0] for x in X.sampled))
        features = StreamedFeatures(BatchSource(list), [joined], X.dtype, 1, no_sample, X.budget)
        spans = [all_spans[i] for i in indices]
        data = data.without_features().take(backend, _indices(spans))._replace(features=features)
        return cls(data, spans, len(parts)), [
            cast(DaskSource, X.source).partitions[i] for i in indices
        ]

    def with_batches(self, batches: list[RowBatch], n_jobs: int) -> Dataset:
        if not isinstance(X := self.data.features, StreamedFeatures):
            return self.data
        source = BatchSource(lambda: batches)
        return self.data._replace(features=replace(X, source=source, n_jobs=n_jobs))


class _WorkerBooster:
    """A worker's side of a `RemoteBooster`."""

    def __init__(
        self,
        batches: list[RowBatch],
        placement: Placement,
        trainer: Callable[..., Booster],
        plan: Plan,
        derived: DerivedParameters,
        n_rows: int,
        train: _ShardData,
        *validation: _ShardData,
    ) -> None:
        self._plan = plan._replace(backend=placement.backend(like=batches[0].X))
        self._trainer, self._derived, self._n_rows, self._spans = (
            trainer,
            derived,
            n_rows,
            train.spans,
        )
        rest = iter(batches)
        self._datasets = [
            shard.with_batches(list(islice(rest, shard.n_batches)), placement.n_threads())
            for shard in (train, *(own for own in validation if own.spans))
        ]

    def join(self, communicator: Communicator) -> str:
        """Bin the rows, and return the name of the device."""
        plan, backend, self._rank = self._plan, self._plan.backend, communicator.rank
        n_bins = 2 + np.diff(plan.edges.start)
        shard = Shard(communicator, _indices(self._spans), self._n_rows, n_bins)
        with backend.active():
            train, *validation = (
                data.on(backend, None if i else shard)._replace(features=data.features.on(backend))
                for i, data in enumerate(self._datasets)
            )
            del self._datasets  # Dask may now spill the partitions
            self._booster = self._trainer(plan, self._derived, train, *validation)
        return backend.name

    def advance(
        self, n_rounds: int, n_known: int, with_validation: bool
    ) -> tuple[list[float], list[np.ndarray]]:
        """Boost up to `n_rounds`. Return the new training losses, and the validation scores."""
        booster, backend = self._booster, self._plan.backend
        with backend.active():
            while booster.n_rounds < n_rounds:
                booster.add_round()
            raws = booster.validation_raws if with_validation else []
            return booster.train_scores()[n_known:], list(map(backend.to_host, raws))

    def finish(self, n_rounds: int, n_kept: int) -> Checkpoint | None:
        """All workers have the same model, and the first sends it."""
        self.advance(n_rounds, 0, with_validation=False)
        with self._plan.backend.active():
            return self._booster.finish(n_kept) if self._rank == 0 else None
