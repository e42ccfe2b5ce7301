"""What a loss is to boosting, and the registry of losses.

A pointwise loss is a subclass of `BaseLoss` with a `name`, a `task` and its `rules`. All else has
a default: the link is that of the rules, and the baseline is where their mean gradient is zero.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective, TreeParameters
from gpuensemble.backends.rules.losses import MIN_HESSIAN, LossRules, identity, unit_hessian
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base.parameters import Valid
from gpuensemble.data.categories.responses import Response, Responses, ranked
from gpuensemble.data.dataset import LARGEST_TARGET, Dataset
from gpuensemble.model.links import SIGMOID, SOFTMAX, Link

ByName = Mapping[str, Any]
# A baseline is looked for this far from 0, and beyond by the range of the target.
LARGEST_LOGIT = 32.0
# By task, and then by the name that `loss=` takes.
LOSSES: dict[str, dict[str, type["BaseLoss"]]] = defaultdict(dict)


def task_of(classes: Sequence[np.ndarray]) -> str:
    """The task of a `y` whose columns have these classes. Several labels are "binary"."""
    if not classes:
        return "regression"
    return "multiclass" if len(classes[0]) > 2 else "binary"


def residual_of(data: Dataset, output: int) -> Array:
    """An output's target less its offset."""
    target = of_output(data.target, output)
    return target if data.offset is None else target - of_output(data.offset, output)


def deferred_average(backend: Backend, data: Dataset, x: Array) -> Deferred[float]:
    """The average over the outputs of their weighted means."""
    means, n_outputs = data.weights.deferred_means(backend, x), x.shape[0]
    return lambda: math.fsum(means()) / n_outputs


def of_output(x: Array, output: int) -> Array:
    """An output's row of an array that has one for each, or one for all."""
    return x[output if x.shape[0] > 1 else 0, :]


def by_row(x: Array) -> Array:
    """Scores as users see them: (n_rows,), or (n_rows, n_outputs) if there are several."""
    return x[0, :] if x.shape[0] == 1 else x.T


class InitialScores(NamedTuple):
    """Where a fit begins, and the scale at which it works, so that units do not matter."""

    baseline: np.ndarray  # (n_outputs,): the best constant raw scores
    gradient_scale: float = 1.0  # the kernels see gradients, steps and penalties divided by this
    divisor: float = 1.0  # the loss is divided by this before the penalties are added
    loss_factor: float = 1.0  # as in `Objective`
    loss_unit: float = 1.0  # turns the rule's value, at that factor, into the reported loss


class NewtonSteps:
    """A loss's part in each round of one fit. By default the kernels do it all from its rules."""

    def __init__(self, backend: Backend, data: Dataset, objective: Objective) -> None:
        self.backend, self.data, self.objective = backend, data, objective
        self.raw = objective.scores
        self._means: list[float] = []  # callbacks ask for them every round

    def prepare(self, this_round: int) -> None:
        """Bring the objective up to date, before that round's gradients are taken."""

    def line_search(
        self, workspace: BoostingWorkspace, output: int, params: TreeParameters
    ) -> Array | None:
        """The best step at each leaf of the finished tree; None to keep the Newton steps."""
        return None

    def mean_losses(self, workspace: BoostingWorkspace, unit: float) -> list[float]:
        """The loss before each round so far, given what 1 in the workspace's log stands for."""
        self._means += [total * unit for total in workspace.losses()[len(self._means) :]]
        return self._means


