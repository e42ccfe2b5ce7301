"""Writing nodes: the roots, the children of each level, and sums over finished nodes."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.cpu.forest.state import (
    AMOUNT,
    CHANNEL,
    FIRST,
    ITEM_WORDS,
    LANE_NUMBERS,
    N_NODES,
    ROW,
    STOP,
    WEIGHT,
    Forest,
    Records,
)
from gpuensemble.backends.cpu.runtime.intrinsics import bits_of, get, lane, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined
from gpuensemble.backends.rules.ops import minimum, to_int, where
from gpuensemble.backends.rules.sampling import arrival, child_key, draw
from gpuensemble.backends.rules.splits import BITSET_WORDS, LEAF

SAMPLE_LANES = 4


class Collecting(NamedTuple):
    nodes: Any
    grown: Any
    is_categorical: np.ndarray  # uint8


class Summing(NamedTuple):
    forest: Any
    trees: np.ndarray
    nodes: np.ndarray  # counted from their roots
    extra_amounts: np.ndarray  # empty if there are none
    sums: np.ndarray
    extra: np.ndarray
    samples: np.ndarray
    nodes_per_task: int


@inlined
def write_node(nodes: Records, place: int, begin: int, n_rows: int, weight: int, key: int) -> None:
    put(nodes.feature, place, LEAF)
    put(nodes.threshold, place, 0.0)
    put(nodes.missing_left.view(np.uint8), place, 0)
    put(nodes.left, place, 0)
    put(nodes.n_rows, place, n_rows)
    put(nodes.weight, place, weight)
    put(nodes.gain, place, 0.0)
    put(nodes.constant, place, np.nan)
    put(nodes.begin, place, begin)
    put(nodes.key, place, key)


@Kernel
def plant_tree(forest: Forest, tree: int, thread: int) -> int:
    batch, items = forest.batch, forest.items[tree]
    counts, n_outputs = batch.counts[tree], batch.amounts.shape[1]
    n_items = 0
    total = 0
    for row in range(len(counts)):
        at = n_items * ITEM_WORDS
        weight = get(batch.weights, row) * get(counts, row)
        put(items, at + ROW, row)
        put(items, at + WEIGHT, weight)
        put(items, at + CHANNEL, get(batch.channels, row * n_outputs))
        put(items, at + AMOUNT, get(batch.amounts, row * n_outputs) * get(counts, row))
        total += weight
        n_items += weight > 0
    write_node(forest.nodes, tree * forest.nodes.key.shape[1], 0, n_items, total, batch.keys[tree])
    forest.levels[tree, FIRST] = 0
    forest.levels[tree, STOP] = 1
    forest.levels[tree, N_NODES] = 1
    return 0


@Kernel
def write_children(forest: Forest, tree: int, thread: int) -> int:
    nodes, level = forest.nodes, forest.levels[tree]
    root = tree * nodes.key.shape[1]
    left = level[N_NODES]
    for place in range(root + level[FIRST], root + level[STOP]):
        if get(nodes.feature, place) == LEAF:
            continue
        begin, n_rows, key = (
            get(nodes.begin, place),
            get(nodes.n_rows, place),
            get(nodes.key, place),
        )
        n_left, left_weight = get(nodes.left, place), bits_of(get(nodes.constant, place))
        right_weight = get(nodes.weight, place) - left_weight
        write_node(nodes, root + left, begin, n_left, left_weight, child_key(key, 0))
        write_node(
            nodes, root + left + 1, begin + n_left, n_rows - n_left, right_weight, child_key(key, 1)
        )
        put(nodes.left, place, left)
        put(nodes.constant, place, np.nan)
        left += 2
    level[FIRST] = level[N_NODES]
    level[STOP] = left
    level[N_NODES] = left
    return 0


@inlined
def copy_line(source: np.ndarray, tree: int, target: np.ndarray, start: np.ndarray) -> None:
    for node in range(start[tree + 1] - start[tree]):
        put(target, start[tree] + node, get(source, tree * source.shape[1] + node))


@Kernel
def collect_tree(job: Collecting, tree: int, thread: int) -> int:
    nodes, grown, start = job.nodes, job.grown, job.grown.start
    copy_line(nodes.feature, tree, grown.feature, start)
    copy_line(nodes.threshold, tree, grown.threshold, start)
    copy_line(nodes.missing_left.view(np.uint8), tree, grown.missing_left.view(np.uint8), start)
    copy_line(nodes.left, tree, grown.left, start)
    copy_line(nodes.n_rows, tree, grown.n_rows, start)
    copy_line(nodes.weight, tree, grown.weight, start)
    copy_line(nodes.gain, tree, grown.gain, start)
    copy_line(nodes.constant, tree, grown.constant, start)
    for node in range(start[tree + 1] - start[tree] if grown.sets.shape[1] > 0 else 0):
        feature = nodes.feature[tree, node]
        if feature != LEAF and job.is_categorical[feature]:
            put(
                grown.sets,
                (start[tree] + node) * BITSET_WORDS,
                load(nodes.sets[tree], node * BITSET_WORDS, BITSET_WORDS),
            )
    return 0


@inlined
def draw_samples(key: int, items: np.ndarray, samples: np.ndarray) -> None:
    """For each sample, the row that arrives first. A lane takes a sample."""
    for first in range(0, len(samples), SAMPLE_LANES):
        keys = draw(key, first + load(LANE_NUMBERS, 0, SAMPLE_LANES))
        earliest, rows = splat(np.inf, SAMPLE_LANES), splat(0, SAMPLE_LANES)
        for i in range(len(items)):
            row = get(items, i * ITEM_WORDS + ROW)
            time = arrival(keys, row, get(items, i * ITEM_WORDS + WEIGHT))
            rows = where((time < earliest) | ((time == earliest) & (rows > row)), row, rows)
            earliest = minimum(time, earliest)
        for j in range(minimum(SAMPLE_LANES, len(samples) - first)):
            put(samples, first + j, lane(rows, j))


@Kernel
def sum_nodes(job: Summing, task: int, thread: int) -> int:
    batch, nodes = job.forest.batch, job.forest.nodes
    for i in range(
        task * job.nodes_per_task, minimum((task + 1) * job.nodes_per_task, len(job.nodes))
    ):
        tree, node = job.trees[i], job.nodes[i]
        begin = nodes.begin[tree, node]
        items = job.forest.items[tree][begin : begin + nodes.n_rows[tree, node]]
        for j in range(len(items)):
            row = items[j, ROW]
            job.sums[i, items[j, CHANNEL]] += items[j, AMOUNT]
            for output in range(1, batch.amounts.shape[1]):
                job.sums[i, batch.channels[row, output]] += (
                    batch.amounts[row, output] * batch.counts[tree, row]
                )
            if len(job.extra_amounts) > 0:
                job.extra[i] += job.extra_amounts[row] * batch.counts[tree, row]
        draw_samples(to_int(nodes.key[tree, node]), items, job.samples[i])
    return 0
