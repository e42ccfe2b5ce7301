"""Categorical and time columns as numbers, for runtimes that take a matrix."""

import copy
import json
import math
from collections.abc import Hashable
from dataclasses import replace
from numbers import Number, Real

import numpy as np

from gpuensemble.aliases import EstimatorLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.base import parameters as valid
from gpuensemble.base import prediction
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.model.ensemble import Columns

# Whole numbers below this are their own codes. XGBoost spends a bit for each on every split.
OWN_CODES = 2**16


def are_whole(names: list, low: int, stop: int) -> bool:
    """Whether all the categories are whole numbers of that range, of whatever type."""
    are_numbers = all(isinstance(name, Real | np.bool_) for name in names)
    return are_numbers and all(low <= name < stop and name == int(name) for name in names)


def codes_of(categories: CategoryEncoding) -> np.ndarray:
    if are_whole(categories.names, 0, OWN_CODES):
        return np.array(categories.names, dtype=np.int64)
    return np.arange(len(categories.names))


def codes_by_feature(columns: Columns) -> dict[int, np.ndarray]:
    return {feature: codes_of(one) for feature, one in columns.encoding.categories.items()}


def check_numeric_categories(columns: Columns, use_codes: bool, target: str) -> None:
    """A runtime would take numbers that are not their own codes for codes, without a word."""
    valid.check_argument("use_codes", use_codes, valid.BOOLEAN)
    if not use_codes and (conventions := columns.encoding.conventions):
        is_xgboost = conventions.library == "XGBoost"
        if conventions.missing or (is_xgboost and conventions.unnamed):
            raise ValueError(
                f"The model reads {'missing values' if conventions.missing else 'unseen codes'} as "
                f"{conventions.library} does, which the export cannot tell {target}. Use to_onnx, "
                "or pass use_codes=True and predict on as_matrix(model, X)."
            )
    for feature, categories in {} if use_codes else columns.encoding.categories.items():
        are_numbers = all(isinstance(name, Number | np.bool_) for name in categories.names)
        if are_numbers and not are_whole(categories.names, 0, OWN_CODES):
            odd = next(name for name in categories.names if not are_whole([name], 0, OWN_CODES))
            raise ValueError(
                f"Column {columns.feature_names[feature]!r} has categories such as {odd}, and "
                f"{target} would misread any but whole numbers from 0 to {OWN_CODES - 1:,}. Use "
                "to_onnx, or pass use_codes=True and predict on as_matrix(model, X)."
            )


def category_codes(model: EstimatorLike) -> dict[int, dict[Hashable, int]]:
    """List the code that stands for each category in `as_matrix`.

    If a feature's categories are all whole numbers from 0 to 65,535, each is its own code.
    Otherwise a code is the category's position in `categories_`.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.

    Returns
    -------
    codes : dict of dicts
        By the index of a categorical feature, and then by category.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, export
    >>> X = [["Oslo"], ["Lima"], ["Oslo"]]
    >>> model = DecisionTreeRegressor(categorical_features=[0]).fit(X, [1, 2, 1])
    >>> export.category_codes(model)
    {0: {'Oslo': 0, 'Lima': 1}}
    """
    return {
        feature: dict(zip(one.names, codes_of(one).tolist(), strict=True))
        for feature, one in ensemble_of(model).columns.encoding.categories.items()
    }


def as_matrix(model: EstimatorLike, X: TableLike) -> np.ndarray:
    """Convert rows to the dense matrix that the Treelite and XGBoost exports take.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        Whatever `model.predict` takes.

    Returns
    -------
    matrix : float64 ndarray of shape (n_samples, n_features)
        Categories are their `category_codes`, times are seconds, and missing or unseen is NaN.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, export
    >>> X = [["Oslo"], ["Lima"], ["Oslo"]]
    >>> model = DecisionTreeRegressor(categorical_features=[0]).fit(X, [1, 2, 1])
    >>> export.as_matrix(model, [["Lima"], ["Rome"]]).tolist()
    [[1.0], [nan]]
    """
    return read_dense(model, X, codes_by_feature(ensemble_of(model).columns))


def read_dense(
    model: EstimatorLike, X: TableLike, numbers: dict[int, np.ndarray] | None = None
) -> np.ndarray:
    """X on the host in float64: as the trees see it, or with that number for each category."""
    if numbers:
        columns, encoding, model = model.columns_, model.columns_.encoding, copy.copy(model)
        categories = {f: _renumbered(one, numbers[f]) for f, one in encoding.categories.items()}
        model.columns_ = columns._replace(encoding=replace(encoding, categories=categories))
    matrix = prediction.read(model, X)
    to_host = backend_of(matrix).to_host
    if isinstance(matrix, Sparse):
        data, indices, indptr = map(to_host, matrix[:3])
        dense = np.full(matrix.shape, matrix.unstored)
        dense[np.repeat(np.arange(len(dense)), np.diff(indptr)), indices] = data
        return dense
    return np.ascontiguousarray(to_host(matrix), dtype=np.float64)


def _renumbered(categories: CategoryEncoding, numbers: np.ndarray) -> CategoryEncoding:
    """An unseen code gets the number of a category that the trees treat alike, or else NaN."""
    numbers = np.append(numbers, np.nan)
    is_alike = np.asarray(categories.numbers) == categories.unseen
    is_alike[-1] = True
    return replace(categories, numbers=numbers, unseen=numbers[is_alike.argmax()])


def describe(model: EstimatorLike) -> str:
    """What a reader of an exported file needs beside the trees, as JSON."""
    datetimes = model.columns_.encoding.datetimes
    facts = {
        "estimator": type(model).__name__,
        "feature_names": list(getattr(model, "feature_names_in_", [])),
        "classes": [list(map(_for_json, classes.tolist())) for classes in model.columns_.classes],
        "category_codes": {
            feature: [(_for_json(name), code) for name, code in codes.items()]
            for feature, codes in category_codes(model).items()
        },
        "time_origins": {feature: datetime.origin for feature, datetime in datetimes.items()},
    }
    return json.dumps(facts, allow_nan=False)


def _for_json(value: object) -> object:
    """A category or a label. What JSON has no notation for, such as infinity, becomes text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple):
        return list(map(_for_json, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | None) else str(value)
