"""Exact TreeSHAP by Gauss-Legendre quadrature (Quadrature-TreeSHAP, arXiv 2605.04497).

On the way to a leaf, let o be 1 if a row passes all the tests on a feature, and let z be the share
of the cover that passes them. If each feature is known with probability t, the leaf is reached with
probability prod(f), where f = o t + z (1 - t). The leaf gives a feature the integral over t from 0
to 1 of

    value * prod(f) * g,  with the feature's own  g = (o - z) / f,

and a pair of features the same with both their g. That is a polynomial, so a few points integrate
it exactly, and every factor of the product is positive, so nothing cancels at any depth.

One walk serves all the leaves. Going down an edge multiplies the *reach* by the change in its
feature's f. Coming back, the *total* of value * reach below it is credited with the change in g.

The walk is a table rule over a `shap_protocol.Walk`. Its course depends on the tree alone, so it
takes many rows at once: what `walk.read` returns is a backend's own form of a number for each row.
Against background rows, it takes the steps of `rules.shap_background` instead of those here.
"""

from typing import Any

from gpuensemble.backends.rules.ops import Number, where
from gpuensemble.backends.rules.splits import (
    BITSET_WORDS,
    LEAF,
    category_bin,
    is_in_bitset,
    value_goes_left,
)

LANES = 32

# Fields of a node. Nodes stand in preorder, and the edge into a node has that node's number.
COLUMN = 0  # or LEAF
MISSING_LEFT = 1
ROW = 2  # a leaf's row of values; a split's row of sets, or -1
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


def passing_factor(share: Number, known: Number, unknown: Number) -> Number:
    """f of a row that passes, at t = `known` and 1 - t = `unknown`."""
    return share * unknown + known


def edge_terms(before: Number, after: Number, known: Number, unknown: Number) -> Any:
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


def passes_test(value: float, threshold: float, missing_left: Any, sets: Any, set_row: int) -> Any:
    """Whether one value goes left. `sets` is flat, and `set_row` negative for a threshold."""
    if set_row < 0:
        return value_goes_left(value, threshold, missing_left)
    code = category_bin(value)
    return is_in_bitset(sets[set_row * BITSET_WORDS + (code >> 6)], code)


def field(walk: Any, node: int, name: int) -> int:
    return walk.nodes[node * NODE_FIELDS + name]


def one_goes_left(walk: Any, split: int, value: float) -> Any:
    missing_left = field(walk, split, MISSING_LEFT) == 1
    set_row = field(walk, split, ROW)
    return passes_test(value, walk.threshold[split], missing_left, walk.sets, set_row)


def slots_at(walk: Any, depth: int) -> int:
    return depth * (HEAD_SLOTS + 2 * walk.n_points)


def next_state(earlier: Number, follows: Number) -> Number:
    failed = earlier * 0.0
    return where(earlier == PASSES, where(follows, earlier, FAILS), failed)


def term(walk: Any, kind: int, edge: int, point: int, state: Number, if_failed: Number) -> Number:
    at = (kind * walk.n_points + point) * walk.n_terms + edge - walk.first_node
    if_passes = walk.terms[at + walk.n_points * walk.n_terms]
    if field(walk, edge, EARLIER) == 0:  # as for most edges, so no row has FAILED
        return where(state == PASSES, if_passes, walk.terms[at])
    return where(state == PASSES, if_passes, where(state == FAILS, walk.terms[at], if_failed))


def enter(walk: Any, block: Any, edge: int, background: int) -> Any:
    """Go down an edge, and say whether anything below it can matter."""
    split = field(walk, edge, PARENT)
    own = slots_at(walk, field(walk, edge, DEPTH))
    earlier = slots_at(walk, field(walk, edge, EARLIER))
    follows = walk.goes_left(walk, block, split) == (1.0 if edge == split + 1 else 0.0)
    state = next_state(walk.read(block.scratch, earlier + STATE), follows)
    walk.write(block.scratch, own + STATE, state)
    if field(walk, edge, COLUMN) != LEAF:
        descend(walk, block, edge)
    return True


def descend(walk: Any, block: Any, edge: int) -> None:
    own = slots_at(walk, field(walk, edge, DEPTH))
    above = own - slots_at(walk, 1)
    state = walk.read(block.scratch, own + STATE)
    share = walk.fill(block, walk.shares[edge - walk.first_node])
    for point in range(walk.n_points):
        reach = walk.read(block.scratch, above + HEAD_SLOTS + point)
        reach = reach * term(walk, FACTORS, edge, point, state, share)
        walk.write(block.scratch, own + HEAD_SLOTS + point, reach)


def leave(walk: Any, block: Any, edge: int, output: int, is_end: Any, value: float) -> None:
    """Credit an edge's feature, and hand its total up. An end of the walk has `value` instead."""
    split = field(walk, edge, PARENT)
    own = slots_at(walk, field(walk, edge, DEPTH))
    above = own - slots_at(walk, 1)
    state = walk.read(block.scratch, own + STATE)
    share = walk.fill(block, walk.shares[edge - walk.first_node])
    zero = walk.fill(block, 0.0)
    credit = zero
    for point in range(walk.n_points):
        at_reach = HEAD_SLOTS + point
        at_total = at_reach + walk.n_points
        if is_end:
            reach = walk.read(block.scratch, above + at_reach)
            total = reach * term(walk, FACTORS, edge, point, state, share) * value
        else:
            total = walk.read(block.scratch, own + at_total)
        part = total * term(walk, GAINS, edge, point, state, zero)
        credit = credit + part
        if walk.pairs:
            # This edge's reach has been used up.
            walk.write(block.scratch, own + at_reach, part)
        if edge != split + 1:
            total = total + walk.read(block.scratch, above + at_total)
        walk.write(block.scratch, above + at_total, total)
    column = field(walk, split, COLUMN)
    if walk.pairs:
        credit_pairs(walk, block, edge, output)
        column = column * walk.n_columns + column
    walk.add(block.contributions, column * walk.n_outputs + output, credit)


def credit_pairs(walk: Any, block: Any, edge: int, output: int) -> None:
    """Credit an edge's feature together with that of each edge above it."""
    parts = slots_at(walk, field(walk, edge, DEPTH)) + HEAD_SLOTS
    zero = walk.fill(block, 0.0)
    upper = field(walk, edge, PARENT)
    column = field(walk, upper, COLUMN)
    for depth in range(field(walk, upper, DEPTH), 0, -1):
        split = field(walk, upper, PARENT)
        other = field(walk, split, COLUMN)
        if other != column:
            state = walk.read(block.scratch, slots_at(walk, depth) + STATE)
            credit = zero
            for point in range(walk.n_points):
                gain = term(walk, GAINS, upper, point, state, zero)
                credit = credit + walk.read(block.scratch, parts + point) * gain
            pair = column * walk.n_columns + other
            walk.add(block.contributions, pair * walk.n_outputs + output, credit)
        upper = split


def start_walk(walk: Any, block: Any) -> None:
    """Fill the root's slots. The weights of the quadrature start the reach."""
    walk.write(block.scratch, STATE, walk.fill(block, PASSES))
    for point in range(walk.n_points):
        walk.write(block.scratch, HEAD_SLOTS + point, walk.fill(block, walk.weights[point]))


def walk_tree(walk: Any, block: Any, item: int) -> None:
    """Add one of `walk.n_items` to the credits: a tree, one of its outputs and a background row."""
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
