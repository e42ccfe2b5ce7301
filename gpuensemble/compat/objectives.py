"""Another library's objective as one of our losses, or else as formulas."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, softmax

from gpuensemble.aliases import Array, Namespace
from gpuensemble.boosting import CustomLoss
from gpuensemble.compat.data import on_host

Pair = tuple[np.ndarray, np.ndarray]
Weights = np.ndarray | None
Gain = str | list[float]  # as the ranker takes it

LINKS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda raw: raw,
    "sigmoid": expit,
    "softmax": lambda raw: softmax(raw, axis=1),
    "exp": np.exp,
    "step": lambda raw: (raw > 0) * 1.0,
    "sort": lambda raw: np.sort(raw, axis=1) if raw.ndim == 2 else raw,
}
# The least mean of which the logarithm is taken.
TINY = 1e-15


class Objective(NamedTuple):
    metric: str  # the library's name for its default metric
    link: str = "identity"
    loss: str | None = None  # ours, if it has the same gradient
    # Of raw scores, targets and weights, where `loss` is None or cannot take the labels.
    derivatives: Callable[[np.ndarray, np.ndarray, Weights], Pair] | None = None
    options: Mapping[str, Any] = {}  # our parameters that go with `loss`
    hessian_factor: float = 1.0  # the library's Hessian over ours
    start: Callable[[np.ndarray, Weights], np.ndarray] | None = None  # if not from the mean
    loss_factor: float = 1.0  # our loss over the library's
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray  # the labels as `loss` takes them

    def raw_score_of(self, mean: np.ndarray) -> np.ndarray:
        if self.link == "sigmoid":
            return logit(np.clip(mean, TINY, 1 - TINY))
        return np.log(np.maximum(mean, TINY)) if self.link in ("exp", "softmax") else mean

    def initial_score(self, y: np.ndarray, weights: Weights) -> np.ndarray:
        if self.start is None:
            return self.raw_score_of(np.average(y, axis=0, weights=weights))
        return self.start(y, weights)

    def newton_step(self, raw: np.ndarray | float, y: np.ndarray, weights: Weights) -> np.ndarray:
        """A constant raw score after one Newton step."""
        assert self.derivatives is not None
        pair = self.derivatives(np.full(y.shape, raw), y, weights)
        gradient, hessian = (np.average(x, axis=0, weights=weights) for x in pair)
        return raw - gradient / np.maximum(hessian, TINY)


def squared_error(raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    return raw - y, np.ones_like(raw)


def logistic(raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    p = expit(raw)
    return p - y, np.maximum(p * (1 - p), TINY)


def multinomial(raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    p = softmax(raw, axis=1)
    return p - y, np.maximum(2 * p * (1 - p), TINY)


def zeros(y: np.ndarray, weights: Weights) -> np.ndarray:
    return np.zeros(y.shape[1:])


def ranking(metric: str, loss: str, top: int, gain: Gain, hessian_factor: float = 1) -> Objective:
    options = {"truncation_level": top, "gain": gain}
    return Objective(metric, "identity", loss, None, options, hessian_factor, zeros)


def quantile(q: float, y: np.ndarray, weights: Weights, unweighted: Any = "linear") -> np.ndarray:
    return np.quantile(
        y, q, weights=weights, method=unweighted if weights is None else "inverted_cdf"
    )


def one_hot(labels: np.ndarray, n_classes: int) -> np.ndarray:
    y = labels[:, None] == np.arange(n_classes)
    if n_classes < 2 or np.count_nonzero(y) != len(labels):
        raise ValueError(
            f"Labels must be whole numbers from 0 to num_class - 1, and num_class at least 2; got "
            f"labels from {labels.min():g} to {labels.max():g} and num_class={n_classes}."
        )
    return y


class GivenDerivatives(CustomLoss):
    """A regressor's loss, from a function that gives the gradients and Hessians together."""

    def __init__(self, function: Callable[[np.ndarray], Pair] | None = None) -> None:
        self._function = function
        self._hessian: Array | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Without the function, which holds the training rows."""
        return GivenDerivatives, ()

    def value(self, xp: Namespace, y: Array, raw: Array) -> Array:
        return xp.zeros_like(raw)

    def gradient(self, xp: Namespace, y: Array, raw: Array) -> Array:
        assert self._function is not None
        pair = [on_host(x) for x in self._function(on_host(raw).copy())]
        if [x.size for x in pair] != [raw.size] * 2:
            raise ValueError(
                f"The objective must return a gradient and a Hessian of shape {raw.shape}; got "
                f"shapes {[x.shape for x in pair]}."
            )
        gradient, self._hessian = (xp.asarray(x.reshape(raw.shape)) for x in pair)
        return gradient

    def hessian(self, xp: Namespace, y: Array, raw: Array) -> Array:
        if self._hessian is None:
            self.gradient(xp, y, raw)
        hessian, self._hessian = self._hessian, None
        return hessian
