"""The best candidates of a level, from one cumulative sum over its entries and no histogram.

A *run* is the entries of one node and column. The sums in the bin of 0.0 are the node's less the
run's. Candidates that end at any other bin without entries repeat an earlier one, so they lose.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.boosting.screen import (
    SCREEN_FIELDS,
    bound_of,
    can_screen,
    read_screen,
    write_screen,
)
from gpuensemble.backends.cuda.boosting.sparse.entries import (
    BIN_SHIFT,
    COLUMN_SHIFT,
    NOWHERE,
    ROW_MASK,
    Entries,
    RowStates,
)
from gpuensemble.backends.cuda.boosting.split import is_open, score_of, scoring_of, write_candidate
from gpuensemble.backends.cuda.boosting.state import (
    COLUMN_RANKS,
    Candidates,
    Options,
    Sums,
    Tree,
    minus,
    plus,
    total_of,
)
from gpuensemble.backends.cuda.runtime.argmax import Choice, better
from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    Pointer,
    address_of,
    atomic_load,
    atomic_max,
    bits_of_float,
    bits_of_single,
    float_of_bits,
    int32,
    kernel,
    shuffle,
)
from gpuensemble.backends.cuda.runtime.threads import (
    CHUNK_ROWS,
    first_above,
    grid_index,
    grid_size,
    lane_index,
    warp_count,
    warp_index,
    warp_minimum,
    warp_prefix,
)
from gpuensemble.backends.rules.ops import to_single
from gpuensemble.backends.rules.splits import LAST_BIN, MISSING_BIN, N_BINS, NO_SPLIT
from gpuensemble.backends.rules.structs import Struct

RANK_LIMIT = 1 << 62


class BestSoFar(Struct):
    """Both fields start at 0 and only rise."""

    score_bits: int  # of a positive score, which rise with it; no other score has a gain
    precedence: int  # RANK_LIMIT less the rank


class Running(NamedTuple):
    """The sums before each entry, and before the end. They may wrap: only differences count."""

    in_chunk: Pointer  # int64 (n_entries + 1, 2)
    totals: Pointer  # int64 (1 + 2 * n_chunks,): a zero, each chunk's gradient, each one's Hessian
    before_chunk: Pointer  # their cumulative sums
    n_chunks: int


class LevelScan(NamedTuple):
    tree: Tree
    candidates: Candidates
    rows: RowStates
    entries: Entries
    zero_bins: Pointer
    running: Running
    score_bits: Pointer  # int64: of each entry's best candidate; 0 if it cannot be its node's
    best: Pointer  # a `BestSoFar` for each node; zero between levels
    screens: Pointer  # int32 (width, SCREEN_FIELDS)


class Run(NamedTuple):
    node: int
    column: int
    begin: int
    end: int


def node_at(level: LevelScan, entry: int) -> int:
    if entry < 0 or entry >= level.entries.size[0]:
        return NOWHERE
    return level.rows.node[level.entries.keys[entry] & ROW_MASK]


def screen_of(level: LevelScan, node: int) -> Pointer:
    return level.screens + (node - level.tree.state.first) * SCREEN_FIELDS


@kernel(threads=256)
def sum_entries(level: LevelScan, options: Options) -> None:
    """A warp per chunk accumulates its entries, and notes where nodes begin and end."""
    tree = level.tree
    for node in range(tree.state.first + grid_index(), tree.state.stop, grid_size()):
        scoring = scoring_of(tree, node, 0, total_of(tree, node))
        write_screen(scoring, options, screen_of(level, node))
    running = level.running
    size = level.entries.size[0]
    for chunk in range(warp_index(), size // CHUNK_ROWS + 1, warp_count()):
        total = Sums(0, 0)
        for first in range(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, size + 1), WARP):
            entry = first + lane_index()
            own = Sums(0, 0)
            if entry < size:
                sums = level.rows.sums + 2 * (level.entries.keys[entry] & ROW_MASK)
                own = Sums(sums[0], sums[1])
            gradients = warp_prefix(own.gradient)
            hessians = warp_prefix(own.hessian)
            if entry <= size:
                running.in_chunk[2 * entry] = total.gradient + gradients.before
                running.in_chunk[2 * entry + 1] = total.hessian + hessians.before
                note_border(level.tree, node_at(level, entry - 1), node_at(level, entry), entry)
            total = plus(total, Sums(gradients.total, hessians.total))
        if lane_index() == 0:
            running.totals[1 + chunk] = total.gradient
            running.totals[1 + running.n_chunks + chunk] = total.hessian


def note_border(tree: Tree, previous: int, node: int, entry: int) -> None:
    if previous != node:
        if previous != NOWHERE:
            tree.end[previous] = entry
        if node != NOWHERE:
            tree.begin[node] = entry


def sums_before(running: Running, entry: int) -> Sums:
    chunk = running.before_chunk + entry // CHUNK_ROWS
    in_chunk = Sums(running.in_chunk[2 * entry], running.in_chunk[2 * entry + 1])
    return plus(Sums(chunk[0], chunk[running.n_chunks]), in_chunk)


def sums_between(level: LevelScan, begin: int, end: int) -> Sums:
    return minus(sums_before(level.running, end), sums_before(level.running, begin))


def run_within(keys: Pointer, node: int, column: int, low: int, high: int) -> Run:
    begin = first_above(keys, low, high, (column << COLUMN_SHIFT) - 1)
    end = first_above(keys, begin, high, ((column + 1) << COLUMN_SHIFT) - 1)
    return Run(node, column, begin, end)


def run_around(level: LevelScan, node: int, entry: int) -> Run:
    """Runs are mostly short, so the search widens from the entry."""
    keys = level.entries.keys
    column = keys[entry] >> COLUMN_SHIFT
    first = level.tree.begin[node]
    last = level.tree.end[node] - 1
    low = entry
    high = entry
    reach = 2
    while (low > first and keys[low] >> COLUMN_SHIFT == column) or (
        high < last and keys[high] >> COLUMN_SHIFT == column
    ):
        low = max(entry - reach, first)
        high = min(entry + reach, last)
        reach *= 4
    return run_within(keys, node, column, low, high + 1)


def end_of_bin(level: LevelScan, run: Run, bin_: int) -> int:
    key = (run.column << COLUMN_SHIFT) + (bin_ << BIN_SHIFT) + ROW_MASK
    if level.entries.keys[run.begin] > key:
        return run.begin
    return first_above(level.entries.keys, run.begin, run.end, key)


def sums_through(level: LevelScan, run: Run, high: int, end: int) -> Sums:
    """The node's sums in the bins up to `high`, whose entries end at `end`."""
    if high < level.zero_bins[run.column]:
        return sums_between(level, run.begin, end)
    return minus(total_of(level.tree, run.node), sums_between(level, end, run.end))


