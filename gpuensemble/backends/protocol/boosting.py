"""The primitives that grow boosted trees, and their arguments."""

from typing import NamedTuple, Protocol

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.workspace import Workspace
from gpuensemble.backends.rules.losses import LossRules
from gpuensemble.backends.rules.record import HESSIAN, NODE_FIELDS
from gpuensemble.backends.rules.record import TreeParameters as TreeParameters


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


class Sample(NamedTuple):
    """The random choices of one tree."""

    row_key: int
    root_key: int
    features: np.ndarray  # int64, ascending
    columns: np.ndarray  # int64, ascending: those of the features, the last repeated to fill up


class GrownTree(NamedTuple):
    """A finished tree, with its nodes level by level and left to right."""

    nodes: np.ndarray  # int64 (n_nodes, NODE_FIELDS): the first fields of each `Node`
    gains: np.ndarray  # (n_nodes,)
    values: np.ndarray  # (n_nodes,): what each node adds to the raw score if it is a leaf
    gradient_unit: float  # what 1 stands for in the nodes' sums
    hessian_unit: float

    @classmethod
    def of(cls, nodes: np.ndarray, values: np.ndarray, *units: float) -> "GrownTree":
        """A copy of the nodes of dtype `Node.dtype`, and of their values."""
        table = nodes.view(np.int64).reshape(len(nodes), -1)[:, :NODE_FIELDS]
        return cls(table.copy(), nodes["gain"].copy(), values.copy(), *units)

    @property
    def weights(self) -> np.ndarray:
        """Each node's sum of Hessians, of at least one unit."""
        return np.maximum(self.nodes[:, HESSIAN], 1) * self.hessian_unit


class BoostingWorkspace(Workspace, Protocol):
    """Grows one tree at a time on the gradients of an objective at given raw scores.

    Candidates are scored by `split_score` or `monotone_gain`, in the columns that a node `may_try`,
    which count in the order of their numbers.

    A categorical column is tried only if its `category_evidence` has a positive sum. Its bins of
    values are ranked from 1 by `category_key`, equals in their own order, and empty ones join the
    missing bin. It is then searched like any other.

    `split` calls `write_gain` on each frontier node, then `choose_best_first` if leaves are
    limited, then `split_node` on those that have a gain.
    """

    def take_gradients(self) -> None:
        """Compute the statistics of every output, and log the loss, as the scores now stand."""

    def init_root(self, output: int, sample: Sample) -> None:
        """Start a tree, at most once per output and round, with its root as the frontier.

        The units come from the magnitudes of all rows; the root holds the sampled ones.
        """

    def finish_tree(self) -> None:
        """If leaves are limited, `undo_unchosen`. Each node's value is its step, scaled."""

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
