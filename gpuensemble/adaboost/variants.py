"""The variants differ only in how they count a member's mistakes."""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.reductions import largest_or_one
from gpuensemble.backends.rules.elementary import exp
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.model.outputs import Outputs


class Variant(NamedTuple):
    """Each row has `n_cases` cases in which a member can be wrong, each with its own weight."""

    loss: Callable[[Array], Array]  # of a member's scores: (n_cases, n_rows), from 0 to 1
    n_cases: int = 1
    chance_odds: int = 1  # the odds of an error for a member that guesses


def samme(backend: Backend, target: Array, outputs: Outputs) -> Variant:
    """Zhu, Zou, Rosset and Hastie's SAMME: a label is right or wrong."""
    labels = to_int(target).T
    return Variant(
        lambda scores: to_float(labels != outputs.best(scores).T),
        chance_odds=max(outputs.n_classes[0] - 1, 1),
    )


def m2(backend: Backend, target: Array, outputs: Outputs) -> Variant:
    """Freund and Schapire's pseudo-loss: the right label is held against each wrong one."""
    xp, (n_classes,) = backend.xp, outputs.n_classes
    if n_classes == 1:
        return samme(backend, target, outputs)
    right = to_int(target).T
    wrong = (right + xp.arange(1, n_classes, device=backend.device)[:, None]) % n_classes

    def pseudo_loss(scores: Array) -> Array:
        (proba,) = outputs.by_output(scores)
        own, other = (xp.take_along_axis(proba, labels, axis=0) for labels in (right, wrong))
        return 0.5 * (1.0 - own + other)

    return Variant(pseudo_loss, n_cases=n_classes - 1)


def r2(backend: Backend, target: Array, shape: str) -> Variant:
    """Drucker's R2: a function of each error as a fraction of the largest."""

    def loss(scores: Array) -> Array:
        errors = abs(scores[0, :] - target[:, 0])
        return R2_LOSSES[shape](backend, errors / largest_or_one(errors))[None, :]

    return Variant(loss)


ALGORITHMS = {"SAMME": samme, "M2": m2}
R2_LOSSES: dict[str, Callable[[Backend, Array], Array]] = {
    "linear": lambda backend, error: error,
    "square": lambda backend, error: error * error,
    "exponential": lambda backend, error: 1.0 - backend.map(exp, -error),
}
