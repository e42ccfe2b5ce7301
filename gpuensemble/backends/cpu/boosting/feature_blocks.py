"""A tree's columns in row-major *tiles*, so that one cache line holds many bins of a row.

Columns are ordered by their number of bins and taken in *strips* of LANES, one to a SIMD lane. A
tile holds up to MAX_STRIPS strips, whose histograms just about fit in the first-level cache.
Tiles in a file are searched in *turns*, a few at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends import spill
from gpuensemble.backends.cpu.binning import columns
from gpuensemble.backends.cpu.binning.columns import BLOCK, BinnedMatrix, Stretch
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, lane, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Job, Kernel, inlined
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.rules.ops import minimum, to_int

LANES = 8
MAX_STRIPS = 4
ROWS_PER_TASK = 16 * BLOCK


class Tiles(NamedTuple):
    words: np.ndarray  # int64 (n_tiles, padded rows, words per row): a word holds a strip's bytes
    features: np.ndarray  # int64 (n_columns,): the feature in each lane
    strip_bins: np.ndarray  # int64 (n_strips,): no code in the strip is this high
    strips_per_tile: int
    tiles_per_turn: int  # at most
    turn: np.ndarray  # int64 (2,): the first of the tiles being searched, and their number


class Tiling(NamedTuple):
    """How wide the tiles are, and where."""

    max_strips: int = MAX_STRIPS
    in_file: bool = False
    folder: str | None = None
    turn_bytes: int = 0  # at most, but a turn has at least one tile
    resident_bytes: int = 0  # the first tiles of a file stay in the process between turns


class Filling(NamedTuple):
    tiles: Any
    stretch: Any
    first_tile: int
    out: np.ndarray  # like `words`, from that tile and the first row of the stretch on
    starts: np.ndarray  # int64 (n_threads, LANES), scratch


def tile_shape(n_rows: int, n_columns: int, max_strips: int) -> tuple[int, int, int]:
    """Of `Tiles.words`."""
    n_strips = -(-n_columns // LANES)
    n_tiles = -(-n_strips // max_strips)
    row_words = 1 << (-(-n_strips // n_tiles) - 1).bit_length()  # no row straddles two cache lines
    return n_tiles, -(-n_rows // BLOCK) * BLOCK, row_words


@inlined
def piece_and_tile(tiles: Tiles, task: int) -> tuple[int, int]:
    """A turn has a task for each piece of work and each of its tiles."""
    return task // tiles.turn[1], tiles.turn[0] + task % tiles.turn[1]


@Kernel
def fill_tiles(job: Filling, task: int, thread: int) -> int:
    tiles, source = job.tiles, job.stretch
    n_tiles, n_rows, row_words = job.out.shape
    out, begin = job.out[task % n_tiles], task // n_tiles * ROWS_PER_TASK
    first_strip = (job.first_tile + task % n_tiles) * tiles.strips_per_tile
    stop_strip = minimum(first_strip + tiles.strips_per_tile, len(tiles.strip_bins))
    for block in range(begin, minimum(begin + ROWS_PER_TASK, n_rows), BLOCK):
        for strip in range(first_strip, stop_strip):
            # A last strip that is not full repeats its last column.
            for i in range(LANES):
                feature = get(tiles.features, minimum(strip * LANES + i, len(tiles.features) - 1))
                put(job.starts[thread], i, get(source.places, feature) * source.columns.shape[1])
            starts = load(job.starts[thread], 0, LANES) + source.offset
            for row in range(block, block + BLOCK, LANES):
                words = splat(0, LANES)
                for i in range(LANES):
                    codes = load(source.columns, lane(starts, i) + row, LANES)
                    words = words | (to_int(codes) << (8 * i))
                for i in range(LANES):
                    put(out, (row + i) * row_words + strip - first_strip, lane(words, i))
    return 0


class Tiler:
    """Keeps the tiles filled with the columns of the tree being grown."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        n_threads: int,
        codes: BinnedMatrix,
        n_columns: int,
        tiling: Tiling,
    ) -> None:
        self._thread_pool, self._n_threads, self._codes = thread_pool, n_threads, codes
        shape = n_tiles, n_rows, row_words = tile_shape(codes.n_rows, n_columns, tiling.max_strips)
        n_strips, tile_bytes = -(-n_columns // LANES), max(n_rows * row_words * LANES, 1)
        if tiling.in_file:
            words = spill.mapped(shape, np.int64, tiling.folder)
            tiles_per_turn = min(max(tiling.turn_bytes // tile_bytes, 1), n_tiles)
            self._n_resident = tiling.resident_bytes // tile_bytes
        else:
            words, tiles_per_turn, self._n_resident = (
                buffers.empty(shape, np.int64),
                n_tiles,
                n_tiles,
            )
        self.tiles = Tiles(
            words=words,
            features=np.empty(n_columns, dtype=np.int64),
            strip_bins=np.empty(n_strips, dtype=np.int64),
            strips_per_tile=-(-n_strips // n_tiles),
            tiles_per_turn=tiles_per_turn,
            turn=np.array([0, n_tiles]),
        )
        self.record = Record(self.tiles)
        self._starts = buffers.empty((n_threads, LANES), np.int64)
        self._is_paged = tiling.in_file or codes.window is not None
        self._fill_all = self._filling(codes.whole(), 0, words)
        self._is_final = False

    def select(self, features: np.ndarray) -> None:
        if self._is_final:
            return
        tiles, n_bins = self.tiles, self._codes.n_bins
        tiles.features[:] = features[np.argsort(-n_bins[features], kind="stable")]
        tiles.strip_bins[:] = n_bins[tiles.features[::LANES]]
        if self._is_paged:
            for tile in range(len(tiles.words)):
                self._fill_in_stretches(tile)
        else:
            self._thread_pool.run(*self._fill_all, self._n_threads)
        self._is_final = np.array_equal(features, np.arange(len(n_bins)))

    def searching(self, plan: Job, job: Job) -> Callable[[], object]:
        """A function that does `search` for as many pieces as the plan returns."""
        if self._is_paged:
            return lambda: self.search(job, plan())
        every_tile = Step(job, len(self.tiles.words), planned=True)
        return self._thread_pool.chain(self._n_threads, Step(plan), every_tile)

    def search(self, job: Job, n_pieces: int) -> None:
        """Run a task for each piece of work and each tile, as `piece_and_tile` numbers them."""
        tiles, n_tiles = self.tiles, len(self.tiles.words)
        if not self._is_paged:
            self._thread_pool.run(job, n_pieces * n_tiles, self._n_threads)
            return
        for first in range(0, n_tiles, tiles.tiles_per_turn):
            stop = min(first + tiles.tiles_per_turn, n_tiles)
            tiles.turn[:] = first, stop - first
            self._thread_pool.run(job, n_pieces * (stop - first), self._n_threads)
            spill.release(tiles.words[max(first, self._n_resident) : stop])

    def _fill_in_stretches(self, tile: int) -> None:
        words, width = self.tiles.words[tile : tile + 1], self.tiles.strips_per_tile * LANES
        n_blocks = max(columns.STAGE_BYTES // (BLOCK * words.strides[1]), 1)
        stage = buffers.empty(words[:, : n_blocks * BLOCK].shape, np.int64)
        used = np.unique(self.tiles.features[tile * width : (tile + 1) * width])
        for stretch in self._codes.stretches(used):
            for begin in range(stretch.begin, stretch.end, n_blocks * BLOCK):
                end = min(begin + n_blocks * BLOCK, -(-stretch.end // BLOCK) * BLOCK)
                part = stretch._replace(offset=stretch.offset + begin - stretch.begin)
                out = stage[:, : end - begin] if spill.is_mapped(words) else words[:, begin:end]
                self._thread_pool.run(*self._filling(part, tile, out), self._n_threads)
                if spill.is_mapped(words):
                    spill.write(words[:, begin:end], out)

    def _filling(self, stretch: Stretch, first_tile: int, out: np.ndarray) -> tuple[Job, int]:
        job = Filling(self.record, Record(stretch), first_tile, out, self._starts)
        return fill_tiles(Record(job)), len(out) * -(-out.shape[1] // ROWS_PER_TASK)
