"""A single shallow tree, such as AdaBoost's, which grows without the host waiting for any level.

Every level has the most nodes that it could have. Those that stay unused are leaves without rows.
The host waits only once, for the nodes and the sums of the leaves.
"""

import numpy as np

from gpuensemble.backends.protocol.forest import ForestPlan, GrownNodes, Summary
from gpuensemble.backends.rules.splits import LEAF

MAX_DEPTH = 10
# There is a sum for each node and channel.
MAX_SUMS = 1 << 19


def count_nodes(plan: ForestPlan) -> int:
    """Those to preallocate; 0 if the plan's trees are too many or too large, or need medians."""
    n_nodes = (2 << min(plan.max_depth, MAX_DEPTH)) - 1
    is_small = plan.max_depth <= MAX_DEPTH and n_nodes * plan.n_channels <= MAX_SUMS
    return n_nodes if plan.n_trees == 1 and is_small and not plan.uses_medians else 0


def compact(nodes: GrownNodes, of_leaves: Summary) -> tuple[GrownNodes, Summary, np.ndarray]:
    """The used nodes, the sums of each, and the index that each had. Overwrites its arguments."""
    splits = np.flatnonzero(nodes.feature != LEAF)
    for node, left in zip(splits[::-1], nodes.left[splits[::-1]], strict=True):
        for by_node in (of_leaves.sums, of_leaves.extra):
            by_node[node] = by_node[left] + by_node[left + 1]
    used = np.append(0, nodes.left[splits, None] + np.arange(2))
    nodes.left[splits] = 1 + 2 * np.arange(len(splits))
    kept = GrownNodes(np.array([0, len(used)]), *(field[used] for field in nodes[1:]))
    return kept, Summary(*(by_node[used] for by_node in of_leaves)), used
