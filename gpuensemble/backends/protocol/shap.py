"""The primitives that explain fitted trees, and the arguments of the walk in `rules.shap`.

Both work on a dense float64 matrix of just the *columns* that the trees test.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from array_api_compat import array_namespace

from gpuensemble.aliases import (
    Array,
)
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules import shap, shap_background
from gpuensemble.backends.rules.shap import Walk


class PreorderLayout(NamedTuple):
    """Trees in preorder. What is not described here is as in `Nodes`."""

    start: np.ndarray
    output: np.ndarray
    nodes: np.ndarray  # int32 (n_nodes, NODE_FIELDS), as `rules.shap` says
    threshold: np.ndarray
    value: np.ndarray
    sets: np.ndarray
    fraction: np.ndarray  # each node's fraction of its parent's cover
    fraction_before: np.ndarray  # the product of those of the edges above that test the same column
    depth: int
    n_columns: int
    # The points, from 0 to 1 and symmetric, and the weights of a quadrature that is exact for them.
    points: np.ndarray
    weights: np.ndarray


class ShapProblem(NamedTuple):
    preorder: PreorderLayout
    scales: np.ndarray  # (n_outputs,): a contribution is a whole number of 1 / scale
    background: np.ndarray  # (n_background, n_columns); without rows, cover decides
    pairs: bool

    @property
    def n_slots(self) -> int:
        """Of the scratch that a walk needs."""
        by_cover = shap.HEAD_SLOTS + 2 * len(self.preorder.points)
        per_depth = shap_background.SLOTS if len(self.background) else by_cover
        return (self.preorder.depth + 1) * per_depth

    @property
    def n_contributions(self) -> int:
        return self.preorder.n_columns ** (1 + self.pairs) * len(self.scales)


class Swaps(NamedTuple):
    """Rows that take the value of one column at a time from other rows."""

    X: Array  # (n_rows, n_columns), C-contiguous
    donors: Array  # int64 (n_repeats, n_rows)
    changes: Array  # float64 (n_repeats, n_columns, n_outputs, n_rows), C-contiguous


class Explainer(Protocol):
    def contributions(self, problem: ShapProblem, blocks: Array, n_rows: int) -> Array:
        """The sums of `walk_tree` over all items, for rows in blocks (n_blocks, n_columns, LANES).

        The result is int64 (n_blocks, n_contributions, LANES), ordered by column, for pairs then by
        a second column, and then by output. Of pairs, the diagonal has the single columns' values
        and the rest is to be added to its transpose. Rows from `n_rows` on may get anything.
        """

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        """Add, in the trees' order, the value of the leaf after each swap less the row's own.

        With `counts`, int32 (len(trees), n_rows), a tree takes only the rows whose count is 0.
        """


def all_terms(before: Array, fractions: Array, points: Array) -> Array:
    """`Walk.terms` by whole arrays."""
    xp = array_namespace(fractions)
    terms = shap.edge_terms(before, before * fractions, points[:, None], xp.flip(points)[:, None])
    return xp.reshape(xp.stack(terms), (-1,))


def walks(
    problem: ShapProblem,
    lane_ops: tuple[Callable, ...],
    put: Callable[[np.ndarray], Array],
    max_terms: int,
    make_terms: Callable[[Array, Array, Array], Array] = all_terms,
) -> Iterator[Walk]:
    """Yield the walk of each batch of trees, with its arrays where `put` copies them."""
    preorder, n_background = problem.preorder, len(problem.background)
    arrays = *preorder[:6], preorder.weights, problem.scales, problem.background
    flat = [put(np.ascontiguousarray(array).ravel()) for array in arrays]
    width, n_points = preorder.value.shape[1], len(preorder.points)
    sizes = width, n_points, preorder.n_columns, len(problem.scales), n_background, problem.pairs
    rules = shap_background if n_background else shap
    steps = rules.start_walk, rules.enter, rules.leave
    points, first = put(preorder.points), 0
    while first < len(preorder.output):
        root = int(preorder.start[first])
        stop = int(np.searchsorted(preorder.start, root + max_terms // n_points, side="right")) - 1
        stop = max(stop, first + 1)
        # No terms are read against a background, but an array needs an address.
        own = slice(root, root + 1 if n_background else preorder.start[stop])
        before, fractions = put(preorder.fraction_before[own]), put(preorder.fraction[own])
        terms = make_terms(before, fractions, points)
        n_items = (stop - first) * width * max(n_background, 1)
        batch = first, stop - first, n_items, root, fractions.shape[0], fractions, terms
        yield Walk._make((*lane_ops, *steps, *flat, preorder.sets.shape[1], *sizes, *batch))
        first = stop
