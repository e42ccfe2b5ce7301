"""Losses and metrics of a user's own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gpuensemble.aliases import Array, Namespace
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base.docstrings import document
from gpuensemble.data.categories.responses import Responses
from gpuensemble.data.dataset import LARGEST_TARGET, Dataset
from gpuensemble.model.links import IDENTITY, Link
from gpuensemble.objectives.base import LOSSES, BaseLoss, ByName, InitialScores, by_row
from gpuensemble.objectives.imported import ImportedLoss
from gpuensemble.objectives.nonpointwise import ArrayLoss, Derivatives

_ARGUMENTS = """
Parameters
----------
xp : module
    The Array API namespace of the fit's device.
y : array of shape (n_samples,) or (n_samples, n_outputs)
    The targets, in float64. A classifier's are 0.0 and 1.0, one-hot for more than two classes.
raw : array of shape (n_samples,) or (n_samples, n_outputs)
    The raw scores, in float64. A classifier's are log odds or logits.
"""


class CustomLoss(ABC):
    """A loss as a few array expressions. Subclass it, and pass an instance as `loss`.

    Each method answers row by row and changes neither array; weights are applied afterwards.

    Examples
    --------
    >>> from gpuensemble import CustomLoss, GradientBoostingRegressor
    >>> class PseudoHuber(CustomLoss):
    ...     def value(self, xp, y, raw):
    ...         return xp.sqrt(1 + (raw - y) ** 2) - 1
    ...
    ...     def gradient(self, xp, y, raw):
    ...         return (raw - y) / xp.sqrt(1 + (raw - y) ** 2)
    >>> model = GradientBoostingRegressor(loss=PseudoHuber(), n_estimators=5)
    >>> model.fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[3]]).round(1)
    array([0.6])
    """

    @document(_ARGUMENTS)
    @abstractmethod
    def value(self, xp: Namespace, y: Array, raw: Array) -> Array:
        """Compute the loss.

        Returns
        -------
        array of the shape of `raw`, or of shape (n_samples,)
            The loss of each raw score, or of each row.
        """

    @document(_ARGUMENTS)
    @abstractmethod
    def gradient(self, xp: Namespace, y: Array, raw: Array) -> Array:
        """Compute the loss's derivative with respect to the raw score.

        Returns
        -------
        array of the shape of `raw`
            The gradients.
        """

    @document(_ARGUMENTS)
    def hessian(self, xp: Namespace, y: Array, raw: Array) -> Array:
        """Compute the second derivative, or a bound on it. By default it is 1.

        Returns
        -------
        array of the shape of `raw`
            The Hessians. A negative one counts as 0.
        """
        return xp.ones_like(raw)

    @document(_ARGUMENTS)
    def inverse_link(self, xp: Namespace, raw: Array) -> Array:
        """Turn a regressor's raw scores into predictions. By default they are the same.

        Returns
        -------
        array of the shape of `raw`
            What `predict` gives.
        """
        return raw


@dataclass(frozen=True)
class CustomMetric:
    """A function for `eval_metric`, such as one of `sklearn.metrics`.

    Parameters
    ----------
    function : callable
        Called as ``function(y, prediction)``, and with ``sample_weight=`` if rows have weights.
        The arrays live where the fit's `X` does. For a classifier they are indices into `classes_`
        and probabilities, of the second class alone if there are two. A ranker passes the number of
        each row's query as ``groups=``, if the function has that parameter.
    greater_is_better : bool
        Whether early stopping looks for its highest value rather than its lowest.
    name : str, default=None
        Its key in `evals_result_`; by default the function's name.

    Examples
    --------
    >>> from sklearn.metrics import r2_score
    >>> from gpuensemble import CustomMetric, GradientBoostingRegressor
    >>> X, y = [[0], [1], [2], [3]], [0, 0, 1, 1]
    >>> metric = CustomMetric(r2_score, greater_is_better=True)
    >>> model = GradientBoostingRegressor(n_estimators=5, eval_metric=metric)
    >>> list(model.fit(X, y, X_val=X, y_val=y).evals_result_["validation"])
    ['r2_score']
    """

    function: Callable[..., float]
    _: KW_ONLY
    greater_is_better: bool
    name: str | None = None


@dataclass(frozen=True, kw_only=True)
class _CustomLink(Link):
    custom: CustomLoss

    def __call__(self, backend: Backend, raw: Array) -> Array:
        prediction = self.custom.inverse_link(backend.xp, by_row(raw))
        return backend.xp.reshape(prediction, (raw.shape[1], -1)).T


def has_inverse_link(loss: CustomLoss) -> bool:
    """Whether it has one of its own, be that set on the instance or on any of its classes."""
    return getattr(loss.inverse_link, "__func__", None) is not CustomLoss.inverse_link


class CustomLossAdapter(ArrayLoss):
    """A `CustomLoss` as a `BaseLoss`. A classifier's has the link of the log loss."""

    custom: CustomLoss

    def __init__(self, custom: CustomLoss, task: str, n_outputs: int) -> None:
        super().__init__(np.zeros(n_outputs))
        self.custom, self.task, self.bytes_per_row = custom, task, 72 * n_outputs
        self.link = IDENTITY if task == "regression" else LOSSES[task]["log_loss"].link
        if has_inverse_link(custom):
            if task != "regression":
                raise ValueError(
                    "A classifier's loss takes no inverse_link: its scores are log odds."
                )
            self.link = _CustomLink(f"{type(custom).__name__}.inverse_link", custom=custom)

    @classmethod
    def saved_name(cls) -> str:
        return "custom"

    def _call(self, backend: Backend, method: str, raw: Array, y: Array) -> Array:
        """The checked answer of a method, with a row for each output."""
        xp, y = backend.xp, by_row(y)
        answer = getattr(self.custom, method)(xp, y, by_row(raw))
        shape, given = tuple(y.shape), tuple(getattr(answer, "shape", ()))
        name = f"{type(self.custom).__name__}.{method}"
        if given != shape and not (method == "value" and given == shape[:1]):
            raise ValueError(f"{name} must return an array of shape {shape}; got shape {given}.")
        answer = xp.astype(answer, xp.float64, copy=False)
        if not xp.all(xp.isfinite(answer)):
            raise ValueError(f"{name} returned NaN or infinity.")
        return xp.reshape(answer, (shape[0], math.prod(given[1:]))).T

    def value(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return self._call(backend, "value", raw, self.encode(backend, data))

    def gradient(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return self._call(backend, "gradient", raw, self.encode(backend, data))

    def hessian(self, backend: Backend, raw: Array, data: Dataset) -> Array:
        return self._call(backend, "hessian", raw, self.encode(backend, data))

    def derivatives(self, backend: Backend, data: Dataset) -> Derivatives:
        y = self.encode(backend, data)

        def at(raw: Array, this_round: int) -> tuple[Array, Array]:
            gradients, hessians = (self._call(backend, x, raw, y) for x in ("gradient", "hessian"))
            if this_round == 0 and not data.means(to_float(hessians > 0.0)).any():
                raise ValueError(
                    f"{type(self.custom).__name__}.hessian is nowhere positive, so no Newton step "
                    "can be taken. Leave the method out to take gradient steps."
                )
            return gradients, backend.xp.maximum(hessians, 0.0)

        return at

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        baseline, raw = self._solve_baseline(backend, data)
        largest = float(backend.xp.max(abs(self.gradient(backend, raw, data))))
        return InitialScores(baseline, max(largest, 1 / LARGEST_TARGET))

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        if self.task == "regression":
            return super().category_responses(backend, data)
        log_loss = LOSSES[self.task]["log_loss"].create(self.n_outputs, {})
        return log_loss.category_responses(backend, data)


def load_loss(task: str, state: ByName, custom: CustomLoss | None = None) -> BaseLoss:
    """The loss of that `state`. A custom one needs a stand-in for its code."""
    if not len(state["parameters"]):
        raise ValueError("parameters does not have one for each output")
    if state["kind"] == CustomLossAdapter.saved_name() and custom is not None:
        return CustomLossAdapter(custom, task, len(state["parameters"]))
    if state["kind"] == ImportedLoss.saved_name():
        return ImportedLoss.restored(task, state)
    for loss in LOSSES[task].values():
        if loss.saved_name() == state["kind"]:
            return loss.from_state(state)
    raise ValueError(f"there is no {task} loss of the kind {state['kind']!r}")
