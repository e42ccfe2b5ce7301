"""The best candidate of a thread block's cumulative histograms.

All candidates get a float32 bound. The one with the highest bound gets its float64 score, and then
so does any other whose bound reaches that score. That is mostly none.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.binning.encode import FeatureBlocks
from gpuensemble.backends.cuda.boosting.screen import (
    SCREEN_FIELDS,
    Screen,
    bound_of,
    can_screen,
    read_screen,
    write_screen,
)
from gpuensemble.backends.cuda.boosting.segments import SEGMENT_BINS, Segment, left_of, sums_through
from gpuensemble.backends.cuda.boosting.split import (
    Scoring,
    is_open,
    score_of,
    scoring_of,
    write_candidate,
)
from gpuensemble.backends.cuda.boosting.state import Candidates, Options, Pool, Tree, minus
from gpuensemble.backends.cuda.runtime.argmax import Choice, better
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    atomic_max,
    bits_of_float,
    bits_of_single,
    int32,
    lowest_bit,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import lane_index, warp_minimum
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.ops import to_single
from gpuensemble.backends.rules.splits import N_BINS, NO_SPLIT

# The block's shared int32: a `Screen`, and then maxima over its threads.
HIGHEST_BOUND = SCREEN_FIELDS
FLOOR = HIGHEST_BOUND + 1  # a score that some candidate has, as the bits of a float32
BEST = FLOOR + 1  # three words that order candidates by score, then by rank
SCRATCH_CELLS = BEST + 3
SEGMENT_BITS = SEGMENT_BINS.bit_length() - 1
LAST_RANK = (1 << 16) - 1
LOW_31_BITS = (1 << 31) - 1


class Scan(NamedTuple):
    tree: Tree
    blocks: FeatureBlocks
    pool: Pool
    candidates: Candidates
    options: Options
    last_level: int


class Layout(NamedTuple):
    """How a kernel's block holds the histograms."""

    first_rank: int  # int32: of the thread's first candidate, among the block's
    scratch: Pointer  # SCRATCH_CELLS shared int32


class TopBounds(NamedTuple):
    """The two highest bounds of a thread's candidates, as int32."""

    highest: int
    rank: int  # of the highest, from the thread's first
    second: int


def open_column(scan: Scan, node: int, position: int) -> int:
    """The column at a position among the tree's, or -1 if the node has none to try there."""
    if position >= scan.blocks.n_columns:
        return -1
    column = scan.blocks.columns[position]
    return column if is_open(scan.tree, node, column) else -1


def is_categorical(scan: Scan, column: int) -> bool:
    if not scan.options.has_categories:
        return False
    return column >= 0 and record.metadata(scan.tree, column, record.IS_CATEGORICAL) != 0


def count_lows(segment: Segment) -> int:
    """Without missing values, leaving them out of the left side gives the same scores again."""
    return int32(1 if segment.missing.hessian == 0 else 2)


def top_bounds(scan: Scan, scoring: Scoring, screen: Screen, segment: Segment) -> TopBounds:
    highest = int32(0)
    rank = int32(0)
    second = int32(0)
    # Zeros of the segment's type.
    nothing = minus(segment.total, segment.total)
    left_out = nothing
    for low in range(count_lows(segment)):
        previous = nothing.hessian
        for k in unrolled(SEGMENT_BINS):
            left = minus(sums_through(segment, k), left_out)
            bound = bound_of(screen, scoring, scan.options, left)
            # A candidate that ends at an empty bin repeats an earlier one, so it loses.
            if left.hessian == previous:
                bound = int32(0)
            previous = left.hessian
            second = max(second, min(bound, highest))
            if bound > highest:
                highest = bound
                rank = int32(low * N_BINS + k)
        left_out = segment.missing
    return TopBounds(highest, rank, second)


def rank_at(step: int) -> int:
    """A thread's candidates are numbered without gaps by their step."""
    return int32((step >> SEGMENT_BITS) * N_BINS + (step & (SEGMENT_BINS - 1)))


