"""Clipping the leaves of trees that were grown under monotonic constraints.

The search has only rejected the splits that break a constraint. The bounds are worked out again
here, from the values that the model really has, so that it is monotonic whatever was rounded.
"""

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules import monotonic
from gpuensemble.model.structure import Layers
from gpuensemble.model.trees import Leaves

SIDES = np.array([[0], [1]])


def clip_values(
    nodes: Nodes, layers: Layers, values: np.ndarray, monotonic_cst: np.ndarray
) -> np.ndarray:
    """Each node's value, held within the bounds that the splits above it set."""
    lower, upper = np.full(len(values), -np.inf), np.full(len(values), np.inf)
    directions = monotonic.split_direction(monotonic_cst[nodes.feature], nodes.threshold)
    with np.errstate(under="ignore"):
        for parents, left in layers:
            low, high, children = lower[parents], upper[parents], left + SIDES
            of_left, of_right = np.minimum(np.maximum(values[children], low), high)
            middle = np.minimum(np.maximum(monotonic.middle_of(of_left, of_right), low), high)
            lower[children] = monotonic.child_lower(low, middle, directions[parents], SIDES)
            upper[children] = monotonic.child_upper(high, middle, directions[parents], SIDES)
    return values.clip(lower, upper)


def with_values(leaves: Leaves, clipped: np.ndarray) -> Leaves:
    """Regression leaves with those values. One that moves keeps its target among its samples."""
    is_mixed = leaves.is_mixed | (clipped != leaves.value[:, 0])
    loss = np.zeros(np.count_nonzero(is_mixed), np.float32)
    samples = leaves.value[is_mixed].repeat(leaves.samples.shape[1], axis=1)
    loss[leaves.is_mixed[is_mixed]], samples[leaves.is_mixed[is_mixed]] = (
        leaves.loss,
        leaves.samples,
    )
    return Leaves(clipped[:, None], is_mixed, loss, samples)


def with_probabilities(shared: np.ndarray, clipped: np.ndarray, loss: np.ndarray) -> Leaves:
    """Leaves of two classes, each with a row of its own and the loss that it no longer shows."""
    value = np.concatenate([shared, clipped[:, None]])
    is_mixed = np.arange(len(value)) >= len(shared)
    return Leaves(value, is_mixed, loss.astype(np.float32), np.empty((len(loss), 0)))
