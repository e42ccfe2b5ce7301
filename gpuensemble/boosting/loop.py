"""Friedman's algorithm, one round at a time."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, BinnedMatrix
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.matrices import Edges
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.fixed_point import LOSS_UNIT, MAX_SUM_BITS
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.boosting import auto
from gpuensemble.boosting.categories import CategoryColumns
from gpuensemble.boosting.grids import GRIDS_INDEX, GridDraws
from gpuensemble.boosting.model import Model, start_scores
from gpuensemble.boosting.settings import Settings, tree_parameters
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.table import TreeTable
from gpuensemble.objectives.base import BaseLoss, InitialScores
from gpuensemble.tree.grower import draw_sample, grow


class Task(NamedTuple):
    """What all the models of one fit share."""

    backend: Backend
    loss: BaseLoss
    edges: Edges
    is_staggered: bool  # whether a feature's columns are grids, of which a tree takes one
    feature_metadata: np.ndarray  # as in `TreeParameters`, but with a row for each feature
    categories: CategoryColumns
    seed: int
    earlier: Model | None  # the model to go on from

    @property
    def is_categorical(self) -> np.ndarray:
        """By feature, whether the model's splits on it are sets."""
        return self.feature_metadata[:, record.IS_CATEGORICAL] != 0

    def encode(self, data: Dataset) -> BinnedMatrix:
        return self.categories.encode(self.backend, data.X, self.edges)


class Setup(NamedTuple):
    """What a booster needs to know of all its training rows together."""

    settings: Settings
    start: InitialScores
    params: TreeParameters
    extra_bits: int  # as in `Objective`
    loss_unit: float  # what 1 in the workspace's log of losses stands for

    @classmethod
    def of(cls, task: Task, settings: Settings, rows: Dataset) -> "Setup":
        loss, weights = task.loss, rows.weights
        start = loss.initial_scores(task.backend, rows)
        if task.earlier is not None:
            start = start._replace(baseline=task.earlier.baseline)
        feature_metadata = task.feature_metadata[task.edges.features]
        feature_metadata[:, record.IS_CATEGORICAL] = task.categories.by_set
        params = tree_parameters(settings, feature_metadata, loss, start, rows)
        extra_bits = MAX_SUM_BITS if loss.is_scale_free else weights.spread_bits()
        total_weight = weights.total(rows.n_rows) / weights.scale
        loss_unit = LOSS_UNIT / (total_weight * loss.n_outputs) * start.loss_unit
        return cls(settings, start, params, extra_bits, loss_unit)


class Booster:
    """A model in the making. It keeps the raw scores of its validation rows up to date.

    If its training rows are a shard, the boosters of all shards take each step side by side.
    """

    def __init__(self, task: Task, setup: Setup, train: Dataset, validation: Dataset | None):
        backend, loss, rows = task.backend, task.loss, train.without_features()
        self.task, self.shard = task, rows.shard
        self.settings, self.start, self.params, _, self.loss_unit = setup
        self.n_rounds, parameters = 0, loss.parameters
        if task.earlier is not None:
            self.n_rounds, parameters = task.earlier.n_rounds, task.earlier.loss_parameters
        self.grids = None
        if task.is_staggered:
            self.grids = GridDraws(task.edges, task.is_categorical, draw(task.seed, GRIDS_INDEX))
            self.params = self.grids.adapt(self.params)
        scored = None
        if validation is not None:
            self.validation_raw = self._raw_scores(validation)
            scored = task.encode(validation), self.validation_raw
        raw = self._raw_scores(train)
        objective = _objective(loss, setup, rows, raw, backend.from_host(parameters.copy()))
        self.steps = loss.steps(backend, rows, objective)
        self.workspace = backend.boosting_workspace(
            task.encode(train),
            raw,
            self.steps.objective,
            self.params,
            scored,
            self.shard,
        )
        self._take_gradients()

    def _raw_scores(self, data: Dataset) -> Array:
        backend, earlier = self.task.backend, self.task.earlier
        raw = start_scores(backend, self.start.baseline, data.n_rows, data.offset)
        if earlier is not None and data.n_rows > 0:
            data.features.add_scores(backend, earlier.add, raw, range(earlier.trees.n_trees))
        return raw

    def _take_gradients(self) -> None:
        self.steps.prepare(self.n_rounds)
        self.workspace.take_gradients()

    def add_round(self) -> None:
        """For each output, fit a tree to the gradients and step along it."""
        task, workspace, params = self.task, self.workspace, self.params
        depth = params.max_depth
        if self.settings.start_depth is not None:
            added = auto.added_levels(self.n_rounds * self.settings.learning_rate)
            depth = min(self.settings.start_depth + added, depth)
        for output in range(task.loss.n_outputs):
            tree = self.n_rounds * task.loss.n_outputs + output
            sample = draw_sample(task.seed, tree, task.edges.features, params)
            workspace.init_root(output, self.grids.narrow(sample, tree) if self.grids else sample)
            grow(workspace, depth)
            workspace.finish_tree()
            steps = self.steps.line_search(workspace, output, params)
            workspace.keep_tree(None if steps is None else steps * self.settings.learning_rate)
        self.n_rounds += 1
        self._take_gradients()

    def train_scores(self) -> list[float]:
        """The training loss after each round that this booster has added."""
        return self.steps.mean_losses(self.workspace, self.loss_unit)[1:]

    def discard(self) -> None:
        """Give up the model, and free what it holds."""
        del self.workspace, self.steps

    def finish(self, n_rounds: int) -> Model:
        """The model of the first rounds, earlier ones included. The booster is then spent."""
        task, earlier, n_outputs = self.task, self.task.earlier, self.task.loss.n_outputs
        n_new = n_rounds - (0 if earlier is None else earlier.n_rounds)
        if earlier is not None and n_new == 0:
            return earlier
        trees = self.workspace.trees()[: n_new * n_outputs]
        scores = np.array(self.train_scores()[:n_new])
        parameters = task.backend.to_host(self.steps.objective.parameters)
        self.discard()  # the table's temporaries should not add to the peak
        table = TreeTable.from_grown(
            trees, task.edges, task.is_categorical, n_outputs, task.categories.ranks
        )
        model = Model(task.loss, self.start.baseline, table, scores, task.seed, parameters)
        return model if earlier is None else model.after(earlier)


def make_booster(
    task: Task, settings: Settings, train: Dataset, validation: Dataset | None
) -> Booster:
    """Start a booster where the training rows are."""
    setup = Setup.of(task, settings, train)
    return train.features.make_trainer(Booster, task, setup, train, validation)


def _objective(
    loss: BaseLoss, setup: Setup, rows: Dataset, raw: Array, parameters: Array
) -> Objective:
    start = setup.start
    return Objective(
        loss=loss.rules,
        scores=raw,
        target=rows.target,
        parameters=parameters,
        weights=rows.weights.values,
        repeats=rows.weights.repeats,
        gradient_factor=1 / (start.gradient_scale * start.divisor),
        hessian_factor=1 / start.divisor,
        loss_factor=start.loss_factor,
        extra_bits=setup.extra_bits,
    )
