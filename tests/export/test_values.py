"""Exported thresholds: values on and beside them, infinities, and float32's limits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuensemble as ge
from gpuensemble import export
from gpuensemble.export import missing_splits
from gpuensemble.export.float32 import first_above
from tests.export_cases import (
    Regressor,
    answers,
    assert_close,
    check_all,
    check_onnx,
    check_treelite,
)
from tests.support import small, table


def around_thresholds(model, X, dtype):
    """Copies of rows, with one value on a threshold of its column or a step to either side."""
    nodes = model.tree_ensemble_.trees.nodes
    splits = np.flatnonzero(nodes.feature >= 0)
    on = nodes.threshold[splits].astype(dtype)
    values = np.stack([np.nextafter(on, -np.inf), on, np.nextafter(on, np.inf)], axis=1)
    rows = np.tile(X[:20].astype(dtype), (len(splits), 3, 1, 1))
    rows[np.arange(len(splits)), :, :, nodes.feature[splits]] = values[:, :, None]
    return rows.reshape(-1, X.shape[1])


@pytest.mark.parametrize("kind", [Regressor, ge.RandomForestRegressor, ge.IsolationForest])
def test_values_on_and_beside_thresholds(kind):
    X, y = table(missing=0.05)
    model = small(kind).fit(X, y)
    single, double = (around_thresholds(model, X, dtype) for dtype in (np.float32, np.float64))
    check_all(model, single)
    check_onnx(model, single, dtype=np.float32)
    check_onnx(model, double)
    check_treelite(model, double)
    # XGBoost gives the model's answer for the rounded row, and that is not kept quiet.
    with pytest.warns(UserWarning, match="on or next to a threshold"):
        booster = export.to_xgboost(model)
    with np.errstate(over="ignore"):
        rounded = double.astype(np.float32)
    assert_close(booster.inplace_predict(double), answers(model, rounded), 2e-6)
    with pytest.raises(ValueError, match=r"of the [\d,]+ rows of X down another branch"):
        export.to_xgboost(model, double)
    export.to_xgboost(model, X)


@pytest.mark.parametrize("digits", [np.arange(-40, 40) / 10, np.arange(999_920, 10**6) / 1e3])
def test_decimals_on_thresholds(digits):
    X = digits[:, None]
    model = ge.DecisionTreeRegressor().fit(X[::2], np.arange(40) * 7 % 40)
    with pytest.raises(ValueError, match="exact_for='decimals'"):
        export.to_xgboost(model, X)
    for rows in (X, None):
        booster = export.to_xgboost(model, rows, exact_for="decimals")
        assert_array_equal(booster.inplace_predict(X), model.predict(X))
    with pytest.raises(ValueError, match="down another branch"):
        export.to_xgboost(model, X.astype(np.float32), exact_for="decimals")
    with pytest.raises(ValueError, match="exact_for"):
        export.to_xgboost(model, exact_for="float64")


def test_first_above_parts_the_float32_values_as_the_threshold_does():
    limits = np.finfo(np.float32)
    special = [0.0, 1e-50, float(limits.smallest_subnormal), 0.1, 0.5, float(limits.max), 1e300]
    thresholds = np.array([*special, *(-x for x in special), -np.inf])
    cuts = first_above(thresholds)
    assert (cuts > thresholds).all()
    with np.errstate(over="ignore"):
        assert (np.nextafter(cuts, np.float32(-np.inf)) <= thresholds).all()


@pytest.mark.parametrize("kind", [Regressor, ge.DecisionTreeRegressor])
@pytest.mark.parametrize("y", [[0, 0, 0, 0, 1], [0, 1, 1, 1, 1], [0, 0, 0, 1, 0], [3, 1, 4, 2, 5]])
def test_infinity_is_a_value(kind, y):
    X = np.array([-np.inf, 0, 1, np.inf, np.nan])[:, None]
    model = small(kind).fit(X, y)
    check_all(model, np.vstack([X, [[-3.4e38], [3.4e38]]]))
    assert_close(export.to_xgboost(model).inplace_predict(X), model.predict(X), 2e-6)


def test_splits_on_missingness_are_larger_only_where_minus_infinity_can_come(monkeypatch):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((600, 6)) < 0.2, np.nan, rng.integers(3, size=(600, 6)))
    model = ge.DecisionTreeRegressor().fit(X, np.isnan(X) @ 2.0 ** np.arange(6))
    infinite = np.where(X == 0, -np.inf, X)
    for rows in (X, infinite):
        check_all(model, rows)
    (text,) = export.to_xgboost(model, X).get_dump()
    assert text.count("leaf") == model.get_n_leaves()
    assert_array_equal(export.to_xgboost(model).inplace_predict(infinite), model.predict(infinite))
    monkeypatch.setattr(missing_splits, "FEW_NODES", 0)
    monkeypatch.setattr(missing_splits, "MOST_GROWTH", 2)
    with pytest.raises(ValueError, match="Pass an X without -inf"):
        export.to_xgboost(model)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (1_700_000_000 + np.arange(4), "skips whole numbers"),
        (pd.date_range("2024-03-01", periods=4, freq="s"), "on dates"),
        (1 + 1e-12 * np.arange(4), "no float32 between them"),
        (1e-60 * np.arange(4), "too near 0"),
        (pd.to_datetime(1_700_000_000 * 10**9 + np.array([1, 2, 10**9, 10**9 + 1])), "on dates"),
    ],
)
def test_values_that_only_float64_tells_apart(values, cause):
    X = pd.DataFrame({"fine": values, "other": 0})
    model = ge.DecisionTreeRegressor().fit(X, [3, 1, 4, 2])
    assert model.predict(X).tolist() == [3, 1, 4, 2]
    check_onnx(model, X)
    check_treelite(model, X)
    with pytest.raises(ValueError, match=rf"\['fine'\] have thresholds.*{cause}.*to_onnx"):
        export.to_xgboost(model)
    with pytest.raises(ValueError, match=r"in columns \['fine'\]"):
        export.to_xgboost(model, X)


def test_times_that_lie_far_apart_pass_when_they_are_shown():
    X = pd.DataFrame(
        {"day": pd.date_range("2024-03-01", periods=4), "stay": pd.to_timedelta([1, 2, 2, 1], "h")}
    )
    check_all(ge.DecisionTreeRegressor().fit(X, [3, 1, 4, 2]), X)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_targets_beyond_float32(scale):
    X, y = table()
    model = small(Regressor).fit(X, y * scale)
    check_onnx(model, X)
    check_treelite(model, X)
    with pytest.raises(ValueError, match="too large or too small"):
        export.to_xgboost(model, X)


def test_a_deep_tree(monkeypatch):
    X = np.arange(1200.0)[:, None]
    model = ge.DecisionTreeClassifier().fit(X, np.arange(1200) % 2)
    assert model.get_depth() > 1000
    check_all(model, X)
    monkeypatch.setattr("gpuensemble.export.onnx_trees.MAX_DEPTH", 1000)
    with pytest.raises(ValueError, match=r"depth 1,199.*to_treelite"):
        export.to_onnx(model)


def test_gains_and_covers_beyond_float32():
    X, y = table()
    model = small(ge.DecisionTreeRegressor).fit(X, y * 1e25, np.full(len(y), 1e60))
    gains = np.array(
        list(export.to_xgboost(model, X).get_score(importance_type="total_gain").values())
    )
    shares = model.feature_importances_
    assert_allclose(gains / gains.sum(), shares[shares > 0], rtol=1e-5)
