"""Sorting each query by score, and the gradients of its pairs, by whole arrays."""

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_spans
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.ranking import PairWeights, QueryLayout
from gpuensemble.backends.rules import ranking
from gpuensemble.backends.rules.ops import to_float, to_int


def sort_queries(backend: Backend, layout: QueryLayout, scores: Array) -> Array:
    xp = backend.xp
    order = xp.argsort(-ranking.sort_key(xp.take(scores, layout.rows)), stable=True)
    order = xp.take(order, xp.argsort(xp.take(layout.queries, order), stable=True))
    return xp.take(layout.rows, order)


def lambdas(
    backend: Backend,
    ranked: QueryLayout,
    scores: Array,
    weights: PairWeights,
    gradients: Array,
    hessians: Array,
) -> Array:
    xp, queries, starts = backend.xp, ranked.queries, ranked.starts
    begins, ends = xp.take(starts, queries), xp.take(starts, queries + 1)
    ranks = xp.arange(queries.shape[0], device=backend.device) - begins
    scores = xp.take(scores, ranked.rows)
    highest = xp.take(scores, begins)
    odds, gains = ranking.odds_against(scores, highest), xp.take(weights.gains, ranked.rows)
    items = ranking.Item(scores, odds, gains)
    least = ranking.least_distance(highest, xp.take(scores, ends - 1))
    resolutions = ranking.resolution(starts[1:] - starts[:-1], weights.truncation)
    resolution = xp.take(resolutions, queries)
    sums, totals = [xp.zeros_like(ranks), xp.zeros_like(ranks)], xp.zeros_like(starts[1:])
    for rank in range(min(weights.truncation, ranked.largest - 1)):
        above = begins + xp.minimum(ranks, rank)
        stake = (xp.take(weights.upper, above) - weights.lower) * resolution
        upper = ranking.Item(*(xp.take(x, above) for x in items))
        gradient, hessian = map(to_int, ranking.pair_derivatives(upper, items, stake, least))
        totals += sum_spans(abs(gradient), starts)
        for total, terms, sign in zip(sums, (gradient, hessian), (-1, 1), strict=True):
            total += xp.where(
                ranks == rank, xp.take(sum_spans(terms, starts), queries), sign * terms
            )
    factors = xp.take(ranking.query_factor(totals, weights.scales / resolutions), queries)
    positions = xp.argsort(ranked.rows, stable=False)
    for out, total in zip((gradients, hessians), sums, strict=True):
        out[0, :] = xp.take(to_float(total) * factors, positions)
    return xp.sum(to_int(gains * weights.credits), keepdims=True)
