"""Moving rows down a tree: to the children of a level, or to their leaves."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.binning.encode import ColumnBins
from gpuensemble.backends.cuda.binning.sparse import sparse_bin
from gpuensemble.backends.cuda.boosting import state
from gpuensemble.backends.cuda.boosting.gradients import number_of
from gpuensemble.backends.cuda.boosting.state import RowBuffers, Tree
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    atomic_add,
    ballot,
    computed,
    count_bits,
    int32,
    kernel,
    register_array,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import (
    CHUNK_ROWS,
    ROWS_PER_LANE,
    WARP_BITS,
    first_above,
    grid_index,
    grid_size,
    lane_index,
    reserve_rows,
    warp_count,
    warp_index,
    warp_prefix,
)
from gpuensemble.backends.protocol.backend import BinnedMatrix
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.record import BY_BITSET, Node
from gpuensemble.backends.rules.sampling import is_sampled
from gpuensemble.backends.rules.splits import LAST_BIN, goes_left

# A lane fetches this many of its rows at a time. All at once would take too many registers.
BATCH_ROWS = 8
# A node's test in one int64, negative at a leaf. From the top: column, left child, high, low.
# No range ends at bin 0, so that `high` stands for a bitset.
HIGH_SHIFT = 1
LEFT_SHIFT = 9
COLUMN_SHIFT = 40
LEFT_MASK = (1 << (COLUMN_SHIFT - LEFT_SHIFT)) - 1
MAX_COLUMNS = 1 << (63 - COLUMN_SHIFT)


class Chunk(NamedTuple):
    """A lane's rows are those at every 32nd place from `first`, up to `last`. All are int32."""

    first: int
    last: int


def place_of(chunk: Chunk, k: int) -> int:
    """Lanes past the end read the last row again: with no branch, all the loads overlap."""
    return min(int32(chunk.first + k * WARP), chunk.last)


def norm_of(digits: int) -> int:
    gradient = int32(digits)
    return max(max(gradient, -gradient), int32(digits >> 32))


def add_over_warp(total: Pointer, value: int) -> None:
    in_warp = warp_prefix(to_int(value)).total
    if lane_index() == 0:
        atomic_add(total, 0, in_warp)


def find_lefts(
    order: Pointer, chunk: Chunk, column: Pointer, node: Node, has_categories: bool
) -> int:
    """A bit for each of the lane's rows that the node sends left."""
    bins = register_array(np.int32, ROWS_PER_LANE)
    for k in unrolled(ROWS_PER_LANE):
        bins[k] = column[order[place_of(chunk, k)]]
    lefts = int32(0)
    if has_categories and node.high == BY_BITSET:
        for k in unrolled(ROWS_PER_LANE):
            lefts |= int32(state.sends_left(node, bins[k], True) << k)
    else:
        for k in unrolled(ROWS_PER_LANE):
            lefts |= int32(state.sends_left(node, bins[k], False) << k)
    return lefts


def move_rows(
    tree: Tree, rows: RowBuffers, level: int, chunk: Chunk, left: int, lefts: int, rights: int
) -> None:
    """`lefts` and `rights` have a bit for each of the lane's rows that goes to that child."""
    own_rows = register_array(np.int32, BATCH_ROWS)
    digits = register_array(np.int64, BATCH_ROWS)
    source = computed(state.row_order(rows, level - 1))
    target = computed(state.row_order(rows, level))
    old_digits = computed(state.ordered_digits(rows, level - 1))
    new_digits = computed(state.ordered_digits(rows, level))
    moves_digits = state.digits_move(tree, rows)
    lower_lanes = int32((1 << lane_index()) - 1)
    left_place = reserve_rows(lefts, tree.end + left, 1)
    right_place = reserve_rows(rights, tree.begin + left + 1, -1)
    # A lane's part of a norm fits an int32.
    left_norm = int32(0)
    right_norm = int32(0)
    batch = int32(0)
    while ballot((lefts | rights) >> batch != 0) != 0:
        for k in unrolled(BATCH_ROWS):
            place = place_of(chunk, batch + k)
            own_rows[k] = source[place]
            digits[k] = 0
            if moves_digits:
                # The root's digits lie by row.
                digits[k] = old_digits[int32(own_rows[k]) if level == 1 else place]
        for k in unrolled(BATCH_ROWS):
            is_left = (lefts >> (batch + k)) & 1 != 0
            is_right = (rights >> (batch + k)) & 1 != 0
            left_lanes = int32(ballot(is_left))
            right_lanes = int32(ballot(is_right))
            before = count_bits((left_lanes if is_left else right_lanes) & lower_lanes)
            place = int32((left_place if is_left else right_place) + before)
            left_place += count_bits(left_lanes)
            right_place += count_bits(right_lanes)
            if is_left or is_right:
                target[place] = own_rows[k]
                if moves_digits:
                    new_digits[place] = digits[k]
                    left_norm += norm_of(digits[k]) if is_left else int32(0)
                    right_norm += norm_of(digits[k]) if is_right else int32(0)
        batch += BATCH_ROWS
    if moves_digits:
        add_over_warp(tree.norms + left, left_norm)
        add_over_warp(tree.norms + left + 1, right_norm)


