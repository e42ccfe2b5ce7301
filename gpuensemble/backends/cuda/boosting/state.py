"""The growing tree as it lies on the device, and the histograms that its frontier needs.

Each level has a list of *summed* nodes, whose histogram comes from their rows. Where a parent's
histogram was kept, only the child with fewer rows is summed, and its sibling is *derived* by
subtraction. The kept histograms are those of a level's first nodes, so these pairs come first.
Every later node is summed, as is the root.

A node is *narrow* if every sum over its rows is known to fit an int32. A small child of a narrow
parent is *fused*: one kernel sums and searches it, and its sibling too.
"""

from typing import NamedTuple

from gpuensemble.backends.cuda.runtime.language import Pointer
from gpuensemble.backends.rules.record import BY_BITSET, Node, TreeParameters
from gpuensemble.backends.rules.splits import N_BINS, goes_left, is_in_bitset
from gpuensemble.backends.rules.structs import Struct

# An int64 statistic is stored as the signed digits that the tree's largest one needs: mostly one.
DIGIT_BITS = 26
LOW_HALF = (1 << 32) - 1
INT32_RANGE = 1 << 31
# A candidate's rank is (column * 2 + low) * N_BINS + high, and the lowest wins a tie.
COLUMN_RANKS = 2 * N_BINS


class State(Struct):
    first: int  # the frontier is the nodes from `first` to `stop`
    stop: int
    first_parent: int  # of the level above it
    n_derived: int  # the pairs of siblings whose parent's histogram was kept
    n_chunks: int  # of the rows to partition
    n_digits: int  # of this tree's statistics


class Tree(NamedTuple):
    """The rules' `Tree`, and more. Its arrays are replaced when a deep tree outgrows them."""

    params: TreeParameters
    n_words: int
    state: Pointer  # one `State`
    penalties: Pointer  # one `Penalties`
    nodes: Pointer  # of `Node`
    interactions: Pointer
    # int32: a node's rows (in a sparse fit, its entries) lie from `begin` to `end` in their order
    begin: Pointer
    end: Pointer
    norms: Pointer  # int64: the sum of max(|gradient|, Hessian) over its rows, or 0 if not known
    parents: Pointer  # int32, for each pair of siblings
    first_chunk: Pointer  # int32, for each pair in the frontier: the first chunk of its rows


class Candidates(NamedTuple):
    """The best candidate of each feature group, for each node of the frontier."""

    scores: Pointer  # float64 (n_groups, width)
    splits: Pointer  # the same of `Candidate`
    bitsets: Pointer  # int64 (n_groups, width, CANDIDATE_BITSETS); empty without categories
    n_groups: int
    width: int


class Options(NamedTuple):
    """What the search is compiled for, so that a plain fit pays for none of it."""

    is_monotone: bool
    counts_rows: bool
    has_categories: bool

    @property
    def is_plain(self) -> bool:
        """Whether the search makes do with few registers."""
        return not (self.is_monotone or self.has_categories)


class TreeShape(NamedTuple):
    """What a fit's buffers are sized by, and its kernels specialised for."""

    max_depth: int
    max_width: int  # of a level
    n_tree_columns: int
    options: Options


class RowBuffers(NamedTuple):
    """The arrays with an entry per row."""

    orders: Pointer  # int32 (2, n_rows): row numbers grouped by node, for even and odd levels
    digits: Pointer  # int64 (MAX_DIGITS, n_rows): a gradient's digit low, the Hessian's high
    n_rows: int
    n_blocks: int


class Pool(NamedTuple):
    """Buffers for histograms, each of int64 (n_blocks, BLOCK_CELLS)."""

    summed: Pointer  # a batch of nodes; all zero between batches
    kept: Pointer  # (2, n_kept) histograms, cumulative over the bins, for even and odd levels
    used: Pointer  # bool (n_blocks, N_SEGMENTS, BLOCK_COLUMNS), as in `scan.Place`
    batch_size: int
    n_kept: int
    fused_rows: int  # the most that a fused node has
    resummed_rows: int  # the most for `is_resummed`, and no more than `fused_rows`
    is_shared: bool = False  # whether shards add their histograms, as `protocol.shards` says


class Sums(NamedTuple):
    gradient: int
    hessian: int


def plus(a: Sums, b: Sums) -> Sums:
    return Sums(a.gradient + b.gradient, a.hessian + b.hessian)


def minus(a: Sums, b: Sums) -> Sums:
    return Sums(a.gradient - b.gradient, a.hessian - b.hessian)


def total_of(tree: Tree, node: int) -> Sums:
    return Sums(tree.nodes[node].gradient, tree.nodes[node].hessian)


def row_order(rows: RowBuffers, level: int) -> Pointer:
    return rows.orders + (level & 1) * rows.n_rows


def digits_move(tree: Tree, rows: RowBuffers) -> bool:
    """Whether the digits lie in the order of the rows below the root, for even and odd levels.

    Fetching a scattered row's 8 bytes takes 32. Moving them takes 16 for every row, whether it is
    summed or not, which breaks even at two feature blocks.
    """
    return rows.n_blocks > 1 and tree.state.n_digits == 1


def ordered_digits(rows: RowBuffers, level: int) -> Pointer:
    return rows.digits + (level & 1) * rows.n_rows


def pair_of(gradient: int, hessian: int) -> int:
    return hessian * (1 << 32) + (gradient & LOW_HALF)


def sibling_of(node: int) -> int:
    return ((node - 1) ^ 1) + 1


def parent_of(tree: Tree, node: int) -> int:
    return tree.parents[(node - 1) >> 1]


def sends_left(node: Node, bin_: int, has_categories: bool) -> bool:
    if not has_categories:
        return goes_left(bin_, node.low, node.high)
    if node.high == BY_BITSET:
        return is_in_bitset(node.bitset[bin_ >> 6], bin_)
    return goes_left(bin_, node.low, node.high)


def count_rows(tree: Tree, node: int) -> int:
    return tree.end[node] - tree.begin[node]


def is_narrow(tree: Tree, pool: Pool, node: int) -> bool:
    if pool.is_shared:
        return False
    return tree.norms[node] > 0 and tree.norms[node] < INT32_RANGE


def is_fused(tree: Tree, pool: Pool, node: int) -> bool:
    """Of a summed node."""
    is_small = node > 0 and count_rows(tree, node) <= pool.fused_rows
    return is_small and is_narrow(tree, pool, parent_of(tree, node))


def is_resummed(tree: Tree, pool: Pool, node: int) -> bool:
    """Whether both its children are summed from their rows, in place of keeping its histogram."""
    is_small = count_rows(tree, node) <= pool.resummed_rows
    return is_small and is_narrow(tree, pool, node)


def count_summed(tree: Tree, pool: Pool, first_summed: int) -> int:
    """The size of the batch that starts at `first_summed`; not positive past the last one."""
    n_summed = tree.state.stop - tree.state.first - tree.state.n_derived
    return min(n_summed - first_summed, pool.batch_size)


def summed_node(tree: Tree, pool: Pool, index: int) -> int:
    if index >= tree.state.n_derived:
        return tree.state.first + tree.state.n_derived + index
    left = tree.state.first + 2 * index
    if pool.is_shared:
        return left + (tree.nodes[left + 1].hessian < tree.nodes[left].hessian)
    return left + (count_rows(tree, left + 1) < count_rows(tree, left))
