"""Functions of each row's raw scores, by whole arrays."""

from collections.abc import Callable

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import exp


def map_rule(backend: Backend, rule: Callable[[Float], Float], x: Array) -> Array:
    return rule(x)


def complements(backend: Backend, rule: Callable[[Float], Float], raw: Array) -> Array:
    positive = backend.map(rule, raw[0, :])
    return backend.xp.stack([1.0 - positive, positive], axis=1)


def softmax(backend: Backend, raw: Array) -> Array:
    odds = exp(raw - backend.xp.max(raw, axis=0))
    return odds / sum((odds[output, :] for output in range(1, raw.shape[0])), odds[0, :])
