"""Exact weighted sums over the rows of each category and fold, on the device."""

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.data.categories.random_effects import N_FOLDS, RandomEffect
from gpuensemble.data.categories.responses import Response

FOLD_KEY = 0x2545F491
# The integer that the weight of all rows together becomes.
WHOLE = 2.0**61


class Categories:
    """The rows of a categorical column. Category -1 has the missing values."""

    def __init__(self, backend: Backend, categories: Array, n: int, groups: Array | None) -> None:
        xp, self.backend, self.n = backend.xp, backend, n
        if groups is None:
            groups = xp.arange(categories.shape[0], device=backend.device)
        # Groups are dealt to the folds N_FOLDS at a time, from a random fold on.
        folds = (groups + draw(FOLD_KEY, groups // N_FOLDS)) % N_FOLDS
        self.cells = xp.astype((categories + 1) * N_FOLDS + folds, xp.int32)

    def sums(self, amounts: Array) -> np.ndarray:
        """Sum int64 amounts, as (N_FOLDS, n). Those of missing values are left out."""
        sums = self.backend.group_sums(self.cells, amounts, (self.n + 1) * N_FOLDS)
        return np.ascontiguousarray(sums.reshape(-1, N_FOLDS)[1:].T)

    def totals(self, amounts: Array) -> np.ndarray:
        """Sum int64 amounts by category alone."""
        return self.sums(amounts).sum(axis=0)

    def spread(self, table: np.ndarray, missing: float) -> Array:
        """Look each row up in a table by category, or by fold and category."""
        full = np.full((self.n + 1, N_FOLDS), missing, dtype=table.dtype)
        full[1:] = np.atleast_2d(table).T
        return self.backend.xp.take(self.backend.from_host(full.ravel()), self.cells)

    def counts(self) -> np.ndarray:
        return self.totals(self.backend.xp.ones_like(self.cells, dtype=self.backend.xp.int64))

    def effective_sizes(self, weights: "NormalizedWeights", groups: Array | None) -> np.ndarray:
        """Kish's effective number of rows, or the number of groups if that is less."""
        xp, each = self.backend.xp, weights.each
        total, squares = (
            unit * self.totals(amounts)
            for amounts, unit in map(weights.as_integers, (xp.ones_like(each), each))
        )
        # Rounded, so that equal weights give whole numbers.
        sizes = np.round(total * total / np.where(squares > 0.0, squares, 1.0), 3)
        if groups is None:
            return sizes
        pairs = xp.unique_values(groups * (self.n + 1) + to_int(self.cells // N_FOLDS))
        categories = xp.astype(pairs % (self.n + 1) - 1, xp.int32)
        return np.minimum(sizes, self.backend.group_sums(categories, xp.ones_like(pairs), self.n))


class NormalizedWeights:
    """Weights with a mean of 1 over the rows that count, and 0 for the others."""

    def __init__(self, backend: Backend, weights: Array, counts: Array | None) -> None:
        xp, self.backend, self.n_rows = backend.xp, backend, weights.shape[0]
        weights = weights / float(xp.max(weights))
        if counts is not None:
            weights, self.n_rows = weights * to_float(counts), int(xp.count_nonzero(counts))
        self.each = weights * (self.n_rows / exact_sum(weights))

    def as_integers(self, x: Array) -> tuple[Array, float]:
        """Return the weights times x in fixed point, and its unit."""
        unit = (float(self.backend.xp.max(abs(x))) or 1.0) * self.n_rows / WHOLE
        return to_int(x * self.each / unit), unit

    def effects(self, response: Response, columns: list[Categories]) -> list[RandomEffect]:
        by_part = []
        for part in response:
            amounts, unit = self.as_integers(part)
            by_part.append([unit * column.sums(amounts) for column in columns])
        return list(map(RandomEffect.centred, *by_part))
