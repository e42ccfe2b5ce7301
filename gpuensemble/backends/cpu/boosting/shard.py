"""The workspace of one shard among several. `backends.shards` says what they exchange.

A level takes two passes: the builds are summed into a message, and are scanned once the shards
have added their messages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.binning.columns import BinnedMatrix
from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.dense import DenseBoosting
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES, piece_and_tile
from gpuensemble.backends.cpu.boosting.histogram import LOW_HALF, STRIP_WORDS, sum_rows
from gpuensemble.backends.cpu.boosting.nodes import is_heavy_enough, open_frontier
from gpuensemble.backends.cpu.boosting.scan import WIDE
from gpuensemble.backends.cpu.boosting.split import MIN_PIECE_ROWS, TASKS_PER_THREAD
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import fetch_add, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from gpuensemble.backends.protocol.boosting import Objective, Sample, TreeParameters
from gpuensemble.backends.protocol.shards import NO_NODE, Shard, builds
from gpuensemble.backends.rules.ops import maximum, minimum
from gpuensemble.backends.rules.splits import N_BINS

# Fields of a piece, beside those of `growth`: which of the batch's builds it belongs to.
BUILD = g.SIBLING


class Exchange(NamedTuple):
    dense: Any
    scanner: Any
    scan: Callable[..., Any]
    n_builds: np.ndarray  # (1,): in the batch
    builds: np.ndarray  # (most builds of a batch, 2), as `builds` gives them
    message: np.ndarray
    message_words: np.ndarray  # (1,): of one build
    lane_start: np.ndarray  # by lane: where its column starts within a build's words
    lane_bins: np.ndarray
    kept: np.ndarray  # (2, n_kept, n_strips * STRIP_WORDS), with WIDE bins; levels take turns


@Kernel
def open_level(x: Exchange, task: int, thread: int) -> int:
    open_frontier(x.dense.growth)
    return 0


@Kernel
def plan_batch(x: Exchange, task: int, thread: int) -> int:
    """Cut the builds into pieces, and return the number of pieces."""
    w, pieces = x.dense.growth, x.dense.pieces
    first, n_tiles, words = w.state[g.FIRST], x.dense.tiles.tiles_per_turn, x.message_words[0]
    n_rows = 0
    for build in range(x.n_builds[0]):
        node = first + x.builds[build, 0]
        n_rows += w.places[node, g.END] - w.places[node, g.BEGIN]
    piece_rows = maximum(n_rows * n_tiles // (w.n_threads * TASKS_PER_THREAD), MIN_PIECE_ROWS)
    n_pieces = 0
    for build in range(x.n_builds[0]):
        node = first + x.builds[build, 0]
        begin = w.places[node, g.BEGIN]
        size = w.places[node, g.END] - begin
        n = 1 if w.n_threads == 1 else maximum(size // piece_rows, 1)
        for word in range(words if n > 1 else 0):
            put(x.message, build * words + word, 0)
        for i in range(n):
            piece = pieces[n_pieces + i]
            piece[BUILD] = build
            piece[g.PIECE_BEGIN] = begin + size * i // n
            piece[g.PIECE_END] = begin + size * (i + 1) // n
            piece[g.N_PIECES] = n
        n_pieces += n
    return n_pieces


@inlined
def lanes_of(tiles: Any, tile: int) -> tuple[int, int]:
    first = tile * tiles.strips_per_tile * LANES
    return first, minimum(first + tiles.strips_per_tile * LANES, len(tiles.features))


@Kernel
def sum_piece(x: Exchange, task: int, thread: int) -> int:
    d, w = x.dense, x.dense.growth
    index, tile = piece_and_tile(d.tiles, task)
    piece, own, bin_words = d.pieces[index], d.own_histograms[thread], w.state[g.BIN_WORDS]
    sum_rows(d, tile, piece[g.PIECE_BEGIN], piece[g.PIECE_END], own, thread)
    first, stop = lanes_of(d.tiles, tile)
    is_alone = piece[g.N_PIECES] == 1
    for lane in range(first, stop):
        cell = (lane - first) // LANES * N_BINS * bin_words + lane % LANES
        at = piece[BUILD] * x.message_words[0] + x.lane_start[lane]
        for code in range(x.lane_bins[lane]):
            gradient = get(own, cell + code * bin_words)
            if bin_words == LANES:
                hessian = gradient & LOW_HALF
                gradient >>= 32
            else:
                hessian = get(own, cell + code * bin_words + LANES)
            if is_alone:
                put(x.message, at + 2 * code, gradient)
                put(x.message, at + 2 * code + 1, hessian)
            else:
                fetch_add(x.message, at + 2 * code, gradient)
                fetch_add(x.message, at + 2 * code + 1, hessian)
    return 0


@Kernel
def scan_build(x: Exchange, task: int, thread: int) -> int:
    """Scan one tile of a build, and of its sibling if that follows by subtraction."""
    d, w = x.dense, x.dense.growth
    n_tiles, depth, own = w.scores.shape[1], w.state[g.DEPTH], d.own_histograms[thread]
    build, tile = task // n_tiles, task % n_tiles
    place, parent = x.builds[build, 0], x.builds[build, 1]
    n_kept = x.kept.shape[1] if depth + 1 < w.max_depth else 0
    first, stop = lanes_of(d.tiles, tile)
    for first_lane in range(first, stop, LANES):
        strip = first_lane // LANES
        n_bins, columns = d.tiles.strip_bins[strip], d.tiles.features[first_lane:]
        sums = x.kept[depth % 2, place][strip * STRIP_WORDS :] if place < n_kept else own
        for cell in range(0, n_bins * WIDE, LANES):
            put(sums, cell, splat(0, LANES))
        for lane in range(first_lane, minimum(first_lane + LANES, stop)):
            at = build * x.message_words[0] + x.lane_start[lane]
            for word in range(2 * x.lane_bins[lane]):
                put(sums, word * LANES + lane - first_lane, get(x.message, at + word))
        node = w.state[g.FIRST] + place
        if is_heavy_enough(w, node):
            x.scan(x.scanner, node, tile, columns, sums, WIDE, n_bins, thread)
        sibling = w.state[g.FIRST] + (place ^ 1)
        if parent != NO_NODE and is_heavy_enough(w, sibling):
            both = x.kept[1 - depth % 2, parent][strip * STRIP_WORDS :]
            derived = own
            if place ^ 1 < n_kept:
                derived = x.kept[depth % 2, place ^ 1][strip * STRIP_WORDS :]
            for cell in range(0, n_bins * WIDE, LANES):
                put(derived, cell, load(both, cell, LANES) - load(sums, cell, LANES))
            x.scan(x.scanner, sibling, tile, columns, derived, WIDE, n_bins, thread)
    return 0


class ShardBoosting(DenseBoosting):
    _POOL_LEVELS = 3  # two levels are kept, and a message is as long as one
    _MAY_BUNDLE = False  # messages go column by column

    def __init__(
        self,
        thread_pool: ThreadPool,
        codes: BinnedMatrix,
        raw: np.ndarray,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, np.ndarray] | None,
        shard: Shard,
    ) -> None:
        self._shard = shard
        super().__init__(thread_pool, codes, raw, objective, params, validation)

    def _numbering(self, n_rows: int) -> tuple[np.ndarray, int]:
        return self._shard.rows, self._shard.n_rows

    def _bind_search(self, dense: Record, scanner: Record, scan: Callable[..., Any]) -> None:
        n_columns = self._params.n_tree_columns
        slot_words = len(self._tiler.tiles.strip_bins) * STRIP_WORDS
        affordable = self._pool_bytes // (self._POOL_LEVELS * 8 * slot_words)
        n_kept = self._shard.agree_on_kept(min(len(self._growth.cutoffs) // 2, affordable))
        self._exchange = Exchange(
            dense,
            scanner,
            scan,
            n_builds=np.empty(1, dtype=np.int64),
            builds=np.empty((max(n_kept, 1), 2), dtype=np.int64),
            message=buffers.empty((max(n_kept, 1) * slot_words,), np.int64),
            message_words=np.empty(1, dtype=np.int64),
            lane_start=np.empty(n_columns, dtype=np.int64),
            lane_bins=np.empty(n_columns, dtype=np.int64),
            kept=buffers.empty((2, n_kept, slot_words), np.int64),
        )
        record = Record(self._exchange)
        self._open_level, self._plan_batch = open_level(record), plan_batch(record)
        self._sum_piece, self._scan_build = sum_piece(record), scan_build(record)

    def _add_over_shards(self, counts: np.ndarray, loss: np.ndarray) -> None:
        total = self._shard.sum(np.append(counts.sum(axis=0), loss[:, :2].sum(axis=0)))
        counts.fill(0)
        loss.fill(0)
        counts[0], loss[0, :2] = total[:-2].reshape(counts.shape[1:]), total[-2:]

    def init_root(self, output: int, sample: Sample) -> None:
        super().init_root(output, sample)
        x, columns = self._exchange, self._tiler.tiles.features
        x.lane_bins[:] = self._shard.n_bins[columns]
        starts = 2 * np.cumulative_sum(self._shard.n_bins[sample.columns], include_initial=True)
        x.lane_start[np.argsort(columns, kind="stable")] = starts[:-1]
        x.message_words[0], self._first_column_words = starts[-1], starts[1]

    def find_splits(self) -> None:
        x, growth, state = self._exchange, self._growth, self._growth.state
        parents, first, stop = state[[g.PARENTS, g.FIRST, g.STOP]].tolist()
        lines = builds(growth.nodes, range(parents, first), range(first, stop), x.kept.shape[1])
        self._open_level()
        for begin in range(0, len(lines), len(x.builds)):
            x.n_builds[0] = n_builds = min(len(x.builds), len(lines) - begin)
            x.builds[:n_builds] = lines[begin : begin + n_builds]
            self._tiler.search(self._sum_piece, self._plan_batch())
            self._shard.communicator.allreduce(x.message[: n_builds * x.message_words[0]])
            if first == 0:
                sums = x.message[: self._first_column_words].reshape(-1, 2).sum(axis=0)
                state[[g.ROOT_GRADIENT, g.ROOT_HESSIAN]] = sums
                self._open_root()
            self._thread_pool.run(
                self._scan_build, n_builds * growth.scores.shape[1], self._n_threads
            )
