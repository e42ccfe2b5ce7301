"""What the inspection functions return."""

from collections.abc import Hashable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends import backend_of

if TYPE_CHECKING:
    import shap


def on_host(x: Array) -> np.ndarray:
    """An array of any backend as a NumPy array."""
    backend = backend_of(x)
    with backend.active():
        return backend.to_host(x)


@dataclass(frozen=True, eq=False)
class Importances:
    """A number for each feature, as `feature_importances` and its like return it.

    Attributes
    ----------
    kind : str
        "gain", "split", "cover", "permutation", "out-of-bag permutation" or "SHAP".
    feature_names : list of str
        The names of the features.
    values : ndarray of shape (n_features,)
        The importances.
    repeats : ndarray of shape (n_features, n_repeats) or None
        The results of each permutation, of which `values` is the mean.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuensemble.inspection import Importances
    >>> Importances("gain", ["age", "size"], np.array([0.25, 0.75])).ranking()
    [('size', 0.75), ('age', 0.25)]
    """

    kind: str
    feature_names: list[str]
    values: np.ndarray
    repeats: np.ndarray | None = None

    @property
    def std(self) -> np.ndarray | None:
        """Each feature's standard deviation over the repeats, if there are any."""
        return None if self.repeats is None else self.repeats.std(axis=1)

    def ranking(self) -> list[tuple[str, float]]:
        """Sort the features.

        Returns
        -------
        ranking : list of (str, float)
            Names and values, the most important first.
        """
        order = np.argsort(-self.values, kind="stable")
        return [(self.feature_names[i], float(self.values[i])) for i in order]


@dataclass(frozen=True, eq=False)
class ShapValues:
    """Each feature's contribution to each row's output. The arrays are on the device of X.

    Attributes
    ----------
    values : array of shape (n_samples, n_features)
        Interactions have a second axis of features. Several outputs have a last axis.
    base_values : array of shape (n_samples,) or (n_samples, n_outputs)
        The output when no feature is known.
    data : array of shape (n_samples, n_features)
        X as numbers, with a category as its position in `levels`.
    feature_names : list of str
        The names of the features.
    output_names : list of str
        The names of the outputs.
    levels : dict of lists
        The categories of each categorical feature, by its index.
    has_interactions : bool
        Whether these are the values of `shap_interaction_values`.

    Examples
    --------
    >>> shap.plots.beeswarm(shap_values(model, X).to_shap())  # doctest: +SKIP
    """

    values: Array
    base_values: Array
    data: Array
    feature_names: list[str]
    output_names: list[str]
    levels: dict[int, list[Hashable]]

    @property
    def has_interactions(self) -> bool:
        """Whether `values` has an entry for each pair of features."""
        return bool(self.values.ndim - self.base_values.ndim == 2)

    def importances(self) -> Importances:
        """Summarise the values by feature.

        Returns
        -------
        importances : Importances
            Each feature's mean absolute SHAP value, summed over the outputs.
        """
        backend = backend_of(self.values)
        xp = backend.xp
        with backend.active():
            values = xp.sum(self.values, axis=2) if self.has_interactions else self.values
            means = backend.to_host(xp.mean(xp.abs(values), axis=0))
        return Importances("SHAP", self.feature_names, means.reshape(len(means), -1).sum(axis=1))

    def to_shap(self) -> "shap.Explanation":
        """Convert the values for the plots of the shap package.

        Returns
        -------
        explanation : shap.Explanation
            With its arrays on the host.
        """
        try:
            import shap
        except ImportError as error:
            raise ImportError("to_shap needs the shap package: pip install shap") from error
        data = on_host(self.data)
        shown = data.astype(object) if self.levels else data
        for feature, names in self.levels.items():
            shown[:, feature] = [x if np.isnan(x) else names[int(x)] for x in data[:, feature]]
        return shap.Explanation(
            values=on_host(self.values),
            base_values=on_host(self.base_values),
            data=data,
            display_data=shown if self.levels else None,
            feature_names=self.feature_names,
            output_names=self.output_names if self.base_values.ndim == 2 else None,
        )


@dataclass(frozen=True, eq=False)
class BiasVariance:
    """The terms of a model's expected squared error. Only forests and bagging have the last four.

    Attributes
    ----------
    error : float
        `bias_squared + variance`.
    bias_squared : float
        The squared bias, and the noise of the target.
    variance : float
        For a mean of n members, `member_variance / n + covariance * (1 - 1 / n)`.
    n_members : int or None
        The number of members.
    member_variance : float or None
        The mean variance of a member.
    covariance : float or None
        The mean covariance of two different members.
    correlation : float or None
        `covariance / member_variance`.

    Examples
    --------
    >>> bias_variance(model, X, y, X_test, y_test).correlation  # doctest: +SKIP
    """

    error: float
    bias_squared: float
    variance: float
    n_members: int | None = None
    member_variance: float | None = None
    covariance: float | None = None
    correlation: float | None = None


@dataclass(frozen=True, eq=False)
class NodeTable:
    """One tree, with an entry for each node. Nodes are numbered breadth first, as by `apply`.

    Attributes
    ----------
    depth : ndarray of int
        0 at the root.
    left : ndarray of int
        The child that takes the rows which meet `condition`; -1 at a leaf.
    right : ndarray of int
        The other child; -1 at a leaf.
    feature : list of str or None
        The feature that a split tests.
    threshold : ndarray of float
        NaN at a leaf and at a categorical split.
    levels : list of list or None
        The categories that go left, at a categorical split.
    missing_left : ndarray of bool
        Whether missing values go left.
    condition : list of str or None
        Such as "age <= 30 or missing" and "city in {Oslo, Rome}".
    gain : ndarray of float
        The fall in the loss or impurity at a split.
    cover : ndarray of float
        The sum of Hessians in boosting, else of weights.
    value : ndarray of shape (n_nodes, len(output_names))
        A leaf's value; at a split, the mean of its leaves by cover.
    output_names : list of str
        The names of the columns of `value`.

    Examples
    --------
    >>> pandas.DataFrame(tree_table(model).to_dict())  # doctest: +SKIP
    """

    depth: np.ndarray
    left: np.ndarray
    right: np.ndarray
    feature: list[str | None]
    threshold: np.ndarray
    levels: list[list[Hashable] | None]
    missing_left: np.ndarray
    condition: list[str | None]
    gain: np.ndarray
    cover: np.ndarray
    value: np.ndarray
    output_names: list[str]

    def to_dict(self) -> dict[str, ArrayLike]:
        """Convert the table for `pandas.DataFrame` or `polars.DataFrame`.

        Returns
        -------
        columns : dict
            The columns by name.
        """
        columns = {field.name: getattr(self, field.name) for field in fields(self)[:-2]}
        names = [f"value[{name}]" for name in self.output_names]
        values = zip(names if len(names) > 1 else ["value"], self.value.T, strict=True)
        return {"node": np.arange(len(self.depth)), **columns, **dict(values)}
