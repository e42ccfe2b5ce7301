"""Categorical and time columns as numbers, for runtimes that take a matrix."""

import copy
import json
import math
from dataclasses import replace
from numbers import Number, Real
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.base import parameters as valid
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.export.formula import check_model, classes_of
from gpuensemble.inspection.arguments import check_argument
from gpuensemble.inspection.models import feature_names

# Whole numbers below this are their own codes. XGBoost spends a bit for each on every split.
OWN_CODES = 2**16


def are_whole(names: list[Any], low: int, stop: int) -> bool:
    """Whether all the levels are whole numbers of that range, of whatever type."""
    are_numbers = all(isinstance(name, Real | np.bool_) for name in names)
    return are_numbers and all(low <= name < stop and name == int(name) for name in names)


def codes_of(levels: CategoryEncoding) -> np.ndarray:
    if are_whole(levels.names, 0, OWN_CODES):
        return np.array(levels.names, dtype=np.int64)
    return np.arange(len(levels.names))


def check_numeric_levels(model: Any, use_codes: bool, target: str) -> None:
    """A runtime would take numbers that are not their own codes for codes, without a word."""
    check_argument("use_codes", use_codes, valid.BOOLEAN)
    for feature, levels in {} if use_codes else model._encoding.categories.items():
        are_numbers = all(isinstance(name, Number | np.bool_) for name in levels.names)
        if are_numbers and not are_whole(levels.names, 0, OWN_CODES):
            odd = next(name for name in levels.names if not are_whole([name], 0, OWN_CODES))
            raise ValueError(
                f"Column {feature_names(model)[feature]!r} has levels such as {odd}, and {target} "
                f"would misread any but whole numbers from 0 to {OWN_CODES - 1:,}. Use to_onnx, "
                "or pass use_codes=True and predict on as_matrix(model, X)."
            )


def category_codes(model: Any) -> dict[int, dict[Any, int]]:
    """For each categorical feature, by its index, the code that stands for each level.

    If a feature's levels are all whole numbers from 0 to 65,535, each is its own code. Otherwise
    a code is the level's place in `categories_`.
    """
    check_model(model)
    return {
        feature: dict(zip(levels.names, codes_of(levels).tolist(), strict=True))
        for feature, levels in model._encoding.categories.items()
    }


def as_matrix(model: Any, X: Any) -> np.ndarray:
    """Whatever `model.predict` takes, as the dense float64 matrix that Treelite and XGBoost take.

    Levels become their `category_codes`, times become seconds, and whatever is missing or unseen
    becomes NaN.
    """
    check_model(model)
    codes = {feature: codes_of(levels) for feature, levels in model._encoding.categories.items()}
    return read_with_numbers(model, X, codes)


def read_with_numbers(model: Any, X: Any, numbers: dict[int, np.ndarray]) -> np.ndarray:
    """`read_dense`, with the given number for each level of a categorical feature."""
    reader, encoding = copy.copy(model), model._encoding
    levels = {
        feature: replace(levels, numbers=np.append(numbers[feature], np.nan))
        for feature, levels in encoding.categories.items()
    }
    reader._encoding = replace(encoding, categories=levels)
    return read_dense(reader, X)


def read_dense(model: Any, X: Any) -> np.ndarray:
    """X as the model's trees see it, on the host in float64."""
    matrix = model._read_features(X)
    to_host = backend_of(matrix).to_host
    if isinstance(matrix, Sparse):
        parts = tuple(map(to_host, (matrix.data, matrix.indices, matrix.indptr)))
        return csr_array(parts, shape=matrix.shape, dtype=np.float64).toarray()
    return np.ascontiguousarray(to_host(matrix), dtype=np.float64)


def describe(model: Any) -> str:
    """What a reader of an exported file needs beside the trees, as JSON."""
    clocks = model._encoding.datetimes
    facts = {
        "estimator": type(model).__name__,
        "feature_names": list(getattr(model, "feature_names_in_", [])),
        "classes": [list(map(_for_json, classes.tolist())) for classes in classes_of(model)],
        "category_codes": {
            feature: [(_for_json(name), code) for name, code in codes.items()]
            for feature, codes in category_codes(model).items()
        },
        "time_origins": {feature: clock.origin for feature, clock in clocks.items()},
    }
    return json.dumps(facts, allow_nan=False)


def _for_json(value: Any) -> Any:
    """A level or a label. What JSON has no notation for, such as infinity, becomes text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple):
        return list(map(_for_json, value))
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | None) else str(value)
