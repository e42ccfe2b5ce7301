"""The primitives for trees that are grown by impurity, many at a time.

They differ from boosting's because each node tries a few columns of its own, so that no histogram
can be subtracted from its parent's, and because most nodes hold only a handful of rows.
"""

from typing import NamedTuple, Protocol

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.protocol.workspace import Workspace
from gpuensemble.backends.rules.impurity import Criterion
from gpuensemble.backends.rules.splits import BITSET_WORDS

LAST_END = -1


class Bins(NamedTuple):
    """`Cuts`, and the edge at each. Feature f has the entries from start[f] to start[f + 1]."""

    below: np.ndarray
    above: np.ndarray
    edges: np.ndarray
    start: np.ndarray
    exact_thresholds: int  # whether a threshold may lie between edges; see `rules.thresholds`

    def as_edges(self) -> Edges:
        return Edges(self.edges, self.start, np.arange(len(self.start) - 1))

    def zero_bins(self) -> np.ndarray:
        """Each feature's bin of 0.0, as int64."""
        n_negative = np.cumulative_sum(self.edges < 0.0, dtype=np.int64, include_initial=True)
        return 1 + np.diff(n_negative[self.start])


class BootstrapSampler(NamedTuple):
    """Rows to draw with replacement, by an index into their cumulative integer weights.

    The draws are numbered from 0, through the strata in order. Draw j of a stratum takes the row
    whose weight covers `begin + random_index(key, j, end - begin)`.
    """

    n_rows: int
    order: Array | None  # int64: the order in which the weights accumulate; None for the rows' own
    ends: Array | None  # int64: the cumulative weights in that order; None for weights of 1
    # int64 (n_strata, 3): begin, end, and the number of draws. The end of an only stratum may be
    # LAST_END, so that the host need not wait for the last of `ends`.
    strata: np.ndarray

    def with_known_end(self) -> "BootstrapSampler":
        """The sampler with LAST_END replaced by the total weight."""
        if self.ends is None or self.strata[0, 1] != LAST_END:
            return self
        return self._replace(strata=np.array([[0, int(self.ends[-1]), self.strata[0, 2]]]))


