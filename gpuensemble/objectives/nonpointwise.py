"""Losses whose derivatives are computed on whole arrays, and then handed to the kernels.

That suits a user's Python code, and any loss in which a row's gradient depends on other rows or on
several columns of the target.
"""

from collections.abc import Callable

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective
from gpuensemble.backends.rules.losses import LossRules, identity
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss, NewtonSteps

# Of the raw scores and the round's number: the gradients, and the non-negative Hessians.
Derivatives = Callable[[Array, int], tuple[Array, Array]]


def given_gradient(gradient: Float, hessian: Float, parameter: Float) -> Float:
    return gradient


def given_hessian(gradient: Float, hessian: Float, parameter: Float) -> Float:
    return hessian


def no_loss(gradient: Float, hessian: Float, parameter: Float, factor: Float) -> Float:
    return 0.0 * hessian


class ArrayLoss(BaseLoss):
    """A subclass gives its `link`, `derivatives`, `initial_scores` and `deferred_mean`."""

    # The objective's `scores` and `target` hold the derivatives, and these rules pass them on.
    rules = LossRules(identity, given_gradient, given_hessian, no_loss)

    def derivatives(self, backend: Backend, data: Dataset) -> Derivatives:
        """Prepare what all rounds share, such as an order of the rows. Weights come later."""
        raise NotImplementedError

    def steps(self, backend: Backend, data: Dataset, objective: Objective) -> NewtonSteps:
        return _ArraySteps(backend, data, objective, self)


class _ArraySteps(NewtonSteps):
    def __init__(
        self, backend: Backend, data: Dataset, objective: Objective, loss: ArrayLoss
    ) -> None:
        super().__init__(backend, data, objective)
        gradients, hessians = (backend.xp.zeros_like(self.raw) for _ in range(2))
        self.objective = objective._replace(scores=gradients, target=hessians)
        self.loss, self.derivatives = loss, loss.derivatives(backend, data)
        self.history: list[float] = []

    def prepare(self, this_round: int) -> None:
        objective = self.objective
        objective.scores[...], objective.target[...] = self.derivatives(self.raw, this_round)
        self.history.append(self.loss.deferred_mean(self.backend, self.raw, self.data)())

    def mean_losses(self, workspace: BoostingWorkspace, unit: float) -> list[float]:
        return self.history
