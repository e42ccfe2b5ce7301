"""A fitted model in terms of bins: its own distinct thresholds serve as the edges."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.predict import binned, wide
from gpuensemble.backends.cpu.predict.binned import BITSET_HIGH, BITSET_LOW, BinnedTrees, pack_split
from gpuensemble.backends.cpu.runtime.intrinsics import bits_of
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import BITSET_WORDS, LAST_BIN, LEAF

# A feature with more thresholds than this takes several columns of bins.
EDGES_PER_COLUMN = LAST_BIN - 1
# 2**64 over the golden ratio, as an int64: the high bits of a product with it make a good hash.
GOLDEN = -0x61C8864680B583EB
EMPTY = -1


class BinnedModel(NamedTuple):
    edges: Edges
    trees: Record[BinnedTrees]
    lookups: wide.Lookups | None  # for its last columns


class DistinctSplits(NamedTuple):
    nodes: Nodes
    table: np.ndarray  # a hash table: the first node with each feature and threshold, or EMPTY
    table_bits: int
    limit: int
    splits: np.ndarray  # by node: its place in the table


class Packing(NamedTuple):
    nodes: Nodes
    trees: BinnedTrees
    column: np.ndarray  # by place in the table
    high: np.ndarray


def is_categorical(nodes: Nodes, feature: int) -> bool:
    return len(nodes.is_categorical) > 0 and nodes.is_categorical[feature]


@Kernel
def find_distinct(job: DistinctSplits, task: int, thread: int) -> int:
    """Fill the table, and return 0 if there are more than `limit` distinct splits."""
    feature, threshold, table = job.nodes.feature, job.nodes.threshold, job.table
    n_distinct = 0
    for node in range(len(feature)):
        if feature[node] == LEAF:
            continue
        # All splits on a categorical feature count as one.
        by_bitset = is_categorical(job.nodes, feature[node])
        bits = 0 if by_bitset else bits_of(threshold[node])
        place = ((bits ^ (bits >> 32)) + feature[node]) * GOLDEN >> (64 - job.table_bits)
        while True:
            place &= len(table) - 1
            other = table[place]
            if other == EMPTY:
                table[place] = node
                n_distinct += 1
                break
            if feature[other] == feature[node] and (
                by_bitset or threshold[other] == threshold[node]
            ):
                break
            place += 1
        if n_distinct > job.limit:
            return 0
        job.splits[node] = place
    return 1


@Kernel
def pack_tree(job: Packing, tree: int, thread: int) -> int:
    nodes, splits = job.nodes, job.trees.splits
    for node in range(nodes.start[tree], nodes.start[tree + 1]):
        left = np.int64(nodes.left[node])
        if nodes.feature[node] == LEAF:
            splits[node] = binned.pack_leaf(left)
        elif is_categorical(nodes, nodes.feature[node]):
            job.trees.bitset_at[node] = BITSET_WORDS * np.int64(nodes.threshold[node])
            splits[node] = pack_split(job.column[splits[node]], BITSET_LOW, BITSET_HIGH, left)
        else:
            place, low = splits[node], 1 - nodes.missing_left[node]
            splits[node] = pack_split(job.column[place], low, job.high[place], left)
    binned.plan_top(job.trees, tree)
    return 0


def bin_model(nodes: Nodes, max_thresholds: int) -> BinnedModel | None:
    """None if the model has more distinct thresholds than that."""
    lookups = None
    if wide.is_wide(nodes):
        if 64 * nodes.sets.size > wide.MOST_BITS:
            return None
        nodes, lookups = wide.narrowed(nodes)
    limit = min(max_thresholds, len(nodes.feature))
    table_bits = limit.bit_length() + 1
    first_node = np.full(1 << table_bits, EMPTY, dtype=np.int64)
    splits = np.empty(len(nodes.feature), dtype=np.int64)
    if not find_distinct(DistinctSplits(nodes, first_node, table_bits, limit, splits))():
        return None
    places = np.flatnonzero(first_node != EMPTY)
    feature, threshold = nodes.feature[first_node[places]], nodes.threshold[first_node[places]]
    order = np.lexsort((threshold, feature))
    places, feature, threshold = places[order], feature[order], threshold[order]
    rank = (np.arange(len(places)) - np.searchsorted(feature, feature)) % EDGES_PER_COLUMN
    column, high = np.empty((2, len(first_node)), dtype=np.int32)
    column[places], high[places] = np.cumsum(rank == 0) - 1, rank + 1
    edges = _edges(nodes, feature, threshold, np.flatnonzero(rank == 0))
    bitset_at = np.zeros(len(splits) if len(nodes.sets) else 0, dtype=np.int64)
    trees = Record(
        binned.make_trees(nodes.start, splits, nodes.value, nodes.sets.ravel(), bitset_at)
    )
    job = pack_tree(Packing(nodes, trees.nested, column, high))
    for tree in range(len(nodes.output)):
        job(tree)
    return BinnedModel(edges, trees, lookups)


def _edges(nodes: Nodes, feature: np.ndarray, threshold: np.ndarray, firsts: np.ndarray) -> Edges:
    """Columns that start at `firsts` among the sorted distinct splits."""
    start = np.append(firsts, len(feature))
    if not len(nodes.sets):
        return Edges(threshold, start, feature[firsts])
    # A categorical feature's one split makes way for an edge after every category.
    by_bitset = nodes.is_categorical[feature]
    copies = np.where(by_bitset, EDGES_PER_COLUMN, 1)
    values = np.repeat(threshold, copies)
    values[np.repeat(by_bitset, copies)] = np.tile(np.arange(EDGES_PER_COLUMN), by_bitset.sum())
    return Edges(values, np.cumulative_sum(copies, include_initial=True)[start], feature[firsts])
