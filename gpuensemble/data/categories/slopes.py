"""The slopes of a response along features, common or by category, in a sample of the rows."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw
from gpuensemble.data.categories.random_effects import N_FOLDS, RandomEffect, total
from gpuensemble.data.categories.responses import Response
from gpuensemble.data.categories.sums import Categories

SAMPLE_KEY = 0x6C8E9CF5
SAMPLE_CELLS, SAMPLE_ROWS = 1 << 18, (2_000, 16_000)
ROWS_PER_CATEGORY = 64
# A feature is clipped at this share of its values, at either end.
TAIL = 0.02
# A trend's terms each explain this share of the variance, and more than chance could.
MOST_TERMS, LEAST_SHARE, LEAST_CHI_SQUARE = 3, 0.02, 10.0


class Covariate(NamedTuple):
    """A feature, clipped and at mean 0 and variance 1. A missing value counts as the mean."""

    feature: int
    low: float
    high: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, feature: int, values: np.ndarray) -> "Covariate | None":
        """None for a feature that hardly varies."""
        values = np.sort(values[np.isfinite(values)])
        if len(values) == 0:
            return None
        n_tail = int(TAIL * len(values))
        low, high = float(values[n_tail]), float(values[-1 - n_tail])
        if not 0.0 < high - low < math.inf:
            return None
        values = (np.clip(values, low, high) - low) / (high - low)
        mean = total(values) / len(values)
        variance = total(np.square(values - mean)) / len(values)
        return cls(feature, low, high, mean, math.sqrt(variance))

    def scale(self, backend: Backend, values: Array) -> Array:
        xp, values = backend.xp, to_float(values)
        clipped = xp.minimum(xp.maximum(values, self.low), self.high)
        scaled = ((clipped - self.low) / (self.high - self.low) - self.mean) / self.deviation
        return xp.where(xp.isnan(values), 0.0, scaled)


Trend = list[tuple[Covariate, float]]  # slopes that all categories share


def sample_rows(column: Categories, n_features: int) -> Array:
    """Sample some rows of each of some categories."""
    backend, counts, (least, most) = column.backend, column.counts(), SAMPLE_ROWS
    taken = np.minimum(counts, ROWS_PER_CATEGORY) * (counts > 1)
    share = min(max(SAMPLE_CELLS // n_features, least), most) / max(int(taken.sum()), 1)
    is_drawn = draw(SAMPLE_KEY, np.arange(len(counts))) < share * DRAW_RANGE
    limits = column.spread(is_drawn * taken * DRAW_RANGE // np.maximum(counts, 1), 0)
    draws = draw(SAMPLE_KEY + 1, backend.xp.arange(limits.shape[0], device=backend.device))
    return backend.xp.nonzero(draws < limits)[0]


def fit_trend(
    response: Response, weights: np.ndarray, covariates: dict[Covariate, np.ndarray]
) -> tuple[Trend, Response]:
    """Fit the few common slopes that explain most of a sample's response; return the rest too."""
    residual, hessian = response
    trend: Trend = []
    sizes = {one: total(weights * hessian * x * x) for one, x in covariates.items()}
    while sizes and len(trend) < MOST_TERMS:
        weighted = weights * residual
        sums = {one: total(weighted * covariates[one]) for one in sizes}
        gains = {one: sums[one] * sums[one] / (size or math.inf) for one, size in sizes.items()}
        best = max(gains, key=gains.__getitem__)
        if gains[best] <= max(LEAST_SHARE, LEAST_CHI_SQUARE / len(weights)) * total(
            weighted * residual
        ):
            break
        trend.append((best, sums[best] / sizes.pop(best)))
        residual = residual - hessian * (trend[-1][1] * covariates[best])
    return trend, Response(residual, hessian)


def slope_effects(
    cells: np.ndarray,
    response: Response,
    weights: np.ndarray,
    covariates: dict[Covariate, np.ndarray],
) -> Iterable[tuple[Covariate, RandomEffect]]:
    """Yield the slopes of a sample's response by category. `cells` are as in `Categories`."""
    present, categories = np.unique(cells // N_FOLDS, return_inverse=True)
    cells, size = cells % N_FOLDS * len(present) + categories, N_FOLDS * len(present)
    residual, hessian = (weights * part for part in response)
    for covariate, x in covariates.items():
        sums = np.bincount(cells, residual * x, size), np.bincount(cells, hessian * x * x, size)
        yield covariate, RandomEffect.centred(*(one.reshape(N_FOLDS, -1) for one in sums))
