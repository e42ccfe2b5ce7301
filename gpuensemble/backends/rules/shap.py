"""Exact TreeSHAP by Gauss-Legendre quadrature (Quadrature-TreeSHAP, arXiv 2605.04497).

On the way to a leaf, let o be 1 if a row passes all the tests on a feature, and let z be the
fraction of the cover that passes them. If each feature is known with probability t, the leaf is
reached with probability prod(f), where f = o t + z (1 - t). The leaf contributes to a feature the
integral over t from 0 to 1 of

    value * prod(f) * g,  with the feature's own  g = (o - z) / f,

and a pair of features the same with both their g. That is a polynomial, so a few points integrate
it exactly, and every factor of the product is positive, so nothing cancels at any depth.

One walk serves all the leaves. Going down an edge multiplies the *reach* by the change in its
feature's f. Coming back, the *total* of value * reach below it, times the change in g, is the
edge's contribution.

The walk is a table rule over a `Walk`. Its course depends on the tree alone, so it
takes many rows at once: what `walk.read` returns is a backend's own form of a number for each row.
Against background rows, it takes the steps of `rules.shap_background` instead of those here.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import (
    Bool,
    Float,
    FloatPointer,
    IntPointer,
)
from gpuensemble.backends.rules.ops import where
from gpuensemble.backends.rules.splits import LEAF, bitset_bin, is_in_bitset, value_goes_left

LANES = 32

# Fields of a node. Nodes stand in preorder, and the edge into a node has that node's number.
COLUMN = 0  # or LEAF
MISSING_LEFT = 1
ROW = 2  # a leaf's row of values; a split's row of bitsets, or -1
PARENT = 3
END = 4  # the first node after its subtree
DEPTH = 5
EARLIER = 6  # the depth of the last edge above that tests the same column as this edge, or 0
NODE_FIELDS = 7

# A row's state on an edge: of this edge's feature, it fails an earlier test, just this one or none.
FAILED, FAILS, PASSES = 0.0, 1.0, 2.0
# Kinds of terms: the factor on the reach, then the change in g, for rows that fail or pass.
FACTORS, GAINS = 0, 2

# Slots of scratch for each depth. The reach at each point follows, then the total at each.
STATE = 0
HEAD_SLOTS = 1


class RowBlock(NamedTuple):
    """The slots of the rows that are walked together."""

    columns: FloatPointer
    scratch: FloatPointer
    contributions: IntPointer


class Walk(NamedTuple):
    """A backend's operations, the steps of the walk, a flat `ShapProblem`, and a batch of trees."""

    # The operations work on vectors with a number for each row of a block. A slot holds one.
    read: Callable[..., Float]  # (array, slot)
    write: Callable[..., None]  # (array, slot, numbers)
    add: Callable[..., None]  # (contributions, slot, numbers): `to_int` of them
    peek: Callable[..., Float]  # (array, slot): the one number that all the rows have there
    fill: Callable[..., Float]  # (block, number)
    any: Callable[..., bool]  # (booleans)
    goes_left: Callable[..., Float]  # (walk, block, split): `one_goes_left`, as 1.0 or 0.0
    start_walk: Callable[..., None]
    enter: Callable[..., bool]
    leave: Callable[..., None]
    start: IntPointer
    output: IntPointer
    nodes: IntPointer
    threshold: FloatPointer
    value: FloatPointer
    sets: IntPointer
    weights: FloatPointer
    scales: FloatPointer
    background: FloatPointer
    n_words: int  # of a bitset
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
    fractions: FloatPointer  # (n_terms,): of the parent's cover
    terms: FloatPointer  # (4, n_points, n_terms): `edge_terms`


def passing_factor(fraction: Float, known: Float, unknown: Float) -> Float:
    """f of a row that passes, at t = `known` and 1 - t = `unknown`."""
    return fraction * unknown + known


def edge_terms(before: Float, after: Float, known: Float, unknown: Float) -> tuple:
    """The four terms of an edge that takes its feature's z from `before` to `after`."""
    inverse_before = 1.0 / passing_factor(before, known, unknown)
    gain_before = (1.0 - before) * inverse_before
    factor = passing_factor(after, known, unknown)
    return (
        after * unknown * inverse_before,
        factor * inverse_before,
        -1.0 / unknown - gain_before,
        (1.0 - after) / factor - gain_before,
    )


def passes_test(
    value: float, threshold: float, missing_left: Bool, sets: IntPointer, set_row: int, n_words: int
) -> Bool:
    """Whether one value goes left. `set_row` is the split's row of the flat bitsets, or -1."""
    if set_row < 0:
        return value_goes_left(value, threshold, missing_left)
    bin_index = bitset_bin(value, n_words)
    return is_in_bitset(sets[set_row * n_words + (bin_index >> 6)], bin_index)


def field(walk: Walk, node: int, name: int) -> int:
    return walk.nodes[node * NODE_FIELDS + name]


def one_goes_left(walk: Walk, split: int, value: float) -> Bool:
    missing_left = field(walk, split, MISSING_LEFT) == 1
    set_row = field(walk, split, ROW)
    return passes_test(value, walk.threshold[split], missing_left, walk.sets, set_row, walk.n_words)


def slots_at(walk: Walk, depth: int) -> int:
    return depth * (HEAD_SLOTS + 2 * walk.n_points)


def term(walk: Walk, kind: int, edge: int, point: int, state: Float, if_failed: Float) -> Float:
    at = (kind * walk.n_points + point) * walk.n_terms + edge - walk.first_node
    if_passes = walk.terms[at + walk.n_points * walk.n_terms]
    if field(walk, edge, EARLIER) == 0:  # as for most edges, so no row has FAILED
        return where(state == PASSES, if_passes, walk.terms[at])
    return where(state == PASSES, if_passes, where(state == FAILS, walk.terms[at], if_failed))


