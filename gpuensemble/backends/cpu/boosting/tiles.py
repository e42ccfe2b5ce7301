"""A tree's columns in row-major *tiles*, so that one cache line holds many bins of a row.

Columns are ordered by their number of bins and taken in *strips* of LANES, one to a SIMD lane. A
tile holds up to MAX_STRIPS strips, whose histograms just about fit in the first-level cache.
"""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu import memory
from gpuensemble.backends.cpu.encoding import BLOCK, Codes
from gpuensemble.backends.cpu.intrinsics import get, lane, load, put, splat
from gpuensemble.backends.cpu.jit import Kernel
from gpuensemble.backends.cpu.records import Record
from gpuensemble.backends.cpu.team import Team
from gpuensemble.backends.rules.ops import minimum, to_int

LANES = 8
MAX_STRIPS = 4
ROWS_PER_TASK = 16 * BLOCK


class Tiles(NamedTuple):
    columns: np.ndarray  # as in Codes
    words: np.ndarray  # int64 (n_tiles, padded rows, words per row): a word holds a strip's bytes
    features: np.ndarray  # int64 (n_columns,): the feature in each lane
    strip_bins: np.ndarray  # int64 (n_strips,): no code in the strip is this high
    strips_per_tile: int


@Kernel
def fill_tiles(tiles: Tiles, task: int, thread: int) -> int:
    n_tiles, n_rows, row_words = tiles.words.shape
    tile, begin = task % n_tiles, task // n_tiles * ROWS_PER_TASK
    first_strip = tile * tiles.strips_per_tile
    stop_strip = minimum(first_strip + tiles.strips_per_tile, len(tiles.strip_bins))
    out = tiles.words[tile]
    for block in range(begin, minimum(begin + ROWS_PER_TASK, n_rows), BLOCK):
        for strip in range(first_strip, stop_strip):
            for row in range(block, block + BLOCK, LANES):
                words = splat(0, LANES)
                for i in range(LANES):
                    # A last strip that is not full repeats its last column.
                    feature = get(
                        tiles.features, minimum(strip * LANES + i, len(tiles.features) - 1)
                    )
                    codes = load(tiles.columns, feature * tiles.columns.shape[1] + row, LANES)
                    words = words | (to_int(codes) << (8 * i))
                for i in range(LANES):
                    put(out, (row + i) * row_words + strip - first_strip, lane(words, i))
    return 0


class Tiler:
    """Keeps the tiles filled with the columns of the tree being grown."""

    def __init__(self, codes: Codes, n_columns: int) -> None:
        n_strips = -(-n_columns // LANES)
        n_tiles = -(-n_strips // MAX_STRIPS)
        strips_per_tile = -(-n_strips // n_tiles)
        row_words = 1 << (strips_per_tile - 1).bit_length()  # no row straddles two cache lines
        n_rows = -(-codes.n_rows // BLOCK) * BLOCK
        self.tiles = Tiles(
            columns=codes.columns,
            words=memory.empty((n_tiles, n_rows, row_words), np.int64),
            features=np.empty(n_columns, dtype=np.int64),
            strip_bins=np.empty(n_strips, dtype=np.int64),
            strips_per_tile=strips_per_tile,
        )
        self.record = Record(self.tiles)
        self._n_bins = codes.n_bins
        self._is_final = False

    def select(self, team: Team, features: np.ndarray, n_threads: int) -> None:
        if self._is_final:
            return
        tiles = self.tiles
        tiles.features[:] = features[np.argsort(-self._n_bins[features], kind="stable")]
        tiles.strip_bins[:] = self._n_bins[tiles.features[::LANES]]
        n_tiles, n_rows, _ = tiles.words.shape
        team.run(fill_tiles(self.record), n_tiles * -(-n_rows // ROWS_PER_TASK), n_threads)
        self._is_final = np.array_equal(features, np.arange(len(self._n_bins)))
