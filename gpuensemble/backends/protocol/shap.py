"""The primitives that explain fitted trees, and the arguments of the walk in `rules.shap`.

Both work on a dense float64 matrix of just the *columns* that the trees test.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules import shap
from gpuensemble.backends.rules import shap_background as against


class PreorderLayout(NamedTuple):
    """Trees in preorder. What is not described here is as in `Nodes`."""

    start: np.ndarray
    output: np.ndarray
    nodes: np.ndarray  # int32 (n_nodes, NODE_FIELDS), as `rules.shap` says
    threshold: np.ndarray
    value: np.ndarray
    sets: np.ndarray
    share: np.ndarray  # each node's share of its parent's cover
    share_before: np.ndarray  # the product of those of the edges above that test the same column
    depth: int
    n_columns: int
    # The points, from 0 to 1 and symmetric, and the weights of a quadrature that is exact for them.
    points: np.ndarray
    weights: np.ndarray


class ShapProblem(NamedTuple):
    preorder: PreorderLayout
    scales: np.ndarray  # (n_outputs,): a credit is a whole number of 1 / scale
    background: np.ndarray  # (n_background, n_columns); without rows, cover decides
    pairs: bool

    @property
    def n_slots(self) -> int:
        """Of the scratch that a walk needs."""
        by_cover = shap.HEAD_SLOTS + 2 * len(self.preorder.points)
        return (self.preorder.depth + 1) * (against.SLOTS if len(self.background) else by_cover)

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

        The result is int64 (n_blocks, n_credits, LANES). Credits go by column, for pairs then by
        a second column, and then by output. Of pairs, the diagonal has the single columns' credits
        and the rest is to be added to its transpose. Those of the rows from `n_rows` on, which only
        fill up the last block, may be anything.
        """

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        """Add, in the trees' order, the value of the leaf after each swap less the row's own.

        With `counts`, int32 (len(trees), n_rows), a tree takes only the rows whose count is 0.
        """


class Lanes(NamedTuple):
    """What a backend does to a number for each row of a block. A slot holds one such."""

    read: Callable[..., Any]  # (array, slot)
    write: Callable[..., Any]  # (array, slot, numbers)
    add: Callable[..., Any]  # (credits, slot, numbers): `to_int` of them
    peek: Callable[..., Any]  # (array, slot): the one number that all the rows have there
    fill: Callable[..., Any]  # (block, number)
    any: Callable[..., Any]  # (booleans)
    goes_left: Callable[..., Any]  # (walk, block, split): `one_goes_left`, as 1.0 or 0.0


class Block(NamedTuple):
    """The slots of the rows that are walked together."""

    columns: Any
    scratch: Any
    contributions: Any


class Walk(NamedTuple):
    """The `Lanes`, the steps of the walk, a flat `ShapProblem`, and a batch of its trees."""

    read: Callable[..., Any]
    write: Callable[..., Any]
    add: Callable[..., Any]
    peek: Callable[..., Any]
    fill: Callable[..., Any]
    any: Callable[..., Any]
    goes_left: Callable[..., Any]
    start_walk: Callable[..., Any]
    enter: Callable[..., Any]
    leave: Callable[..., Any]
    start: Any
    output: Any
    nodes: Any
    threshold: Any
    value: Any
    sets: Any
    weights: Any
    scales: Any
    background: Any
    width: int
    n_points: int
    n_columns: int
    n_outputs: int
    n_background: int
    pairs: bool
    first_tree: int
    n_trees: int
    n_items: int
    first_node: int
    n_terms: int
    shares: Any  # (n_terms,)
    terms: Any  # (4, n_points, n_terms): `edge_terms`


def all_terms(before: Array, shares: Array, points: Array) -> Array:
    """`Walk.terms` by whole arrays."""
    xp = array_namespace(shares)
    terms = shap.edge_terms(before, before * shares, points[:, None], xp.flip(points)[:, None])
    return xp.reshape(xp.stack(terms), (-1,))


def walks(
    problem: ShapProblem,
    lanes: Lanes,
    put: Callable[[np.ndarray], Array],
    most_terms: int,
    make_terms: Callable[[Array, Array, Array], Array] = all_terms,
) -> Iterator[Walk]:
    """The game in batches of at least one tree, with its arrays where `put` takes them."""
    preorder, n_background = problem.preorder, len(problem.background)
    arrays = *preorder[:6], preorder.weights, problem.scales, problem.background
    flat = [put(np.ascontiguousarray(array).ravel()) for array in arrays]
    width, n_points = preorder.value.shape[1], len(preorder.points)
    sizes = width, n_points, preorder.n_columns, len(problem.scales), n_background, problem.pairs
    steps = shap.start_walk, shap.enter, shap.leave
    if n_background:
        steps = against.start_against, against.enter_against, against.leave_against
    points, first = put(preorder.points), 0
    while first < len(preorder.output):
        root = int(preorder.start[first])
        stop = int(np.searchsorted(preorder.start, root + most_terms // n_points, side="right")) - 1
        stop = max(stop, first + 1)
        # No terms are read against a background, but an array needs an address.
        own = slice(root, root + 1 if n_background else preorder.start[stop])
        before, shares = put(preorder.share_before[own]), put(preorder.share[own])
        terms = make_terms(before, shares, points)
        n_items = (stop - first) * width * max(n_background, 1)
        batch = first, stop - first, n_items, root, shares.shape[0], shares, terms
        yield Walk._make((*lanes, *steps, *flat, *sizes, *batch))
        first = stop


def set_rows(nodes: Nodes) -> np.ndarray:
    """Each node's row of `sets`, or -1: int32."""
    by_set = np.isin(nodes.feature, np.flatnonzero(nodes.is_categorical))
    return np.where(by_set, nodes.threshold, -1).astype(np.int32)


def some_trees(nodes: Nodes, trees: range) -> Nodes:
    """Consecutive trees as a table of their own, which shares the values and sets."""
    start = nodes.start[trees.start : trees.stop + 1]
    by_node = (part[start[0] : start[-1]] for part in nodes[2:6])
    output = nodes.output[trees.start : trees.stop]
    return type(nodes)._make((start - start[0], output, *by_node, *nodes[6:]))
