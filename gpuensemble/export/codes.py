"""Categorical and time columns as numbers, for runtimes that take a matrix."""

import copy
import json
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpuensemble.backends import backend_of
from gpuensemble.backends.matrices import Sparse
from gpuensemble.data.encoding import Levels
from gpuensemble.export.formula import check_model, classes_of

# Whole numbers below this are their own codes. XGBoost spends a bit for each on every split.
OWN_CODES = 2**16


def are_whole(names: list[Any], low: int, stop: int) -> bool:
    """Whether all the levels are whole numbers of that range, of whatever type."""
    are_numbers = all(isinstance(name, Real | np.bool_) for name in names)
    return are_numbers and all(low <= name < stop and name == int(name) for name in names)


def codes_of(levels: Levels) -> np.ndarray:
    if are_whole(levels.names, 0, OWN_CODES):
        return np.array(levels.names, dtype=np.int64)
    return np.arange(len(levels.names))


def category_codes(model: Any) -> dict[int, dict[Any, int]]:
    """For each categorical feature, by its index, the code that stands for each level.

    If a feature's levels are all whole numbers from 0 to 65,535, each is its own code. Otherwise
    a code is the level's place in `categories_`.
    """
    check_model(model)
    return {
        feature: dict(zip(levels.names, codes_of(levels).tolist(), strict=True))
        for feature, levels in model._encoding.levels.items()
    }


def as_matrix(model: Any, X: Any) -> np.ndarray:
    """Whatever `model.predict` takes, as the dense float64 matrix that Treelite and XGBoost take.

    Levels become their `category_codes`, times become seconds, and whatever is missing or unseen
    becomes NaN.
    """
    check_model(model)
    codes = {feature: codes_of(levels) for feature, levels in model._encoding.levels.items()}
    return read_with_numbers(model, X, codes)


def read_with_numbers(model: Any, X: Any, numbers: dict[int, np.ndarray]) -> np.ndarray:
    """X on the host in float64, with the given number for each level of a categorical feature."""
    reader, encoding = copy.copy(model), model._encoding
    levels = {
        feature: replace(levels, numbers=np.append(numbers[feature], np.nan))
        for feature, levels in encoding.levels.items()
    }
    reader._encoding = replace(encoding, levels=levels)
    matrix = reader._read_features(X)
    to_host = backend_of(matrix).to_host
    if isinstance(matrix, Sparse):
        parts = tuple(map(to_host, (matrix.data, matrix.indices, matrix.indptr)))
        return csr_array(parts, shape=matrix.shape, dtype=np.float64).toarray()
    return np.ascontiguousarray(to_host(matrix), dtype=np.float64)


def describe(model: Any) -> str:
    """What a reader of an exported file needs beside the trees, as JSON."""
    clocks = model._encoding.clocks
    facts = {
        "estimator": type(model).__name__,
        "feature_names": list(getattr(model, "feature_names_in_", [])),
        "classes": [classes.tolist() for classes in classes_of(model)],
        "category_codes": {
            feature: list(codes.items()) for feature, codes in category_codes(model).items()
        },
        "time_origins": {feature: clock.origin for feature, clock in clocks.items()},
    }
    return json.dumps(facts, default=lambda x: x.item() if isinstance(x, np.generic) else str(x))