def missing_of(level: LevelScan, run: Run) -> Sums:
    return sums_between(level, run.begin, end_of_bin(level, run, MISSING_BIN))


def try_candidate(
    level: LevelScan, options: Options, run: Run, left: Sums, rank: int, floor: int, best: Choice
) -> Choice:
    """The better of two. One that cannot reach `floor`, the bits of a float32, is not scored."""
    total = total_of(level.tree, run.node)
    scoring = scoring_of(level.tree, run.node, run.column, total)
    screen = read_screen(screen_of(level, run.node))
    bound = bound_of(screen, scoring, options, left)
    if can_screen(screen, total) and bound < floor:
        return best
    return better(best, Choice(score_of(scoring, options, left), rank))


def try_bin(
    level: LevelScan, options: Options, run: Run, high: int, end: int, floor: int, best: Choice
) -> Choice:
    left = sums_through(level, run, high, end)
    rank = run.column * COLUMN_RANKS + high
    best = try_candidate(level, options, run, left, rank, floor, best)
    missing = missing_of(level, run)
    if missing.hessian != 0:
        best = try_candidate(level, options, run, minus(left, missing), rank + N_BINS, floor, best)
    return best


def best_of_entry(level: LevelScan, options: Options, node: int, entry: int, floor: int) -> Choice:
    """The last entry of a bin answers for that bin, and the last of a run also for that of 0.0."""
    keys = level.entries.keys
    cell = keys[entry] >> BIN_SHIFT
    column = keys[entry] >> COLUMN_SHIFT
    is_last = entry + 1 == level.tree.end[node] or keys[entry + 1] >> BIN_SHIFT != cell
    if not (is_last and is_open(level.tree, node, column)):
        return Choice(NO_SPLIT, 0)
    run = run_around(level, node, entry)
    best = try_bin(level, options, run, cell & LAST_BIN, entry + 1, floor, Choice(NO_SPLIT, 0))
    if entry + 1 == run.end:
        zero_bin = level.zero_bins[column]
        end = end_of_bin(level, run, zero_bin)
        best = try_bin(level, options, run, zero_bin, end, floor, best)
    return best


