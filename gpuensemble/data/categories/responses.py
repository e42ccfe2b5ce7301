"""The targets as a category's statistics take them: gradients, and their curvature."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.weights import Weights

# More outputs than this are projected onto as many random directions.
MOST_RESPONSES = 16
PROJECTION_KEY = 0x2545F491
# Outliers are clipped this many times the central 98% of the values beyond it.
TAIL, REACH = 0.01, 3.0


class Response(NamedTuple):
    """Some rows' sum of residuals over their sum of Hessians is the step that suits them."""

    residual: Array  # the negative gradient: float64 (n_rows,)
    hessian: Array  # positive float64 (n_rows,)


# Each is made when it is needed, since a response takes 16 bytes a row.
Responses = Sequence[Callable[[], Response]]


def of_targets(backend: Backend, data: Dataset) -> Responses:
    """For trees that fit means, or class probabilities."""
    columns = [data.target[k, :] for k in range(data.target.shape[0])]
    if not data.classes:
        return [partial(clipped, backend, column, data.weights) for column in columns]
    return [
        partial(_of_class, backend, column, label)
        for column, labels in zip(columns, data.classes, strict=True)
        for label in range(len(labels) == 2, len(labels))
    ]


def _of_class(backend: Backend, labels: Array, label: int) -> Response:
    return Response(to_float(labels == label), backend.xp.ones_like(labels))


def clipped(backend: Backend, values: Array, weights: Weights) -> Response:
    """Clip outliers, which would hide all other differences."""
    xp = backend.xp
    everyone, integers = xp.zeros_like(values, dtype=xp.int32), weights.as_integers()
    low, high = (
        float(backend.group_quantiles(everyone, values, integers, 1, quantile)[0])
        for quantile in (TAIL, 1 - TAIL)
    )
    if reach := REACH * (high - low):
        values = xp.minimum(xp.maximum(values, low - reach), high + reach)
    return Response(values, xp.ones_like(values))


def ranked(backend: Backend, values: Array, weights: Weights) -> Response:
    """The weight of smaller values less that of larger ones."""
    xp, order = backend.xp, backend.xp.argsort(values)
    if (integers := weights.as_integers()) is None:
        integers = xp.ones_like(order)
    running = xp.cumulative_sum(xp.take(integers, order), include_initial=True)
    ascending = xp.take(values, order)
    below, up_to = (
        xp.take(running, xp.searchsorted(ascending, values, side=side))
        for side in ("left", "right")
    )
    return Response(to_float(below + up_to - running[-1]), xp.ones_like(values))


def standardised(backend: Backend, responses: Responses, weights: Weights) -> Responses:
    """At most MOST_RESPONSES, with residuals of mean 0 and variance 1, and Hessians of mean 1."""
    if len(responses) > MOST_RESPONSES:
        responses = [partial(_projected, responses, axis) for axis in range(MOST_RESPONSES)]
    return [partial(_standardised, backend, response, weights) for response in responses]


def _projected(responses: Responses, axis: int) -> Response:
    residual, hessian = 0.0, 0.0
    for output, response in enumerate(responses):
        own, sign = response(), 2.0 * (draw(draw(PROJECTION_KEY, axis), output) & 1) - 1.0
        residual, hessian = residual + float(sign) * own.residual, hessian + own.hessian
    return Response(residual, hessian)


def _standardised(backend: Backend, response: Callable[[], Response], weights: Weights) -> Response:
    residual, hessian = response()
    hessian = hessian / (weights.mean(hessian) or 1.0)
    residual = residual - hessian * weights.mean(residual)
    residual /= float(backend.xp.max(abs(residual))) or 1.0  # so that squares are finite
    return Response(residual / (math.sqrt(weights.mean(residual * residual)) or 1.0), hessian)
