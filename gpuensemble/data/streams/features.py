"""The features of a streamed fit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of, move
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Cuts, Matrix
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.spill import release
from gpuensemble.data.hashing import has_repeats, row_hashes
from gpuensemble.data.matrix import AddScores, Result
from gpuensemble.data.streams.cuts import streamed_cuts
from gpuensemble.data.streams.reading import StreamPart
from gpuensemble.data.streams.stream import Stream

# Of a memory limit, for the scores that one pass collects.
SCORES_SHARE = 1 / 3


class StreamedFeatures(Stream):
    """What trainers ask of their features, answered by passes over a stream."""

    def on(self, backend: Backend) -> Self:
        return self

    for_binning = on

    def with_budget(self, budget: MemoryBudget) -> Self:
        return replace(self, budget=budget)

    def take(self, backend: Backend, rows: Array) -> Self:
        return self._take(backend.to_host(rows))

    def host_rows(self, rows: np.ndarray) -> np.ndarray:
        return self._take(rows)._stack(np.ndarray.copy)

    def run(self, backend: Backend, function: Callable[[Backend, Matrix], Result]) -> Result:
        return function(backend, backend.from_host(self._stack(np.ndarray.copy)))

    def columns(self, backend: Backend, features: list[int]) -> list[Array]:
        if not features:
            return []
        table = self._stack(partial(np.take, indices=features, axis=1))
        return [move(column, backend) for column in table.T]

    def categorical(self, backend: Backend, feature: int) -> Array:
        return move(self._categorical(feature, list(map(_kept, self.parts))), backend)

    def set_categorical(self, backend: Backend, feature: int, values: Array) -> None:
        for part, own in zip(self.parts, self._by_part(backend.to_host(values)), strict=True):
            part.categorical[feature][_kept(part)] = own
            release(part.categorical[feature])

    def transform(
        self, backend: Backend, function: Callable[[Backend, Array], Array], n_columns: int
    ) -> Pages:
        on_host, blocks = partial(function, backend_of(np.empty(0), 1)), self.matrix.blocks
        return Pages(lambda: map(on_host, blocks()), (self.shape[0], n_columns), self.budget)

    def row_hashes(self) -> np.ndarray | None:
        hashes = self._stack(row_hashes)
        return hashes if has_repeats(hashes) else None

    def find_cuts(
        self, backend: Backend, weights: Array | None, n_bins: int, features: np.ndarray | None
    ) -> Cuts:
        weights = None if weights is None else backend.to_host(weights)
        return streamed_cuts(self, weights, n_bins, features)

    def add_scores(self, backend: Backend, add: AddScores, scores: Array, members: range) -> None:
        (total,) = self._add_scores(add, [members], backend.to_host(scores)[None])
        scores[...] = backend.from_host(total)

    def masked_scores(
        self, backend: Backend, add: AddScores, width: int, members: range, masks: Iterable[Array]
    ) -> Iterator[tuple[Array, Array]]:
        """One pass serves as many members as the budget allows."""
        size = max(self.budget.working_bytes(SCORES_SHARE) // (8 * width * self.shape[0]), 1)
        for i, mask in enumerate(masks):
            if i % size == 0:
                each = [range(member, member + 1) for member in members[i : i + size]]
                scores = self._add_scores(add, each, np.zeros((len(each), width, self.shape[0])))
            yield mask, backend.from_host(scores[i % size])

    def _add_scores(self, add: AddScores, groups: list[range], scores: np.ndarray) -> np.ndarray:
        """Return `scores[i]` plus those of the members `groups[i]`. It may be overwritten."""
        parts = list(self.map(partial(_add_block_scores, add, groups, self.n_jobs), scores))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def _stack(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Concatenate `function(block)` over all blocks."""
        return np.concatenate(list(self.map(partial(_map_blocks, function))))


def _kept(part: StreamPart) -> np.ndarray | slice:
    return slice(None) if part.is_kept is None else part.is_kept


def _map_blocks(
    function: Callable[[np.ndarray], np.ndarray], blocks: Iterable[np.ndarray]
) -> np.ndarray:
    return np.concatenate(list(map(function, blocks)))


def _add_block_scores(
    add: AddScores,
    groups: list[range],
    n_jobs: int | None,
    blocks: Iterable[np.ndarray],
    scores: np.ndarray,
) -> np.ndarray:
    scores, backend, begin = np.require(scores, requirements="W"), backend_of(scores, n_jobs), 0
    with backend.active():
        for block in blocks:
            rows = slice(begin, begin := begin + len(block))
            for members, of_group in zip(groups, scores, strict=True):
                own = np.ascontiguousarray(of_group[:, rows])
                add(backend, block, own, members.start, members.stop)
                of_group[:, rows] = own
    return scores
