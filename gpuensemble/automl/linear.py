"""Ridge and logistic regression, perhaps with random Fourier features, which stand for a kernel."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from gpuensemble.automl.mlp import Batch
from gpuensemble.automl.network import Layer, cosine, mean_loss, softmax

RIDGE_PENALTIES = np.logspace(-4, 4, 17)
LOGISTIC_PENALTIES = 100.0 / 5.0 ** np.arange(7)  # descending, so that each starts from the last
MOST_ITERATIONS = 25
# Beside the random features, whose squares add up to 8, the inputs themselves are scaled by this.
DIRECT_SIZE, FOURIER_SIZE = 0.3, 4.0


class LinearSettings(NamedTuple):
    n_components: int = 0  # random Fourier features
    frequency: float = 0.6  # their typical size, for a row at a typical distance from the mean
    n_ramps: int = 0
    penalty: float | None = None  # None chooses it


class LinearFit(NamedTuple):
    layers: list[Layer]
    direct: np.ndarray | None  # as in `Network`
    penalty: float


def train_linear(
    train: Batch,
    held_out: Batch | None,
    n_classes: int,
    settings: LinearSettings,
    relevance: np.ndarray,
    time_used: Callable[[], float],
    seed: int,
) -> LinearFit:
    """The random features vary along each input in proportion to its `relevance`."""
    hidden: list[Layer] = []
    sizes, n_inputs = np.ones(len(relevance), np.float32), len(relevance)
    if n := settings.n_components:
        rng = np.random.default_rng(seed)
        length = math.sqrt(relevance**2 @ train.inputs.var(axis=0)) or 1.0
        spread = settings.frequency * relevance[:, None] / length * rng.lognormal(0.0, 0.3, n)
        phases = rng.uniform(0.0, 2 * math.pi, n).astype(np.float32)
        hidden = [((rng.normal(size=spread.shape) * spread).astype(np.float32), phases)]
        sizes = np.array([DIRECT_SIZE] * n_inputs + [FOURIER_SIZE / math.sqrt(n)] * n, np.float32)

    def design(x: np.ndarray) -> np.ndarray:
        return np.hstack([x, *(cosine(x @ weights + biases) for weights, biases in hidden)]) * sizes

    X = design(train.inputs)
    centres = (train.weights @ X / len(X)).astype(np.float32)
    X -= centres
    rooted = X * np.sqrt(train.weights)[:, None]
    rooted = rooted.astype(np.float32) if n_classes else rooted
    variances, axes = np.linalg.eigh((rooted.T @ rooted).astype(np.float64))
    variances, path = variances.clip(0.0), LOGISTIC_PENALTIES if n_classes else RIDGE_PENALTIES
    path = path if settings.penalty is None else np.array([settings.penalty])
    if n_classes:
        held = held_out and held_out._replace(inputs=design(held_out.inputs) - centres)
        problem = train._replace(inputs=X), held, n_classes, variances, axes
        weights, biases, penalty = _logistic(*problem, path, time_used)
    else:
        target = train.target * np.sqrt(train.weights)
        solution, penalty = _ridge(target @ rooted @ axes, target, variances, path)
        weights, biases = (axes @ solution)[:, None], np.zeros(1)
    weights, biases = weights * sizes[:, None], biases - centres @ weights
    if not hidden:
        return LinearFit([(weights, biases)], None, penalty)
    return LinearFit([*hidden, (weights[n_inputs:], biases)], weights[:n_inputs], penalty)


def _ridge(
    projections: np.ndarray, target: np.ndarray, variances: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, float]:
    """Along the principal axes, under the penalty with the highest marginal likelihood."""
    solutions, total = projections / (variances + penalties[:, None]), target @ target
    unexplained = np.maximum(total - solutions @ projections, 1e-12 * total + 1e-300)
    complexity = np.log1p(variances / penalties[:, None]).sum(axis=1)
    best = np.argmin(len(target) * np.log(unexplained) + complexity)
    return solutions[best], float(penalties[best])


def _logistic(
    train: Batch,
    held_out: Batch | None,
    n_classes: int,
    variances: np.ndarray,
    axes: np.ndarray,
    penalties: np.ndarray,
    time_used: Callable[[], float],
) -> tuple[np.ndarray, np.ndarray, float]:
    """L-BFGS along the principal axes, each scaled by about its curvature, with less and less
    penalty until the held-out rows get worse.
    """
    X, n_rows = train.inputs, len(train.target)
    is_own = train.target[:, None] == range(n_classes)
    priors = train.weights @ is_own / n_rows
    curvature = np.maximum(priors * (1 - priors), 1e-4)
    # A row for each axis, and last the biases.
    solution = np.vstack([np.zeros((len(axes), n_classes)), np.log(priors + 1e-9)])

    def objective(flat: np.ndarray, units: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        trial = flat.reshape(units.shape) * units
        proba = softmax(X @ np.float32(axes @ trial[:-1]) + trial[-1])
        errors = (proba - is_own) * train.weights[:, None]
        likelihood = train.weights @ np.log(proba[is_own] + 1e-300)
        loss = penalty / 2 * (trial[:-1] ** 2).sum() - likelihood
        slopes = axes.T @ (X.T @ np.float32(errors)) + penalty * trial[:-1]
        return loss, (np.vstack([slopes, errors.sum(axis=0)]) * units).ravel()

    def stop_if_late(_: object) -> None:
        if time_used() >= 1.0:
            raise StopIteration

    best, lowest = (axes @ solution[:-1], solution[-1], float(penalties[0])), math.inf
    for penalty in penalties.tolist():
        units = np.vstack([variances[:, None] * curvature + penalty, n_rows * curvature]) ** -0.5
        options = {"maxiter": MOST_ITERATIONS * (1 if held_out else 3), "ftol": 1e-5}
        start, arguments = (solution / units).ravel(), (units, penalty)
        found = minimize(
            objective, start, arguments, "L-BFGS-B", True, callback=stop_if_late, options=options
        )
        solution = found.x.reshape(units.shape) * units
        weights, biases = axes @ solution[:-1], solution[-1]
        loss = mean_loss(held_out.inputs @ weights + biases, *held_out[1:]) if held_out else 0.0
        if loss >= lowest:
            break
        best, lowest = (weights, biases, penalty), loss
        if time_used() >= 1.0:
            break
    return best
