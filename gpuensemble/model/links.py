"""Inverse link functions, which turn raw scores into predictions."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuensemble.aliases import Array, Float
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import exp, sigmoid
from gpuensemble.backends.rules.losses import identity

Rule = Callable[[Float], Float]


@dataclass(frozen=True)
class Link:
    """The prediction is `inverse(scale * raw)`. A format refuses a link that it cannot express."""

    name: str
    inverse: Rule | None = None  # None unless it is a pointwise rule
    scale: float = 1.0

    @staticmethod
    def of(inverse: Rule | None) -> "Link":
        """The link of a `LossRules.inverse_link`. Only our own rules get the short names."""
        if inverse is None:
            return SOFTMAX
        known = {link.inverse: link for link in (IDENTITY, SIGMOID, EXP)}
        return known.get(inverse) or Link(f"{inverse.__module__}.{inverse.__name__}", inverse)

    def scaled(self, raw: Array) -> Array:
        return raw if self.scale == 1.0 else self.scale * raw

    def __call__(self, backend: Backend, raw: Array) -> Array:
        """The predictions for raw scores of shape (n_outputs, n_rows), in that shape."""
        if self.scale != 1.0:
            raw = self.scale * raw
        if self.inverse is identity:
            return raw
        if self.inverse is not None:
            return pointwise(backend, self.inverse, raw)
        return backend.xp.sort(raw, axis=0) if self.name == "sort" else backend.softmax(raw)


IDENTITY = Link("identity", identity)
SIGMOID = Link("sigmoid", sigmoid)
EXP = Link("exp", exp)
SOFTMAX = Link("softmax")
SORT = Link("sort")  # each row's outputs in ascending order, so that quantiles never cross


def pointwise(backend: Backend, rule: Rule, x: Array) -> Array:
    """Apply a rule to each element of a float64 array."""
    xp = backend.xp
    return xp.reshape(backend.map(rule, xp.reshape(x, (-1,))), x.shape)