class BaseLoss:
    """A loss of raw scores of shape (n_outputs, n_rows). A subclass with a `name` is registered."""

    name: ClassVar[str]  # for `loss=`
    task: str = "regression"  # or "binary" or "multiclass"; it decides which estimator takes it
    rules: LossRules
    link: Link  # to be given only if it is not the `inverse_link` of the rules
    # The estimator's parameters that belong to this loss. `create` gets those that are not None.
    options: ClassVar[dict[str, Valid]] = {}
    metric: ClassVar[str] = "loss"  # the default `eval_metric`
    # What turns `train_score_` into that metric, if that is not "loss" but measures the same.
    loss_as_metric: Callable[..., np.ndarray] | None = None
    max_step: float = math.inf  # of a leaf, before the learning rate
    # Whether small gradients matter as much as large ones. They do where the target has no scale
    # of its own; under the log loss they belong to rows that are already right.
    is_scale_free: bool = True
    is_robust: ClassVar[bool] = False  # whether outliers must not decide when to stop
    needs_positive_target: ClassVar[bool] = False  # for scikit-learn's tags
    predicts_quantiles: ClassVar[bool] = False  # which are its `parameters`
    adapts_parameters: ClassVar[bool] = False  # whether they change from round to round
    bytes_per_row: int = 0  # what its `steps` hold, for a fit under a memory limit
    output_names: list[str] | None = None  # None for those of the targets or classes
    xgboost_objective: dict[str, object] | None = None  # None for the usual one of its link
    custom: Any = None  # the user's `CustomLoss` that it runs, if any
    initial_score: np.ndarray | None = None  # the baseline of a fit, if the user has given it

    def __init_subclass__(cls) -> None:
        if "rules" in vars(cls) and "link" not in vars(cls):
            cls.link = Link.of(cls.rules.inverse_link)
        if "name" in vars(cls) and LOSSES[cls.task].setdefault(cls.name, cls) is not cls:
            raise TypeError(f"There is a {cls.task} loss named {cls.name!r} already.")

    def __init__(self, parameters: np.ndarray) -> None:
        self.parameters = parameters  # of each output, for the rules
        self.n_outputs = len(parameters)
        # Whether the raw scores are the plain log odds of one target's classes.
        self.is_log_odds = self.link == SOFTMAX or (self.link == SIGMOID and self.n_outputs == 1)

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        """The loss of a fit to that many targets, labels or classes."""
        return cls(np.zeros(n_outputs))

    @classmethod
    def saved_name(cls) -> str:
        return cls.name

    def state(self) -> dict[str, object]:
        """What a saved file holds of it."""
        return {"kind": self.saved_name(), "parameters": self.parameters}

    @classmethod
    def from_state(cls, state: ByName) -> Self:
        """The inverse of `state`. It raises a `ValueError` for one that no fit gives."""
        return cls(state["parameters"])

    @property
    def is_softmax(self) -> bool:
        return self.task == "multiclass"

    @property
    def has_constant_hessian(self) -> bool:
        return self.rules.hessian is unit_hessian

    @property
    def takes_linear_start(self) -> bool:
        """Whether boosting can start from a linear model: least squares or logistic regression."""
        return self.n_outputs == 1 and self.saved_name() in ("squared_error", "log_loss")

    def is_like(self, other: "BaseLoss") -> bool:
        """Whether the raw scores of the two mean the same."""
        is_same_kind = self.saved_name() == other.saved_name()
        return is_same_kind and np.array_equal(self.parameters, other.parameters)

    def check(self, backend: Backend, data: Dataset, name: str) -> None:
        """Refuse targets for which the loss is not defined. `name` is that of their argument."""

    def _arguments(self, backend: Backend, raw: Array, data: Dataset) -> tuple[Array, Array, Array]:
        """Those of the rules."""
        inverse_link = self.rules.inverse_link
        prediction = raw if inverse_link is identity else Link.of(inverse_link)(backend, raw)
        return (
            prediction,
            self.encode(backend, data),
            backend.from_host(self.parameters[:, None]),
        )

    def encode(self, backend: Backend, data: Dataset) -> Array:
        """The target in float64, one-hot under the softmax."""
        if not self.is_softmax:
            return to_float(data.target)
        classes = backend.from_host(np.arange(self.n_outputs, dtype=np.float32)[:, None])
        return to_float(data.target == classes)

    def value(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return self.rules.value(*self._arguments(backend, raw, data), 1.0)

    def gradient(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return self.rules.gradient(*self._arguments(backend, raw, data))

    def hessian(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return self.rules.hessian(*self._arguments(backend, raw, data))

    def deferred_mean(self, backend: Backend, raw: Array, data: Dataset) -> Deferred[float]:
        """The metric "loss": the outputs' average, or under the softmax their sum."""
        values = self.value(backend, raw, data)
        means = data.weights.deferred_means(backend, values)
        divisor = 1 if self.is_softmax else values.shape[0]
        return lambda: math.fsum(means()) / divisor

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        """The default is for rules whose `value` is proportional to its factor."""
        baseline, raw = self._solve_baseline(backend, data)
        size = max(float(backend.xp.max(abs(self.value(backend, raw, data)))), 1 / LARGEST_TARGET)
        unit = size * (self.n_outputs if self.is_softmax else 1)
        return InitialScores(baseline, loss_factor=1 / size, loss_unit=unit)

    def _solve_baseline(self, backend: Backend, data: Dataset) -> tuple[np.ndarray, Array]:
        """The constants at which the mean gradients are 0, and the raw scores that they give."""
        xp, target, baseline = backend.xp, to_float(data.target), np.zeros(self.n_outputs)
        offset = xp.zeros_like(target) if data.offset is None else data.offset
        if self.initial_score is not None:
            return self.initial_score, backend.from_host(self.initial_score[:, None]) + offset
        reach = LARGEST_LOGIT + 2 * float(xp.max(abs(target) + abs(offset)))

        def slope(output: int, constant: float) -> float:
            baseline[output] = constant
            raw = backend.from_host(baseline[:, None]) + offset
            return data.weights.mean(self.gradient(backend, raw, data)[output, :])

        for output in range(self.n_outputs):
            baseline[output] = _root(partial(slope, output), reach)
        return baseline, backend.from_host(baseline[:, None]) + offset

    def steps(self, backend: Backend, data: Dataset, objective: Objective) -> NewtonSteps:
        return NewtonSteps(backend, data, objective)

    def spans_scales(self, backend: Backend, data: Dataset) -> bool:
        """Whether a step that suits some rows would be ruinous for others."""
        return False

    def quantile_shifts(self, backend: Backend, raw: Array, data: Dataset) -> np.ndarray:
        """If it `predicts_quantiles`, the constants that calibrate these held-out scores."""
        raise NotImplementedError

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        """What categories are encoded by: the target's ranks, or beside an offset the gradients."""
        if data.offset is None:
            return rank_responses(backend, data)

        def response(output: int) -> Response:
            at = backend, self._initial_raw(backend, data), data
            hessian = backend.xp.maximum(self.hessian(*at)[output, :], MIN_HESSIAN)
            return Response(-self.gradient(*at)[output, :], hessian)

        return [partial(response, output) for output in range(self.n_outputs)]

    def _initial_raw(self, backend: Backend, data: Dataset) -> Array:
        """The raw scores before the first tree: of one row, unless there is an offset."""
        raw = backend.from_host(self.initial_scores(backend, data).baseline[:, None])
        return raw if data.offset is None else raw + data.offset


def _root(slope: Callable[[float], float], reach: float) -> float:
    """Where a rising function crosses zero; 0 if it does not within reach."""
    from scipy.optimize import brentq

    direction, near, far = -np.sign(slope(0.0)), 0.0, 1.0
    while direction and near < reach:
        if slope(direction * far) * direction >= 0.0:
            return brentq(slope, direction * near, direction * far, xtol=1e-300, disp=False)
        near, far = far, 2 * far
    return 0.0


def rank_responses(backend: Backend, data: Dataset) -> Responses:
    """For each target, its ranks, which show a location, and their squares, which show a spread."""

    def response(output: int, is_squared: bool) -> Response:
        ranks = ranked(backend, residual_of(data, output), data.weights)
        return ranks._replace(residual=ranks.residual * ranks.residual) if is_squared else ranks

    outputs = range(data.target.shape[0])
    return [partial(response, k, is_squared) for k in outputs for is_squared in (False, True)]
