"""A one-way random effects model of a response, from its sums by category and fold.

The variance between categories comes from products of different folds. So it holds for any weights,
for unequal noise, and for rows that depend on others in their fold.

All arithmetic is elementwise or in a fixed order, so that every processor gives the same bits.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

N_FOLDS = 8
# A category counts in proportion to its rows once it has more than these.
PRIOR_ROWS = 10.0
SMOOTHING_RANGE = 1e-3, 1e3


def total(x: np.ndarray) -> float:
    """A sum in the order of the entries."""
    return float(np.cumsum(x)[-1]) if x.size else 0.0


def _over_folds(x: np.ndarray) -> np.ndarray:
    return sum(x[1:], x[0])


@dataclass(frozen=True, eq=False)
class RandomEffect:
    """Both arrays are (N_FOLDS, n_categories), in units in which a row has a mean weight of 1."""

    residuals: np.ndarray
    hessians: np.ndarray

    @classmethod
    def centred(cls, residuals: np.ndarray, hessians: np.ndarray) -> "RandomEffect":
        mean = total(residuals) / (total(hessians) or 1.0)
        return cls(residuals - mean * hessians, hessians)

    @cached_property
    def residual(self) -> np.ndarray:
        return _over_folds(self.residuals)

    @cached_property
    def hessian(self) -> np.ndarray:
        return _over_folds(self.hessians)

    def _products(self, sums: np.ndarray, power: int = 1) -> float:
        """The sum of the products of each category's different folds, weighted by category."""
        whole, weight = _over_folds(sums), 1.0 / (self.hessian + PRIOR_ROWS)
        weight = weight if power == 1 else weight * weight
        return total((whole * whole - _over_folds(sums * sums)) * weight)

    @cached_property
    def variance(self) -> float:
        """Of the categories' true effects."""
        pairs = self._products(self.hessians)
        return max(self._products(self.residuals) / pairs, 0.0) if pairs > 0.0 else 0.0

    @cached_property
    def z_score(self) -> float:
        """The evidence that `variance` is not 0."""
        spread = 2.0 * self._products(self.residuals * self.residuals, power=2)
        return self._products(self.residuals) / math.sqrt(spread) if spread > 0.0 else 0.0

    @cached_property
    def smoothing(self) -> float:
        """The variance within categories over that between them."""
        is_filled = self.hessians > 0.0
        n_free = int(np.count_nonzero(is_filled) - np.count_nonzero(self.hessian))
        by_fold = self.residuals * self.residuals / np.where(is_filled, self.hessians, 1.0)
        within = (total(by_fold) - self.explained) / max(n_free, 1)
        least, most = SMOOTHING_RANGE
        return min(max(within / self.variance, least), most) if self.variance else most

    @property
    def means(self) -> np.ndarray:
        return self.residual / np.where(self.hessian > 0.0, self.hessian, 1.0)

    @property
    def explained(self) -> float:
        """The sum of squares between the categories' means."""
        return total(self.residual * self.means)

    @property
    def reliability(self) -> np.ndarray:
        """By category, the share of the variance of its mean that is not noise."""
        return self.hessian / (self.hessian + self.smoothing)

    def predicted(self) -> np.ndarray:
        """The best linear unbiased prediction of each category's effect."""
        return self.residual / (self.hessian + self.smoothing)

    def cross_fitted(self) -> np.ndarray:
        """For each fold, what the other folds predict."""
        return (self.residual - self.residuals) / (self.hessian - self.hessians + self.smoothing)

    def error_variance(self) -> np.ndarray:
        """By category, that of its prediction. With no variance, that of the predictions."""
        return max(self.variance, 1.0 / self.smoothing / 100) * (1.0 - self.reliability)
