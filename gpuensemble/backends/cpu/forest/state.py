"""The arrays that the kernels share while they grow a batch of trees.

A node is searched in *feature groups* of up to LANES columns, one to a SIMD lane. Each search fills
a histogram and scans its *slots*: the bins themselves, or fewer where the bins are renumbered.
Slot 0 is for missing values. A slot has a *plane* for the weight and one for each of the node's
channels, and a last that counts rows if leaves need several.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.cpu.runtime.buffers import CACHE_LINE
from gpuensemble.backends.protocol.forest import (
    Bins,
    ForestPlan,
    NodeMedians,
    RowStatistics,
    TreeBatch,
)

LANES = 8
LANE_NUMBERS = np.arange(LANES)
WEIGHT_PLANE = 0
ABOVE_ALL = 1 << 16
LARGEST_UINT16 = 0xFFFF


def _cache_line(*names: str) -> np.dtype:
    return np.dtype({"names": names, "formats": ["i8"] * len(names), "itemsize": CACHE_LINE})


# An *item* is a row in one tree, with the channel and amount of its first output. A node's items
# lie together. There are PREFETCH_ITEMS spare ones after a tree's last.
ITEM = np.dtype([(name, "i8") for name in ("row", "weight", "channel", "amount")], align=True)
ITEM_WORDS = 4
PREFETCH_ITEMS = 16
# A tree's frontier is the nodes from `first` to `stop`. Its next new node will be `end`.
FRONTIER = _cache_line("first", "stop", "end", "last_first", "last_stop")
BOUNDS = np.dtype([("lower", "f8"), ("upper", "f8")], align=True)
MEDIANS = np.dtype([(name, "f8") for name in NodeMedians._fields], align=True)
# The bins from `low` to `high` go left. `point` is a random splitter's.
CANDIDATE = np.dtype(
    [("gain", "f8"), ("point", "f8")] + [(x, "i8") for x in ("feature", "position", "low", "high")]
)
# How many of a task's nodes are done, and how far the search of the next one has come.
PROGRESS = np.dtype([("n_done", "i8"), ("position", "i8"), ("best", CANDIDATE)])
# The work left to a thread before it returns to Python. Also, if `is_pending`, the node whose
# threshold it has yet to write, between the bins `first` and `last`.
THREAD = _cache_line("budget", "is_pending", "node", "first", "last")


class NodeTable(NamedTuple):
    """The fields of `GrownNodes` and more. Tree t's root is at t * `ForestState.max_nodes`."""

    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    left: np.ndarray
    n_rows: np.ndarray
    weight: np.ndarray
    gain: np.ndarray
    constant: np.ndarray
    bitsets: np.ndarray
    begin: np.ndarray  # among its tree's items
    key: np.ndarray
    bounds: np.ndarray  # BOUNDS (n_nodes, 1), or 0 without monotonic constraints
    medians: np.ndarray  # MEDIANS (n_nodes, n_outputs), or 0 without medians


class Scratch(NamedTuple):
    """Each array has a row for each thread."""

    threads: np.ndarray  # THREAD
    bins: np.ndarray  # uint16 [item][lane]: a node's bin indices in a feature group
    slots: np.ndarray  # the same, renumbered
    histogram: np.ndarray  # [slot][plane][lane]: all zero between uses
    running: np.ndarray  # [plane][lane]
    totals: np.ndarray  # by channel
    plane_of: np.ndarray  # by channel
    plane_totals: np.ndarray
    positions: np.ndarray  # by lane, like the next three
    features: np.ndarray
    highs: np.ndarray  # a random splitter's
    points: np.ndarray  # float64, likewise
    occupied: np.ndarray  # a bit for each bin
    n_before: np.ndarray  # by word of `occupied`: the bits that are set in earlier ones


class ForestState(NamedTuple):
    """Its type is the same for every table and criterion, so what takes only it compiles once."""

    plan: ForestPlan
    bins: Bins
    rows: RowStatistics  # with empty exponents for None
    trees: TreeBatch
    nodes: NodeTable
    scratch: Scratch
    # The left child's, until it is written. They borrow the memory of `left` and `constant`.
    left_rows: np.ndarray
    left_weight: np.ndarray
    items: np.ndarray  # ITEM (n_trees, n_rows + PREFETCH_ITEMS)
    item_words: np.ndarray  # the same as int64, for moving an item as one vector
    frontiers: np.ndarray  # FRONTIER by tree
    progress: np.ndarray  # PROGRESS by task
    max_nodes: int
    n_parts: int  # tasks for a tree's frontier
    amount_rows: int  # from one tree's `rows.amounts` to the next's; 0 if they share them


class Splitter(NamedTuple):
    """A criterion, and the matrix and routines of `dense`, `categorical` or `sparse`."""

    forest: ForestState
    term: Callable[..., Float]
    finish: Callable[..., Float]
    constrain: Callable[..., Float]  # one of the two in `monotonic`
    matrix: Array
    prefetch_row: Callable[..., None]
    try_columns: Callable[..., None]
    apply_split: Callable[..., None]


class OpenNode(NamedTuple):
    """The node that a thread is searching."""

    tree: int
    number: int  # in the `NodeTable`
    key: int
    begin: int
    items: np.ndarray  # from its first on
    n_rows: int
    n_planes: int
    exponent: int  # as in `RowStatistics`
    progress: np.record  # its task's
    thread: int
