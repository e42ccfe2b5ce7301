"""What the kernels that grow a boosted tree share."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.rules.splits import BITSET_WORDS

# Words of `Growth.state`.
OUTPUT = 0
ROW_KEY = 1
ROOT_KEY = 2
PACKED = 3  # whether a row's gradient and Hessian share one word
DEPTH = 4  # of the frontier
FIRST = 5  # the frontier is the nodes from FIRST to STOP
STOP = 6
PARENTS = 7  # the level above it starts here
N_SAMPLED = 8
ROOT_GRADIENT = 9
ROOT_HESSIAN = 10
BIN_WORDS = 11  # of a histogram: LANES if even the root's sums share a word, else twice that
SMALL_SUMS = 12  # whether every sum suits `small_to_float`
STATE_WORDS = 16

# Fields of a node in `Growth.places`. Its rows are rows[SIDE, BEGIN:END].
BEGIN = 0
END = 1
SLOT = 2  # where its histograms are kept, or NOWHERE
IS_DERIVED = 3  # whether they are its parent's less its sibling's
SIDE = 4  # its depth % 2; not written for the root
PLACE_FIELDS = 5
NOWHERE = -1

# Fields of a piece of work in `Growth.pieces`: some rows of a node.
NODE = 0
PIECE_BEGIN = 1
PIECE_END = 2
SIBLING = 3  # the node whose histograms follow by subtraction, or NOWHERE
N_PIECES = 4  # of this node
FIRST_PIECE = 5
FIRST_PARTIAL = 6  # where the node's pieces leave their histograms, if there are several
PIECE_FIELDS = 7

# A candidate holds the arguments of `write_split` from `column` on, then those of `write_bitset`.
CANDIDATE_SETS = 6
CANDIDATE_FIELDS = CANDIDATE_SETS + 2 * BITSET_WORDS

PARTITION_ROWS = 4096
ROW_LANES = 16
# Rows are asked for this far ahead. The lists of rows have as much room after their end.
PREFETCH_ROWS = 48


class Growth(NamedTuple):
    """What does not depend on the form of the data."""

    state: np.ndarray
    penalties: np.ndarray
    terms: np.ndarray
    nodes: np.ndarray  # these five are as in `rules.record`
    floats: np.ndarray
    feature_metadata: np.ndarray
    groups: np.ndarray
    n_words: int
    values: np.ndarray  # (n_nodes, 1), of the finished tree
    heap: np.ndarray
    places: np.ndarray  # (n_nodes, PLACE_FIELDS)

    max_depth: int
    max_leaves: int
    min_rows: int
    count_bits: int
    row_threshold: int
    n_node_features: int
    extra_bits: int
    n_threads: int
    rows_per_task: int
    n_rows: int  # of all shards
    row_numbers: np.ndarray  # as in `Shard`; empty if these rows are all

    statistics: np.ndarray  # (n_outputs, n_rows): floats at first, then packed words or gradients
    hessians: np.ndarray  # (n_rows,): in use while the statistics are not packed
    counts: np.ndarray  # as in Gradients
    repeats: np.ndarray
    max_repeats: int
    rows: np.ndarray  # uint32 (2, n_rows): levels take turns
    row_scratch: np.ndarray  # uint32 (n_threads, 3, PARTITION_ROWS + ROW_LANES)

    features: np.ndarray  # the tree's
    draws: np.ndarray  # uint32 of the same length, scratch
    cutoffs: np.ndarray  # (frontier nodes,), for `may_try`
    # A node's columns are searched in *tiles*, and each keeps its best candidate.
    scores: np.ndarray  # (frontier nodes, n_tiles)
    candidates: np.ndarray  # (frontier nodes, n_tiles, CANDIDATE_FIELDS)


class Dense(NamedTuple):
    """Growth from tiles of dense bins, by lists of rows and histograms."""

    growth: Any
    tiles: Any
    pieces: np.ndarray  # (most pieces of a level, PIECE_FIELDS)
    by_column: np.ndarray  # (n_columns + 1,), scratch
    columns: np.ndarray  # as in Codes
    first_piece: np.ndarray  # (1,): of those being partitioned
    pool: np.ndarray  # (n_slots, n_strips * STRIP_WORDS): kept histograms
    slot_is_taken: np.ndarray
    partials: np.ndarray  # (most split pieces times tiles, MAX_STRIPS * STRIP_WORDS)
    n_arrived: np.ndarray  # pieces that have finished, at the index of their first partial
    own_histograms: np.ndarray  # (n_threads, MAX_STRIPS * STRIP_WORDS)
    accumulators: np.ndarray  # (n_threads, MAX_STRIPS * N_BINS * LANES): all zero between uses