def best_of_node(level: LevelScan, node: int) -> BestSoFar:
    return level.best[node - level.tree.state.first]


def floor_of(score_bits: int) -> int:
    """What a bound must reach to match a score that is known, or to be positive."""
    return max(bits_of_single(to_single(float_of_bits(score_bits))), int32(1))


@kernel(threads=256, registers=128)
def score_entries(level: LevelScan, options: Options) -> None:
    """Find each node's best score. A warp takes adjacent entries, screened by its best so far."""
    size = level.entries.size[0]
    length = (size // grid_size() + 1) * WARP
    previous = NOWHERE
    floor = int32(1)
    for first in range(warp_index() * length, min((warp_index() + 1) * length, size), WARP):
        entry = first + lane_index()
        node = node_at(level, entry)
        bits = 0
        if node != NOWHERE:
            if node != previous:
                floor = floor_of(atomic_load(address_of(best_of_node(level, node).score_bits), 0))
            bits = max(bits_of_float(best_of_entry(level, options, node, entry, floor).score), 0)
            level.score_bits[entry] = bits
        previous = node
        # Near the root a whole warp is in one node, and one atomic will do for it.
        is_in_last = node == shuffle(node, WARP - 1)
        highest = -warp_minimum(-bits if is_in_last else 0)
        if bits > 0 and (bits == highest or not is_in_last):
            raise_to(address_of(best_of_node(level, node).score_bits), bits)
        if is_in_last and highest > 0:
            floor = max(floor, floor_of(highest))


def raise_to(greatest: Pointer, value: int) -> None:
    # A stale read is too low, so it costs only an atomic that changes nothing.
    if value > atomic_load(greatest, 0):
        atomic_max(greatest, 0, value)


@kernel(threads=256, registers=128)
def break_ties(level: LevelScan, options: Options) -> None:
    """Find the first candidate that has its node's best score."""
    for entry in range(grid_index(), level.entries.size[0], grid_size()):
        bits = level.score_bits[entry]
        if bits > 0:
            node = node_at(level, entry)
            best = best_of_node(level, node)
            if bits == best.score_bits:
                rank = best_of_entry(level, options, node, entry, floor_of(bits)).rank
                raise_to(address_of(best.precedence), RANK_LIMIT - rank)


@kernel(threads=256)
def write_candidates(level: LevelScan) -> None:
    tree = level.tree
    start = tree.state.first
    for node in range(start + grid_index(), tree.state.stop, grid_size()):
        best = best_of_node(level, node)
        score = NO_SPLIT
        if best.score_bits != 0:
            score = float_of_bits(best.score_bits)
            rank = RANK_LIMIT - best.precedence
            column = rank // COLUMN_RANKS
            high = rank % N_BINS
            run = run_within(level.entries.keys, node, column, tree.begin[node], tree.end[node])
            left = sums_through(level, run, high, end_of_bin(level, run, high))
            missing = missing_of(level, run)
            if rank % COLUMN_RANKS >= N_BINS:
                left = minus(left, missing)
            write_candidate(level.candidates.splits[node - start], column, rank, left, missing)
        level.candidates.scores[node - start] = score
        best.score_bits = 0
        best.precedence = 0
