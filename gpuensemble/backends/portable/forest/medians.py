"""Each frontier node's weighted medians, by sorting its items. The CUDA backend runs this too."""

from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import first_of_largest, group_quantiles, sum_by_key
from gpuensemble.backends.protocol.forest import NodeMedians
from gpuensemble.backends.rules import medians


def find_medians(node: Array, targets: Array, weights: Array, parent_medians: Array) -> NodeMedians:
    """The first three are by item, and the last by node. There is at least one item."""
    xp, (n_nodes, n_outputs) = array_namespace(node), parent_medians.shape
    weight = sum_by_key(node, weights[:, None], n_nodes)[:, 0]
    scale = medians.fixed_point_scale(weight)

    def median_of(groups: Array, values: Array) -> Array:
        return group_quantiles(None, groups, values, weights, n_nodes, 0.5)  # type: ignore[arg-type]

    def mean_of(x: Array, bound: Array) -> Array:
        terms = medians.mean_term(x, xp.take(bound, node), weights, xp.take(scale, node))
        total = sum_by_key(node, terms[:, None], n_nodes)[:, 0]
        return medians.mean_of_terms(total, bound, weight, scale)

    by_output = []
    for output in range(n_outputs):
        target, parent = targets[:, output], parent_medians[:, output]
        median = median_of(node, target)
        deviation = abs(target - xp.take(median, node))
        radius = medians.clipping_radius(median_of(xp.where(deviation > 0.0, node, -1), deviation))
        loss = mean_of(deviation, xp.take(deviation, first_of_largest(node, deviation, n_nodes)))
        saved = medians.error_saved(target, xp.take(median, node), xp.take(parent, node))
        by_output.append((median, loss, mean_of(saved, abs(median - parent)), radius))
    median, loss, saved, radius = (xp.stack(x, axis=1) for x in zip(*by_output, strict=True))
    fractions = xp.sqrt(radius / xp.max(radius, axis=1, keepdims=True))
    return NodeMedians(median, loss, saved, radius, scale[:, None] * fractions)
