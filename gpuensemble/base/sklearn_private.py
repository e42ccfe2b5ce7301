"""Every hook into scikit-learn that is not public. pyproject.toml bounds its version for these."""

from functools import partial

import numpy as np

from gpuensemble.aliases import ArrayLike, EstimatorLike


class RecursivePartialDependence:
    """`sklearn.inspection.partial_dependence` calls this on what it takes for a regression tree."""

    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        raise NotImplementedError

    def _compute_partial_dependence_recursion(
        self, grid: ArrayLike, features: ArrayLike
    ) -> np.ndarray:
        return self._partial_dependence(np.asarray(grid), list(features))


class LayeredDiagram:
    """Draws an estimator's HTML representation as rows of named estimators."""

    def _diagram_rows(self) -> list[list[tuple[str, EstimatorLike]]]:
        raise NotImplementedError

    def _sk_visual_block_(self) -> object:
        from sklearn.utils._repr_html.estimator import _VisualBlock

        block = partial(_VisualBlock, dash_wrapped=False)
        rows = (zip(*row, strict=True) for row in self._diagram_rows())
        return block("serial", [block("parallel", parts, names=names) for names, parts in rows])
