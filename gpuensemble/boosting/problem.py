"""A loss on a data set: where boosting starts, and the scale at which it works."""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from gpuensemble.backends.protocol import Backend, Objective
from gpuensemble.backends.rules import losses
from gpuensemble.backends.rules.elementary import log
from gpuensemble.backends.rules.fixed_point import MAX_SUM_BITS
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.data.dataset import Dataset

# Leaves room for differences of targets, and for sums of them over all rows.
LARGEST_TARGET = 1e290


class Problem(NamedTuple):
    objective: Objective
    baseline: np.ndarray  # (n_outputs,): the best constant raw scores
    # The engine sees gradients divided by this, so that the target's unit does not matter.
    gradient_scale: float


def squared_error(backend: Backend, data: Dataset) -> Problem:
    low, high = float(backend.xp.min(data.target)), float(backend.xp.max(data.target))
    if max(-low, high) > LARGEST_TARGET:
        raise ValueError(f"y has values beyond ±{LARGEST_TARGET:g}. Rescale it.")
    mean = min(max(data.weights.mean(data.target), low), high)
    scale = max(high - mean, mean - low, 1 / LARGEST_TARGET)
    return _problem(losses.SQUARED_ERROR, data, np.array([mean]), scale)


def log_loss(backend: Backend, data: Dataset) -> Problem:
    assert data.classes is not None
    if len(data.classes) < 2:
        raise ValueError(f"y has only one class, {data.classes.item(0)!r}; it needs at least two.")
    weights = data.weights.as_integers()
    members = (data.target == k for k in range(len(data.classes)))
    totals = np.array(
        [
            int(
                backend.xp.count_nonzero(m)
                if weights is None
                else backend.xp.sum(to_int(m) * weights)
            )
            for m in members
        ]
    )
    if len(totals) == 2:
        return _problem(losses.BINARY_LOG_LOSS, data, log(totals[1:] / totals[0]), 1.0)
    return _problem(losses.MULTICLASS_LOG_LOSS, data, log(totals / totals.sum()), 1.0)


def _problem(loss: losses.Loss, data: Dataset, baseline: np.ndarray, scale: float) -> Problem:
    weights = data.weights
    extra_bits = MAX_SUM_BITS if loss.scale_free else weights.spread_bits()
    xp = array_namespace(data.target)
    target = xp.asarray(data.target[None, :], copy=True)
    parameters = xp.zeros(len(baseline), dtype=xp.float64, device=device(target))
    factors = 1 / scale, 1.0, 1 / scale
    objective = Objective(
        loss, None, target, parameters, weights.values, weights.repeats, *factors, extra_bits
    )
    return Problem(objective, baseline, scale)
