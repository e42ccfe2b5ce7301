"""Friedman's algorithm, one round at a time."""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, BinnedMatrix
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.fixed_point import LOSS_UNIT, MAX_SUM_BITS
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.base import parameters as valid
from gpuensemble.boosting import auto
from gpuensemble.boosting.categories import CategoryColumns
from gpuensemble.boosting.grids import GRIDS_INDEX, GridSampler
from gpuensemble.boosting.linear_start import fit_linear_start
from gpuensemble.boosting.model import Checkpoint, start_scores
from gpuensemble.boosting.settings import Settings, tree_parameters
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.structure import with_bitsets
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import BaseLoss, InitialScores
from gpuensemble.tree.grower import draw_sample, grow, row_key_of


class Plan(NamedTuple):
    """How to boost, whichever of a fit's rows it is done on."""

    backend: Backend
    loss: BaseLoss
    settings: Settings
    edges: Edges  # of the bins
    categories: CategoryColumns | None
    feature_metadata: np.ndarray  # as in `TreeParameters`, but with a row for each feature
    seed: int
    earlier: Checkpoint | None  # the model to go on from

    @property
    def is_categorical(self) -> np.ndarray:
        """By feature, whether the model's splits on it are sets."""
        return self.feature_metadata[:, record.IS_CATEGORICAL] != 0

    def bin(self, data: Dataset) -> BinnedMatrix:
        if self.categories is None:
            return self.backend.encode(data.X, self.edges)
        return self.categories.encode(self.backend, data.features, self.edges)

    def at_rate(self, learning_rate: float) -> "Plan":
        return self._replace(settings=self.settings._replace(learning_rate=learning_rate))

    def linear_start(self, data: Dataset, initial: InitialScores) -> Trees | None:
        """It leaves out the features that are split into sets, or must be monotonic."""
        if not self.settings.linear_start or self.earlier is not None:
            return None
        is_free = ~self.is_categorical & (self.feature_metadata[:, record.DIRECTION] == 0)
        arguments = np.flatnonzero(is_free), self.seed, float(self.settings.linear_start)
        trees = fit_linear_start(self.backend, self.loss, data, initial, *arguments)
        if trees is not None:
            trees.nodes = with_bitsets(trees.nodes, self.is_categorical, trees.nodes.sets)
        return trees

    def most_rounds(self, data: Dataset) -> int:
        return auto.most_rounds(data.n_rows, self.settings.learning_rate)


class DerivedParameters(NamedTuple):
    """What follows from all the training rows together, and so is the same for every shard."""

    initial: InitialScores
    tree: TreeParameters
    extra_bits: int  # as in `Objective`
    loss_unit: float  # what 1 in the workspace's log of losses stands for
    units: tuple[float, float]  # of the trees, as in `Trees`
    linear_start: Trees | None


def make_booster(plan: Plan, data: Dataset, *validation: Dataset) -> "Booster":
    """Start a booster where the training rows are."""
    loss, weights = plan.loss, data.weights
    initial = loss.initial_scores(plan.backend, data)
    if plan.earlier is not None:
        initial = initial._replace(baseline=plan.earlier.baseline)
    elif loss.initial_score is not None:
        initial = initial._replace(baseline=loss.initial_score)
    metadata = plan.feature_metadata[plan.edges.features]
    metadata[:, record.IS_CATEGORICAL] = plan.categories.by_set if plan.categories else False
    tree = tree_parameters(plan.settings, metadata, loss, initial, data)
    extra_bits = MAX_SUM_BITS if loss.is_scale_free else weights.spread_bits()
    total_weight = weights.total(data.n_rows) / weights.scale
    loss_unit = LOSS_UNIT / (total_weight * loss.n_outputs) * initial.loss_unit
    units = weights.scale * initial.divisor, initial.gradient_scale * initial.gradient_scale
    start = plan.linear_start(data, initial)
    derived = DerivedParameters(initial, tree, extra_bits, loss_unit, units, start)
    return data.features.make_trainer(Booster, plan, derived, data, *validation)