def enter(walk: Walk, block: RowBlock, edge: int, background: int) -> Bool:
    """Go down an edge, and say whether anything below it can matter."""
    split = field(walk, edge, PARENT)
    own = slots_at(walk, field(walk, edge, DEPTH))
    if edge == split + 1:
        state = FAILS + walk.goes_left(walk, block, split)
    else:  # the left sibling's state is still in this depth's slot
        state = FAILS + PASSES - walk.read(block.scratch, own + STATE)
    if field(walk, edge, EARLIER) > 0:
        earlier = walk.read(block.scratch, slots_at(walk, field(walk, edge, EARLIER)) + STATE)
        state = where(earlier == PASSES, state, FAILED)
    walk.write(block.scratch, own + STATE, state)
    if field(walk, edge, COLUMN) != LEAF:
        descend(walk, block, edge)
    return True


def descend(walk: Walk, block: RowBlock, edge: int) -> None:
    own = slots_at(walk, field(walk, edge, DEPTH))
    above = own - slots_at(walk, 1)
    state = walk.read(block.scratch, own + STATE)
    fraction = walk.fill(block, walk.fractions[edge - walk.first_node])
    for point in range(walk.n_points):
        reach = walk.read(block.scratch, above + HEAD_SLOTS + point)
        reach = reach * term(walk, FACTORS, edge, point, state, fraction)
        walk.write(block.scratch, own + HEAD_SLOTS + point, reach)


def leave(walk: Walk, block: RowBlock, edge: int, output: int, is_end: bool, value: float) -> None:
    """Add an edge's contribution, and hand its total up. An end of the walk has `value` instead."""
    split = field(walk, edge, PARENT)
    own = slots_at(walk, field(walk, edge, DEPTH))
    above = own - slots_at(walk, 1)
    state = walk.read(block.scratch, own + STATE)
    fraction = walk.fill(block, walk.fractions[edge - walk.first_node])
    zero = walk.fill(block, 0.0)
    contribution = zero
    for point in range(walk.n_points):
        at_reach = HEAD_SLOTS + point
        at_total = at_reach + walk.n_points
        if is_end:
            reach = walk.read(block.scratch, above + at_reach)
            total = reach * term(walk, FACTORS, edge, point, state, fraction) * value
        else:
            total = walk.read(block.scratch, own + at_total)
        part = total * term(walk, GAINS, edge, point, state, zero)
        contribution = contribution + part
        if walk.pairs:
            # This edge's reach has been used up.
            walk.write(block.scratch, own + at_reach, part)
        if edge != split + 1:
            total = total + walk.read(block.scratch, above + at_total)
        walk.write(block.scratch, above + at_total, total)
    column = field(walk, split, COLUMN)
    if walk.pairs:
        add_interactions(walk, block, edge, output)
        column = column * walk.n_columns + column
    walk.add(block.contributions, column * walk.n_outputs + output, contribution)


def add_interactions(walk: Walk, block: RowBlock, edge: int, output: int) -> None:
    """Add the interactions of an edge's feature with that of each edge above it."""
    parts = slots_at(walk, field(walk, edge, DEPTH)) + HEAD_SLOTS
    zero = walk.fill(block, 0.0)
    upper = field(walk, edge, PARENT)
    column = field(walk, upper, COLUMN)
    for depth in range(field(walk, upper, DEPTH), 0, -1):
        split = field(walk, upper, PARENT)
        other = field(walk, split, COLUMN)
        if other != column:
            state = walk.read(block.scratch, slots_at(walk, depth) + STATE)
            contribution = zero
            for point in range(walk.n_points):
                gain = term(walk, GAINS, upper, point, state, zero)
                contribution = contribution + walk.read(block.scratch, parts + point) * gain
            pair = column * walk.n_columns + other
            walk.add(block.contributions, pair * walk.n_outputs + output, contribution)
        upper = split


def start_walk(walk: Walk, block: RowBlock) -> None:
    """Fill the root's slots. The weights of the quadrature start the reach."""
    walk.write(block.scratch, STATE, walk.fill(block, PASSES))
    for point in range(walk.n_points):
        walk.write(block.scratch, HEAD_SLOTS + point, walk.fill(block, walk.weights[point]))


def walk_tree(walk: Walk, block: RowBlock, item: int) -> None:
    """Add one of `walk.n_items` to the contributions: a tree, an output and a background row."""
    background = item // (walk.n_trees * walk.width)
    channel = item // walk.n_trees - background * walk.width
    tree = walk.first_tree + item - (background * walk.width + channel) * walk.n_trees
    output = walk.output[tree] + channel
    root = walk.start[tree]
    walk.start_walk(walk, block)
    edge = root + 1
    while edge < walk.start[tree + 1]:
        is_open = walk.enter(walk, block, edge, background)
        is_leaf = field(walk, edge, COLUMN) == LEAF
        if is_open and not is_leaf:
            edge += 1
        else:
            value = 0.0
            if is_leaf:
                value = walk.value[field(walk, edge, ROW) * walk.width + channel]
            walk.leave(walk, block, edge, output, True, value * walk.scales[output])
            upper = field(walk, edge, PARENT)
            edge = field(walk, edge, END)
            while upper != root and field(walk, upper, END) == edge:
                walk.leave(walk, block, upper, output, False, 0.0)
                upper = field(walk, upper, PARENT)
