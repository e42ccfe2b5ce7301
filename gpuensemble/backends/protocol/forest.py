"""The primitives for trees that are grown by impurity, many at a time.

They differ from boosting's in what pays: each node tries a few columns of its own, so nothing can
be subtracted from a parent, and most nodes hold a handful of rows.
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
    """`Cuts`, and the edge at each: feature f has the entries from start[f] to start[f + 1].

    Codes fit a byte if no feature has LAST_BIN cuts or more.
    """

    below: np.ndarray
    above: np.ndarray
    edges: np.ndarray
    start: np.ndarray
    exact_thresholds: bool  # for `threshold_after`; if not, every threshold is an edge or infinity

    def as_edges(self) -> Edges:
        return Edges(self.edges, self.start, np.arange(len(self.start) - 1))

    def zero_codes(self) -> np.ndarray:
        """Each feature's bin of 0.0, as int64."""
        n_negative = np.cumulative_sum(self.edges < 0.0, dtype=np.int64, include_initial=True)
        return 1 + np.diff(n_negative[self.start])


class BootstrapSampler(NamedTuple):
    """Rows to draw with replacement. Each holds a run of consecutive tickets.

    The draws are numbered from 0, through the strata in order. Draw j of a stratum takes ticket
    `begin + ticket(key, j, end - begin)`.
    """

    n_rows: int
    order: Array | None  # int64: the rows in the order of their tickets; None if that is theirs
    ends: Array | None  # int64: where each run of tickets ends, in that order; None for one a row
    # int64 (n_strata, 3): begin, end, and the number of draws. The end of an only stratum may be
    # LAST_END, so that the host need not wait for the last of `ends`.
    strata: np.ndarray

    def with_known_end(self) -> "BootstrapSampler":
        """The urn without LAST_END."""
        if self.ends is None or self.strata[0, 1] != LAST_END:
            return self
        return self._replace(strata=np.array([[0, int(self.ends[-1]), self.strata[0, 2]]]))


class ForestPlan(NamedTuple):
    """What holds for every tree of a workspace."""

    criterion: Criterion
    is_random: bool  # one random candidate a column, rather than all of them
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

    @property
    def bitset_words(self) -> int:
        return BITSET_WORDS if self.is_categorical.any() else 0


class RowStatistics(NamedTuple):
    """What a row adds to its node, once for each time it was drawn. All are C-contiguous.

    Over any tree, the weights and the absolute amounts of a channel each sum to less than 2**62.

    No one unit serves targets of very different sizes. Each row then has its own, by `exponents`.
    A node's exponent is the largest of its rows'. It sums their amounts `in_node_unit`, and its
    best gain is taken `in_common_unit` before it is held to `min_gain` and recorded.
    """

    weights: Array  # int64 (n_rows,), positive
    channels: Array  # int32 (n_rows, n_outputs): no two outputs share a channel
    amounts: Array  # int64 (n_rows, n_outputs): what is added to that channel
    target: Array  # float64 (n_rows, n_outputs): a node is *pure* if its rows agree on all of it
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
    feature: np.ndarray  # int32, LEAF at a leaf
    threshold: np.ndarray  # float64
    missing_left: np.ndarray  # bool
    left: np.ndarray  # int32
    n_rows: np.ndarray  # int32
    weight: np.ndarray  # int64
    gain: np.ndarray  # float64
    # float64: the first output's target at a pure node above the depth limit; NaN elsewhere.
    constant: np.ndarray
    sets: np.ndarray  # int64 (n_nodes, set_words): the bins that go left at a categorical split


class Summary(NamedTuple):
    """Sums over the rows of some nodes, on the host."""

    sums: np.ndarray  # int64 (n_nodes, n_channels); undefined if the rows have exponents
    extra: np.ndarray  # int64 (n_nodes,): the sum of the extra amounts; 0 if there are none
    # int64 (n_nodes, n_samples). Sample s is the row of least `arrival(draw(key, s), row, weight)`
    # under the node's key and the row's weight in the tree; of equals, the lowest row.
    samples: np.ndarray


class ForestWorkspace(Workspace, Protocol):
    """Grows a batch of trees together; the frontier holds a level of each.

    A node is searched unless it is pure or has fewer than `min_rows_split` rows. At positions 0 to
    `n_node_columns - 1` it tries the columns `column_at` names, and the first in that order wins a
    tie. If none has a candidate whose `allowed_gain` is at least 0, the next position that has one
    is taken alone.

    A random splitter's candidate, with `first` and `last` the node's extreme bins of values, has
    `low = random_low(...)` and `high = last_bin_below(point_between(random_share(...)))`. If
    `first == last`, it is the missing values against the rest.

    The winner is recorded like this. If one side holds just the missing values, they go right and
    the threshold is infinity. Otherwise it is `threshold_after` the random point, or, for the best
    splitter, `threshold_between` the nearest bins that have rows on either side. If the node has no
    missing values in the column, they will go left unless the right child is heavier.

    In a categorical column, the node first ranks the levels that it has rows of, from 1 up, by
    `category_order`; equals keep their own order. That goes by its *leading* channel, the
    first of the highest `lead_score`. The ranks then take the place of the bins. The winner is
    recorded with a threshold of 0 and a set, in which the levels that the node lacks go where the
    missing values do.
    """

    batch_size: int  # the most trees that `init_root` takes

    def init_root(self, rows: RowStatistics, trees: TreeBatch) -> None:
        """Start a batch, with its roots as the frontier. A tree may have no rows."""

    def nodes(self) -> GrownNodes:
        """The finished batch."""

    def summarise(self, nodes: np.ndarray, extra: Array | None, n_samples: int) -> Summary:
        """Sum over nodes of the finished batch, given by their ascending int64 places in it.

        They need not be leaves, but none lies below another. `extra` is an int64 amount for each
        row, bounded like the others. A node without rows has samples of 0.
        """
