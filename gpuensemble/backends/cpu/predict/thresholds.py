"""A fitted model in terms of bins: its own distinct thresholds serve as the edges."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.predict.binned import (
    SET_HIGH,
    SET_LOW,
    Layout,
    make_layout,
    pack_leaf,
    pack_test,
    plan_sweep,
)
from gpuensemble.backends.cpu.runtime.intrinsics import bits_of
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import BITSET_WORDS, LAST_BIN, LEAF

# A feature with more thresholds than this takes several columns of codes.
EDGES_PER_COLUMN = LAST_BIN - 1
# 2**64 over the golden ratio, as an int64: the high bits of a product with it make a good hash.
GOLDEN = -0x61C8864680B583EB
EMPTY = -1


class Binned(NamedTuple):
    edges: Edges
    layout: Record


class Distinct(NamedTuple):
    nodes: Any
    table: np.ndarray  # a hash table: the first node with each feature and threshold, or EMPTY
    table_bits: int
    limit: int
    tests: np.ndarray  # by node: its place in the table


class Packing(NamedTuple):
    nodes: Any
    layout: Any
    column: np.ndarray  # by place in the table
    high: np.ndarray


@inlined
def is_by_set(nodes: Nodes, feature: int) -> bool:
    return len(nodes.is_categorical) > 0 and nodes.is_categorical[feature]


@Kernel
def find_distinct(job: Distinct, task: int, thread: int) -> int:
    """Fill the table, and return 0 if there are more than `limit` distinct tests."""
    feature, threshold, table = job.nodes.feature, job.nodes.threshold, job.table
    n_distinct = 0
    for node in range(len(feature)):
        if feature[node] == LEAF:
            continue
        # All tests on a categorical feature count as one.
        by_set = is_by_set(job.nodes, feature[node])
        bits = 0 if by_set else bits_of(threshold[node])
        place = ((bits ^ (bits >> 32)) + feature[node]) * GOLDEN >> (64 - job.table_bits)
        while True:
            place &= len(table) - 1
            other = table[place]
            if other == EMPTY:
                table[place] = node
                n_distinct += 1
                break
            if feature[other] == feature[node] and (by_set or threshold[other] == threshold[node]):
                break
            place += 1
        if n_distinct > job.limit:
            return 0
        job.tests[node] = place
    return 1


@Kernel
def pack_tree(job: Packing, tree: int, thread: int) -> int:
    nodes, tests = job.nodes, job.layout.tests
    for node in range(nodes.start[tree], nodes.start[tree + 1]):
        left = np.int64(nodes.left[node])
        if nodes.feature[node] == LEAF:
            tests[node] = pack_leaf(left)
        elif is_by_set(nodes, nodes.feature[node]):
            job.layout.set_at[node] = BITSET_WORDS * np.int64(nodes.threshold[node])
            tests[node] = pack_test(job.column[tests[node]], SET_LOW, SET_HIGH, left)
        else:
            place, low = tests[node], 1 - nodes.missing_left[node]
            tests[node] = pack_test(job.column[place], low, job.high[place], left)
    plan_sweep(job.layout, tree)
    return 0


def bin_model(nodes: Nodes, table: Record, most_thresholds: int) -> Binned | None:
    """None if the model has more distinct thresholds than that. `table` is the packed `nodes`."""
    limit = min(most_thresholds, len(nodes.feature))
    table_bits = limit.bit_length() + 1
    first_node = np.full(1 << table_bits, EMPTY, dtype=np.int64)
    tests = np.empty(len(nodes.feature), dtype=np.int64)
    if not find_distinct(Record(Distinct(table, first_node, table_bits, limit, tests)))():
        return None
    places = np.flatnonzero(first_node != EMPTY)
    places = places[
        np.lexsort((nodes.threshold[first_node[places]], nodes.feature[first_node[places]]))
    ]
    feature, threshold = nodes.feature[first_node[places]], nodes.threshold[first_node[places]]
    rank = (np.arange(len(places)) - np.searchsorted(feature, feature)) % EDGES_PER_COLUMN
    column, high = np.empty((2, len(first_node)), dtype=np.int32)
    column[places], high[places] = np.cumsum(rank == 0) - 1, rank + 1
    edges = _edges(nodes, feature, threshold, np.flatnonzero(rank == 0))
    set_at = np.zeros(len(tests) if len(nodes.sets) else 0, dtype=np.int64)
    layout: Layout = make_layout(nodes.start, tests, nodes.value, nodes.sets.reshape(-1), set_at)
    packed = Record(layout)
    job = pack_tree(Record(Packing(table, packed, column, high)))
    for tree in range(len(nodes.output)):
        job(tree)
    return Binned(edges, packed)


def _edges(nodes: Nodes, feature: np.ndarray, threshold: np.ndarray, firsts: np.ndarray) -> Edges:
    """Columns that start at `firsts` among the sorted distinct tests."""
    start = np.append(firsts, len(feature))
    if not len(nodes.sets):
        return Edges(threshold, start, feature[firsts])
    # A categorical feature's one test makes way for an edge after every level.
    by_set = nodes.is_categorical[feature]
    copies = np.where(by_set, EDGES_PER_COLUMN, 1)
    values = np.repeat(threshold, copies)
    values[np.repeat(by_set, copies)] = np.tile(np.arange(EDGES_PER_COLUMN), by_set.sum())
    return Edges(values, np.cumulative_sum(copies, include_initial=True)[start], feature[firsts])
