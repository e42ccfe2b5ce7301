"""The host's side of growing a tree: the buffers of its nodes, and the launches of a level."""

from typing import NamedTuple, Protocol

import numpy as np

from gpuensemble.backends.cuda.boosting import state as frontier
from gpuensemble.backends.cuda.boosting.candidates import (
    BOTH_SETS,
    DETAIL_FIELDS,
    Candidates,
    Options,
    choose_features,
)
from gpuensemble.backends.cuda.boosting.nodes import split_nodes
from gpuensemble.backends.cuda.boosting.state import Plan, Tree
from gpuensemble.backends.cuda.runtime.buffers import empty
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.protocol.boosting import Sample, TreeParameters
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.sampling import DRAW_RANGE

# Down to this level, buffers and launches provide for the largest tree and the host never waits.
# Deeper, it reads the size of each frontier.
BLIND_LEVELS = 10


class Shape(NamedTuple):
    """What a fit's buffers are sized by, and its kernels specialised for."""

    max_depth: int
    max_width: int  # of a level
    n_tree_columns: int
    options: Options

    @classmethod
    def of(cls, params: TreeParameters) -> "Shape":
        most_splits = params.max_leaves - 1 if params.max_leaves else 1 << 31
        return cls(
            max_depth=min(params.max_depth, most_splits),
            max_width=2 * most_splits,
            n_tree_columns=params.n_tree_columns,
            options=Options(
                is_monotone=bool(params.penalties[record.IS_MONOTONE]),
                counts_rows=bool(params.count_bits),
                has_sets=bool(params.feature_metadata[:, record.IS_CATEGORICAL].any()),
            ),
        )


class Search(Protocol):
    """The part of growing a tree that depends on the form of the matrix."""

    n_groups: int  # of `Candidates`
    n_kept: int  # the nodes of a level whose histograms are kept

    def bind(self, tree: Tree, plan: Plan, candidates: Candidates) -> None:
        """Work on these arrays from now on."""

    def use_columns(self, columns: np.ndarray) -> None:
        """Grow the next trees on these columns."""

    def fill_root(self, output: int, row_key: int) -> None:
        """Round an output's statistics, and give the sampled rows to the root."""

    def find_candidates(self, level: int, n_builds: int) -> None:
        """Write the frontier's candidates. It has at most that many builds."""

    def partition(self, level: int) -> None:
        """Hand the rows down to the nodes of that level."""


class Levels:
    """A `Workspace`. A subclass calls `_allocate`, and plants a root after each `restart`."""

    def __init__(self, gpu: Gpu, search: Search, params: TreeParameters, shape: Shape) -> None:
        self.gpu, self.search, self.shape = gpu, search, shape
        self.plan = Plan(
            penalties=gpu.upload(params.penalties),
            feature_metadata=gpu.upload(np.ascontiguousarray(params.feature_metadata)),
            n_words=params.feature_metadata.shape[1] - record.GROUPS,
            max_leaves=params.max_leaves,
            min_rows=params.min_rows,
            count_bits=params.count_bits,
            row_threshold=params.row_threshold,
            n_tree_features=params.n_tree_features,
            n_node_features=params.n_node_features,
        )
        self._draws_features = params.n_node_features < params.n_tree_features
        self._tree_features = empty(gpu, params.n_tree_features * self._draws_features, "int64")
        self._features = np.empty(0, dtype=np.int64)
        n_levels = min(shape.max_depth, BLIND_LEVELS) + 1
        self.blind_capacity = sum(min(1 << level, shape.max_width) for level in range(n_levels))

    def restart(self, sample: Sample) -> None:
        """Go back to the root, for a tree on the sample's columns."""
        self._level = 0
        # Upper bounds, as far as the host knows.
        self.n_nodes = self._width = self._n_builds = 1
        if not np.array_equal(sample.features, self._features):
            self._features = sample.features
            self.search.use_columns(sample.columns)
            if self._draws_features:
                self._tree_features[...] = self.gpu.upload(sample.features)

    def find_splits(self) -> None:
        if self.n_nodes + self._most_children() > self.capacity:
            self._enlarge(self.n_nodes + self._most_children())
        if self._draws_features:
            self._choose_features()
        self.search.find_candidates(self._level, self._n_builds)

    def split(self) -> bool:
        self._split_nodes()
        self._level += 1
        n_children = self._most_children()
        self._n_builds = n_children // 2 if self._width <= self.search.n_kept else n_children
        self._width = n_children
        self.n_nodes += n_children
        if BLIND_LEVELS <= self._level < self.shape.max_depth:
            state = self.gpu.download(self.tree.state).tolist()
            self.n_nodes = state[frontier.STOP]
            self._width = state[frontier.STOP] - state[frontier.START]
            self._n_builds = self._width - state[frontier.N_DERIVED]
        return self._width > 0 and self._level < self.shape.max_depth

    def partition(self) -> None:
        self.search.partition(self._level)

    def _most_children(self) -> int:
        return min(2 * self._width, self.shape.max_width)

    def _enlarge(self, n_nodes: int) -> None:
        smaller = self.tree
        self._allocate(max(n_nodes, 2 * self.capacity))
        for old, new in zip(smaller, self.tree, strict=True):
            new[: old.shape[0]] = old

    def _allocate(self, capacity: int) -> None:
        """Make room for that many nodes, and bind the launches to it."""
        gpu, plan = self.gpu, self.plan
        self.capacity = capacity
        # A frontier that is searched has room for its children, and for the levels above it.
        width = min(capacity // 2, self.shape.max_width)
        self.tree = tree = Tree(
            state=empty(gpu, frontier.STATE_FIELDS, "int64"),
            terms=empty(gpu, record.PENALTY_FIELDS, "float64"),
            nodes=empty(gpu, capacity * record.NODE_FIELDS, "int64"),
            floats=empty(gpu, capacity * record.FLOAT_FIELDS, "float64"),
            groups=empty(gpu, capacity * plan.n_words, "int64"),
            begin=empty(gpu, capacity, "int32"),
            end=empty(gpu, capacity, "int32"),
            norms=empty(gpu, capacity, "int64"),
            parents=empty(gpu, capacity // 2, "int32"),
            first_chunk=empty(gpu, width, "int32"),
        )
        size = self.search.n_groups * width
        candidates = Candidates(
            scores=empty(gpu, size, "float64"),
            details=empty(gpu, size * DETAIL_FIELDS, "int64"),
            sets=empty(gpu, size * BOTH_SETS * self.shape.options.has_sets, "int64"),
            cutoffs=gpu.xp.full(width, DRAW_RANGE, dtype=gpu.xp.int64, device=gpu.device),
            n_groups=self.search.n_groups,
            width=width,
        )
        if self._draws_features:
            self._choose_features = launch_over(
                gpu,
                choose_features,
                width * choose_features.threads,
                *(tree, plan, self._tree_features, candidates.cutoffs),
            )
        heap = empty(gpu, min(plan.max_leaves, capacity), "int64")
        self._split_nodes = Launch(
            gpu, split_nodes, 1, tree, plan, candidates, heap, self.search.n_kept
        )
        self.search.bind(tree, plan, candidates)
