"""Large frames of dummies are binned without a copy, to the model of their matrix."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.data import dummies
from tests.support import assert_same_trees, booster

N_ROWS = dummies.MIN_ROWS + 77


def frame(dtype):
    rng = np.random.default_rng(0)
    levels, x = rng.integers(40, size=N_ROWS), rng.normal(size=N_ROWS)
    y = x + rng.normal(size=40)[levels]
    columns = {"x": np.where(x > 2, np.nan, x), "id": 2**30 + levels, "c": pd.Categorical(levels)}
    X = pd.get_dummies(pd.DataFrame(columns), dtype=dtype)
    X.insert(20, "late", (np.arange(N_ROWS) > 99) * y.round(2))
    return X, y


def as_polars(X):
    return pl.DataFrame({name: column.to_numpy() for name, column in X.items()})


@pytest.mark.parametrize(
    ("dtype", "library", "parameters", "least_weight", "is_copied"),
    [
        (bool, pd.DataFrame, {}, None, False),
        (float, pd.DataFrame, {"max_bins": 600}, 1, False),
        (np.uint8, as_polars, {"early_stopping_rounds": 2}, None, False),
        (bool, pd.DataFrame, {}, 0, True),
        (bool, pd.DataFrame, {"early_stopping_rounds": 2, "validation_fraction": 0.2}, 1, True),
    ],
)
def test_the_model_is_that_of_the_matrix(
    dtype, library, parameters, least_weight, is_copied, monkeypatch
):
    calls = []
    for name in ("as_dense", "find_cuts"):
        method = getattr(dummies.DummyFeatures, name)
        monkeypatch.setattr(
            dummies.DummyFeatures, name, lambda *a, n=name, m=method: calls.append(n) or m(*a)
        )
    monkeypatch.setattr(dummies, "BLOCK_CELLS", 1 << 17)
    X, y = frame(dtype)
    weights = None if least_weight is None else least_weight + np.arange(N_ROWS) % 3
    models = []
    for table in (library(X), X.to_numpy(np.float64)):
        extra = {} if is_copied else {"X_val": table[:500], "y_val": y[:500]}
        model = booster(n_estimators=3, random_state=0, **parameters)
        models.append(model.fit(table, y, weights, **extra))
    assert calls == ["as_dense" if is_copied else "find_cuts"]
    assert_same_trees(*models)
    assert models[0].feature_names_in_.tolist() == X.columns.tolist()
    assert_array_equal(models[0].predict(library(X)), models[1].predict(X.to_numpy(np.float64)))
