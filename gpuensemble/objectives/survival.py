"""What the losses of censored times share. `data.censoring` has the target."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective
from gpuensemble.backends.rules.losses import MIN_HESSIAN
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.data.categories.responses import Response, Responses
from gpuensemble.data.censoring import Times
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import EXP
from gpuensemble.objectives.base import BaseLoss, ByName, NewtonSteps
from gpuensemble.objectives.metrics import Measure, prepared_metric
from gpuensemble.objectives.nonpointwise import ArrayLoss


class Likelihood(Protocol):
    """A loss on one set of rows. Raw scores and derivatives have the shape (1, n_rows)."""

    def __call__(self, raw: Array, out: tuple[Array, Array] | None = None) -> Deferred[float]:
        """The mean loss. The unweighted gradients and Hessians go to `out`."""


class SurvivalLoss(BaseLoss):
    task, rules, link, is_scale_free = "survival", ArrayLoss.rules, EXP, False
    bytes_per_row = 128
    risk_sign: float  # 1 if a higher raw score means an earlier event, else -1
    times = np.zeros(0)  # ascending, once fitted: where survival curves are taken by default

    def likelihood(self, backend: Backend, data: Dataset) -> Likelihood:
        raise NotImplementedError

    def fitted(
        self, backend: Backend, data: Dataset, raw: Callable[[], Array], n_rounds: int
    ) -> "SurvivalLoss":
        """A copy that can give `survival`, from the training rows and their final raw scores."""
        raise NotImplementedError

    def survival(self, backend: Backend, raw: Array, times: np.ndarray) -> Array:
        """The probability of no event up to each time: (n_rows, n_times)."""
        raise NotImplementedError

    def check(self, backend: Backend, data: Dataset, name: str) -> None:
        if not backend.xp.any(Times.of(data.target).event == 1.0):
            raise ValueError(f"{name} has no event at all: every time is right-censored.")

    def steps(self, backend: Backend, data: Dataset, objective: Objective) -> NewtonSteps:
        return _Steps(backend, data, objective, self.likelihood(backend, data))

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        return [partial(self._response, backend, data)]

    def _response(self, backend: Backend, data: Dataset) -> Response:
        xp = backend.xp
        raw = xp.zeros_like(data.target[:1, :]) + self._initial_raw(backend, data)
        gradients, hessians = xp.empty_like(raw), xp.empty_like(raw)
        self.likelihood(backend, data)(raw, (gradients, hessians))
        return Response(-gradients[0, :], xp.maximum(hessians[0, :], MIN_HESSIAN))


def saved_vector(state: ByName, name: str) -> np.ndarray:
    """An entry of a loss's state that must be finite, and ascend from 0 or more."""
    x = state.get(name)
    if (
        x is None
        or len(x) == 0
        or not np.isfinite(x).all()
        or (np.diff(x, prepend=0.0) < 0.0).any()
    ):
        raise ValueError(f"{name} is bad")
    return x


class _Steps(NewtonSteps):
    def __init__(
        self, backend: Backend, data: Dataset, objective: Objective, likelihood: Likelihood
    ) -> None:
        super().__init__(backend, data, objective)
        self.out = backend.xp.zeros_like(self.raw), backend.xp.zeros_like(self.raw)
        self.objective = objective._replace(scores=self.out[0], target=self.out[1])
        self.likelihood, self.history = likelihood, list[Deferred[float]]()

    def prepare(self, this_round: int) -> None:
        self.history.append(self.likelihood(self.raw, self.out))

    def mean_losses(self, workspace: BoostingWorkspace, unit: float) -> list[float]:
        return [mean() for mean in self.history]


def deferred_total(backend: Backend, terms: Array) -> Deferred[float]:
    """The sum of a vector, which is spent. It takes a fraction of the time of an exact one."""
    backend.accumulate(terms)
    last = backend.deferred_to_host(backend.xp.asarray(terms[-1:], copy=True))
    return lambda: float(last()[0])


def integer_weights(backend: Backend, data: Dataset) -> Array:
    integers = data.weights.integers
    return backend.xp.ones_like(to_int(data.target[0, :])) if integers is None else integers


@prepared_metric("survival")
def loss(backend: Backend, loss: SurvivalLoss, data: Dataset) -> Measure:
    return loss.likelihood(backend, data)
