"""The host's side of boosting: the launches before and after a tree's levels."""

from gpuensemble.backends.cuda import finish, gradients
from gpuensemble.backends.cuda.encode import ColumnCodes
from gpuensemble.backends.cuda.jit.language import WARP
from gpuensemble.backends.cuda.jit.launch import Launch
from gpuensemble.backends.cuda.levels import Levels
from gpuensemble.backends.cuda.pointwise import Scores, find_normalisers
from gpuensemble.backends.cuda.runtime import Gpu
from gpuensemble.backends.cuda.threads import CHUNK_ROWS
from gpuensemble.backends.protocol import Array, GrownTree, Limits, Objective, Sample


class CudaBoosting(Levels):
    def __init__(
        self,
        gpu: Gpu,
        codes: ColumnCodes,
        raw: Array,
        objective: Objective,
        limits: Limits,
        validation: tuple[ColumnCodes, Array] | None,
    ) -> None:
        n_rows = codes.n_rows
        if codes.n_features > finish.MAX_FEATURES:
            raise ValueError(
                f"X has {codes.n_features:,} features; "
                f"a fit on CUDA takes at most {finish.MAX_FEATURES:,}."
            )
        super().__init__(gpu, codes, limits)
        self._scored = [(codes, raw)] if validation is None else [(codes, raw), validation]
        self._objective = objective._replace(
            target=gpu.contiguous(objective.target),
            weights=None if objective.weights is None else gpu.contiguous(objective.weights),
            repeats=None if objective.repeats is None else gpu.contiguous(objective.repeats),
            gradient_factor=float(objective.gradient_factor),
        )
        self._repeat_bits = 0
        if objective.repeats is not None:
            self._repeat_bits = (int(gpu.download(gpu.xp.max(objective.repeats))) - 1).bit_length()
        self._penalties = gpu.upload(limits.penalties)
        self._statistics = gradients.Statistics(
            gradients=self._empty(n_rows, "float32"),
            hessians=self._empty(n_rows, "float32"),
            counts=self._zeros(gradients.N_COUNTS),
        )
        scores = Scores(raw, raw.shape[0], n_rows)
        normalisers = self._find_normalisers = None
        if objective.loss.inverse_link is None:
            normalisers = self._empty(2 * n_rows, "float64")
            self._find_normalisers = self._launch(find_normalisers, n_rows, scores, normalisers)
        self._take_statistics = self._launch(
            gradients.take_statistics,
            n_rows,
            *(self._objective, scores, normalisers, self._statistics),
        )
        self._log = finish.TreeLog(gpu)
        self._allocate(self.blind_capacity)

    def take_gradients(self) -> None:
        # An output's raw scores stand until its own tree is kept, so its statistics can wait for
        # `plant` and share one buffer. Only what the softmax takes from the others cannot.
        if self._find_normalisers is not None:
            self._find_normalisers()

    def plant(self, output: int, sample: Sample) -> None:
        self._output = output
        self.restart(sample.columns)
        self._take_statistics(output)
        self._start_tree(sample.root_key)
        self._round_statistics(sample.row_key)

    def keep_tree(self) -> None:
        self._store_tree(self._log.reserve(self.n_nodes))
        for add_tree in self._add_tree:
            add_tree(self._output)

    def trees(self) -> list[GrownTree]:
        return self._log.fetch()

    def _allocate(self, capacity: int) -> None:
        super()._allocate(capacity)
        tree, objective, statistics = self.tree, self._objective, self._statistics
        self._start_tree = Launch(
            self.gpu,
            gradients.start_tree,
            1,
            *(tree, statistics, self._penalties, objective.extra_bits, self._repeat_bits),
        )
        self._round_statistics = self._launch(
            gradients.round_statistics,
            -(-self.rows.n_rows // CHUNK_ROWS) * WARP,
            *(tree, self.rows, objective, statistics, self.limits.row_threshold),
        )
        self._log.allocate(capacity)
        packed = finish.PackedTree(self._empty(capacity, "int64"), self._empty(capacity, "float64"))
        self._store_tree = self._launch(finish.store_tree, capacity, tree, packed, self._log.words)
        self._add_tree = [
            self._launch(finish.add_tree, codes.n_rows, packed, codes, raw)
            for codes, raw in self._scored
        ]
