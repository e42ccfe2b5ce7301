"""Whole queries on a shard that holds only some of their rows.

A row's gradient needs the scores of its whole query. So each round the shards exchange those of the
rows whose query lies on several: a few where a query's rows are neighbours, and at worst all.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.shards import Shard


class WholeQueries:
    """The *complete* rows are the own ones and the others of their queries. Here there are none."""

    def complete(self, own: Array) -> Array:
        """From an int64 or float64 for each own row to one for each complete row."""
        return own

    def is_own(self, complete_rows: Array) -> Array:
        return complete_rows >= 0

    @contextmanager
    def writing(self, *own: Array) -> Iterator[list[Array]]:
        """Yield arrays (1, complete rows) to fill. Their own rows' values end up in `own`."""
        yield list(own)


class _SpreadQueries(WholeQueries):
    """All shards call `complete` together. The complete rows keep the order of the fit."""

    def __init__(self, backend: Backend, shard: Shard, ids: np.ndarray, shared: np.ndarray) -> None:
        self.backend, self.shard, put = backend, shard, backend.from_host
        counts, rank = shard.gather(np.int64(len(shared))), shard.communicator.rank
        self.span = slice(counts[:rank].sum(), counts[: rank + 1].sum())
        self.shared, self.n_exchanged = put(shared), counts.sum()
        is_wanted = np.isin(self._exchange(ids[shared]), ids[shared])
        is_wanted[self.span] = False
        self.wanted = np.flatnonzero(is_wanted)
        numbers = np.concatenate([shard.rows, self._exchange(shard.rows[shared])[self.wanted]])
        order = np.argsort(numbers, kind="stable")
        self.order, self.own = put(order), put(np.flatnonzero(order < len(ids)))

    def _exchange(self, values: np.ndarray) -> np.ndarray:
        """The values of the shared rows of all shards."""
        everyone = np.zeros(self.n_exchanged, dtype=values.dtype)
        everyone[self.span] = values
        self.shard.communicator.allreduce(everyone.view(np.int64))
        return everyone

    def complete(self, own: Array) -> Array:
        backend, xp = self.backend, self.backend.xp
        others = self._exchange(backend.to_host(xp.take(own, self.shared)))[self.wanted]
        return xp.take(xp.concat([own, backend.from_host(others)]), self.order)

    def is_own(self, complete_rows: Array) -> Array:
        return self.backend.xp.take(self.order, complete_rows) < self.own.shape[0]

    @contextmanager
    def writing(self, *own: Array) -> Iterator[list[Array]]:
        xp = self.backend.xp
        complete = [xp.empty_like(self.order[None, :], dtype=xp.float64) for _ in own]
        yield complete
        for out, values in zip(own, complete, strict=True):
            out[...] = xp.take(values, self.own, axis=1)


def whole_queries(backend: Backend, ids: Array, shard: Shard | None) -> WholeQueries:
    """All shards call this together, with the queries of their rows."""
    if shard is None:
        return WholeQueries()
    ids = backend.to_host(ids)
    counts = np.bincount(ids, minlength=shard.gather(np.int64(ids.max(initial=0))).max() + 1)
    shared = np.flatnonzero((counts < shard.sum(counts))[ids])
    if not shard.gather(np.int64(len(shared))).any():
        return WholeQueries()
    return _SpreadQueries(backend, shard, ids, shared)