class ForestPlan(NamedTuple):
    """The tree parameters of a workspace. The kernels read this record as it is."""

    criterion: Criterion
    is_random: int  # whether a column offers one random candidate, rather than all
    n_trees: int  # no batch is larger
    n_outputs: int
    n_channels: int
    max_depth: int  # at least 1, at most n_rows
    min_rows_split: int  # at least 2; rows are counted once, however often they were drawn
    min_rows_leaf: int  # at least 1
    n_tree_columns: int
    n_node_columns: int
    # By feature; empty if none is. Those have the bins of `category_bin`, and X is then dense.
    is_categorical: np.ndarray = np.zeros(0, dtype=np.bool_)
    # int64 by feature: 1, -1 or 0; empty if all are 0. It holds for the mean of the last channel,
    # as `rules.monotonic` says, and there is then one output.
    monotonic_cst: np.ndarray = np.zeros(0, dtype=np.int64)
    # Whether each node replaces its rows' amounts by their weight times `clipped_residual`. Each
    # output then has a channel, and there are no exponents.
    uses_medians: int = False

    @property
    def bitset_words(self) -> int:
        return BITSET_WORDS if self.is_categorical.any() else 0

    @property
    def is_monotonic(self) -> bool:
        return len(self.monotonic_cst) > 0

    def max_leaves(self, n_rows: int) -> int:
        return min(max(n_rows // self.min_rows_leaf, 1), 1 << min(self.max_depth, 62))


class RowStatistics(NamedTuple):
    """What a row adds to its node, once for each time it was drawn.

    Over any tree, the weights and the absolute amounts of a channel each sum to less than 2**62.

    Targets of very different sizes have no common unit, so each row then has its own exponent.
    A node's exponent is the largest of its rows'. It sums their amounts `in_node_unit`, and its
    best gain is taken `in_common_unit` before it is compared with `min_gain` and recorded.
    """

    weights: Array  # int64 (n_rows,), positive
    channels: Array  # int32 (n_rows, n_outputs): no two outputs share a channel
    amounts: Array  # int64 (n_rows, n_outputs): what is added to that channel
    target: Array  # float64 (n_rows, n_outputs): a node is pure if its rows agree on all of it
    exponents: Array = None  # int64 (n_rows,), at most 0; None for one unit
    gain_power: int = 2  # a gain grows as this power of the amounts


class TreeBatch(NamedTuple):
    """A batch of trees to grow."""

    counts: Array  # int32 (n_trees, n_rows), C-contiguous: how often each row was drawn
    keys: np.ndarray  # int64 (n_trees,): the roots'; children's come from `child_key`
    columns: np.ndarray  # int64 (n_trees, n_tree_columns): features, in any order, repeats allowed
    min_weight: Array  # int64 (n_trees,), at least 1: of a leaf
    min_gain: Array  # float64 (n_trees,), at least 0: a best candidate below it is not taken
    # int64 (n_trees, n_features), for `category_order`; unused without categorical features.
    min_category_weight: Array
    extra: Array | None  # what `summarise` will be given, which a workspace may sum ahead of time


class GrownNodes(NamedTuple):
    """A batch of trees on the host, laid out as in `Nodes`. What does not apply to a node is 0."""

    start: np.ndarray  # int64 (n_trees + 1,)
    feature: np.ndarray  # LEAF at a leaf
    threshold: np.ndarray
    missing_left: np.ndarray
    left: np.ndarray
    n_rows: np.ndarray
    weight: np.ndarray
    gain: np.ndarray
    constant: np.ndarray  # the first target at a pure node above the depth limit; NaN elsewhere
    bitsets: np.ndarray  # int64 (n_nodes, bitset_words): the categories' bins that go left


NODE_DTYPES = {
    "feature": "int32",
    "threshold": "float64",
    "missing_left": "bool",
    "left": "int32",
    "n_rows": "int32",
    "weight": "int64",
    "gain": "float64",
    "constant": "float64",
}


class NodeMedians(NamedTuple):
    """Each is float64 (n_nodes, n_outputs). See `rules.medians`."""

    median: Array  # as `Backend.group_quantiles` has it
    loss: Array  # the mean absolute deviation from it
    saved: Array  # the mean `error_saved`; a root's parent counts as having a median of 0
    radius: Array
    # `fixed_point_scale` times the square root of the radius over the node's widest. An output's
    # gains then grow in proportion to its spread, as its absolute error does.
    scale: Array


class Summary(NamedTuple):
    """Sums over the rows of some nodes, on the host."""

    sums: np.ndarray  # int64 (n_nodes, n_channels); undefined with exponents or medians
    extra: np.ndarray  # int64 (n_nodes,): the sum of the extra amounts; 0 if there are none
    # int64 (n_nodes, n_samples). Sample s is the row of least `arrival(draw(key, s), row, weight)`
    # under the node's key and the row's weight in the tree; of equals, the lowest row.
    samples: np.ndarray

    @classmethod
    def zeros(cls, n_nodes: int, n_channels: int, n_samples: int) -> "Summary":
        shapes = (n_nodes, n_channels), (n_nodes,), (n_nodes, n_samples)
        return cls(*(np.zeros(shape, dtype=np.int64) for shape in shapes))


class ForestWorkspace(Workspace, Protocol):
    """Grows a batch of trees together; the frontier holds a level of each.

    A node is searched unless it is pure or has fewer than `min_rows_split` rows. At positions 0 to
    `n_node_columns - 1` it tries the columns that `column_at` names, and the first wins a tie. If
    none has a candidate whose `allowed_gain` is at least 0, the next position that has one wins.

    A random splitter's candidate, with `first` and `last` the node's extreme bins of values, has
    `low = random_low(...)` and `high = last_bin_below(random_point(...))`. If `first == last`, it
    is the missing values against the rest.

    If one side of the winner holds just the missing values, they go right and the threshold is
    infinity. Otherwise it is `threshold_after` the random point, or, for the best splitter,
    `threshold_between` the nearest bins that have rows on either side.

    In a categorical column, the node first ranks the categories that it has rows of, from 1 up, by
    `category_order`; equals keep their own order. That goes by its leading channel, the first of
    the highest `lead_score`. The ranks then take the place of the bins. The winner has a threshold
    of 0 and a bitset, in which the categories that the node lacks go where the missing values do.
    """

    batch_size: int  # the most trees that `init_root` takes

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        """Start a batch, with its roots as the frontier. A tree may have no rows."""

    def nodes(self) -> GrownNodes:
        """The finished batch."""

    def medians(self) -> NodeMedians:
        """Those of all the finished batch's nodes, on the host, if the plan uses medians."""

    def summarise(self, nodes: np.ndarray, extra: Array | None, n_samples: int) -> Summary:
        """Sum over nodes of the finished batch, given by their ascending int64 indices in it.

        They need not be leaves, but none lies below another. `extra` is an int64 amount for each
        row, bounded like the others. A node without rows has samples of 0.
        """
