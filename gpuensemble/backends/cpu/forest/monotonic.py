"""Monotonic constraints: the check on a scan's candidates, and the bounds of children."""

from gpuensemble.aliases import Float, Int
from gpuensemble.backends.cpu.forest.histogram import node_exponent
from gpuensemble.backends.cpu.forest.state import LANES, WEIGHT_PLANE, ForestState, OpenNode
from gpuensemble.backends.cpu.runtime.intrinsics import gather, load
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.rules import monotonic
from gpuensemble.backends.rules.impurity import in_common_unit
from gpuensemble.backends.rules.ops import to_int


def allow_all(
    forest: ForestState, node: OpenNode, features: Int, weight: Int, gain: Float
) -> Float:
    return gain


def offset_and_unit(forest: ForestState, node: int, exponent: int) -> tuple[float, float]:
    """What a node's amounts are counted from, and what 1 stands for in them."""
    if forest.plan.uses_medians:
        own = forest.nodes.medians[node, 0]
        return own.median, own.radius / own.scale
    return 0.0, in_common_unit(1.0, exponent, 1)


def constrain(
    forest: ForestState, node: OpenNode, features: Int, weight: Int, gain: Float
) -> Float:
    """The gains of the candidates that a scan has reached, whose left sides have that weight."""
    totals, bounds = forest.scratch.plane_totals[node.thread], forest.nodes.bounds[node.number, 0]
    plane = node.n_planes - 1 - (forest.plan.min_rows_leaf > 1)  # of the last channel
    total = load(forest.scratch.running[node.thread], plane * LANES, LANES)
    offset, unit = offset_and_unit(forest, node.number, node.exponent)
    left = monotonic.side_value(total, weight, offset, unit)
    right = monotonic.side_value(totals[plane] - total, totals[WEIGHT_PLANE] - weight, offset, unit)
    direction = gather(forest.plan.monotonic_cst, features)
    return monotonic.constrained_gain(gain, left, right, direction, bounds.lower, bounds.upper)


def child_value(forest: ForestState, tree: int, child: int, offset: float, unit: float) -> float:
    """Its items still have their parent's amounts."""
    items, total = forest.items[tree][forest.nodes.begin[child] :], 0
    for i in range(forest.nodes.n_rows[child]):
        total += items[i].amount * (items[i].channel == forest.plan.n_channels - 1)
    return monotonic.side_value(total, forest.nodes.weight[child], offset, unit)


@Kernel
def bound_children(forest: ForestState, tree: int, thread: int) -> int:
    nodes, frontier, root = forest.nodes, forest.frontiers[tree], tree * forest.max_nodes
    for node in range(frontier.last_first, frontier.last_stop):
        left, bounds, middle = root + nodes.left[node], nodes.bounds[node, 0], 0.0
        if left == root:
            continue
        constraint = forest.plan.monotonic_cst[nodes.feature[node]]
        direction = monotonic.split_direction(constraint, nodes.threshold[node])
        if direction != 0:
            items, n = forest.items[tree][nodes.begin[node] :], to_int(nodes.n_rows[node])
            offset, unit = offset_and_unit(forest, node, node_exponent(forest, items, n))
            of_left = child_value(forest, tree, left, offset, unit)
            middle = monotonic.middle_of(of_left, child_value(forest, tree, left + 1, offset, unit))
        for side in range(2):
            own = nodes.bounds[left + side, 0]
            own.lower = monotonic.child_lower(bounds.lower, middle, direction, side)
            own.upper = monotonic.child_upper(bounds.upper, middle, direction, side)
    return 0
