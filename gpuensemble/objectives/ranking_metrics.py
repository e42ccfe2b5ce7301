"""NDCG, MAP and MRR. Rows with equal scores count as the mean over all their orders.

A query without a relevant row scores 1.
"""

from collections.abc import Callable
from typing import cast

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.elementary import exp, log
from gpuensemble.backends.rules.ops import to_float, to_int, where
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.queries import Queries, Ties, require_groups, weights_by_row, with_queries
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.objectives.metrics import METRICS, Measure, Metric, named_metric
from gpuensemble.objectives.ranking import RankingLoss, check_relevance, discounts, relative_gains


def _mean_over_queries(
    queries: Queries, data: Dataset, terms: Callable[[Ties], Array], best: Array
) -> Measure:
    """A query's metric is the sum of its positions' terms, over the `best` such sum."""
    backend, weights = queries.backend, to_float(queries.weights(data.weights.integers))
    total, divisors = backend.deferred_sum(weights)(), where(best > 0.0, best, 1.0)

    def measure(raw: Array) -> Deferred[float]:
        values = where(best > 0.0, queries.sums(terms(queries.ties(raw[0, :]))) / divisors, 1.0)
        weighted = backend.deferred_sum(values * weights)
        return lambda: round(weighted() / total, 13)  # so that a perfect ranking has exactly 1

    return measure


def ndcg(backend: Backend, loss: BaseLoss, data: Dataset, k: int | None = None) -> Measure:
    xp, queries = backend.xp, Queries(backend, data.queries)
    gains = cast(RankingLoss, loss).gains(backend, data.target[0, :])
    gains, best = relative_gains(queries, gains)
    table = discounts(queries.layout.largest, k)
    running = backend.from_host(np.cumulative_sum(table, include_initial=True))

    def terms(ties: Ties) -> Array:
        shared = xp.take(running, ties.stop) - xp.take(running, ties.first)
        return xp.take(gains, ties.rows) * shared / to_float(ties.stop - ties.first)

    return _mean_over_queries(queries, data, terms, queries.sums(best * queries.by_rank(table)))


class _Hits:
    """Counts of relevant rows, for the metrics to which a row is relevant or not."""

    def __init__(self, backend: Backend, data: Dataset, k: int | None) -> None:
        self.xp, self.queries = backend.xp, Queries(backend, data.queries)
        self.by_row, layout = to_int(data.target[0, :] > 0.0), self.queries.layout
        self.k = min(k or layout.largest, layout.largest)
        self.by_query = self.queries.sums(to_float(self.xp.take(self.by_row, layout.rows)))
        self.reciprocals = to_float(self.queries.ranks < self.k) / to_float(self.queries.ranks + 1)

    def around(self, ties: Ties) -> tuple[Array, Array]:
        """By position, how many are above its ties, and how many among them."""
        xp, begins = self.xp, self.queries.spread(self.queries.layout.starts)
        running = xp.cumulative_sum(xp.take(self.by_row, ties.rows), include_initial=True)
        before = xp.take(running, begins + ties.first)
        return before - xp.take(running, begins), xp.take(running, begins + ties.stop) - before


def average_precision(
    backend: Backend, loss: BaseLoss, data: Dataset, k: int | None = None
) -> Measure:
    xp, hits = backend.xp, _Hits(backend, data, k)

    def terms(ties: Ties) -> Array:
        """The probability that the position has a relevant row, times its mean precision if so."""
        (above, among), n_tied = map(to_float, hits.around(ties)), to_float(ties.stop - ties.first)
        tied_above = to_float(hits.queries.ranks - ties.first)
        n_hits = above + 1.0 + tied_above * (among - 1.0) / xp.maximum(n_tied - 1.0, 1.0)
        return among / n_tied * n_hits * hits.reciprocals

    return _mean_over_queries(hits.queries, data, terms, xp.minimum(hits.by_query, float(hits.k)))


def reciprocal_rank(
    backend: Backend, loss: BaseLoss, data: Dataset, k: int | None = None
) -> Measure:
    xp, hits = backend.xp, _Hits(backend, data, k)
    logs = log(np.arange(1.0, hits.queries.layout.largest + 1))
    log_factorials = backend.from_host(np.cumulative_sum(logs, include_initial=True))

    def log_ratio(a: Array, b: Array) -> Array:
        return xp.take(log_factorials, a) - xp.take(log_factorials, xp.maximum(b, 0))

    def terms(ties: Ties) -> Array:
        """The probability that the first relevant row is at the position, over its rank."""
        (above, among), n_tied = hits.around(ties), ties.stop - ties.first
        n_left = ties.stop - hits.queries.ranks
        # That the tied rows above are all irrelevant.
        log_none = log_ratio(n_left, n_left - among) - log_ratio(n_tied, n_tied - among)
        first = backend.map(exp, log_none) * to_float(among) / to_float(n_left)
        return where((above == 0) & (among <= n_left), first * hits.reciprocals, 0.0)

    return _mean_over_queries(hits.queries, data, terms, xp.minimum(hits.by_query, 1.0))


METRICS["ranking"] |= {
    name: Metric(prepare, greater_is_better=True, takes_cutoff=True)
    for name, prepare in {"ndcg": ndcg, "map": average_precision, "mrr": reciprocal_rank}.items()
}


def ranking_score(
    backend: Backend,
    loss: BaseLoss,
    name: object,
    like: Array,
    y: ArrayLike,
    weights: ArrayLike,
    groups: ArrayLike,
) -> Callable[[Array], float]:
    """A metric, by default the loss's, as a function of raw scores that are `like` the given."""
    require_groups(groups, "A ranker's score needs groups")
    name = cast(RankingLoss, loss).score_metric if name is None else name
    if not isinstance(name, str) or (metric := named_metric("ranking", name)) is None:
        raise ValueError(
            "A ranker's metric must be 'ndcg', 'map' or 'mrr', perhaps with a cutoff as in "
            f"'ndcg@10'; got {name!r}."
        )
    data = read_dataset(backend, like.T, y, weights_by_row(weights, groups), multi_output=False)
    check_relevance(backend, data, "y")
    measure = metric.prepare(backend, loss, with_queries(backend, data, groups, "groups"))
    kept = data.kept
    return lambda raw: measure(raw if kept is None else backend.xp.take(raw, kept, axis=1))()
