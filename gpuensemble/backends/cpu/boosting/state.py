"""What the kernels that grow a boosted tree share."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.rules.record import TreeParameters
from gpuensemble.backends.rules.splits import N_BINS
from gpuensemble.backends.rules.structs import Struct

LANES = 8
MAX_GROUPS = 4
# A feature group's histogram has this many words a bin if gradients and Hessians stand apart.
WIDE = 2 * LANES
GROUP_WORDS = N_BINS * WIDE
# Otherwise a word holds the gradient in its high half, and the Hessian in its low half.
LOW_HALF = (1 << 32) - 1
HALF_CAPACITY = (1 << 31) - 1

BYTE_LANES = 64
MIN_CHUNK_ROWS = 4096
SCRATCH_ROWS = 32768
# Rows are prefetched this far ahead. The lists of rows have as many spare entries at their end.
PREFETCH_ROWS = 48
NOWHERE = -1  # in place of a slot or a node
NO_COLUMN = -1  # in a lane that is not to be scanned


class State(Struct):
    output: int
    row_key: int
    root_key: int
    is_packed: int  # whether a row's gradient and Hessian share one word
    bin_words: int  # of a histogram: LANES if even the root's sums share a word, else WIDE
    has_small_sums: int  # whether every sum suits `small_to_float`
    n_sampled: int
    root_gradient: int
    root_hessian: int
    depth: int  # of the frontier
    first: int  # the frontier is the nodes from `first` to `stop`
    stop: int
    first_parent: int  # of the level above it


class Place(Struct):
    """Where a node's rows and histograms are. Its rows are rows[side, begin:end]."""

    begin: int
    end: int
    side: int  # its depth % 2; not written for the root
    slot: int  # of its histograms in the pool, or NOWHERE
    is_derived: int  # whether those are its parent's less its sibling's
    best_block: int  # the feature block of its best candidate


class Chunk(Struct):
    """Some of a node's rows, which one task sums or partitions."""

    node: int
    begin: int
    end: int
    sibling: int  # the node whose histograms follow by subtraction, or NOWHERE
    n_chunks: int  # of this node
    first_chunk: int
    first_partial: int  # where the node's chunks leave their histograms, if there are several


class GrowingTree(NamedTuple):
    """The rules' `Tree`, and whatever else does not depend on the form of the data."""

    params: TreeParameters
    penalties: Array  # one `Penalties`
    nodes: Array  # of `Node`
    interactions: np.ndarray
    n_words: int

    state: Array  # one `State`
    places: np.ndarray  # a `Place` for each node
    values: np.ndarray  # (n_nodes, 1), of the finished tree
    heap: np.ndarray
    extra_bits: int
    n_threads: int
    rows_per_task: int
    n_rows: int  # of all shards
    row_numbers: np.ndarray  # as in `Shard`; empty if these rows are all

    statistics: np.ndarray  # (n_outputs, n_rows): floats at first, then packed words or gradients
    hessians: np.ndarray  # (n_rows,): in use while the statistics are not packed
    counts: np.ndarray  # as in `GradientJob`
    repeats: np.ndarray
    max_repeats: int
    rows: np.ndarray  # uint32 (2, n_rows): levels take turns
    row_scratch: np.ndarray  # uint32 (n_threads, SCRATCH_ROWS)

    features: np.ndarray  # the tree's
    draws: np.ndarray  # uint32 of the same length, scratch
    # By frontier node and feature block: the best score so far, its `Candidate`, and its bitsets.
    scores: np.ndarray
    candidates: np.ndarray
    bitsets: np.ndarray


class FeatureBlocks(NamedTuple):
    """A tree's columns in row-major blocks, so that one cache line holds many bins of a row."""

    words: np.ndarray  # int64 (n_blocks, padded rows, words per row): a word holds a group's bins
    columns: np.ndarray  # int64: the one in each lane, from the most bins to the fewest
    group_bins: np.ndarray  # int64 (n_groups,): no bin of the group is this high
    groups_per_block: int
    blocks_at_once: int  # the most that are searched together
    searched: np.ndarray  # int64 (2,): the first of the blocks being searched, and their number


class DenseTree(NamedTuple):
    """The buffers for dense data, which is searched by lists of rows and histograms."""

    tree: GrowingTree
    blocks: FeatureBlocks
    chunks: np.ndarray  # each `Chunk` of a level
    by_column: np.ndarray  # (n_columns + 1,), scratch
    columns: np.ndarray  # as in `BinnedMatrix`
    first_chunk: np.ndarray  # (1,): of those being partitioned
    pool: np.ndarray  # (n_slots, n_groups * GROUP_WORDS): kept histograms
    slot_is_taken: np.ndarray
    partials: np.ndarray  # a block's histograms for each chunk of the nodes that have several
    n_finished: np.ndarray  # of such chunks, at the index of their first partial
    own_histograms: np.ndarray  # (n_threads, MAX_GROUPS * GROUP_WORDS)
    accumulators: np.ndarray  # (n_threads, MAX_GROUPS * N_BINS * LANES): all zero between uses
