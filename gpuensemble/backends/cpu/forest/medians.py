"""Each frontier node's weighted medians, by selection, and its items' residuals about them."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.forest.split import first_node_of_part
from gpuensemble.backends.cpu.forest.state import ForestState
from gpuensemble.backends.cpu.reductions import select_quantile
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.rules import medians
from gpuensemble.backends.rules.ops import maximum, to_int


class MedianJob(NamedTuple):
    forest: ForestState
    values: np.ndarray  # scratch beside each tree's items, like `weights`
    weights: np.ndarray


def describe_output(job: MedianJob, tree: int, node: int, output: int) -> None:
    """Write all of one output's `NodeMedians` but the scale."""
    forest, nodes, target = job.forest, job.forest.nodes, job.forest.rows.target
    begin, n, weight = to_int(nodes.begin[node]), to_int(nodes.n_rows[node]), nodes.weight[node]
    items, own = forest.items[tree][begin:], nodes.medians[node, output]
    values, weights = job.values[tree][begin:], job.weights[tree][begin:]
    for i in range(n):
        values[i], weights[i] = target[np.uint64(items[i].row), output], items[i].weight
    parent, median = own.median, select_quantile(values, weights, to_int(0), n, 0.5)
    largest, gap, scale = 0.0, abs(median - parent), medians.fixed_point_scale(weight)
    for i in range(n):
        largest = maximum(largest, abs(values[i] - median))
    loss = saved = n_apart = 0
    for i in range(n):
        value, own_weight, k = values[i], weights[i], np.uint64(n_apart)
        loss += medians.mean_term(abs(value - median), largest, own_weight, scale)
        saved += medians.mean_term(
            medians.error_saved(value, median, parent), gap, own_weight, scale
        )
        values[k], weights[k] = abs(value - median), own_weight
        n_apart += value != median
    own.median, own.loss = median, medians.mean_of_terms(loss, largest, weight, scale)
    own.saved = medians.mean_of_terms(saved, gap, weight, scale)
    own.radius = medians.clipping_radius(select_quantile(values, weights, to_int(0), n_apart, 0.5))


@Kernel
def find_medians(job: MedianJob, task: int, thread: int) -> int:
    """Each node's `median` comes in as its parent's. A task is a part of one tree's frontier."""
    forest, nodes, rows = job.forest, job.forest.nodes, job.forest.rows
    tree, part = task // forest.n_parts, task % forest.n_parts
    first, stop = first_node_of_part(forest, tree, part), first_node_of_part(forest, tree, part + 1)
    for node in range(first, stop):
        items, widest = forest.items[tree][nodes.begin[node] :], 0.0
        for output in range(forest.plan.n_outputs):
            describe_output(job, tree, node, output)
            widest = maximum(widest, nodes.medians[node, output].radius)
        for output in range(forest.plan.n_outputs):
            own = nodes.medians[node, output]
            own.scale = medians.fixed_point_scale(nodes.weight[node]) * np.sqrt(own.radius / widest)
            median, radius, scale = own.median, own.radius, own.scale
            for i in range(nodes.n_rows[node]):
                row = items[i].row
                amount = medians.clipped_residual(rows.target[row, output], median, radius, scale)
                if output == 0:
                    items[i].amount = amount * items[i].weight
                else:
                    rows.amounts[tree * forest.amount_rows + row, output] = (
                        amount * rows.weights[row]
                    )
    return 0


@Kernel
def pass_down_medians(forest: ForestState, tree: int, thread: int) -> int:
    """Give the new frontier's nodes their parents' medians."""
    nodes, frontier, root = forest.nodes, forest.frontiers[tree], tree * forest.max_nodes
    for node in range(frontier.last_first, frontier.last_stop):
        left = root + nodes.left[node]
        for output in range(forest.plan.n_outputs if left > root else 0):
            median = nodes.medians[node, output].median
            nodes.medians[left, output].median = nodes.medians[left + 1, output].median = median
    return 0
