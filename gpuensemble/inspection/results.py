"""What the inspection functions return."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of


def on_host(x: Array) -> np.ndarray:
    """An array of any backend as a NumPy array."""
    backend = backend_of(x)
    with backend.active():
        return backend.to_host(x)


@dataclass(frozen=True, eq=False)
class Importances:
    """A number for each feature. The arrays are NumPy's."""

    kind: str  # "gain", "split", "cover", "permutation", "out-of-bag permutation" or "SHAP"
    feature_names: list[str]
    values: np.ndarray  # (n_features,)
    repeats: np.ndarray | None = None  # (n_features, n_repeats), of which `values` is the mean

    @property
    def std(self) -> np.ndarray | None:
        """Each feature's standard deviation over the repeats, if there are any."""
        return None if self.repeats is None else self.repeats.std(axis=1)

    def ranking(self) -> list[tuple[str, float]]:
        """Names and values, the most important first."""
        order = np.argsort(-self.values, kind="stable")
        return [(self.feature_names[i], float(self.values[i])) for i in order]


@dataclass(frozen=True, eq=False)
class ShapValues:
    """Each row's output, shared out among its features. The arrays are on the device of X.

    `values` is (n_rows, n_features), or (n_rows, n_features, n_features) for interactions, and
    `base_values` is (n_rows,). If the model has several outputs, both have a last axis for them.
    """

    values: Array
    base_values: Array
    data: Array  # (n_rows, n_features): X as numbers, with a level as its place among `levels`
    feature_names: list[str]
    output_names: list[str]
    levels: dict[int, list[Any]]  # of each categorical feature

    @property
    def has_interactions(self) -> bool:
        return bool(self.values.ndim - self.base_values.ndim == 2)

    def importances(self) -> Importances:
        """Each feature's mean absolute SHAP value, summed over the outputs."""
        backend = backend_of(self.values)
        xp = backend.xp
        with backend.active():
            values = xp.sum(self.values, axis=2) if self.has_interactions else self.values
            means = backend.to_host(xp.mean(xp.abs(values), axis=0))
        return Importances("SHAP", self.feature_names, means.reshape(len(means), -1).sum(axis=1))

    def to_shap(self) -> Any:
        """A `shap.Explanation` on the host, for that package's plots."""
        try:
            import shap
        except ImportError as error:
            raise ImportError("to_shap needs the shap package: pip install shap") from error
        data = on_host(self.data)
        shown = data.astype(object) if self.levels else data
        for feature, levels in self.levels.items():
            shown[:, feature] = [x if np.isnan(x) else levels[int(x)] for x in data[:, feature]]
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
    """An ensemble's expected squared error: `error = bias_squared + variance`.

    For an ensemble that is a weighted mean of members, `variance` is
    `member_variance / n_members + covariance * (1 - 1 / n_members)`. Otherwise the last four
    fields are None.
    """

    error: float
    bias_squared: float  # includes the noise of the target
    variance: float
    n_members: int | None = None
    member_variance: float | None = None
    covariance: float | None = None  # the mean over pairs of different members
    correlation: float | None = None  # covariance / member_variance


@dataclass(frozen=True, eq=False)
class NodeTable:
    """One tree, with an entry for each node in each field. Node 0 is the root.

    Nodes are numbered level by level, as `apply` numbers them.
    """

    depth: np.ndarray
    left: np.ndarray  # the child that takes the rows which meet `condition`; -1 at a leaf
    right: np.ndarray
    feature: list[str | None]  # None at a leaf
    threshold: np.ndarray  # NaN at a leaf and at a split by levels
    levels: list[list[Any] | None]  # those that go left, at a split by levels
    missing_left: np.ndarray
    condition: list[str | None]  # such as "age <= 30 or missing" and "city in {Oslo, Rome}"
    gain: np.ndarray
    cover: np.ndarray
    value: np.ndarray  # (n_nodes, len(output_names)); at a split, its leaves' mean by cover
    output_names: list[str]

    def to_dict(self) -> dict[str, Any]:
        """The columns, for `pandas.DataFrame` or `polars.DataFrame`."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)[:-2]}
        names = [f"value[{name}]" for name in self.output_names]
        values = zip(names if len(names) > 1 else ["value"], self.value.T, strict=True)
        return {"node": np.arange(len(self.depth)), **columns, **dict(values)}
