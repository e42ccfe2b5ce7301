"""The growing tree as it lies on the device, and the histograms that its frontier needs.

Each level has a list of *builds*: the nodes whose histogram is summed from their rows. Where a
parent's histogram was kept, only the child with fewer rows is built, and its sibling is derived
by subtraction. The kept histograms are those of a level's first nodes, so these pairs come first.
Every later node is a build of its own, as is the root.

A node is *narrow* if every sum over its rows is known to fit an int32. A small child of a narrow
parent is *fused*: one kernel sums and searches it, and its sibling too.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.binning.encode import TILE_COLUMNS
from gpuensemble.backends.cuda.runtime.language import Pointer
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.splits import N_BINS, goes_left, is_in_bitset

# Fields of `Tree.state`.
START = 0  # the frontier's first node
STOP = 1  # the number of nodes
PARENTS_START = 2  # the first node of the level above
N_DERIVED = 3  # the pairs of siblings whose parent's histogram was kept
N_CHUNKS = 4  # of the rows to partition
N_DIGITS = 5  # of this tree's statistics
STATE_FIELDS = 6

# A tile's histogram is indexed [bin][gradient or Hessian][column], on chip and off.
BIN_CELLS = 2 * TILE_COLUMNS
TILE_CELLS = N_BINS * BIN_CELLS

# An int64 statistic is stored as the signed digits that the tree's largest one needs: mostly one.
DIGIT_BITS = 26
MAX_DIGITS = 3
LOW_HALF = (1 << 32) - 1
INT32_RANGE = 1 << 31


class Tree(NamedTuple):
    """The arrays with an entry per node. They are replaced when a deep tree outgrows them."""

    state: Pointer  # int64 (STATE_FIELDS,)
    terms: Pointer  # as in `rules.record`, like the next three
    nodes: Pointer
    floats: Pointer
    groups: Pointer
    # int32: a node's rows (in a sparse fit, its entries) lie from `begin` to `end` in their order
    begin: Pointer
    end: Pointer
    norms: Pointer  # int64: the sum of max(|gradient|, Hessian) over its rows, or 0 if not known
    parents: Pointer  # int32, for each pair of siblings
    first_chunk: Pointer  # int32, for each pair in the frontier: the first chunk of its rows


class Plan(NamedTuple):
    """`TreeParameters` on the device."""

    penalties: Pointer
    feature_metadata: Pointer
    n_words: int
    max_leaves: int
    min_rows: int
    count_bits: int
    row_threshold: int
    n_tree_features: int
    n_node_features: int


class Rows(NamedTuple):
    """The arrays with an entry per row."""

    orders: Pointer  # int32 (2, n_rows): row numbers grouped by node, for even and odd levels
    digits: Pointer  # int64 (MAX_DIGITS, n_rows): a gradient's digit low, the Hessian's high
    n_rows: int
    n_tiles: int


class Pool(NamedTuple):
    """Room for histograms, each of int64 (n_tiles, TILE_CELLS)."""

    built: Pointer  # a batch of builds; all zero between batches
    kept: Pointer  # (2, n_kept) histograms, cumulative over the bins, for even and odd levels
    used: Pointer  # bool (n_tiles, N_SEGMENTS, TILE_COLUMNS), as in `kept.Place`
    batch_size: int
    n_kept: int
    fused_rows: int  # the most that a fused build has
    resummed_rows: int  # the most for `is_resummed`, and no more than `fused_rows`
    is_shared: bool = False  # whether shards add their builds, as `backends.shards` says


def row_order(rows: Rows, level: int) -> Pointer:
    return rows.orders + (level & 1) * rows.n_rows


def digits_move(tree: Tree, rows: Rows) -> bool:
    """Whether the digits lie in the order of the rows below the root, for even and odd levels.

    Fetching a scattered row's 8 bytes takes 32. Moving them takes 16 for every row, whether it is
    summed or not, which breaks even at two tiles.
    """
    return rows.n_tiles > 1 and tree.state[N_DIGITS] == 1


def ordered_digits(rows: Rows, level: int) -> Pointer:
    return rows.digits + (level & 1) * rows.n_rows


def pair_of(gradient: int, hessian: int) -> int:
    return hessian * (1 << 32) + (gradient & LOW_HALF)


def sibling_of(node: int) -> int:
    return ((node - 1) ^ 1) + 1


def parent_of(tree: Tree, node: int) -> int:
    return tree.parents[(node - 1) >> 1]


def sends_left(fields: Pointer, code: int, has_sets: bool) -> bool:
    """The test of the node that has these fields."""
    if not has_sets:
        return goes_left(code, fields[record.LOW], fields[record.HIGH])
    if fields[record.HIGH] == record.BY_SET:
        return is_in_bitset(fields[record.SET + (code >> 6)], code)
    return goes_left(code, fields[record.LOW], fields[record.HIGH])


def count_rows(tree: Tree, node: int) -> int:
    return tree.end[node] - tree.begin[node]


def is_narrow(tree: Tree, pool: Pool, node: int) -> bool:
    if pool.is_shared:
        return False
    return tree.norms[node] > 0 and tree.norms[node] < INT32_RANGE


def is_fused(tree: Tree, pool: Pool, node: int) -> bool:
    """Of a build."""
    is_small = node > 0 and count_rows(tree, node) <= pool.fused_rows
    return is_small and is_narrow(tree, pool, parent_of(tree, node))


def is_resummed(tree: Tree, pool: Pool, node: int) -> bool:
    """Whether both its children are summed from their rows, in place of keeping its histogram."""
    is_small = count_rows(tree, node) <= pool.resummed_rows
    return is_small and is_narrow(tree, pool, node)


def count_builds(tree: Tree, pool: Pool, first_build: int) -> int:
    """The size of the batch that starts at `first_build`; not positive past the last one."""
    n_builds = tree.state[STOP] - tree.state[START] - tree.state[N_DERIVED]
    return min(n_builds - first_build, pool.batch_size)


def built_node(tree: Tree, pool: Pool, build: int) -> int:
    if build >= tree.state[N_DERIVED]:
        return tree.state[START] + tree.state[N_DERIVED] + build
    left = tree.state[START] + 2 * build
    if pool.is_shared:
        hessians = tree.nodes + left * record.NODE_FIELDS + record.HESSIAN
        return left + (hessians[record.NODE_FIELDS] < hessians[0])
    return left + (count_rows(tree, left + 1) < count_rows(tree, left))
