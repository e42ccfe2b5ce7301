"""LambdaMART: each pair of a query's rows counts for what swapping the two would change."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.protocol.boosting import BoostingWorkspace, Objective
from gpuensemble.backends.protocol.ranking import PairWeights
from gpuensemble.backends.rules.elementary import LOG2_E, exp, log
from gpuensemble.backends.rules.losses import MIN_HESSIAN
from gpuensemble.backends.rules.ops import power_of_two, to_float, to_int, where
from gpuensemble.base import parameters as valid
from gpuensemble.data.categories.responses import Response, Responses
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.queries import Queries
from gpuensemble.data.whole_queries import WholeQueries, whole_queries
from gpuensemble.objectives.base import BaseLoss, ByName, InitialScores, NewtonSteps
from gpuensemble.objectives.nonpointwise import ArrayLoss

Gain = str | Sequence[float]

LARGEST_EXPONENT = 31
# The integer that stands for the training metric of a perfect ranking, and for a reciprocal of 1.
WHOLE = 2.0**52

TRUNCATION = valid.integer(1)
GAIN = valid.one_of("exponential", "linear") | valid.Valid(
    "a list of non-negative numbers that never fall",
    lambda x: (
        isinstance(x, list | tuple | np.ndarray)
        and len(x) > 1
        and all(map(valid.NON_NEGATIVE.holds, x))
        and list(x) == sorted(x)
    ),
)


def discounts(n_ranks: int, k: int | None) -> np.ndarray:
    """NDCG's, which are 0 from rank k on."""
    ranks = np.arange(n_ranks)
    return (ranks < (k or n_ranks)) / (LOG2_E * log(ranks + 2.0))


class RankingLoss(BaseLoss):
    """Its parameter is the truncation level. The gain also applies to the metric NDCG."""

    task, metric, rules = "ranking", "ndcg", ArrayLoss.rules
    # A fit stops by whole queries, as the top of a long one may be perfect after a round or two.
    score_metric: ClassVar[str] = "ndcg@10"
    is_scale_free, bytes_per_row = False, 176
    needs: ClassVar[str] = "two different relevances"

    def __init__(self, parameters: np.ndarray, gain: Gain) -> None:
        super().__init__(parameters)
        self.truncation = int(parameters[0])
        self.gain = gain if isinstance(gain, str) else [float(x) for x in gain]

    @classmethod
    def create(cls, n_outputs: int, options: ByName) -> Self:
        return cls(np.array([float(min(options["truncation_level"], 2**31))]), options["gain"])

    def state(self) -> dict[str, object]:
        return super().state() | {"gain": self.gain}

    @classmethod
    def from_state(cls, state: ByName) -> Self:
        parameters, gain = state["parameters"], state.get("gain", "")
        if len(parameters) != 1 or not 1 <= parameters[0] <= 2**31 or not GAIN.holds(gain):
            raise ValueError("the truncation level or the gain is bad")
        return cls(parameters, gain)

    def is_like(self, other: BaseLoss) -> bool:
        return super().is_like(other) and other.state()["gain"] == self.gain

    def gains(self, backend: Backend, relevance: Array) -> Array:
        """NDCG's, by row."""
        xp = backend.xp
        if self.gain == "linear":
            return relevance
        whole = xp.floor(relevance)
        if self.gain != "exponential":
            if xp.any((relevance != whole) | (relevance >= len(self.gain))):
                raise ValueError(
                    f"gain lists the gains of the whole relevances from 0 to {len(self.gain) - 1}, "
                    "but there are others."
                )
            return xp.take(backend.from_host(np.array(self.gain)), to_int(whole))
        if xp.any(relevance > LARGEST_EXPONENT):
            raise ValueError(
                f"A relevance of {float(xp.max(relevance)):g} is too large for the exponential "
                f"gain, 2**relevance - 1, whose limit is {LARGEST_EXPONENT}. Set gain='linear'."
            )
        gains = power_of_two(to_int(whole)) * backend.map(exp, (relevance - whole) / LOG2_E) - 1.0
        return where(relevance < 1e-8, relevance / LOG2_E, gains)

    def grades(self, backend: Backend, relevance: Array) -> Array:
        """What the loss tells rows apart by."""
        return relevance

    def check(self, backend: Backend, data: Dataset, name: str) -> None:
        check_relevance(backend, data, name)
        grades = self.grades(backend, data.target[0, :])
        if not backend.xp.any(Queries(backend, data.queries).vary(grades)):
            raise ValueError(f"No query of {name} has {self.needs}, so there is nothing to rank.")

    def initial_scores(self, backend: Backend, data: Dataset) -> InitialScores:
        return InitialScores(np.zeros(1))

    def pair_weights(self, queries: Queries, grades: Array) -> PairWeights:
        """Times the scale, a query's gains and credits add up to 1 if it is ranked perfectly."""
        raise NotImplementedError

    def at_ranking(self, queries: Queries, weights: PairWeights, rows: Array) -> PairWeights:
        """The weights while the positions have these rows."""
        return weights

    def steps(self, backend: Backend, data: Dataset, objective: Objective) -> NewtonSteps:
        return _LambdaSteps(backend, data, objective, self)

    def category_responses(self, backend: Backend, data: Dataset) -> Responses:
        """Ranks within the query, since what its rows have in common does not order them."""
        xp = backend.xp

        def ranks() -> Response:
            queries, grades = Queries(backend, data.queries), self.grades(backend, data.y[:, 0])
            sizes = queries.by_row(to_float(queries.spread(queries.sizes)))
            varies = queries.by_row(to_float(queries.spread(queries.vary(grades))))
            hessians = xp.maximum(varies * (1.0 - 1.0 / sizes), MIN_HESSIAN)
            return Response(centred_ranks(queries, grades) / sizes, hessians)

        def gradients() -> Response:
            lambdas = Lambdas(backend, self, data)
            lambdas.update(data.offset)
            return Response(
                -lambdas.gradients[0, :], xp.maximum(lambdas.hessians[0, :], MIN_HESSIAN)
            )

        return [ranks if data.offset is None else gradients]


