"""What the kernels that grow a batch of trees share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

LANES = 8
LANE_NUMBERS = np.arange(LANES)

# An *item* is a row in one tree. A node's items lie together, and carry what searching needs most.
ROW, WEIGHT, CHANNEL, AMOUNT = range(4)  # the last two for the first output
ITEM_WORDS = 4

# Words of a tree's line in `Forest.levels`: its frontier is the nodes from FIRST to STOP.
FIRST, STOP, N_NODES = range(3)

# Words of a task's line in `Forest.progress`: how many of its nodes are done, the POSITION that the
# next one has reached, and that one's best candidate so far. GAIN and POINT are floats.
N_DONE, POSITION, GAIN, FEATURE, LOW, HIGH, POINT, WON_AT = range(8)
PROGRESS_WORDS = 8

# A slot of a histogram has *planes*: this one, and then the node's channels.
WEIGHT_PLANE = 0


class Batch(NamedTuple):
    """`RowStatistics` and `TreeBatch`."""

    weights: np.ndarray
    channels: np.ndarray
    amounts: np.ndarray
    target: np.ndarray
    exponents: np.ndarray  # empty for None
    gain_power: int
    counts: np.ndarray
    keys: np.ndarray
    columns: np.ndarray
    min_weight: np.ndarray
    min_gain: np.ndarray
    min_category_weight: np.ndarray


class Records(NamedTuple):
    """The nodes, as (n_trees, most nodes) arrays. All but the last two are as in `GrownNodes`."""

    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    left: np.ndarray  # between searching and splitting, the left child's number of items
    n_rows: np.ndarray
    weight: np.ndarray
    gain: np.ndarray
    constant: np.ndarray  # between searching and splitting, the bits of the left child's weight
    sets: np.ndarray  # with a third axis; written only at categorical splits
    begin: np.ndarray  # of its items
    key: np.ndarray


class Scratch(NamedTuple):
    """A line for each thread."""

    codes: np.ndarray  # uint16 [item][lane]: a node's bins in a strip of columns
    slots: np.ndarray  # the same, renumbered so that there are few
    histogram: np.ndarray  # int64 [slot][plane][lane]: all zero between uses
    running: np.ndarray  # int64 [plane][lane]
    totals: np.ndarray  # int64 by channel
    plane_totals: np.ndarray  # int64 by plane
    plane_of: np.ndarray  # int64 by channel
    positions: np.ndarray  # int64 by lane
    features: np.ndarray  # int64 by lane
    highs: np.ndarray  # int64 by lane: a random splitter's
    points: np.ndarray  # float64 by lane: likewise
    occupied: np.ndarray  # int64 (2, words): a bit for each bin, and the bits before each word
    unfinished: np.ndarray  # int64: the node whose threshold is yet to be written
    budget: np.ndarray  # one int64: the work left before the thread returns to Python


class Forest(NamedTuple):
    batch: Any
    nodes: Any
    scratch: Any
    items: np.ndarray  # int64 (n_trees, n_rows + room to prefetch, ITEM_WORDS)
    levels: np.ndarray  # int64 (n_trees, a cache line)
    progress: np.ndarray  # int64 (n_tasks, PROGRESS_WORDS)
    n_channels: int
    n_parts: int  # tasks for a tree's frontier


class Search(NamedTuple):
    forest: Any
    # The record and the routines of `dense`, `levels` or `sparse`. Only those get compiled.
    matrix: Any
    fetch_row: Callable[..., Any]
    try_columns: Callable[..., Any]
    apply_split: Callable[..., Any]
    below: np.ndarray
    above: np.ndarray
    edges: np.ndarray
    start: np.ndarray
    exact_thresholds: int
    term: Callable[..., Any]
    finish: Callable[..., Any]
    is_random: int
    min_rows_split: int
    min_rows_leaf: int
    n_node_columns: int


class Visit(NamedTuple):
    """The node that a thread is searching."""

    tree: int
    node: int
    key: int
    items: np.ndarray  # from its first on
    n: int
    n_planes: int
    exponent: int  # as in `RowStatistics`
    progress: np.ndarray  # its task's line
    thread: int
