"""The entries of a growing tree: together by node, and within a node in order of column and bin.

A level moves the entries of all left children to the front, and those of all right children behind
them. That keeps both orders, and drops the entries of leaves.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.binning.sparse import SparseBins, sparse_bin
from gpuensemble.backends.cuda.boosting.gradients import Statistics, repeats_of, rounded, units_of
from gpuensemble.backends.cuda.boosting.state import Sums, Tree, plus, sends_left
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    address_of,
    ballot,
    count_bits,
    kernel,
)
from gpuensemble.backends.cuda.runtime.threads import (
    CHUNK_ROWS,
    add_over_block,
    grid_index,
    grid_size,
    lane_index,
    warp_count,
    warp_index,
)
from gpuensemble.backends.rules.sampling import is_sampled
from gpuensemble.backends.rules.splits import LEAF

# An entry's key is one int64. From the top: column, bin, row.
BIN_SHIFT = 31
COLUMN_SHIFT = 39
ROW_MASK = (1 << BIN_SHIFT) - 1
# In place of the node of a row that is outside the sample or in a leaf, and of its entries' side.
NOWHERE = -1


class Entries(NamedTuple):
    keys: Pointer  # int64
    size: Pointer  # int64 (1,)


class RowStates(NamedTuple):
    node: Pointer  # int32 (n_rows,)
    sums: Pointer  # int64 (n_rows, 2): the gradient and the Hessian


class Move(NamedTuple):
    """From one level's entries to the next one's."""

    source: Entries
    target: Entries
    in_tree: Pointer | None  # bool, by column; None if the source has only the tree's columns
    # int64 (1 + 2 * n_chunks,): a zero, then what each chunk sends left, then what each sends right
    counts: Pointer
    places: Pointer  # their cumulative sums
    n_chunks: int


@kernel(threads=256)
def write_entry_keys(binned: SparseBins, keys: Pointer) -> None:
    for entry in range(grid_index(), binned.start[binned.n_rows], grid_size()):
        cell = (binned.columns[entry] << COLUMN_SHIFT) + (binned.bins[entry] << BIN_SHIFT)
        keys[entry] = cell + binned.rows[entry]


@kernel(threads=256)
def round_rows(
    tree: Tree, rows: RowStates, statistics: Statistics, output: int, row_key: int
) -> None:
    """Give the sampled rows, and their sums, to the root."""
    units = units_of(tree)
    total = Sums(0, 0)
    for row in range(grid_index(), statistics.n_rows, grid_size()):
        node = NOWHERE
        if is_sampled(row_key, row, tree.params.row_threshold):
            node = 0
            at = output * statistics.n_rows + row
            repeats = repeats_of(statistics, row)
            whole = rounded(units, statistics.gradients[at], statistics.hessians[at], repeats)
            rows.sums[2 * row] = whole.gradient
            rows.sums[2 * row + 1] = whole.hessian
            total = plus(total, whole)
        rows.node[row] = node
    add_over_block(address_of(tree.nodes[0].gradient), total.gradient)
    add_over_block(address_of(tree.nodes[0].hessian), total.hessian)


@kernel(threads=256)
def step_rows(tree: Tree, rows: RowStates, binned: SparseBins) -> None:
    """Move each row to its node's child."""
    for row in range(grid_index(), binned.n_rows, grid_size()):
        if rows.node[row] != NOWHERE:
            node = tree.nodes[rows.node[row]]
            child = NOWHERE
            if node.feature != LEAF:
                bin_ = sparse_bin(binned, row, node.feature)
                child = node.left + (not sends_left(node, bin_, False))
            rows.node[row] = child


def side_of(tree: Tree, rows: RowStates, move: Move, entry: int) -> int:
    """0 for an entry of the root or a left child, 1 for one of a right child, else NOWHERE."""
    if entry >= move.source.size[0]:
        return NOWHERE
    key = move.source.keys[entry]
    node = rows.node[key & ROW_MASK]
    if move.in_tree is not None:
        node = node if move.in_tree[key >> COLUMN_SHIFT] else NOWHERE
    return NOWHERE if node == NOWHERE else (node - tree.state.first) & 1


@kernel(threads=256)
def count_sides(tree: Tree, rows: RowStates, move: Move) -> None:
    """A warp per chunk."""
    for chunk in range(warp_index(), move.n_chunks, warp_count()):
        n_left = 0
        n_right = 0
        stop = min((chunk + 1) * CHUNK_ROWS, move.source.size[0])
        for first in range(chunk * CHUNK_ROWS, stop, WARP):
            side = side_of(tree, rows, move, first + lane_index())
            n_left += count_bits(ballot(side == 0))
            n_right += count_bits(ballot(side == 1))
        if lane_index() == 0:
            move.counts[1 + chunk] = n_left
            move.counts[1 + move.n_chunks + chunk] = n_right


@kernel(threads=256)
def move_entries(tree: Tree, rows: RowStates, move: Move) -> None:
    if grid_index() == 0:
        move.target.size[0] = move.places[2 * move.n_chunks]
    lower_lanes = (1 << lane_index()) - 1
    for chunk in range(warp_index(), move.n_chunks, warp_count()):
        left = move.places[chunk]
        right = move.places[move.n_chunks + chunk]
        stop = min((chunk + 1) * CHUNK_ROWS, move.source.size[0])
        for first in range(chunk * CHUNK_ROWS, stop, WARP):
            entry = first + lane_index()
            side = side_of(tree, rows, move, entry)
            left_lanes = ballot(side == 0)
            right_lanes = ballot(side == 1)
            if side != NOWHERE:
                earlier = count_bits((left_lanes if side == 0 else right_lanes) & lower_lanes)
                move.target.keys[(left if side == 0 else right) + earlier] = move.source.keys[entry]
            left += count_bits(left_lanes)
            right += count_bits(right_lanes)
