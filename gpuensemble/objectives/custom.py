"""Losses and metrics of a user's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective
from gpuensemble.backends.rules import losses as rules
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.boosting.rows import Rows, by_row
from gpuensemble.data.examples import LARGEST_TARGET
from gpuensemble.objectives.losses import BoostingLoss, Start
from gpuensemble.objectives.steps import NewtonSteps

# The best constant is looked for this far from 0, and beyond by the range of the target.
LARGEST_LOGIT = 32.0


class CustomLoss(ABC):
    """A loss as a few array expressions. Subclass it, and pass an instance as `loss`.

    `xp` is the Array API namespace of the fit's device. `y` and `raw` are float64 arrays of one
    shape: (n_rows,), or (n_rows, n_outputs) for several targets, labels or more than two classes.
    A classifier's `y` holds 0.0 and 1.0, and its raw scores are log odds or logits. Each method
    answers row by row and changes neither array; weights are applied afterwards.
    """

    @abstractmethod
    def value(self, xp: Any, y: Array, raw: Array) -> Array:
        """The loss, of the shape of `raw` or (n_rows,)."""

    @abstractmethod
    def gradient(self, xp: Any, y: Array, raw: Array) -> Array:
        """The loss's derivative with respect to the raw score."""

    def hessian(self, xp: Any, y: Array, raw: Array) -> Array:
        """The second derivative, or a bound on it; negative counts as 0. By default 1."""
        return xp.ones_like(raw)

    def inverse_link(self, xp: Any, raw: Array) -> Array:
        """What a regressor predicts at these raw scores. By default, the scores."""
        return raw


@dataclass(frozen=True)
class CustomMetric:
    """A function for `eval_metric`, such as one of `sklearn.metrics`.

    It is called as ``function(y, prediction)``, and with ``sample_weight=`` if rows have weights.
    The arrays live where the fit's `X` does. For a classifier they are indices into `classes_`
    and probabilities, of the second class alone if there are two.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    greater_is_better: bool
    name: str | None = None  # in `evals_result_`; by default the function's


def has_inverse_link(loss: CustomLoss) -> bool:
    """Whether it has one of its own, be that set on the instance or on any of its classes."""
    return getattr(loss.inverse_link, "__func__", None) is not CustomLoss.inverse_link


class GivenLoss(BoostingLoss):
    """A `CustomLoss` in the engine. A classifier's has the `link` of its log loss."""

    rule = rules.GIVEN

    def __init__(self, custom: CustomLoss, n_outputs: int, link: BoostingLoss | None) -> None:
        if link is not None and has_inverse_link(custom):
            raise ValueError("A classifier's loss takes no inverse_link: its scores are log odds.")
        super().__init__(np.zeros(n_outputs))
        self.custom, self.link = custom, link
        self.is_softmax = link is not None and link.is_softmax

    def target(self, backend: Backend, rows: Rows) -> Array:
        """`y` for the user's methods."""
        if not self.is_softmax:
            return by_row(to_float(rows.target))
        classes = backend.from_host(np.arange(self.n_outputs, dtype=np.float32)[:, None])
        return to_float(rows.target == classes).T

    def call(self, backend: Backend, method: str, y: Array, raw: Array) -> Array:
        """The answer of a method, with a row for each output."""
        xp, shape = backend.xp, tuple(y.shape)
        answer = getattr(self.custom, method)(xp, y, by_row(raw))
        given = tuple(getattr(answer, "shape", ()))
        name = f"{type(self.custom).__name__}.{method}"
        if given != shape and not (method == "value" and given == shape[:1]):
            raise ValueError(f"{name} must return an array of shape {shape}; got shape {given}.")
        answer = xp.reshape(
            xp.astype(answer, xp.float64, copy=False), (shape[0], math.prod(given[1:]))
        ).T
        if not xp.all(xp.isfinite(answer)):
            raise ValueError(f"{name} returned NaN or infinity.")
        return answer

    def start(self, backend: Backend, rows: Rows) -> Start:
        xp, y, baseline = backend.xp, self.target(backend, rows), np.zeros(self.n_outputs)
        offset = xp.zeros_like(to_float(rows.target)) if rows.offset is None else rows.offset
        reach = LARGEST_LOGIT + 2 * float(xp.max(xp.abs(to_float(rows.target)) + xp.abs(offset)))

        def gradients() -> Array:
            return self.call(backend, "gradient", y, backend.from_host(baseline[:, None]) + offset)

        for output in range(self.n_outputs):

            def slope(constant: float, output: int = output) -> float:
                baseline[output] = constant
                return rows.weights.mean(gradients()[output, :])

            baseline[output] = _zero_of(slope, reach)
        return Start(baseline, max(float(xp.max(xp.abs(gradients()))), 1 / LARGEST_TARGET))

    def steps(self, backend: Backend, rows: Rows, objective: Objective) -> NewtonSteps:
        return _GivenSteps(backend, rows, objective, self)

    def log_odds(self, raw: Array) -> Array:
        return raw

    def predict(self, backend: Backend, raw: Array) -> Array:
        if self.link is not None:
            return self.link.predict(backend, raw)
        prediction = self.custom.inverse_link(backend.xp, by_row(raw))
        return backend.xp.reshape(prediction, (raw.shape[1], -1)).T

    def deferred_mean(self, backend: Backend, raw: Array, rows: Rows) -> Deferred[float]:
        values = self.call(backend, "value", self.target(backend, rows), raw)
        means = rows.weights.deferred_means(backend, values)
        return lambda: math.fsum(means()) / (1 if self.is_softmax else values.shape[0])


def _zero_of(slope: Callable[[float], float], reach: float) -> float:
    """Where a rising function crosses zero; 0 if it does not within reach."""
    from scipy.optimize import brentq

    direction = -np.sign(slope(0.0))
    near, far = 0.0, 1.0
    while direction and near < reach:
        if slope(direction * far) * direction >= 0.0:
            return brentq(slope, direction * near, direction * far, xtol=1e-300, disp=False)
        near, far = far, 2 * far
    return 0.0


class _GivenSteps(NewtonSteps):
    def __init__(self, backend: Backend, rows: Rows, objective: Objective, loss: GivenLoss) -> None:
        super().__init__(backend, rows, objective)
        gradients, hessians = (backend.xp.zeros_like(self.raw) for _ in range(2))
        self.objective = objective._replace(scores=gradients, target=hessians)
        self.loss, self.y = loss, loss.target(backend, rows)
        self.logged: list[float] = []

    def prepare(self, this_round: int) -> None:
        backend, loss = self.backend, self.loss
        self.objective.scores[...] = loss.call(backend, "gradient", self.y, self.raw)
        hessians = loss.call(backend, "hessian", self.y, self.raw)
        if this_round == 0 and not self.rows.means(to_float(hessians > 0.0)).any():
            raise ValueError(
                f"{type(loss.custom).__name__}.hessian is nowhere positive, so no Newton step "
                "can be taken. Leave the method out to take gradient steps."
            )
        self.objective.target[...] = backend.xp.maximum(hessians, 0.0)
        self.logged.append(loss.mean(backend, self.raw, self.rows))

    def mean_losses(self, workspace: BoostingWorkspace, unit: float) -> list[float]:
        return self.logged
