"""The primitives that grow boosted trees, and their arguments."""

from typing import NamedTuple, Protocol

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.workspace import Workspace
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.losses import LossRules


class Objective(NamedTuple):
    """What the gradients are taken of. All arrays are C-contiguous.

    A row's statistics are `to_statistic(gradient, weight * gradient_factor)` and
    `to_statistic(hessian, weight * hessian_factor)`, and its loss is `fixed_loss(value, weight)`
    with `loss_factor` as the value's factor. With `repeats`, the weight is 1, and the row counts
    that many times among the magnitudes and in every sum of what was rounded.

    The contents of `scores`, `target` and `parameters` may change between rounds.
    """

    loss: LossRules
    scores: Array  # what the loss is applied to: the raw scores themselves, except in ArrayLoss
    target: Array  # (1 or n_outputs, n_rows): float64, or float32 for class indices
    parameters: Array  # (n_outputs,), float64
    weights: Array | None  # (n_rows,), float64
    repeats: Array | None  # (n_rows,), int64, summing to at most 2**31; never with `weights`
    gradient_factor: float
    hessian_factor: float
    loss_factor: float
    extra_bits: int  # for `choose_unit`


class TreeParameters(NamedTuple):
    """What holds for every tree of a fit."""

    penalties: np.ndarray  # float64, for `write_penalties`
    feature_metadata: np.ndarray  # int64 (n_columns, GROUPS + n_words), as `rules.record` says
    max_depth: int  # at least 1, at most n_rows; for shards, less than `max_leaves` if that is set
    max_leaves: int  # at least 2 for best-first growth; 0 otherwise
    # For `with_enough_rows`, which applies only if `count_bits` is not 0. Those bits are spare in
    # the Hessians' `choose_unit`, and `write_penalties` gets their `counting_unit`.
    min_rows: int
    count_bits: int
    row_threshold: int  # for `is_sampled`; DRAW_RANGE takes all rows
    n_tree_columns: int  # the length of every `Sample.columns`
    n_tree_features: int  # the length of every `Sample.features`
    # A node's `cutoff` for `may_try` has this rank among `draw(node key, f)` of those features.
    n_node_features: int


class Sample(NamedTuple):
    """The random choices of one tree."""

    row_key: int
    root_key: int
    features: np.ndarray  # int64, ascending
    columns: np.ndarray  # int64, ascending: those of the features, the last repeated to fill up


class GrownTree(NamedTuple):
    """A tree as `rules.record` has it, its nodes level by level and left to right."""

    nodes: np.ndarray  # (n_nodes, NODE_FIELDS), int64
    gains: np.ndarray  # (n_nodes,): GAIN
    values: np.ndarray  # (n_nodes,): what each node adds to the raw score if it is a leaf
    terms: np.ndarray  # (TERM_FIELDS,), float64

    @property
    def weights(self) -> np.ndarray:
        """Each node's sum of Hessians, of at least one unit."""
        return np.maximum(self.nodes[:, record.HESSIAN], 1) * self.terms[record.HESSIAN_UNIT]


class BoostingWorkspace(Workspace, Protocol):
    """Grows one tree at a time on the gradients of an objective at given raw scores.

    Candidates are scored by `split_score` or `monotone_gain`, in the columns that a node `may_try`,
    which count in the order of their numbers.

    A categorical column is tried only if its `category_evidence` has a positive sum. Its bins of
    values are ranked from 1 by `category_key`, equals in their own order, and empty ones join the
    missing bin. It is then searched and recorded like any other, followed by `write_bitset`.

    `split` calls `write_gain` on each frontier node, then `choose_best_first` if leaves are
    limited, then `write_split` and `constrain_children` on those that have a gain.
    """

    def take_gradients(self) -> None:
        """Compute the statistics of every output, and log the loss, as the scores now stand."""

    def init_root(self, output: int, sample: Sample) -> None:
        """Start a tree, at most once per output and round, with its root as the frontier.

        The units come from the magnitudes of all rows; the root holds the sampled ones.
        """

    def finish_tree(self) -> None:
        """If leaves are limited, `undo_unchosen`. Each node's value is its step times STEP."""

    def current_tree(self) -> GrownTree:
        """The finished tree."""

    def leaves(self) -> Array:
        """Each row's leaf in the finished tree, or -1 outside the sample: int32 (n_rows,).

        The array may be reused for the next tree.
        """

    def keep_tree(self, values: Array | None) -> None:
        """Store the finished tree, with other values if given, and add it to its raw scores.

        That includes the rows outside the sample, and the validation rows. `values` may have the
        spare entries of `Backend.node_weights`.
        """

    def trees(self) -> list[GrownTree]:
        """The trees kept so far."""

    def losses(self) -> list[int]:
        """For each `take_gradients` so far, the sum of `fixed_loss` over all rows and outputs."""
