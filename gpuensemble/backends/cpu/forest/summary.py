"""Sums and samples over the items of finished nodes."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.forest.state import LANE_NUMBERS, ForestState
from gpuensemble.backends.cpu.runtime.intrinsics import lane, load, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.protocol.forest import Summary
from gpuensemble.backends.rules.ops import minimum, to_int, where
from gpuensemble.backends.rules.sampling import arrival, draw

SAMPLE_LANES = 4


class SummaryJob(NamedTuple):
    forest: ForestState
    summary: Summary
    nodes: np.ndarray  # their numbers in the `NodeTable`
    extra: np.ndarray  # empty if there is none
    nodes_per_task: int


@Kernel
def sum_nodes(job: SummaryJob, task: int, thread: int) -> int:
    forest, rows, summary = job.forest, job.forest.rows, job.summary
    n_samples, first_node = summary.samples.shape[1], task * job.nodes_per_task
    for k in range(first_node, minimum(first_node + job.nodes_per_task, len(job.nodes))):
        node = job.nodes[k]
        tree, n = node // forest.max_nodes, forest.nodes.n_rows[node]
        items, counts = forest.items[tree][forest.nodes.begin[node] :], forest.trees.counts[tree]
        for i in range(n):
            row = items[i].row
            summary.sums[k, items[i].channel] += items[i].amount
            for output in range(1, forest.plan.n_outputs):
                summary.sums[k, rows.channels[row, output]] += (
                    rows.amounts[row, output] * counts[row]
                )
            if len(job.extra) > 0:
                summary.extra[k] += job.extra[row] * counts[row]
        for first in range(0, n_samples, SAMPLE_LANES):
            keys = draw(to_int(forest.nodes.key[node]), first + load(LANE_NUMBERS, 0, SAMPLE_LANES))
            earliest, found = splat(np.inf, SAMPLE_LANES), splat(0, SAMPLE_LANES)
            for i in range(n):
                row, time = items[i].row, arrival(keys, items[i].row, items[i].weight)
                found = where((time < earliest) | ((time == earliest) & (found > row)), row, found)
                earliest = minimum(time, earliest)
            for j in range(minimum(SAMPLE_LANES, n_samples - first)):
                summary.samples[k, first + j] = lane(found, j)
    return 0
