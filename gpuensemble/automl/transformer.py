"""DerivedFeatures."""

import math
from typing import Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from gpuensemble.aliases import ArrayLike, Seed, TableLike
from gpuensemble.automl.recipes import Recipe, derived_columns
from gpuensemble.automl.screening import choose_recipes
from gpuensemble.automl.table import TableReader, rows_of
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.data.arrays import as_vector, on_host
from gpuensemble.data.frames import column_names, is_frame, unbatched

MOST_INTEGER_CLASSES = 20
VALID = {
    "max_features": valid.integer(0),
    "min_score": valid.NONE | valid.number("()", -math.inf, math.inf),
    "target_type": valid.one_of("auto", "continuous", "classes"),
    "random_state": valid.RANDOM_STATE,
}


@document()
class DerivedFeatures(TransformerMixin, TableReader):
    """Adds the columns that best explain what an additive model leaves of the target.

    The candidates are the differences, sums, products and ratios of the most important numbers,
    pairs of categories, and how often a value occurs. Dates also get their calendar parts.

    Parameters
    ----------
    max_features : int
        The most columns to add, beside calendar parts.
    min_score : float or None
        The standard deviations by which a candidate's test on the residuals must exceed chance.
        None adds `max_features` in any case, if there are that many candidates.
    target_type : {"auto", "continuous", "classes"}
        "auto" takes floats, and integers of more than 20 values, as continuous.

    Attributes
    ----------
    derived_names_ : list of str
        The added columns, such as "a - b", "a & b", "count(a)" and "weekday(a)".

    Examples
    --------
    >>> import numpy as np
    >>> from gpuensemble import DerivedFeatures
    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> derived = DerivedFeatures(max_features=1, random_state=0).fit(X, X[:, 1] * X[:, 3])
    >>> derived.derived_names_
    ['x1 * x3']
    >>> derived.transform(X).shape
    (500, 5)
    """

    max_features: int
    min_score: float | None
    target_type: str
    random_state: Seed

    def __init__(
        self,
        *,
        max_features: int = 10,
        min_score: float | None = 3.0,
        target_type: str = "auto",
        categorical_features: valid.CategoricalFeatures = None,
        handle_unknown: str = "missing",
        random_state: Seed = None,
    ) -> None:
        self._keep_parameters(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.target_tags.required = False, True
        return tags

    @document()
    @all_or_nothing
    def fit(self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Choose the columns to add.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The features. NaN is missing.
        y : array-like of shape (n_samples,)
            The class labels or numeric targets.

        Returns
        -------
        self : object
            The fitted transformer.
        """
        valid.check_parameters(self, VALID)
        matrix = _dense(self._read_training_features(X, y))
        y = on_host(as_vector(y, "y", matrix.shape[0]))
        has_classes = self.target_type == "classes"
        if self.target_type == "auto" and y.dtype.kind != "f":
            is_numeric = y.dtype.kind in "iu" or all(
                type(x) in (int, float) for x in y[:99].tolist()
            )
            has_classes = not is_numeric or len(set(y.tolist())) <= MOST_INTEGER_CLASSES
        rows = rows_of(self._read_dataset(matrix, y, sample_weight, has_classes))
        least = -math.inf if self.min_score is None else self.min_score
        seed = valid.draw_seed(self.random_state)
        self._recipes = choose_recipes(rows, self._schema, int(self.max_features), least, seed)
        return self

    @property
    def state_(self) -> list[Recipe]:
        """How each added column is computed. `gpuensemble.io` reads and sets it."""
        self._check_fitted()
        return self._recipes

    @state_.setter
    def state_(self, recipes: list[Recipe]) -> None:
        self._recipes = recipes

    def _as_table(self, X: TableLike, name: str, fitting: bool) -> Matrix:
        return _dense(super()._as_table(X, name, fitting))

    @document()
    def transform(self, X: TableLike) -> TableLike:
        """Add the derived columns. One that cannot be computed for a row is missing there.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The features.

        Returns
        -------
        X_new : array or data frame of shape (n_samples, n_features + len(derived_names_))
            A frame keeps its type and the fit's columns as they are, and a pair is categorical.
            In an array, categories and pairs are numbered, and times are seconds.
        """
        matrix = self._read_matrix(X)
        columns = derived_columns(matrix, self.state_)
        if is_frame(X):
            return self._with_columns(self._match_columns(X, "X"), columns)
        with (home := self._home(X)).active():
            return like(home.from_host(np.column_stack([matrix, *columns])), X)

    def _with_columns(self, X: TableLike, columns: list[np.ndarray]) -> TableLike:
        frame, names = nw.from_native(unbatched(X), eager_only=True), self.get_feature_names_out()
        frame = frame.rename(dict(zip(column_names(X), names, strict=False)))
        for name, recipe, values in zip(self.derived_names_, self.state_, columns, strict=True):
            if recipe.is_categorical:
                labels = np.array([None, *(f"pair {i}" for i in range(len(recipe.keys)))])
                texts = labels[np.nan_to_num(values + 1.0).astype(np.intp)].tolist()
                series = nw.new_series(name, texts, nw.String(), backend=frame.implementation)
                frame = frame.with_columns(series.cast(nw.Categorical()))
            else:
                frame = frame.with_columns(**{name: values})
        return frame.to_native()

    @property
    def derived_names_(self) -> list[str]:
        """The names of the added columns."""
        return self.get_feature_names_out()[self.n_features_in_ :].tolist()

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Name the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the columns of X. None takes those of the fit, or else x0, x1, ...

        Returns
        -------
        feature_names_out : ndarray of str
            Those names, and then the derived ones.
        """
        self._check_fitted()
        names = self._names_in(input_features)
        for recipe in self.state_:
            name = recipe.name(names)
            while name in names:
                name += "_"
            names.append(name)
        return np.array(names, dtype=object)


def _dense(X: Matrix) -> Matrix:
    if isinstance(X, Sparse):
        raise TypeError("DerivedFeatures takes no sparse X. Pass X.toarray().")
    return X
