"""Our SHAP values behind the interface of `shap.TreeExplainer`."""

from typing import TYPE_CHECKING

import numpy as np

from gpuensemble.aliases import Array, EstimatorLike, TableLike
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.inspection.results import on_host
from gpuensemble.inspection.shapley import shap_interaction_values, shap_values

if TYPE_CHECKING:
    import shap


class TreeExplainer:
    """Stands in for `shap.TreeExplainer`, which refuses our models, and takes X as they do.

    Parameters
    ----------
    model : estimator
        What `shap_values` takes.
    data : array-like or data frame, default=None
        The `background` of `shap_values`. All its rows are used.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> explainer = inspection.TreeExplainer(DecisionTreeRegressor().fit(X, y))
    >>> float(explainer.expected_value), explainer.shap_values(X).round(9).tolist()
    (2.0, [[-1.0, 0.0], [1.0, 0.0]])
    """

    def __init__(self, model: EstimatorLike, data: TableLike | None = None) -> None:
        self.model, self.data = model, data
        self._blank = dict.fromkeys(_keys(model))

    @property
    def expected_value(self) -> np.ndarray:
        """The output when no feature is known: a number, or one for each of several outputs."""
        return on_host(shap_values(self.model, self._blank, self.data).base_values)[0]

    def shap_values(self, X: TableLike) -> Array:
        """Compute each feature's contribution to each row.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to explain.

        Returns
        -------
        values : array of shape (n_samples, n_features)
            With a last axis for several outputs.
        """
        return shap_values(self.model, X, self.data).values

    def shap_interaction_values(self, X: TableLike) -> Array:
        """Compute the contribution of each pair of features to each row.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to explain.

        Returns
        -------
        values : array of shape (n_samples, n_features, n_features)
            With a last axis for several outputs.
        """
        return shap_interaction_values(self.model, X, self.data).values

    def __call__(self, X: TableLike) -> "shap.Explanation":
        """The SHAP values in the form that shap's plots take."""
        return shap_values(self.model, X, self.data).to_shap()


def _keys(model: EstimatorLike) -> list[int | str]:
    columns = ensemble_of(model).columns
    return list(columns.labels or columns.feature_names)
