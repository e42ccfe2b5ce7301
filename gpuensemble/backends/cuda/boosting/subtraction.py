"""The cumulative histograms that a level keeps, from which the next one derives siblings.

A narrow node's two sums share the gradient's cell, and bins past a column's last are left out.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.binning.encode import TILE_COLUMNS
from gpuensemble.backends.cuda.boosting.candidates import Sums, minus, total_of
from gpuensemble.backends.cuda.boosting.segments import N_SEGMENTS, SEGMENT_BINS, Segment
from gpuensemble.backends.cuda.boosting.split import Scan
from gpuensemble.backends.cuda.boosting.state import (
    BIN_CELLS,
    PARENTS_START,
    START,
    TILE_CELLS,
    Pool,
    is_narrow,
    is_resummed,
    pair_of,
    parent_of,
)
from gpuensemble.backends.cuda.runtime.language import Pointer, int32, quotient, unrolled
from gpuensemble.backends.rules.ops import to_int


class Place(NamedTuple):
    """A thread's segment of the histograms."""

    position: int  # of its column among the tree's
    first_bin: int
    is_used: bool  # whether any row of the tree lies in its bins or later ones


def usage_flag(pool: Pool, position: int, first_bin: int) -> Pointer:
    segment = quotient(position, TILE_COLUMNS) * N_SEGMENTS + quotient(first_bin, SEGMENT_BINS)
    return pool.used + segment * TILE_COLUMNS + (position & (TILE_COLUMNS - 1))


def place_of(scan: Scan, level: int, position: int, first_bin: int) -> Place:
    is_used = level == 0 or first_bin == 0 or usage_flag(scan.pool, position, first_bin)[0]
    return Place(position, first_bin, is_used and position < scan.tiles.n_columns)


def note_usage(pool: Pool, place: Place, root: Segment) -> None:
    """Each thread answers for the segment after its own."""
    following = place.first_bin + SEGMENT_BINS
    if following < N_SEGMENTS * SEGMENT_BINS:
        is_used = root.hessians[SEGMENT_BINS - 1] != root.total.hessian
        usage_flag(pool, place.position, following)[0] = is_used


def kept_column(scan: Scan, level: int, index: int, position: int) -> Pointer:
    slot = (level & 1) * scan.pool.n_kept + index
    tile = slot * scan.tiles.n_tiles + quotient(position, TILE_COLUMNS)
    return scan.pool.kept + tile * TILE_CELLS + (position & (TILE_COLUMNS - 1))


def keep(
    scan: Scan, level: int, node: int, place: Place, segment: Segment, fits_int32: bool
) -> None:
    """Store a segment, if the next level will want it."""
    index = node - scan.tree.state[START]
    has_room = level < scan.last_level and index < scan.pool.n_kept
    if not (has_room and place.is_used) or is_resummed(scan.tree, scan.pool, node):
        return
    cells = kept_column(scan, level, index, place.position) + place.first_bin * BIN_CELLS
    is_packed = fits_int32 or is_narrow(scan.tree, scan.pool, node)
    for k in unrolled(SEGMENT_BINS):
        if is_packed:
            cells[k * BIN_CELLS] = pair_of(segment.gradients[k], segment.hessians[k])
        else:
            cells[k * BIN_CELLS] = segment.gradients[k]
            cells[k * BIN_CELLS + TILE_COLUMNS] = segment.hessians[k]


def kept_sums(cells: Pointer, bin_: int, is_packed: bool) -> Sums:
    first = cells[bin_ * BIN_CELLS]
    if is_packed:
        return Sums(to_int(int32(first)), first >> 32)
    return Sums(first, cells[bin_ * BIN_CELLS + TILE_COLUMNS])


def derive(
    scan: Scan, level: int, node: int, place: Place, sibling: Segment, fits_int32: bool
) -> Sums:
    """Turn a sibling's sums into the node's, by way of their parent's. Returns its `missing`."""
    tree = scan.tree
    parent = parent_of(tree, node)
    cells = kept_column(scan, level - 1, parent - tree.state[PARENTS_START], place.position)
    is_packed = fits_int32 or is_narrow(tree, scan.pool, parent)
    both = total_of(tree, parent)
    for k in unrolled(SEGMENT_BINS):
        if place.is_used:
            both = kept_sums(cells, place.first_bin + k, is_packed)
        sibling.gradients[k] = both.gradient - sibling.gradients[k]
        sibling.hessians[k] = both.hessian - sibling.hessians[k]
    if place.position >= scan.tiles.n_columns:
        return Sums(0, 0)
    return minus(kept_sums(cells, 0, is_packed), sibling.missing)
