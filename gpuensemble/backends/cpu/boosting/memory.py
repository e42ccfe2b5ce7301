"""How boosting on dense data spends a memory limit.

Each row's state stays in memory. The rest goes, in this order, to a window of one tile, as wide as
may be; to kept histograms; and to tiles that need not be mapped anew at each level.
"""

import sys
from typing import NamedTuple

from gpuensemble.backends.cpu.binning import columns
from gpuensemble.backends.cpu.binning.columns import BinnedMatrix, mapping_bytes
from gpuensemble.backends.cpu.boosting.feature_blocks import LANES, MAX_STRIPS, Tiling, tile_shape

# A row's Hessian and its place in two lists, and then its statistics for each output.
ROW_BYTES = 16
OUTPUT_BYTES = 8
# Mostly partial histograms.
THREAD_BYTES = 3 << 20
# The tiles that are searched together take at most this much, so that a disk is read in order.
TURN_BYTES = 256 << 20


class Room(NamedTuple):
    tiling: Tiling = Tiling()
    pool_bytes: int = sys.maxsize  # the most for kept histograms


def least_memory(shape: tuple[int, int], n_outputs: int, n_threads: int) -> int:
    return _state_bytes(shape, n_outputs, n_threads) + mapping_bytes(_tile_bytes(shape[0], LANES))


def make_room(
    codes: BinnedMatrix, n_outputs: int, n_tree_columns: int, pool_bytes: int, n_threads: int
) -> Room:
    """Share out the codes' budget, given what the pool could use. This sets their window too."""
    if codes.budget is None:
        return Room()
    (limit, folder, *_), shape = codes.budget, (codes.n_rows, len(codes.columns))
    all_tiles = _tile_bytes(codes.n_rows, n_tree_columns)
    if limit is None:
        if codes.columns.nbytes + all_tiles <= columns.UNLIMITED_BYTES:
            return Room()
        return Room(Tiling(MAX_STRIPS, True, folder, TURN_BYTES, all_tiles))

    codes.budget.require(least_memory(shape, n_outputs, n_threads))
    free = limit - _state_bytes(shape, n_outputs, n_threads)
    least_pool = min(pool_bytes, free // 4)
    if (rest := free - codes.columns.nbytes - all_tiles) >= least_pool:
        codes.keep_within(codes.columns.nbytes)
        return Room(pool_bytes=rest)
    for n_strips in (MAX_STRIPS, MAX_STRIPS // 2, 1):
        window = mapping_bytes(_tile_bytes(codes.n_rows, min(n_strips * LANES, n_tree_columns)))
        if window + least_pool <= free:
            break
    pool_bytes = min(pool_bytes, free - window)
    free -= pool_bytes
    if all_tiles + window <= free:
        codes.keep_within(free - all_tiles)
        return Room(Tiling(n_strips), pool_bytes)
    window = max(window, min(free // 2, TURN_BYTES))
    # Tiles and columns take turns in the window, so the columns may not all stay.
    codes.keep_within(min(window, codes.columns.nbytes - 1))
    turn_bytes = min(window - mapping_bytes(0), TURN_BYTES)
    return Room(Tiling(n_strips, True, folder, turn_bytes, free - window), pool_bytes)


def _state_bytes(shape: tuple[int, int], n_outputs: int, n_threads: int) -> int:
    row_bytes = ROW_BYTES + OUTPUT_BYTES * n_outputs
    return shape[0] * row_bytes + columns.fixed_bytes(shape[1]) + n_threads * THREAD_BYTES


def _tile_bytes(n_rows: int, n_columns: int) -> int:
    n_tiles, length, row_words = tile_shape(n_rows, n_columns, MAX_STRIPS)
    return n_tiles * length * row_words * LANES
