"""Every hook into scikit-learn that is not public. pyproject.toml bounds its version for these."""

import numpy as np

from gpuensemble.aliases import ArrayLike


class RecursivePartialDependence:
    """`sklearn.inspection.partial_dependence` calls this on what it takes for a regression tree."""

    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        raise NotImplementedError

    def _compute_partial_dependence_recursion(
        self, grid: ArrayLike, features: ArrayLike
    ) -> np.ndarray:
        return self._partial_dependence(np.asarray(grid), list(features))