def check_relevance(backend: Backend, data: Dataset, name: str) -> None:
    if (lowest := float(backend.xp.min(data.target))) < 0.0:
        raise ValueError(f"{name} has a negative relevance, {lowest:g}. The least relevant is 0.")


def relative_gains(queries: Queries, gains: Array) -> tuple[Array, Array]:
    """Gains over their query's largest: by row, and in their best order."""
    rows = queries.backend.sort_queries(queries.layout, gains)
    best = queries.backend.xp.take(gains, rows)
    best = best / queries.spread(_or_one(queries.firsts(best)))
    return queries.by_row(best, rows), best


def centred_ranks(queries: Queries, grades: Array) -> Array:
    """By row, how many of its query have a lower grade, less how many have a higher one."""
    rows, first, stop = queries.ties(grades)
    return queries.by_row(to_float(queries.spread(queries.sizes) - stop - first), rows)


def _or_one(x: Array) -> Array:
    return where(x > 0.0, x, 1.0)


class Ndcg(RankingLoss):
    name = "ndcg"

    def grades(self, backend: Backend, relevance: Array) -> Array:
        return self.gains(backend, relevance)

    def pair_weights(self, queries: Queries, grades: Array) -> PairWeights:
        gains, best = relative_gains(queries, grades)
        n_ranks, k = queries.layout.largest, self.truncation
        plain, truncated = (queries.by_rank(discounts(n_ranks, cutoff)) for cutoff in (None, k))
        scales = 1.0 / _or_one(queries.sums(best * truncated))
        return PairWeights(k, gains, scales, plain, plain, truncated)


class MeanAveragePrecision(RankingLoss):
    name = metric = score_metric = "map"
    needs = "both a relevant row (above 0) and an irrelevant one (0)"

    def grades(self, backend: Backend, relevance: Array) -> Array:
        return to_float(relevance > 0.0)

    def pair_weights(self, queries: Queries, grades: Array) -> PairWeights:
        """Until `at_ranking`, the weights of the positions are their reciprocal ranks."""
        n_relevant = queries.sums(queries.backend.xp.take(grades, queries.layout.rows))
        reciprocals = 1.0 / to_float(queries.ranks + 1)
        return PairWeights(self.truncation, grades, 1.0 / _or_one(n_relevant), *[reciprocals] * 3)

    def at_ranking(self, queries: Queries, weights: PairWeights, rows: Array) -> PairWeights:
        """A relevant row that moves down changes its own precision, and lowers those between."""
        reciprocals, hits = weights.credits, queries.backend.xp.take(weights.gains, rows)
        own = hits * reciprocals
        precisions = to_float(queries.running_sums(to_int(hits))) * reciprocals + own
        lower = precisions - to_float(queries.running_sums(to_int(own * WHOLE))) / WHOLE
        upper = lower + (reciprocals - 2.0 * own)
        return weights._replace(upper=upper, lower=lower, credits=precisions)