class Booster:
    """A model in the making. It keeps the raw scores of its validation sets up to date.

    If its training rows are a shard, the boosters of all shards take each step side by side.
    """

    def __init__(
        self, plan: Plan, derived: DerivedParameters, data: Dataset, *validation: Dataset
    ) -> None:
        backend, loss, initial, earlier = plan.backend, plan.loss, derived.initial, plan.earlier
        self.plan, self.baseline, self.loss_unit = plan, initial.baseline, derived.loss_unit
        self.units, self.linear_start = derived.units, derived.linear_start
        self.n_rounds = 0 if earlier is None else earlier.n_rounds
        self.params, self.grids = derived.tree, None
        if plan.settings.max_bins == "staggered":
            self.grids = GridSampler(plan.edges, plan.is_categorical, draw(plan.seed, GRIDS_INDEX))
            self.params = self.grids.adapt(self.params)
        self.validation_raws = [self._raw_scores(own) for own in validation]
        scored = list(zip(map(plan.bin, validation), self.validation_raws, strict=True))
        raw = self._raw_scores(data)
        parameters = loss.parameters if earlier is None else earlier.loss_parameters
        objective = Objective(
            loss=loss.rules,
            scores=raw,
            target=data.target,
            parameters=backend.from_host(parameters.copy()),
            weights=data.weights.values,
            repeats=data.weights.repeats,
            gradient_factor=1 / (initial.gradient_scale * initial.divisor),
            hessian_factor=1 / initial.divisor,
            loss_factor=initial.loss_factor,
            extra_bits=derived.extra_bits,
        )
        self.steps = loss.steps(backend, data.without_features(), objective)
        self.workspace = backend.boosting_workspace(
            plan.bin(data), raw, self.steps.objective, self.params, scored, data.shard
        )
        self._take_gradients()

    def _raw_scores(self, data: Dataset) -> Array:
        backend, earlier = self.plan.backend, self.plan.earlier
        raw = start_scores(backend, self.baseline, data.n_rows, data.offset)
        if data.n_rows == 0:
            return raw
        if (start := self.linear_start) is not None:
            data.features.add_scores(backend, start.add, raw, range(start.n_trees))
        if earlier is not None:
            for trees in filter(None, (earlier.start_trees, earlier.round_trees)):
                data.features.add_scores(backend, earlier.add, raw, trees)
        return raw

    def _take_gradients(self) -> None:
        self.steps.prepare(self.n_rounds)
        self.workspace.take_gradients()

    def add_round(self) -> None:
        """For each output, fit a tree to the gradients and step along it."""
        plan, workspace, params = self.plan, self.workspace, self.params
        depth, rate, n_outputs = params.max_depth, plan.settings.learning_rate, plan.loss.n_outputs
        if plan.settings.start_depth is not None:
            depth = min(plan.settings.start_depth + auto.added_depth(self.n_rounds * rate), depth)
        factor = 1.0
        if (schedule := plan.settings.learning_rate_schedule) is not None:
            factor = float(schedule(self.n_rounds))
            valid.check_argument("The result of learning_rate_schedule", factor, valid.NON_NEGATIVE)
        for output in range(n_outputs):
            tree = self.n_rounds * n_outputs + output
            sample = draw_sample(plan.seed, tree, plan.edges.features, params)
            if age := self.n_rounds % plan.settings.subsample_freq:
                sample = sample._replace(row_key=row_key_of(plan.seed, tree - age * n_outputs))
            workspace.init_root(output, self.grids.narrow(sample, tree) if self.grids else sample)
            grow(workspace, depth)
            workspace.finish_tree()
            steps = self.steps.line_search(workspace, output, params)
            if steps is not None and (most := plan.settings.max_delta_step or math.inf) < math.inf:
                steps = plan.backend.xp.clip(steps, -float(most), float(most))
            values = None if steps is None else steps * (rate * factor)
            if values is None and factor != 1.0:
                values = plan.backend.from_host(workspace.current_tree().values * factor)
            workspace.keep_tree(values)
        self.n_rounds += 1
        self._take_gradients()

    def train_scores(self) -> list[float]:
        """The training loss after each round that this booster has added."""
        return self.steps.mean_losses(self.workspace, self.loss_unit)[1:]

    def discard(self) -> None:
        """Give up the model, and free what it holds."""
        del self.workspace, self.steps

    def finish(self, n_rounds: int) -> Checkpoint:
        """The model of the first rounds, earlier ones included. The booster is then spent."""
        plan, earlier, n_outputs = self.plan, self.plan.earlier, self.plan.loss.n_outputs
        n_new = n_rounds - (0 if earlier is None else earlier.n_rounds)
        if earlier is not None and n_new == 0:
            return earlier
        trees = self.workspace.trees()[: n_new * n_outputs]
        scores = np.array(self.train_scores()[:n_new])
        parameters = plan.backend.to_host(self.steps.objective.parameters)
        self.discard()  # the table's temporaries should not add to the peak
        ranks = plan.categories.ranks if plan.categories else {}
        table = Trees.from_grown(trees, plan.edges, plan.is_categorical, n_outputs, ranks)
        if self.linear_start is not None:
            table = Trees.concatenate([table, self.linear_start])
        table.units[:] = self.units
        model = Checkpoint(
            table,
            self.baseline,
            loss=plan.loss,
            train_score=scores,
            seed=plan.seed,
            loss_parameters=parameters,
        )
        return model if earlier is None else model.after(earlier)
