"""The `BoostingWorkspace`: its buffers, and the order of its launches."""

from functools import partial

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.binning.streamed import MemoryPlan, StreamedBins
from gpuensemble.backends.cuda.boosting import partition, split
from gpuensemble.backends.cuda.boosting.dense import DenseSearch
from gpuensemble.backends.cuda.boosting.gradients import (
    N_COUNTS,
    Statistics,
    start_tree,
    take_statistics,
)
from gpuensemble.backends.cuda.boosting.logs import LossLog, TreeLog, store_tree
from gpuensemble.backends.cuda.boosting.shard import ShardSearch
from gpuensemble.backends.cuda.boosting.sparse.search import SparseSearch
from gpuensemble.backends.cuda.boosting.state import Candidates, Options, State, Tree, TreeShape
from gpuensemble.backends.cuda.pointwise import Scores, find_normalisers
from gpuensemble.backends.cuda.runtime.buffers import empty, empty_structs, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.protocol.backend import BinnedMatrix
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, Sample
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.rules.record import CANDIDATE_BITSETS, Candidate, Node, TreeParameters
from gpuensemble.backends.rules.splits import Penalties

# Down to this level, buffers and launches provide for the largest tree and the host never waits.
# Deeper, it reads the size of each frontier.
BLIND_LEVELS = 10


