"""The metrics of regressors. Several outputs are averaged as in scikit-learn, but for "rmse"."""

import math

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.reductions import largest_or_one
from gpuensemble.backends.rules.elementary import log1p
from gpuensemble.base.metrics import root_mean_square
from gpuensemble.data.dataset import Dataset
from gpuensemble.model.links import pointwise
from gpuensemble.objectives.base import BaseLoss, deferred_average, of_output
from gpuensemble.objectives.metrics import Measure, metric, prepared_metric


def _root_mean_squares(backend: Backend, data: Dataset, errors: Array) -> Deferred[list[float]]:
    """Of each output. `errors` is overwritten."""
    # Scaled first, so that the squares neither overflow nor vanish.
    largest = largest_or_one(abs(errors), axis=1)
    errors /= largest[:, None]
    errors *= errors
    scales = backend.deferred_to_host(largest)
    means = data.weights.deferred_means(backend, errors)
    return lambda: [a * math.sqrt(b) for a, b in zip(scales().tolist(), means(), strict=True)]


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values)


@metric("regression")
def rmse(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    sizes = _root_mean_squares(backend, data, loss.link(backend, raw) - data.target)
    return lambda: math.hypot(*sizes()) / math.sqrt(raw.shape[0])


def mean_rmse(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    """scikit-learn takes the root for each output, and then their mean."""

    def measure(raw: Array) -> Deferred[float]:
        sizes = _root_mean_squares(backend, data, loss.link(backend, raw) - data.target)
        return lambda: _mean(sizes())

    return measure


@metric("regression")
def mse(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    sizes = _root_mean_squares(backend, data, loss.link(backend, raw) - data.target)
    return lambda: _mean([size * size for size in sizes()])


@metric("regression", is_linear=True)
def mae(backend: Backend, loss: BaseLoss, raw: Array, data: Dataset) -> Deferred[float]:
    return deferred_average(backend, data, abs(loss.link(backend, raw) - data.target))


@prepared_metric("regression")
def mape(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    xp = backend.xp
    if n_zeros := int(xp.count_nonzero(data.target == 0.0)):
        raise ValueError(
            f"MAPE divides by the target, and the validation rows have {n_zeros} of zero. Use "
            "another eval_metric, such as 'mae'."
        )
    sizes = xp.maximum(abs(data.target), math.ulp(1.0))  # as in scikit-learn
    return lambda raw: deferred_average(
        backend, data, abs(loss.link(backend, raw) - data.target) / sizes
    )


@prepared_metric("regression")
def rmsle(backend: Backend, loss: BaseLoss, data: Dataset, squared: bool = False) -> Measure:
    xp, needs = backend.xp, "RMSLE takes log(1 + y), so it needs"
    if (least := float(xp.min(data.target))) <= -1.0:
        raise ValueError(f"{needs} targets above -1; the validation rows have {least:g}.")
    logs = pointwise(backend, log1p, data.target)

    def measure(raw: Array) -> Deferred[float]:
        prediction = loss.link(backend, raw)
        lowest = backend.deferred_to_host(xp.min(prediction, axis=1))
        errors = pointwise(backend, log1p, xp.maximum(prediction, math.nextafter(-1.0, 0.0)))
        errors -= logs
        sizes = _root_mean_squares(backend, data, errors)

        def result() -> float:
            if lowest().min() <= -1.0:
                raise ValueError(
                    f"{needs} predictions above -1, and one is {lowest().min():g}. Fit log1p(y) "
                    "and use 'rmse', or take a loss that predicts above zero, such as 'poisson'."
                )
            return _mean([size * size if squared else size for size in sizes()])

        return result

    return measure


@prepared_metric("regression", greater_is_better=True)
def r2(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    xp, spreads = backend.xp, []
    for output in range(loss.n_outputs):
        y = of_output(data.target, output)
        varies = bool(xp.max(y) > xp.min(y))
        spreads.append(root_mean_square(y - data.weights.mean(y), data.weights) if varies else 0.0)
    if not any(spreads):
        raise ValueError("R² needs a target that varies, and the validation rows' is constant.")

    def explained(error: float, spread: float) -> float:
        # A product overflows to infinity, where a power would raise.
        return 1.0 - (error / spread) * (error / spread) if spread else float(error == 0.0)

    def measure(raw: Array) -> Deferred[float]:
        sizes = _root_mean_squares(backend, data, loss.link(backend, raw) - data.target)
        return lambda: _mean(list(map(explained, sizes(), spreads)))

    return measure
