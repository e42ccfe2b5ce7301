"""A fitted feed-forward network. A linear model is one with no hidden layer."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from gpuensemble.automl.inputs import Inputs
from gpuensemble.automl.table import Rows

CHUNK_VALUES = 1 << 17  # so that a layer stays in the cache
SHUFFLED_ROWS = 48  # for the importances

Layer = tuple[np.ndarray, np.ndarray]  # weights (n_in, n_out) and biases (n_out,)


def relu(z: np.ndarray) -> np.ndarray:
    return np.maximum(z, 0.0, out=z)


def logistic(z: np.ndarray) -> np.ndarray:
    values = np.multiply(z, 0.5, dtype=np.float32)
    np.tanh(values, out=values)
    values += 1.0
    values *= 0.5
    return values


def cosine(z: np.ndarray) -> np.ndarray:
    return np.cos(z, dtype=np.float32)


def silu(z: np.ndarray) -> np.ndarray:
    z *= logistic(z)
    return z


# They may overwrite their argument. Their curves are in float32, which is up to ten times as fast.
ACTIVATIONS = {"relu": relu, "silu": silu, "cosine": cosine}


def softmax(scores: np.ndarray) -> np.ndarray:
    """Over the columns, which are few, so they are laid out one after another first."""
    by_class = np.ascontiguousarray(scores.T)
    by_class = np.exp(by_class - by_class.max(axis=0))
    return (by_class / by_class.sum(axis=0)).T


def forward(x: np.ndarray, layers: list[Layer], activation: str) -> np.ndarray:
    for weights, biases in layers[:-1]:
        x = x @ weights
        x += biases
        x = ACTIVATIONS[activation](x)
    return x @ layers[-1][0] + layers[-1][1]


def mean_loss(scores: np.ndarray, target: np.ndarray, weights: np.ndarray) -> float:
    """The log loss for class indices, or else the squared error."""
    if target.dtype.kind == "f":
        return float(weights @ (scores[:, 0] - target) ** 2) / len(target)
    own = log_softmax(scores, axis=1)[np.arange(len(target)), target]
    return -float(weights @ own) / len(target)


class Network(NamedTuple):
    inputs: Inputs
    layers: list[Layer]  # the last gives a score for each class, or the standardised target
    activation: str
    direct: np.ndarray | None = None  # weights from the inputs straight to the scores
    centre: float = 0.0  # of the target
    scale: float = 1.0

    def scores(self, X: np.ndarray) -> np.ndarray:
        """In float64, so that a row's result hardly depends on the batch or the processor."""
        layers = [(weights.astype(np.float64), biases) for weights, biases in self.layers]
        size = max(CHUNK_VALUES // max(max(weights.shape) for weights, _ in layers), 64)
        scores = np.empty((len(X), len(layers[-1][1])))
        for begin in range(0, len(X), size):
            x = self.inputs.compute(X[begin : begin + size], np.float64)
            own = forward(x, layers, self.activation)
            scores[begin : begin + size] = own if self.direct is None else own + x @ self.direct
        return scores

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.scores(X)[:, 0] * self.scale + self.centre

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return softmax(self.scores(X))

    def importances(self, rows: Rows, seed: int) -> np.ndarray:
        """Each column's share of the squared changes in the scores when one is shuffled."""
        columns, sources = np.unique(self.inputs.sources, return_inverse=True)
        X = rows.sample(SHUFFLED_ROWS, seed).X[:, columns]
        stack, each = np.repeat(X[None], len(columns) + 1, axis=0), np.arange(len(columns))
        stack[each, :, each] = np.roll(X, len(X) // 2, axis=0).T
        narrow = self._replace(inputs=self.inputs._replace(sources=sources))
        scores = narrow.scores(np.concatenate(stack)).reshape(len(stack), -1)
        changes = np.zeros(rows.X.shape[1])
        changes[columns] = ((scores[:-1] - scores[-1]) ** 2).sum(axis=1)
        return changes / (changes.sum() or 1.0)
