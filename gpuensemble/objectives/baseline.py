"""The best constant raw scores of a loss that has no formula for them."""

from collections.abc import Callable

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.data.weights import Weights

# The best constant is looked for this far from 0, and beyond by the range of the target.
LARGEST_LOGIT = 32.0


def solve_baseline(
    backend: Backend,
    gradient: Callable[[Array], Array],
    n_outputs: int,
    target: Array,
    weights: Weights,
    offset: Array | None,
) -> tuple[np.ndarray, Array]:
    """The constants at which the mean gradients are 0, and the raw scores that they give."""
    xp, baseline = backend.xp, np.zeros(n_outputs)
    offset = xp.zeros_like(to_float(target)) if offset is None else offset
    reach = LARGEST_LOGIT + 2 * float(xp.max(xp.abs(to_float(target)) + xp.abs(offset)))
    for output in range(n_outputs):

        def slope(constant: float, output: int = output) -> float:
            baseline[output] = constant
            return weights.mean(gradient(backend.from_host(baseline[:, None]) + offset)[output, :])

        baseline[output] = _root(slope, reach)
    return baseline, backend.from_host(baseline[:, None]) + offset


def _root(slope: Callable[[float], float], reach: float) -> float:
    """Where a rising function crosses zero; 0 if it does not within reach."""
    from scipy.optimize import brentq

    direction = -np.sign(slope(0.0))
    near, far = 0.0, 1.0
    while direction and near < reach:
        if slope(direction * far) * direction >= 0.0:
            return brentq(slope, direction * near, direction * far, xtol=1e-300, disp=False)
        near, far = far, 2 * far
    return 0.0
