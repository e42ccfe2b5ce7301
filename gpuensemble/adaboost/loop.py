"""Freund and Schapire's loop: fit, weigh the member, and raise the weights of its errors."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np

from gpuensemble.adaboost.learners import Learner
from gpuensemble.adaboost.variants import Variant
from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.cuts import WEIGHT_BITS
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base.progress import Progress
from gpuensemble.data.dataset import Dataset

# A member's weight stays between this and its inverse, so sums and ratios of them are finite.
MIN_ALPHA = 1e-280
# A case's weight never vanishes, so that it can come back when a member gets it wrong.
MIN_WEIGHT = 1e-300
# Reweighting leaves the last member exactly at chance, but for the rounding of the weights.
NEARLY = 1.0 - 2.0**-24


@dataclass
class Rounds:
    """What each round gave."""

    errors: list[float] = field(default_factory=list)
    alphas: list[float] = field(default_factory=list)  # the members' weights
    sample_weights: list[np.ndarray] = field(default_factory=list)


def boost(
    backend: Backend,
    data: Dataset,
    learner: Learner,
    variant: Variant,
    progress: Progress,
    n_rounds: int,
    learning_rate: float,
    keep_weights: bool,
) -> Rounds:
    """Run until a member is perfect or useless or `progress` says to stop, at most `n_rounds`."""
    xp, n_rows, repeats = backend.xp, data.n_rows, data.weights.repeats
    relative = xp.ones((variant.n_cases, n_rows), dtype=xp.float64, device=backend.device)
    if data.weights.values is not None:
        relative = _relative(backend, relative * data.weights.values)
    n_cases = variant.n_cases * (n_rows if repeats is None else int(xp.sum(repeats)))
    largest_weight = 2.0 ** (WEIGHT_BITS - n_cases.bit_length())
    chance = variant.chance_odds / (variant.chance_odds + 1)
    rounds = Rounds()
    progress.start(n_rounds, "round")

    for this_round in range(n_rounds):
        weights = to_int(relative * (largest_weight - 1.0)) + 1
        weights = weights if repeats is None else weights * repeats
        by_row = xp.sum(weights, axis=0) if variant.n_cases > 1 else weights[0, :]
        # A GPU is waited for twice: for the member, and for its error.
        total = backend.deferred_to_host(xp.sum(by_row))
        loss = variant.loss(learner.fit(this_round, by_row, total))
        wrong = backend.deferred_sum(xp.reshape(to_float(weights) * loss, (-1,)))
        kept_weights = backend.deferred_to_host(by_row) if keep_weights else None
        error = wrong() / int(total())
        if not math.isfinite(error):
            raise ValueError("The estimator predicted NaN or infinity.")
        is_useless = error >= chance * NEARLY
        if is_useless and this_round > 0:
            break
        rounds.errors.append(error)
        progress.advance(1, lambda: {"error": rounds.errors[-1]})
        if kept_weights is not None:
            rounds.sample_weights.append(data.among_given(kept_weights() / int(total()), 0.0))
        if is_useless:
            message = f"The first member's error, {error:.3g}, is no better than chance."
            warnings.warn(f"{message} It is the whole model.", stacklevel=2)
        if is_useless or error == 0.0:
            # In theory a perfect member's weight is infinite. This is enough to outvote the rest.
            rounds.alphas.append(1.0 + 2.0 * math.fsum(rounds.alphas))
            break
        odds = (1.0 - error) / max(error, MIN_ALPHA) * variant.chance_odds
        alpha = min(max(learning_rate * float(log(odds)), MIN_ALPHA), 1.0 / MIN_ALPHA)
        rounds.alphas.append(alpha)
        if progress.is_over:
            break
        exponent = xp.reshape((loss - xp.max(loss)) * alpha, (-1,))
        factors = xp.reshape(backend.map(exp, exponent), relative.shape)
        relative = _relative(backend, relative * factors)
    return rounds


def _relative(backend: Backend, weights: Array) -> Array:
    return backend.xp.maximum(weights / backend.xp.max(weights), MIN_WEIGHT)
