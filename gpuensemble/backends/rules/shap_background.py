"""The steps of `rules.shap`'s walk against a background row, which has a closed form.

Each feature of a path is passed by both rows, by just one of them, or by neither, and then no mix
of the two gets there. If a features need the row's own value and b the background's, the *reach* is
a! b! / (a + b)!. A leaf gives each of the a features value * reach / a, and takes value * reach / b
from each of the b. Every path below an edge shares what that edge newly needs, so the edge
contributes the *total* of those amounts.
"""

from gpuensemble.aliases import (
    Bool,
    Float,
)
from gpuensemble.backends.rules.ops import where
from gpuensemble.backends.rules.shap import (
    COLUMN,
    DEPTH,
    EARLIER,
    PARENT,
    RowBlock,
    Walk,
    field,
    one_goes_left,
)

# Slots of scratch for each depth. The first two are 1.0 if all tests so far on the edge's feature
# are passed, and else 0.0.
ROW_PASSES = 0
BACKGROUND_PASSES = 1
NEED = 2  # 1.0 if the edge makes its feature need the row's value, -1.0 the background's
N_OWN = 3
N_OTHER = 4
REACH = 5
# Totals: for a feature of either kind, and for a pair with two, one or none of the row's own.
OWN, OTHER, TWO_OWN, ONE_OWN, NO_OWN = 6, 7, 8, 9, 10
SLOTS = 11


def at_least_one(count: Float) -> Float:
    return where(count > 1.0, count, 1.0)


def start_walk(walk: Walk, block: RowBlock) -> None:
    for slot in range(REACH + 1):
        is_one = (slot <= BACKGROUND_PASSES) | (slot == REACH)
        walk.write(block.scratch, slot, walk.fill(block, 1.0 if is_one else 0.0))


def enter(walk: Walk, block: RowBlock, edge: int, background: int) -> Bool:
    """Go down an edge, and say whether any mix of the rows gets there."""
    split = field(walk, edge, PARENT)
    own = field(walk, edge, DEPTH) * SLOTS
    above = own - SLOTS
    earlier = field(walk, edge, EARLIER) * SLOTS
    side = 1.0 if edge == split + 1 else 0.0
    row_before = walk.read(block.scratch, earlier + ROW_PASSES)
    row_now = where(walk.goes_left(walk, block, split) == side, row_before, 0.0)
    value = walk.background[background * walk.n_columns + field(walk, split, COLUMN)]
    other_before = walk.peek(block.scratch, earlier + BACKGROUND_PASSES)
    other_now = other_before if one_goes_left(walk, split, value) == (edge == split + 1) else 0.0
    needs_own = row_now * (other_before - other_now)
    needs_other = (row_before - row_now) * other_now
    n_own = walk.read(block.scratch, above + N_OWN) + needs_own
    n_other = walk.read(block.scratch, above + N_OTHER) + needs_other
    need = needs_own - needs_other
    fraction = where(need > 0.0, n_own, n_other) / at_least_one(n_own + n_other)
    reach = where(row_now + other_now > 0.0, walk.read(block.scratch, above + REACH), 0.0)
    reach = where(need == 0.0, reach, reach * fraction)
    walk.write(block.scratch, own + ROW_PASSES, row_now)
    walk.write(block.scratch, own + BACKGROUND_PASSES, walk.fill(block, other_now))
    walk.write(block.scratch, own + NEED, need)
    walk.write(block.scratch, own + N_OWN, n_own)
    walk.write(block.scratch, own + N_OTHER, n_other)
    walk.write(block.scratch, own + REACH, reach)
    return walk.any(reach > 0.0)


def write_totals(walk: Walk, block: RowBlock, own: int, value: float) -> None:
    """Those of an end of the walk. A total that no feature of the path can claim means nothing."""
    n_own = walk.read(block.scratch, own + N_OWN)
    n_other = walk.read(block.scratch, own + N_OTHER)
    a = at_least_one(n_own)
    b = at_least_one(n_other)
    part = walk.read(block.scratch, own + REACH) * value / (a * b)
    walk.write(block.scratch, own + OWN, part * b)
    walk.write(block.scratch, own + OTHER, part * a)
    if walk.pairs:
        mixed = part * (n_own + n_other)
        walk.write(block.scratch, own + TWO_OWN, mixed * b / at_least_one(a - 1.0))
        walk.write(block.scratch, own + ONE_OWN, mixed)
        walk.write(block.scratch, own + NO_OWN, mixed * a / at_least_one(b - 1.0))


def hand_up(walk: Walk, block: RowBlock, slot: int, is_first: bool) -> Float:
    """Add a total to its parent's, and return it."""
    total = walk.read(block.scratch, slot)
    so_far = total
    if not is_first:
        so_far = total + walk.read(block.scratch, slot - SLOTS)
    walk.write(block.scratch, slot - SLOTS, so_far)
    return total


def leave(walk: Walk, block: RowBlock, edge: int, output: int, is_end: bool, value: float) -> None:
    """Add an edge's contribution, and hand its totals up. The walk's end has `value` instead."""
    split = field(walk, edge, PARENT)
    own = field(walk, edge, DEPTH) * SLOTS
    if is_end:
        write_totals(walk, block, own, value)
    need = walk.read(block.scratch, own + NEED)
    for_own = hand_up(walk, block, own + OWN, edge == split + 1)
    for_other = hand_up(walk, block, own + OTHER, edge == split + 1)
    column = field(walk, split, COLUMN)
    if walk.pairs:
        add_interactions(walk, block, edge, output)
        column = column * walk.n_columns + column
    contribution = where(need > 0.0, for_own, for_other) * need
    walk.add(block.contributions, column * walk.n_outputs + output, contribution)


def add_interactions(walk: Walk, block: RowBlock, edge: int, output: int) -> None:
    """Add the interactions of an edge's feature with that of each edge above it."""
    upper = field(walk, edge, PARENT)
    own = field(walk, edge, DEPTH) * SLOTS
    column = field(walk, upper, COLUMN)
    need = walk.read(block.scratch, own + NEED)
    two_own = hand_up(walk, block, own + TWO_OWN, edge == upper + 1)
    one_own = hand_up(walk, block, own + ONE_OWN, edge == upper + 1)
    no_own = hand_up(walk, block, own + NO_OWN, edge == upper + 1)
    alike = where(need > 0.0, two_own, no_own)
    for depth in range(field(walk, upper, DEPTH), 0, -1):
        upper = field(walk, upper, PARENT)
        sign = need * walk.read(block.scratch, depth * SLOTS + NEED)
        pair = column * walk.n_columns + field(walk, upper, COLUMN)
        contribution = where(sign > 0.0, alike, one_own) * sign
        walk.add(block.contributions, pair * walk.n_outputs + output, contribution)