class Pairwise(RankingLoss):
    """RankNet: all pairs count alike. The credits make the training metric a rank correlation."""

    name = "pairwise"

    def pair_weights(self, queries: Queries, grades: Array) -> PairWeights:
        xp, gains = queries.backend.xp, centred_ranks(queries, grades)
        sizes = to_float(queries.spread(queries.sizes))
        fractions = xp.take(gains, queries.layout.rows) / sizes
        best = queries.spread(_or_one(queries.sums(fractions * fractions))) * sizes * sizes
        credits = (sizes - to_float(2 * queries.ranks + 1)) / best
        scales, upper = xp.ones_like(to_float(queries.sizes)), xp.ones_like(sizes)
        return PairWeights(self.truncation, gains, scales, upper, xp.zeros_like(sizes), credits)


class Lambdas:
    """The derivatives of some rows, before their weights. A shard may hold parts of queries."""

    def __init__(self, backend: Backend, loss: RankingLoss, data: Dataset) -> None:
        xp = backend.xp
        self.backend, self.loss, self.shard = backend, loss, data.shard
        self.whole: WholeQueries = whole_queries(backend, data.queries, data.shard)
        self.queries = queries = Queries(backend, self.whole.complete(data.queries))
        queries.shuffle()  # or ties would go by the order of the rows, which may be the answer
        grades = loss.grades(backend, self.whole.complete(data.target[0, :]))
        self.weights = loss.pair_weights(queries, grades)
        self.gradients, self.hessians = (xp.zeros_like(data.target) for _ in range(2))
        # A query counts in the training loss on the shard that has its first row.
        integers = data.weights.as_integers()
        counts = queries.weights(None if integers is None else self.whole.complete(integers))
        counts *= to_int(self.whole.is_own(queries.firsts(queries.layout.rows)))
        varied = counts * to_int(queries.vary(grades))
        total, n_varied = self._sum(xp.stack([xp.sum(counts), xp.sum(varied)]))().tolist()
        self.shares = queries.spread(to_float(varied) * (WHOLE / total) * self.weights.scales)
        self.credits, self.best = self.weights.credits * self.shares, n_varied / total

    def _sum(self, integers: Array) -> Deferred[np.ndarray]:
        if self.shard is None:
            return self.backend.deferred_to_host(integers)
        totals = self.shard.sum(self.backend.to_host(integers))
        return lambda: totals

    def update(self, raw: Array) -> Deferred[float]:
        """Write the derivatives, and return the training loss: 1 less the mean metric."""
        backend, layout, scores = self.backend, self.queries.layout, self.whole.complete(raw[0, :])
        ranked = layout._replace(rows=backend.sort_queries(layout, scores))
        weights = self.loss.at_ranking(self.queries, self.weights, ranked.rows)
        credits = self.credits if weights is self.weights else weights.credits * self.shares
        with self.whole.writing(self.gradients, self.hessians) as out:
            credit = backend.lambdas(ranked, scores, weights._replace(credits=credits), *out)
        total, best = self._sum(credit), self.best
        return lambda: max(best - total().item() / WHOLE, 0.0)


class _LambdaSteps(NewtonSteps):
    def __init__(
        self, backend: Backend, data: Dataset, objective: Objective, loss: RankingLoss
    ) -> None:
        super().__init__(backend, data, objective)
        self.lambdas = lambdas = Lambdas(backend, loss, data)
        self.objective = objective._replace(scores=lambdas.gradients, target=lambdas.hessians)
        self.pending: list[Deferred[float]] = []
        self.history: list[float] = []

    def prepare(self, this_round: int) -> None:
        self.pending.append(self.lambdas.update(self.raw))

    def mean_losses(self, workspace: BoostingWorkspace, unit: float) -> list[float]:
        self.history += [loss() for loss in self.pending]
        self.pending.clear()
        return self.history