class CudaBoosting:
    def __init__(
        self,
        gpu: Gpu,
        binned: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: list[tuple[BinnedMatrix, Array]],
        shard: Shard | None,
    ) -> None:
        memory = MemoryPlan()
        if isinstance(binned, StreamedBins):
            memory = binned.plan_memory(raw.shape[0], params.n_tree_columns)
            binned = binned.columns
        validation = [(x.columns if isinstance(x, StreamedBins) else x, y) for x, y in validation]
        if binned.n_columns > partition.MAX_COLUMNS:
            raise ValueError(
                f"X has {binned.n_columns:,} columns of bins; "
                f"a fit on CUDA takes at most {partition.MAX_COLUMNS:,}."
            )
        self._n_outputs, n_rows = raw.shape
        self._statistics = Statistics(
            gradients=empty(gpu, raw.size, "float32"),
            hessians=empty(gpu, raw.size, "float32"),
            counts=zeros(gpu, self._n_outputs * N_COUNTS, "int64"),
            repeats=objective.repeats,
            n_rows=n_rows,
            row_numbers=None if shard is None else gpu.upload(shard.rows),
        )
        most_splits = params.max_leaves - 1 if params.max_leaves else 1 << 31
        options = Options(bool(params.is_monotone), bool(params.count_bits), params.has_categories)
        depth = min(params.max_depth, most_splits)
        self.shape = shape = TreeShape(depth, 2 * most_splits, params.n_tree_columns, options)
        inputs = gpu, binned, self._statistics, shape
        dense = DenseSearch if shard is None else partial(ShardSearch, shard)
        self.search = SparseSearch(*inputs) if binned.is_sparse else dense(*inputs, memory)
        self.gpu, self._params, self._n_words = gpu, params.for_rules(gpu.upload), params.n_words
        self._draws_features = params.n_node_features < params.n_tree_features
        self._tree_features = empty(gpu, params.n_tree_features * self._draws_features, "int64")
        self._features = np.empty(0, dtype=np.int64)
        self._binned, self._shard = binned, shard
        self._scored = [(binned, raw), *validation]
        self._extra_bits, self._repeat_bits = objective.extra_bits, 0
        if objective.repeats is not None and n_rows > 0:
            self._repeat_bits = (int(gpu.download(gpu.xp.max(objective.repeats))) - 1).bit_length()
        self._n_unused_outputs = 0
        self._trees, self._losses = TreeLog(gpu), LossLog(gpu)
        self._bind_objective(objective)
        levels = range(min(depth, BLIND_LEVELS) + 1)
        self.blind_capacity = sum(min(1 << level, shape.max_width) for level in levels)
        self._allocate(self.blind_capacity)

    def take_gradients(self) -> None:
        if self._n_unused_outputs > 0:
            self._statistics.counts[...] = 0
        self._n_unused_outputs = self._n_outputs
        if self._find_normalisers is not None:
            self._find_normalisers()
        entry = self._losses.reserve()
        self._take_statistics(entry)
        if self._shard is not None:
            gpu, counts, losses = self.gpu, self._statistics.counts, self._losses.words
            own = gpu.download(gpu.xp.concat([counts, losses[entry : entry + 2]]))
            total = gpu.upload(self._shard.sum(own))
            counts[...], losses[entry : entry + 2] = total[:-2], total[-2:]

    def init_root(self, output: int, sample: Sample) -> None:
        self._output, self._row_key = output, sample.row_key
        self._n_unused_outputs -= 1
        self._level = 0
        self.n_nodes = self._width = self._n_summed = 1  # upper bounds, as far as the host knows
        if not np.array_equal(sample.features, self._features):
            self._features = sample.features
            self.search.use_columns(sample.columns)
            if self._draws_features:
                self._tree_features[...] = self.gpu.upload(sample.features)
        self._start_tree(output, sample.root_key)
        self.search.fill_root(output, sample.row_key)

    def find_splits(self) -> None:
        if self.n_nodes + self._most_children() > self.capacity:
            self._enlarge(self.n_nodes + self._most_children())
        if self._draws_features:
            self._choose_features()
        self.search.find_candidates(self._level, self._n_summed)

    def split(self) -> bool:
        self._split_nodes()
        self._level += 1
        n_children = self._most_children()
        self._n_summed = n_children // 2 if self._width <= self.search.n_kept else n_children
        self._width = n_children
        self.n_nodes += n_children
        if BLIND_LEVELS <= self._level < self.shape.max_depth:
            state = self.gpu.download(self.tree.state.words).view(State.dtype)[0]
            self.n_nodes = int(state["stop"])
            self._width = self.n_nodes - int(state["first"])
            self._n_summed = self._width - int(state["n_derived"])
        return self._width > 0 and self._level < self.shape.max_depth

    def partition(self) -> None:
        self.search.partition(self._level)

    def finish_tree(self) -> None:
        if self._params.max_leaves:
            self._undo_splits()
            self.n_nodes = min(self.n_nodes, 2 * self._params.max_leaves - 1)
        self._store_tree(self._trees.reserve(self.n_nodes))

    def current_tree(self) -> GrownTree:
        return self._trees.newest()

    def leaves(self) -> Array:
        n_rows = self._binned.n_rows
        out = empty(self.gpu, n_rows, "int32")
        numbers = self._statistics.row_numbers
        arguments = self._packed, self._bitset_nodes, self._binned, out, numbers
        note_leaves = launch_over(self.gpu, partition.note_leaves, n_rows, *arguments)
        note_leaves(self._params.row_threshold, self._row_key)
        return out

    def node_weights(self) -> Array:
        return self._trees.newest_weights()

    def keep_tree(self, values: Array | None) -> None:
        if values is not None:
            self._packed.values[: len(values)] = values
        self._trees.keep(values)
        for add_tree in self._add_tree:
            add_tree(self._output)

    def trees(self) -> list[GrownTree]:
        return self._trees.fetch()

    def losses(self) -> list[int]:
        return self._losses.fetch()

    def _bind_objective(self, objective: Objective) -> None:
        gpu, n_rows, log = self.gpu, self._binned.n_rows, self._losses.words
        scores = Scores(objective.scores, self._n_outputs, n_rows)
        normalisers = self._find_normalisers = None
        if objective.loss.inverse_link is None:
            normalisers = empty(gpu, 2 * n_rows, "float64")
            self._find_normalisers = launch_over(gpu, find_normalisers, n_rows, scores, normalisers)
        objective = objective._replace(
            gradient_factor=float(objective.gradient_factor),
            hessian_factor=float(objective.hessian_factor),
            loss_factor=float(objective.loss_factor),
        )
        target_step = n_rows if objective.target.shape[0] > 1 else 0
        arguments = objective, scores, normalisers, target_step, self._statistics
        self._take_statistics = launch_over(gpu, take_statistics, n_rows, *arguments, log)

    def _most_children(self) -> int:
        return min(2 * self._width, self.shape.max_width)

    def _enlarge(self, n_nodes: int) -> None:
        smaller = self.tree
        self._allocate(max(n_nodes, 2 * self.capacity))
        for pair in zip(smaller[2:], self.tree[2:], strict=True):
            old, new = (getattr(array, "words", array) for array in pair)
            new[: old.shape[0]] = old

    def _allocate(self, capacity: int) -> None:
        """Allocate buffers for that many nodes, and bind the launches to them."""
        gpu, search, has_categories = self.gpu, self.search, self.shape.options.has_categories
        self.capacity = capacity
        # A frontier that is searched leaves space for its children, and for the levels above it.
        width = min(capacity // 2, self.shape.max_width)
        self.tree = tree = Tree(
            params=self._params,
            n_words=self._n_words,
            state=empty_structs(gpu, 1, State.dtype),
            penalties=empty_structs(gpu, 1, Penalties.dtype),
            nodes=empty_structs(gpu, capacity, Node.dtype),
            interactions=empty(gpu, capacity * self._n_words, "int64"),
            begin=empty(gpu, capacity, "int32"),
            end=empty(gpu, capacity, "int32"),
            norms=empty(gpu, capacity, "int64"),
            parents=empty(gpu, capacity // 2, "int32"),
            first_chunk=empty(gpu, width, "int32"),
        )
        size = search.n_groups * width
        candidates = Candidates(
            scores=empty(gpu, size, "float64"),
            splits=empty_structs(gpu, size, Candidate.dtype),
            bitsets=empty(gpu, size * CANDIDATE_BITSETS * has_categories, "int64"),
            n_groups=search.n_groups,
            width=width,
        )
        bits = self._extra_bits, self._repeat_bits
        self._start_tree = Launch(gpu, start_tree, 1, tree, self._statistics, *bits)
        if self._draws_features:
            kernel, features = split.choose_features, self._tree_features
            self._choose_features = launch_over(gpu, kernel, width * kernel.threads, tree, features)
        search.bind(tree, candidates)
        heap = empty(gpu, min(self._params.max_leaves, capacity), "int64")
        self._split_nodes = Launch(gpu, split.split_nodes, 1, tree, candidates, heap, search.n_kept)
        if self._params.max_leaves:
            self._undo_splits = Launch(gpu, split.undo_splits, 1, tree)
        self._trees.allocate(capacity)
        packed = partition.PackedTree(*(empty(gpu, capacity, t) for t in ("int64", "float64")))
        self._packed, self._bitset_nodes = packed, tree.nodes if has_categories else None
        arguments = tree, tree.nodes.words, packed, self._trees.words
        self._store_tree = launch_over(gpu, store_tree, capacity, *arguments)
        self._add_tree = [
            launch_over(gpu, partition.add_tree, rows.n_rows, packed, self._bitset_nodes, rows, raw)
            for rows, raw in self._scored
        ]
