"""Reading later rows in the columns of a fit."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import validate_data

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.base.parameters import HANDLE_UNKNOWN, check_argument
from gpuensemble.data import column_labels, records
from gpuensemble.data.arrays import (
    has_no_rows,
)
from gpuensemble.data.column_labels import Label
from gpuensemble.data.columns import FLOATS
from gpuensemble.data.encoding import PLAIN, CategoryEncoding, Encoding
from gpuensemble.data.features import check_all_seen, read_features
from gpuensemble.data.frames import column_names, is_dask, is_frame, unbatched


class FittedReader(BaseEstimator):
    """The part of `Estimator` that matches X to the fit, checks it, and makes a matrix of it."""

    n_features_in_: int
    handle_unknown: str = "missing"
    _encoding: Encoding = PLAIN
    _frame_labels: list[Label] | None = None  # of the columns, if they are not all text

    @property
    def _refuses_unseen(self) -> bool:
        if self.handle_unknown != "missing":
            check_argument("handle_unknown", self.handle_unknown, HANDLE_UNKNOWN)
        return self.handle_unknown == "error"

    def _as_table(self, X: TableLike, name: str, fitting: bool) -> Matrix:
        """X in the form that the fitted model computes on."""
        return read_features(X, name, self._encoding, fitting=fitting)

    def _refuse_dask(self, X: TableLike, name: str, purpose: str) -> None:
        if is_dask(X):
            raise TypeError(
                f"{type(self).__name__} takes no Dask collection as {name} for {purpose}. "
                "Compute it first, if it fits in memory."
            )

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _read_features(self, X: TableLike, name: str = "X", fitting: bool = False) -> Matrix:
        """X as a matrix whose columns are those of the fit."""
        self._check_fitted()
        if not fitting and (rows := self._read_cells(X, name)) is not None:
            return rows
        self._refuse_dask(X, name, "this method")
        X = self._match_columns(X, name)
        # Columns that are read one by one would be blamed for standing in the wrong place.
        if not self._encoding.is_plain and len(getattr(X, "shape", ())) == 2:
            self._check_width(X.shape[1], name)
        try:
            matrix = self._as_table(X, name, fitting)
            self._check_width(matrix.shape[1], name)
            if name == "X" and not fitting:
                self._check_all_seen(X)
        except ValueError:
            if fitting or not self._is_probe(X):
                raise
            matrix = np.zeros((1, self.n_features_in_))
            matrix[0, [*self._encoding.categories, *self._encoding.datetimes]] = np.nan
            return self._as_table(matrix, name, fitting)
        return matrix

    def _is_probe(self, X: TableLike) -> bool:
        """Whether X is the bare row of zeros by which MAPIE and others ask if a model is fitted.

        Where the fit had a frame with text or times, a zero there is then a missing value.
        """
        is_row = type(X) is np.ndarray and X.dtype in FLOATS and X.shape == (1, self.n_features_in_)
        is_categorical = self._column_labels is not None or not self._refuses_unseen
        return is_row and is_categorical and not X.any()

    def _read_cells(self, X: TableLike, name: str = "X") -> np.ndarray | None:
        """The matrix of dicts or of a small pandas frame, if `records.read_cells` can tell it."""
        if type(X) is np.ndarray:
            return None
        if (conventions := self._encoding.conventions) and not self._encoding.has_plain_cells:
            return None
        if records.is_records(X):
            labels = self._column_labels
            if conventions:
                labels = self._labels_among(X[0] if isinstance(X, list | tuple) else X)
            rows = records.match(X, labels, self.n_features_in_, name).rows
        elif is_pandas_dataframe(X) and 0 < len(X) <= records.FEW_ROWS:
            if self._encoding.is_plain and X.size > records.FEW_CELLS:
                return None
            has_lists = conventions and conventions.frame_categories
            if has_lists or column_names(X) != self._column_labels:
                return None
            rows = X.to_numpy(dtype=object).tolist()
        else:
            return None
        return records.read_cells(rows, self._encoding, not self._refuses_unseen) if rows else None

    def _encodings(self) -> Iterator[tuple[Encoding, np.ndarray | None]]:
        """Its own or its members', each with the columns of X that it is for; None for all."""
        yield self._encoding, None

    def _check_all_seen(self, X: TableLike) -> None:
        """Under handle_unknown="error", refuse a category that no member has seen."""
        if not self._refuses_unseen:
            return
        if self._encoding.conventions and not (is_frame(X) or isinstance(X, records.Records)):
            return  # an array holds codes, of which the original takes any
        by_feature: dict[int, list[CategoryEncoding]] = {}
        identifiers = set()
        for encoding, columns in self._encodings():
            for own, known in encoding.categories.items():
                feature = own if columns is None else int(columns[own])
                by_feature.setdefault(feature, []).append(known)
                if own in encoding.identifiers:
                    identifiers.add(feature)
        if seen := {
            f: CategoryEncoding.union(by_feature[f]) for f in by_feature.keys() - identifiers
        }:
            check_all_seen(X, "X", seen)

    def _check_width(self, n_features: int, name: str) -> None:
        if n_features != self.n_features_in_:
            raise ValueError(
                f"{name} has {n_features} features, but {type(self).__name__} "
                f"is expecting {self.n_features_in_} features as input."
            )

    @property
    def _column_labels(self) -> list[Label] | None:
        """Those of the frame that was fitted, if it was one."""
        names = self.__dict__.get("feature_names_in_")
        return self._frame_labels if names is None else names.tolist()

    def _names_in(self, input_features: ArrayLike | None = None) -> list[str]:
        """For `get_feature_names_out`: the given names, or those of the fit, or x0, x1, ..."""
        generated = (f"x{i}" for i in range(getattr(self, "n_features_in_", 0)))
        names = list(getattr(self, "feature_names_in_", generated))
        if input_features is None:
            return names
        if hasattr(self, "feature_names_in_") and list(input_features) != names:
            raise ValueError("input_features is not equal to feature_names_in_.")
        if names and len(input_features) != len(names):
            raise ValueError(
                f"input_features should have length equal to the {len(names)} features of X; "
                f"got {len(input_features)}."
            )
        return list(input_features)

    def _labels_among(self, given: Iterable[Hashable]) -> list[Label] | None:
        """`_column_labels`, with the given ones' spaces where LightGBM saved underscores."""
        wanted, conventions = self._column_labels, self._encoding.conventions
        if not wanted or conventions is None or conventions.library != "LightGBM":
            return wanted
        spaced = {x.replace(" ", "_"): x for x in given if isinstance(x, str) and " " in x}
        return [spaced.get(str(label), label) for label in wanted]

    def _match_columns(self, X: TableLike, name: str) -> TableLike:
        """A frame or dicts with just the columns of the fit, in their order; all else as it is."""
        if records.is_records(X):
            wanted = self._labels_among(X[0] if isinstance(X, list | tuple) else X)
            return records.match(X, wanted, self.n_features_in_, name)
        wanted, given = self._column_labels, column_names(X) if is_frame(X) else None
        # scikit-learn's check takes as long as predicting a row.
        if given == wanted or (given is None and self._frame_labels is not None):
            return X
        wanted = self._labels_among(given or ())
        if given and wanted and column_labels.are_comparable(column_labels.labels_of(X), wanted):
            return column_labels.match(X, wanted, name)
        # It warns if only one side has names.
        validate_data(self, if_named(X), reset=False, skip_check_array=True, ensure_2d=False)
        return X

    def _is_empty(self, X: TableLike) -> bool:
        """Whether X has no rows. If it has columns then, they must be those of the fit."""
        if not has_no_rows(X):
            return False
        if any(getattr(X, "shape", ())[1:]) and hasattr(self, "n_features_in_"):
            self._check_width(self._match_columns(X, "X").shape[1], "X")
        return True


def if_named(X: TableLike) -> TableLike:
    """X for scikit-learn's check of names, which must all be text; else a stand-in with none."""
    is_named = is_frame(X) and all(type(label) is str for label in column_names(X))
    return unbatched(X) if is_named else np.empty((1, 1))