@kernel(threads=256, registers=128)
def partition_rows(
    tree: Tree, rows: RowBuffers, binned: ColumnBins, has_categories: bool, level: int
) -> None:
    """A warp per chunk moves rows to the order of `level`. Exact sums make any order as good."""
    source = computed(state.row_order(rows, level - 1))
    n_pairs = (tree.state.stop - tree.state.first) >> 1
    for index in range(warp_index(), tree.state.n_chunks, warp_count()):
        pair = first_above(tree.first_chunk, 0, n_pairs, index) - 1
        parent = state.parent_of(tree, tree.state.first + 2 * pair)
        node = tree.nodes[parent]
        column = computed(binned.bins + node.feature * binned.n_rows)
        first = tree.begin[parent] + (index - tree.first_chunk[pair]) * CHUNK_ROWS + lane_index()
        chunk = Chunk(int32(first), int32(tree.end[parent] - 1))
        n_present = min(max((chunk.last - first + WARP) >> WARP_BITS, 0), ROWS_PER_LANE)
        present = int32((1 << n_present) - 1)
        lefts = find_lefts(source, chunk, column, node, has_categories)
        move_rows(tree, rows, level, chunk, node.left, present & lefts, present & ~lefts)


class PackedTree(NamedTuple):
    """A tree with one load per step of a walk."""

    tests: Pointer  # int64
    values: Pointer  # float64


def pack_test(node: Node) -> int:
    test = node.feature * (1 << COLUMN_SHIFT) + (node.left << LEFT_SHIFT)
    return test + (max(node.high, 0) << HIGH_SHIFT) + node.low


def bin_of(binned: BinnedMatrix, row: int, column: int) -> int:
    if binned.is_sparse:
        return sparse_bin(binned, row, column)
    return binned.bins[column * binned.n_rows + row]


def leaf_of(packed: PackedTree, nodes: Pointer | None, binned: BinnedMatrix, row: int) -> int:
    """`nodes` are the tree's if it may have bitsets."""
    node = 0
    test = packed.tests[0]
    while test >= 0:
        bin_ = bin_of(binned, row, test >> COLUMN_SHIFT)
        high = (test >> HIGH_SHIFT) & LAST_BIN
        is_left = goes_left(bin_, test & 1, high)
        if nodes is not None:  # noqa: SIM102 - this test is made at compile time
            if high == 0:
                is_left = state.sends_left(nodes[node], bin_, True)
        node = ((test >> LEFT_SHIFT) & LEFT_MASK) + (not is_left)
        test = packed.tests[node]
    return node


@kernel(threads=256)
def add_tree(
    packed: PackedTree, nodes: Pointer | None, binned: BinnedMatrix, raw: Pointer, output: int
) -> None:
    """Walk every row from the root: neighbouring rows share their loads, a leaf's do not."""
    for row in range(grid_index(), binned.n_rows, grid_size()):
        raw[output * binned.n_rows + row] += packed.values[leaf_of(packed, nodes, binned, row)]


@kernel(threads=256)
def note_leaves(
    packed: PackedTree,
    nodes: Pointer | None,
    binned: BinnedMatrix,
    out: Pointer,
    row_numbers: Pointer | None,
    row_threshold: int,
    row_key: int,
) -> None:
    for row in range(grid_index(), binned.n_rows, grid_size()):
        is_in = is_sampled(row_key, number_of(row_numbers, row), row_threshold)
        out[row] = leaf_of(packed, nodes, binned, row) if is_in else -1
