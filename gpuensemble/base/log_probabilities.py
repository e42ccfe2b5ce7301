"""Logarithms of probabilities, with the same bits on every backend."""

import math

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import exp, log, log1p, log_sigmoid
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.base.metrics import SMALLEST_PROBABILITY
from gpuensemble.model.links import SOFTMAX, Link, pointwise


def logarithm(backend: Backend, proba: Array) -> Array:
    """Minus infinity for a probability of zero."""
    xp, proba = backend.xp, to_float(proba)
    logs = pointwise(backend, log, xp.maximum(proba, SMALLEST_PROBABILITY))
    return xp.where(proba > 0.0, logs, -math.inf)


def log_probabilities(backend: Backend, link: Link, raw: Array) -> Array:
    """By row, from the raw scores, so that neither end of the scale is lost to rounding."""
    xp, has_two = backend.xp, raw.shape[0] == 1
    if link == SOFTMAX:
        gaps = raw - xp.max(raw, axis=0)
        is_best = xp.arange(raw.shape[0], device=backend.device)[:, None] == xp.argmax(raw, axis=0)
        odds = xp.where(is_best, 0.0, pointwise(backend, exp, gaps))
        others = sum((odds[k, :] for k in range(1, raw.shape[0])), odds[0, :])
        return (gaps - backend.map(log1p, others)).T
    if link.name == "sigmoid":
        raw = link.scaled(raw)
        return pointwise(backend, log_sigmoid, xp.concat([-raw, raw]) if has_two else raw).T
    proba = link(backend, raw)
    return logarithm(backend, xp.concat([1.0 - proba, proba]) if has_two else proba).T
