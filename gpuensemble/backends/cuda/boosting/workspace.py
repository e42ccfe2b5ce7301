"""The host's side of boosting: the launches before and after a tree's levels."""

from collections.abc import Callable
from functools import partial

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.binning.streamed import Room, StreamedCodes
from gpuensemble.backends.cuda.boosting import finish, gradients
from gpuensemble.backends.cuda.boosting.dense import DenseSearch
from gpuensemble.backends.cuda.boosting.grower import Levels, Search, Shape
from gpuensemble.backends.cuda.boosting.logs import LossLog, TreeLog
from gpuensemble.backends.cuda.boosting.shard import ShardSearch
from gpuensemble.backends.cuda.boosting.sparse.search import SparseSearch
from gpuensemble.backends.cuda.pointwise import Scores, find_normalisers
from gpuensemble.backends.cuda.runtime.buffers import empty, zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.launch import Launch, launch_over
from gpuensemble.backends.protocol.backend import BinnedMatrix
from gpuensemble.backends.protocol.boosting import GrownTree, Objective, Sample, TreeParameters
from gpuensemble.backends.protocol.shards import Shard


class CudaBoosting(Levels):
    def __init__(
        self,
        gpu: Gpu,
        codes: BinnedMatrix,
        raw: Array,
        objective: Objective,
        params: TreeParameters,
        validation: tuple[BinnedMatrix, Array] | None,
        shard: Shard | None,
    ) -> None:
        room = Room()
        if isinstance(codes, StreamedCodes):
            room = codes.make_room(raw.shape[0], params.n_tree_columns)
            codes = codes.codes
        if validation is not None and isinstance(validation[0], StreamedCodes):
            validation = validation[0].codes, validation[1]
        if codes.n_columns > finish.MAX_COLUMNS:
            raise ValueError(
                f"X has {codes.n_columns:,} columns of bins; "
                f"a fit on CUDA takes at most {finish.MAX_COLUMNS:,}."
            )
        self._n_outputs, n_rows = raw.shape
        self._statistics = gradients.Statistics(
            gradients=empty(gpu, raw.size, "float32"),
            hessians=empty(gpu, raw.size, "float32"),
            counts=zeros(gpu, self._n_outputs * gradients.N_COUNTS, "int64"),
            repeats=objective.repeats,
            n_rows=n_rows,
            row_numbers=None if shard is None else gpu.upload(shard.rows),
        )
        shape = Shape.of(params)
        search: Callable[..., Search] = (
            SparseSearch if codes.is_sparse else partial(DenseSearch, room=room)
        )
        if shard is not None:
            search = partial(ShardSearch, room=room, shard=shard)
        super().__init__(gpu, search(gpu, codes, self._statistics, shape), params, shape)
        self._codes, self._shard = codes, shard
        self._scored = [(codes, raw)] if validation is None else [(codes, raw), validation]
        self._extra_bits, self._repeat_bits = objective.extra_bits, 0
        if objective.repeats is not None and n_rows > 0:
            self._repeat_bits = (int(gpu.download(gpu.xp.max(objective.repeats))) - 1).bit_length()
        self._n_unplanted = 0
        self._trees, self._losses = TreeLog(gpu), LossLog(gpu)
        self._bind_objective(objective)
        self._allocate(self.blind_capacity)

    def take_gradients(self) -> None:
        if self._n_unplanted > 0:
            self._statistics.counts[...] = 0
        self._n_unplanted = self._n_outputs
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
        self._n_unplanted -= 1
        self.restart(sample)
        self._start_tree(output, sample.root_key)
        self.search.fill_root(output, sample.row_key)

    def finish_tree(self) -> None:
        if self.plan.max_leaves:
            self._undo_splits()
            self.n_nodes = min(self.n_nodes, 2 * self.plan.max_leaves - 1)
        self._store_tree(self._trees.reserve(self.n_nodes))

    def current_tree(self) -> GrownTree:
        return self._trees.newest()

    def leaves(self) -> Array:
        n_rows = self._codes.n_rows
        out = empty(self.gpu, n_rows, "int32")
        arguments = self._packed, self._sets, self._codes, out, self._statistics.row_numbers
        note_leaves = launch_over(self.gpu, finish.note_leaves, n_rows, *arguments)
        note_leaves(self.plan.row_threshold, self._row_key)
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
        gpu, n_rows = self.gpu, self._codes.n_rows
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
        self._take_statistics = launch_over(
            gpu,
            gradients.take_statistics,
            n_rows,
            *(objective, scores, normalisers, target_step, self._statistics, self._losses.words),
        )

    def _allocate(self, capacity: int) -> None:
        super()._allocate(capacity)
        gpu, tree = self.gpu, self.tree
        bits = self._extra_bits, self._repeat_bits
        self._start_tree = Launch(
            gpu, gradients.start_tree, 1, tree, self.plan, self._statistics, *bits
        )
        if self.plan.max_leaves:
            self._undo_splits = Launch(gpu, finish.undo_splits, 1, tree)
        self._trees.allocate(capacity)
        self._packed = finish.PackedTree(
            empty(gpu, capacity, "int64"), empty(gpu, capacity, "float64")
        )
        self._sets = tree.nodes if self.shape.options.has_sets else None
        self._store_tree = launch_over(
            gpu, finish.store_tree, capacity, tree, self._packed, self._trees.words
        )
        self._add_tree = [
            launch_over(gpu, finish.add_tree, codes.n_rows, self._packed, self._sets, codes, raw)
            for codes, raw in self._scored
        ]
