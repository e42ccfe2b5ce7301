"""From raw scores to each row's gradient and Hessian, and to their integers."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.boosting import Objective
from gpuensemble.backends.rules import fixed_point
from gpuensemble.backends.rules.fixed_point import LOSS_LOW_BITS, LOSS_LOW_MASK, N_MAGNITUDES
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.record import Tree, write_penalties


def take_statistics(backend: Backend, objective: Objective, repeats: Array) -> tuple[Array, ...]:
    """Return the float32 statistics as (n_outputs, 2, n_rows), and the sums that shards exchange.

    Those are the counts of the statistics' magnitudes, and then the two parts of the loss.
    """
    xp, loss, target = backend.xp, objective.loss, to_float(objective.target)
    if loss.inverse_link is None:
        prediction = backend.softmax(objective.scores)
        classes = to_float(xp.arange(prediction.shape[0], device=backend.device))
        target = to_float(target == classes[:, None])
    else:
        prediction = loss.inverse_link(objective.scores)
    at = prediction, target, objective.parameters[:, None]
    weight = 1.0 if objective.weights is None else objective.weights
    gradients = fixed_point.to_statistic(loss.gradient(*at), weight * objective.gradient_factor)
    hessians = fixed_point.to_statistic(loss.hessian(*at), weight * objective.hessian_factor)
    statistics = xp.stack([gradients, hessians], axis=1)
    losses = fixed_point.fixed_loss(loss.value(*at, objective.loss_factor), weight)
    parts = [int(xp.sum(x * repeats)) for x in (losses >> LOSS_LOW_BITS, losses & LOSS_LOW_MASK)]
    n_lines = 2 * gradients.shape[0]
    magnitudes = fixed_point.magnitude(xp.reshape(statistics, (n_lines, repeats.shape[0])))
    keys = magnitudes + N_MAGNITUDES * xp.arange(n_lines, device=backend.device)[:, None]
    counts = sum_by_key(keys, repeats[:, None], n_lines * N_MAGNITUDES)
    return statistics, np.append(backend.to_host(counts), parts)


def round_statistics(
    tree: Tree, statistics: Array, counts: list[int], extra_bits: int
) -> tuple[Array, Array]:
    """Choose the tree's units from one output's counts, and round its statistics to them."""
    count_bits = tree.params.count_bits
    gradient_unit = float(fixed_point.choose_unit(counts, 0, extra_bits, 0))
    hessian_unit = float(fixed_point.choose_unit(counts, N_MAGNITUDES, extra_bits, count_bits))
    counting_unit = float(fixed_point.counting_unit(hessian_unit, count_bits))
    write_penalties(tree, gradient_unit, counting_unit, fixed_point.dispersion(counts))
    return (
        fixed_point.fixed_gradient(statistics[0, :], 1.0 / gradient_unit),
        fixed_point.fixed_hessian(statistics[1, :], 1.0 / hessian_unit, count_bits),
    )
