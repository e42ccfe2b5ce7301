"""A single shallow tree, such as AdaBoost's, which grows without the host's looking.

Every level has slots for the most nodes that it could have. Those that stay unused are leaves
without rows. The host waits only once, for the slots and the sums of the leaves.
"""

import numpy as np

from gpuensemble.backends.protocol.forest import ForestPlan, GrownNodes, Summary
from gpuensemble.backends.rules.splits import LEAF

MAX_DEPTH = 10
# There is a sum for each slot and channel.
MAX_SUMS = 1 << 19


def count_slots(plan: ForestPlan) -> int:
    """Those of the plan's tree; 0 if it is not one to grow blind."""
    if plan.n_trees > 1 or plan.max_depth > MAX_DEPTH:
        return 0
    n_slots = (2 << plan.max_depth) - 1
    return n_slots if n_slots * plan.n_channels <= MAX_SUMS else 0


def compact(slots: GrownNodes, of_leaves: Summary) -> tuple[GrownNodes, Summary, np.ndarray]:
    """The nodes of the tree, the sums of each, and the slot of each. The arguments are spent."""
    splits = np.flatnonzero(slots.feature != LEAF)
    for node, left in zip(splits[::-1], slots.left[splits[::-1]], strict=True):
        for by_node in (of_leaves.sums, of_leaves.extra):
            by_node[node] = by_node[left] + by_node[left + 1]
    used = np.append(0, slots.left[splits, None] + np.arange(2))
    slots.left[splits] = 1 + 2 * np.arange(len(splits))
    nodes = GrownNodes(np.array([0, len(used)]), *(field[used] for field in slots[1:]))
    return nodes, Summary(*(by_node[used] for by_node in of_leaves)), used
