"""The workspace of one shard among several. `protocol.shards` says what they exchange.

A level takes two passes: a batch of nodes is summed into a message, and is scanned once the shards
have added their messages.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cpu.boosting import split
from gpuensemble.backends.cpu.boosting.feature_blocks import chunk_and_block
from gpuensemble.backends.cpu.boosting.histogram import read_cell, subtract, sum_rows
from gpuensemble.backends.cpu.boosting.scan import Group
from gpuensemble.backends.cpu.boosting.state import (
    GROUP_WORDS,
    LANES,
    MIN_CHUNK_ROWS,
    WIDE,
    FeatureBlocks,
)
from gpuensemble.backends.cpu.boosting.workspace import DenseBoosting
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import fetch_add, get, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.boosting import Sample
from gpuensemble.backends.protocol.shards import NO_NODE, Shard, nodes_to_sum
from gpuensemble.backends.rules.ops import maximum, minimum
from gpuensemble.backends.rules.splits import N_BINS


class Exchange(NamedTuple):
    search: split.DenseSearch
    batch_size: np.ndarray  # (1,)
    batch: np.ndarray  # (largest batch, 2), as `nodes_to_sum` gives them
    message: np.ndarray
    message_words: np.ndarray  # (1,): of one node
    lane_start: np.ndarray  # by lane: where its column starts within a node's words
    lane_bins: np.ndarray
    kept: np.ndarray  # (2, n_kept, n_groups * GROUP_WORDS), with WIDE bins; levels take turns


@Kernel
def plan_batch(job: Exchange, task: int, thread: int) -> int:
    """Return the number of chunks. The `node` of these counts within the batch."""
    dense, tree, words = job.search.dense, job.search.dense.tree, job.message_words[0]
    n_rows = n_chunks = 0
    for slot in range(job.batch_size[0]):
        place = tree.places[tree.state.first + job.batch[slot, 0]]
        n_rows += place.end - place.begin
    chunk_rows = n_rows * dense.blocks.blocks_at_once // (tree.n_threads * split.TASKS_PER_THREAD)
    chunk_rows = maximum(chunk_rows, MIN_CHUNK_ROWS)
    for slot in range(job.batch_size[0]):
        place = tree.places[tree.state.first + job.batch[slot, 0]]
        size = place.end - place.begin
        n = 1 if tree.n_threads == 1 else maximum(size // chunk_rows, 1)
        for word in range(words if n > 1 else 0):
            put(job.message, slot * words + word, 0)
        for i in range(n):
            chunk = dense.chunks[n_chunks + i]
            chunk.node, chunk.n_chunks = slot, n
            chunk.begin, chunk.end = place.begin + size * i // n, place.begin + size * (i + 1) // n
        n_chunks += n
    return n_chunks


def lanes_of(blocks: FeatureBlocks, block: int) -> tuple[int, int]:
    first = block * blocks.groups_per_block * LANES
    return first, minimum(first + blocks.groups_per_block * LANES, len(blocks.columns))


@Kernel
def sum_chunk(job: Exchange, task: int, thread: int) -> int:
    dense, bin_words = job.search.dense, job.search.dense.tree.state.bin_words
    index, block = chunk_and_block(dense.blocks, task)
    chunk, own = dense.chunks[index], dense.own_histograms[thread]
    sum_rows(dense, block, chunk.begin, chunk.end, own, thread)
    (first, stop), is_alone = lanes_of(dense.blocks, block), chunk.n_chunks == 1
    for lane in range(first, stop):
        cell = (lane - first) // LANES * N_BINS * bin_words + lane % LANES
        at = chunk.node * job.message_words[0] + job.lane_start[lane]
        for bin_ in range(job.lane_bins[lane]):
            gradient, hessian = read_cell(own, cell + bin_ * bin_words, bin_words)
            if is_alone:
                put(job.message, at + 2 * bin_, gradient)
                put(job.message, at + 2 * bin_ + 1, hessian)
            else:
                fetch_add(job.message, at + 2 * bin_, gradient)
                fetch_add(job.message, at + 2 * bin_ + 1, hessian)
    return 0


@Kernel
def scan_message(job: Exchange, task: int, thread: int) -> int:
    """Scan one feature block of a node, and of its sibling if that follows by subtraction."""
    search, dense, tree = job.search, job.search.dense, job.search.dense.tree
    n_blocks, depth, own = tree.scores.shape[1], tree.state.depth, dense.own_histograms[thread]
    slot, block = task // n_blocks, task % n_blocks
    place, parent = job.batch[slot, 0], job.batch[slot, 1]
    node, sibling = tree.state.first + place, tree.state.first + (place ^ 1)
    n_kept = job.kept.shape[1] if depth + 1 < tree.params.max_depth else 0
    first, stop = lanes_of(dense.blocks, block)
    for first_lane in range(first, stop, LANES):
        start, columns = first_lane // LANES * GROUP_WORDS, dense.blocks.columns[first_lane:]
        n_bins = dense.blocks.group_bins[first_lane // LANES]
        sums = job.kept[depth % 2, place][start:] if place < n_kept else own
        for cell in range(0, n_bins * WIDE, LANES):
            put(sums, cell, splat(0, LANES))
        for lane in range(first_lane, minimum(first_lane + LANES, stop)):
            at = slot * job.message_words[0] + job.lane_start[lane]
            for word in range(2 * job.lane_bins[lane]):
                put(sums, word * LANES + lane - first_lane, get(job.message, at + word))
        if split.is_heavy_enough(tree, node):
            search.scan(search.scanner, Group(node, block, columns, sums, WIDE, n_bins), thread)
        if parent != NO_NODE and split.is_heavy_enough(tree, sibling):
            rest = job.kept[depth % 2, place ^ 1][start:] if place ^ 1 < n_kept else own
            subtract(job.kept[1 - depth % 2, parent][start:], sums, rest, 0, n_bins * WIDE)
            search.scan(search.scanner, Group(sibling, block, columns, rest, WIDE, n_bins), thread)
    return 0


class ShardBoosting(DenseBoosting):
    _POOL_LEVELS = 3  # two levels are kept, and a message is as long as one
    _MAY_BUNDLE = False  # messages go column by column

    def __init__(self, shard: Shard, *arguments: Array) -> None:
        self._shard = shard
        super().__init__(*arguments)

    def _numbering(self, n_rows: int) -> tuple[np.ndarray, int]:
        return self._shard.rows, self._shard.n_rows

    def _bind_search(self, search: split.DenseSearch) -> None:
        n_columns = self._params.n_tree_columns
        slot_words = len(self._store.blocks.group_bins) * GROUP_WORDS
        affordable = self._pool_bytes // (self._POOL_LEVELS * 8 * slot_words)
        n_kept = self._shard.agree_on_kept(min(len(self._tree.scores) // 2, affordable))
        self._exchange = Exchange(
            search,
            batch_size=np.empty(1, np.int64),
            batch=np.empty((max(n_kept, 1), 2), np.int64),
            message=buffers.empty((max(n_kept, 1) * slot_words,), np.int64),
            message_words=np.empty(1, np.int64),
            lane_start=np.empty(n_columns, np.int64),
            lane_bins=np.empty(n_columns, np.int64),
            kept=buffers.empty((2, n_kept, slot_words), np.int64),
        )
        job = Record(self._exchange)
        self._plan, self._sum, self._scan = plan_batch(job), sum_chunk(job), scan_message(job)

    def _add_over_shards(self, counts: np.ndarray, loss: np.ndarray) -> None:
        total = self._shard.sum(np.append(counts.sum(axis=0), loss[:, :2].sum(axis=0)))
        counts.fill(0)
        loss.fill(0)
        counts[0], loss[0, :2] = total[:-2].reshape(counts.shape[1:]), total[-2:]

    def init_root(self, output: int, sample: Sample) -> None:
        super().init_root(output, sample)
        job, columns = self._exchange, self._store.blocks.columns
        job.lane_bins[:] = self._shard.n_bins[columns]
        starts = 2 * np.cumulative_sum(self._shard.n_bins[sample.columns], include_initial=True)
        job.lane_start[np.argsort(columns, kind="stable")] = starts[:-1]
        job.message_words[0], self._first_column_words = starts[-1], starts[1]

    def find_splits(self) -> None:
        job, tree, state = self._exchange, self._tree, self._tree.state[()]
        parents = range(state["first_parent"], state["first"])
        frontier = range(state["first"], state["stop"])
        summed = nodes_to_sum(tree.nodes, parents, frontier, job.kept.shape[1])
        for begin in range(0, len(summed), len(job.batch)):
            job.batch_size[0] = size = min(len(job.batch), len(summed) - begin)
            job.batch[:size] = summed[begin : begin + size]
            self._store.search(self._sum, self._plan())
            self._shard.communicator.allreduce(job.message[: size * job.message_words[0]])
            if frontier.start == 0:
                sums = job.message[: self._first_column_words].reshape(-1, 2).sum(axis=0)
                tree.nodes["gradient"][0], tree.nodes["hessian"][0] = sums
            self._run(self._scan, size * tree.scores.shape[1])