def steps_reaching(
    scan: Scan, scoring: Scoring, segment: Segment, cells: Pointer, floor: int
) -> int:
    """A bit for each of the thread's candidates whose bound reaches `floor`, or all if it is 0."""
    screen = read_screen(cells)
    steps = int32(0)
    previous = segment.total.hessian - segment.total.hessian
    for step in range(count_lows(segment) * SEGMENT_BINS):
        left = left_of(segment, rank_at(step))
        bound = bound_of(screen, scoring, scan.options, left)
        is_new = step == SEGMENT_BINS or left.hessian != previous
        steps |= int32((is_new and (floor == 0 or bound >= floor)) << step)
        previous = left.hessian
    return steps


def best_of_steps(scan: Scan, scoring: Scoring, segment: Segment, steps: int) -> Choice:
    best = Choice(NO_SPLIT, int32(0))
    while steps != 0:
        rank = rank_at(lowest_bit(steps))
        score = score_of(scoring, scan.options, left_of(segment, rank))
        best = better(best, Choice(score, rank))
        steps &= steps - 1
    return best


def block_maximum(cell: Pointer, takes_part: bool, value: int) -> int:
    """The greatest int32 of the few threads that take part, or 0. The shared cell starts at 0."""
    if takes_part:
        atomic_max(cell, 0, int32(value))
    sync_block()
    return int32(cell[0])


def winning_rank(cells: Pointer, score: float, rank: int) -> int:
    """The lowest rank with the block's best score, or LAST_RANK if no score is positive."""
    bits = bits_of_float(score)
    high = int32(bits >> 32)
    middle = int32((bits >> 1) & LOW_31_BITS)
    low = int32(((bits & 1) << 16) + LAST_RANK - rank)
    is_ahead = bits > 0
    is_ahead &= block_maximum(cells, is_ahead, high) == high
    is_ahead &= block_maximum(cells + 1, is_ahead, middle) == middle
    return int32(LAST_RANK - (block_maximum(cells + 2, is_ahead, low) & LAST_RANK))


def propose(scan: Scan, node: int, column: int, at: int, segment: Segment, layout: Layout) -> int:
    """Record the block's best candidate at `at`, and return its rank within the block."""
    cells = layout.scratch
    scoring = scoring_of(scan.tree, node, column, segment.total)
    if thread_index() == 0:
        write_screen(scoring, scan.options, cells)
        for cell in unrolled(SCRATCH_CELLS - SCREEN_FIELDS):
            cells[SCREEN_FIELDS + cell] = 0
    sync_block()
    screen = read_screen(cells)
    is_screened = can_screen(screen, segment.total) and not is_categorical(scan, column)
    top = TopBounds(int32(0), int32(0), int32(0))
    if column >= 0 and is_screened:
        top = top_bounds(scan, scoring, screen, segment)
    in_warp = -warp_minimum(-top.highest)
    highest = block_maximum(cells + HIGHEST_BOUND, lane_index() == 0, in_warp)

    own = Choice(NO_SPLIT, int32(0))
    unscored = top.highest
    leads = highest > 0 and top.highest == highest
    score_bits = int32(0)
    if leads:
        left = left_of(segment, top.rank)
        own = Choice(score_of(scoring, scan.options, left), top.rank)
        # Rounding keeps the order, so a bound on a score is one on its float32 too.
        score_bits = bits_of_single(to_single(own.score))
        unscored = top.second
    floor = max(block_maximum(cells + FLOOR, leads, score_bits), int32(1))
    if not is_screened:
        floor = int32(0)
    if column >= 0 and unscored >= floor:
        steps = steps_reaching(scan, scoring, segment, cells, floor)
        own = best_of_steps(scan, scoring, segment, steps)

    best = winning_rank(cells + BEST, own.score, layout.first_rank + own.rank)
    if best == layout.first_rank + own.rank:
        scan.candidates.scores[at] = own.score
        left = left_of(segment, own.rank)
        write_candidate(scan.candidates.splits[at], column, best, left, segment.missing)
    if best == LAST_RANK:
        best = int32(0)
        if thread_index() == 0:
            scan.candidates.scores[at] = NO_SPLIT
    sync_block()
    return best
