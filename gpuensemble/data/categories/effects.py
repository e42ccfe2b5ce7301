"""What a category does to the targets: to each output's mean, and to its slope along a feature."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.categories import slopes
from gpuensemble.data.categories.random_effects import RandomEffect
from gpuensemble.data.categories.responses import Response, Responses, standardised
from gpuensemble.data.categories.sums import Categories, NormalizedWeights
from gpuensemble.data.matrix import Features
from gpuensemble.data.weights import Weights

# The z-scores from which an effect counts: on a mean, and on a slope, of which many are tried.
MEAN_EVIDENCE, SLOPE_EVIDENCE = 2.0, 4.0
SLOPE_OUTPUTS, MOST_SLOPES = 3, 3
MOST_FEATURES = MOST_SLOPES + SLOPE_OUTPUTS * slopes.MOST_TERMS  # that a column's effects read
# Means that are this reliable gain nothing by the removal of other features' trends.
RELIABLE = 0.95


class Statistic(NamedTuple):
    """The mean of a response, or its slope."""

    response: int
    covariate: slopes.Covariate | None = None


Effects = dict[Statistic, RandomEffect]


def significant(effects: Effects, least_share: float) -> Effects:
    """Keep the strongest, and then those that have at least that share of its variance."""
    order = sorted(effects, key=lambda one: -effects[one].variance)
    proven = [one for one in order if effects[one].z_score > MEAN_EVIDENCE] or order[:1]
    least = least_share * effects[proven[0]].variance
    return {one: effects[one] for one in proven if effects[one].variance >= least}


class EffectEstimator:
    """For the categorical columns of the training rows. Its dicts are by feature."""

    def __init__(
        self, backend: Backend, columns: dict[int, Categories], responses: Responses, given: Weights
    ) -> None:
        self._backend, self._columns, self._given = backend, columns, given
        self._responses = standardised(backend, responses, given)
        self._covariates: dict[int, Array] = {}
        self._trends: dict[tuple[int, int], slopes.Trend] = {}  # by feature and response

    def weights(self, is_training: Array | None = None) -> NormalizedWeights:
        xp, cells = self._backend.xp, next(iter(self._columns.values())).cells
        ones = xp.ones_like(cells, dtype=xp.float64)
        return NormalizedWeights(self._backend, self._given.times(ones), is_training)

    def means(self, features: list[int]) -> dict[int, Effects]:
        every = list(map(Statistic, range(len(self._responses))))
        return self.estimate(dict.fromkeys(features, every))

    def estimate(
        self, wanted: dict[int, list[Statistic]], is_training: Array | None = None
    ) -> dict[int, Effects]:
        if not any(wanted.values()):
            return {feature: {} for feature in wanted}
        weights = self.weights(is_training)
        found: dict[tuple[int, Statistic], RandomEffect] = {}
        for index in sorted({one.response for own in wanted.values() for one in own}):
            response = self._responses[index]()
            features = [f for f, own in wanted.items() if index in (one.response for one in own)]
            plain = [f for f in features if (f, index) not in self._trends]
            effects = weights.effects(response, [self._columns[f] for f in plain])
            found |= {(f, Statistic(index)): one for f, one in zip(plain, effects, strict=True)}
            for feature in features:
                column, own, mean = self._columns[feature], response, Statistic(index)
                if feature not in plain:
                    own = self._without_trend(response, self._trends[feature, index])
                    (found[feature, mean],) = weights.effects(own, [column])
                for one in wanted[feature]:
                    if one.response == index and one.covariate is not None:
                        x = self._scaled(one.covariate)
                        residual = _beyond_mean(own, column, found[feature, mean])
                        slope = Response(residual * x, own.hessian * x * x)
                        (found[feature, one],) = weights.effects(slope, [column])
        return {f: {one: found[f, one] for one in own} for f, own in wanted.items()}

    def _scaled(self, covariate: slopes.Covariate) -> Array:
        return covariate.scale(self._backend, self._covariates[covariate.feature])

    def _without_trend(self, response: Response, trend: slopes.Trend) -> Response:
        line = sum(slope * self._scaled(covariate) for covariate, slope in trend)
        return response._replace(residual=response.residual - response.hessian * line)

    def with_features(self, X: Features, means: dict[int, Effects]) -> dict[int, Effects]:
        """Remove other features' common slopes from the means, and add the slopes by category.

        A stream is read once, and again if any feature matters.
        """
        backend, xp = self._backend, self._backend.xp
        if not means or X.shape[1] == 1:
            return means
        samples = {f: slopes.sample_rows(self._columns[f], X.shape[1]) for f in means}
        rows = xp.sort(xp.unique_values(xp.concat(list(samples.values()))))
        if rows.shape[0] == 0:
            return means
        table, wanted = X.host_rows(backend.to_host(rows)), {}
        for feature, own in samples.items():
            own_table = table[backend.to_host(xp.searchsorted(rows, own))]
            found = self._screen(feature, own, own_table, means[feature])
            if found or any(feature == other for other, _ in self._trends):
                wanted[feature] = [*means[feature], *found]
        used = {one.covariate.feature for own in wanted.values() for one in own if one.covariate}
        used |= {covariate.feature for own in self._trends.values() for covariate, _ in own}
        columns = X.columns(backend, sorted(used))
        self._covariates = dict(zip(sorted(used), columns, strict=True))
        return means | self.estimate(wanted)

    def _screen(
        self, feature: int, rows: Array, table: np.ndarray, means: Effects
    ) -> list[Statistic]:
        """Note the trends among some rows, whose features are in the table, and find the slopes."""
        backend, column = self._backend, self._columns[feature]
        host = backend if backend.name == "cpu" else backend_of(table, 1)
        others = (other for other in range(table.shape[1]) if other != feature)
        found = (slopes.Covariate.of(other, table[:, other].astype(np.float64)) for other in others)
        scaled = {one: one.scale(host, table[:, one.feature]) for one in found if one is not None}
        weights, evidence = self.weights().each, {}
        for mean in sorted(means, key=lambda one: -means[one].variance)[:SLOPE_OUTPUTS]:
            response = self._responses[mean.response]()
            parts = column.cells, weights, _beyond_mean(response, column, means[mean]), response[1]
            cells, each, *own = (backend.to_host(backend.xp.take(part, rows)) for part in parts)
            trend, sample = slopes.fit_trend(Response(*own), each, scaled)
            if trend and np.median(means[mean].reliability) < RELIABLE:
                self._trends[feature, mean.response] = trend
            for covariate, effect in slopes.slope_effects(cells, sample, each, scaled):
                if effect.z_score > SLOPE_EVIDENCE:
                    evidence[Statistic(mean.response, covariate)] = effect.z_score
        return sorted(evidence, key=lambda one: -evidence[one])[:MOST_SLOPES]


def _beyond_mean(response: Response, column: Categories, mean: RandomEffect) -> Array:
    return response.residual - response.hessian * column.spread(mean.cross_fitted(), 0.0)
