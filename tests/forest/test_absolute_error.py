"""`criterion="absolute_error"` in trees and forests."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_friedman1

import gpuensemble as ge
from gpuensemble.inspection import shap_values
from tests.export_cases import check_all
from tests.support import assert_same_model

ABSOLUTE = {"criterion": "absolute_error", "random_state": 0}


def friedman(n_rows, seed=0):
    X, y = make_friedman1(n_rows, 6, random_state=seed)
    return X.astype(np.float32), y + np.random.default_rng(seed).standard_t(2, n_rows)


def weighted_median(y, weights):
    order = y.argsort()
    running = weights[order].cumsum()
    sides = (running.searchsorted(running[-1] / 2, side) for side in ("left", "right"))
    return y[order][list(sides)].mean()


@pytest.mark.parametrize("splitter", ["best", "random"])
@pytest.mark.parametrize("limit", [{"max_depth": 4}, {"max_leaf_nodes": 9}, {"ccp_alpha": 0.05}])
@pytest.mark.parametrize(("n_outputs", "is_whole"), [(1, True), (2, False)])
def test_leaves_and_impurities_are_those_of_the_rows(splitter, limit, n_outputs, is_whole):
    (X, y), rng = friedman(400), np.random.default_rng(0)
    X[rng.random(X.shape) < 0.1] = np.nan
    Y = np.c_[y, 3 * rng.permutation(y).round()][:, :n_outputs]
    weights = rng.integers(1, 4, len(y)) if is_whole else rng.uniform(0.1, 3, len(y))
    model = ge.DecisionTreeRegressor(splitter=splitter, **limit, **ABSOLUTE).fit(X, Y, weights)
    assert model.get_n_leaves() > 4
    for node, is_in in enumerate(model.decision_path(X).toarray().T == 1):
        medians = [weighted_median(column, weights[is_in]) for column in Y[is_in].T]
        error = np.average(np.abs(Y[is_in] - medians).mean(axis=1), weights=weights[is_in])
        assert model.tree_.impurity[node] == pytest.approx(error, rel=1e-5)
        if model.tree_.children_left[node] < 0:
            assert_allclose(model.tree_.value[node, :, 0], medians, rtol=1e-14)


def test_clear_steps_give_scikit_learns_tree():
    rng = np.random.default_rng(0)
    X = rng.integers(8, size=(600, 3)) * 1.0
    y = 20 * (X[:, 0] > 3) + 6 * (X[:, 1] > 2) + rng.laplace(0, 0.3, 600)
    ours, theirs = (
        module.DecisionTreeRegressor(min_impurity_decrease=0.2, **ABSOLUTE).fit(X, y)
        for module in (ge, sklearn.tree)
    )
    assert ours.get_n_leaves() == 4
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-14)
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, rtol=1e-6)


@pytest.mark.parametrize("kind", ["RandomForestRegressor", "ExtraTreesRegressor"])
def test_the_error_is_scikit_learns(kind):
    (X, y), (X_test, y_test) = friedman(1000), friedman(4000, seed=1)
    models = (getattr(m, kind)(30, min_samples_leaf=3, **ABSOLUTE) for m in (ge, sklearn.ensemble))
    ours, theirs = (np.abs(model.fit(X, y).predict(X_test) - y_test).mean() for model in models)
    assert ours < 1.01 * theirs


def test_the_size_of_wild_targets_changes_nothing():
    X, y = friedman(1000)
    model, fits = ge.DecisionTreeRegressor(min_samples_leaf=20, **ABSOLUTE), []
    for wild in (1e6, 1e20):
        y[:30] = np.resize([wild, -wild, wild], 30)
        fits.append((model.fit(X, y).predict(X), model.feature_importances_))
    assert_array_equal(fits[0][0], fits[1][0])
    assert_allclose(fits[0][1], fits[1][1], rtol=1e-6)
    assert np.abs(fits[1][0] - y)[30:].mean() < 3


@pytest.mark.parametrize("factor", [2.0**-900, 2.0**900])
def test_any_scale_of_targets(factor):
    X, y = friedman(200)
    model = ge.DecisionTreeRegressor(max_depth=5, **ABSOLUTE)
    expected, impurity = model.fit(X, y).predict(X), model.tree_.impurity
    assert_array_equal(model.fit(X, y * factor).predict(X), expected * factor)
    assert_array_equal(model.tree_.impurity, impurity * factor)


def test_mostly_equal_targets_are_still_told_apart():
    X = np.random.default_rng(0).random((500, 4))
    y = 7.0 * ((X[:, 1] > 0.7) & (X[:, 3] > 0.6))
    model = ge.DecisionTreeRegressor(**ABSOLUTE).fit(X, y)
    assert model.get_n_leaves() == 3
    assert_array_equal(model.predict(X), y)


def test_whole_weights_equal_repeated_rows_and_sparse_rows_dense_ones():
    X, y = friedman(300)
    X[X < 0.4], repeats = 0, np.arange(300) % 3
    model = ge.DecisionTreeRegressor(max_depth=4, **ABSOLUTE)
    expected = model.fit(X.repeat(repeats, axis=0), y.repeat(repeats)).predict(X)
    assert_array_equal(model.fit(scipy.sparse.csr_array(X), y, repeats).predict(X), expected)


def test_a_forest_on_a_frame_is_stored_explained_and_exported(tmp_path):
    X, y = friedman(600)
    shop = np.arange(600) % 5
    X, y = pd.DataFrame(X, columns=list("abcdef")), y + 6 * (shop % 2)
    X["shop"] = pd.Categorical.from_codes(shop, list("vwxyz"))
    model = ge.RandomForestRegressor(20, min_samples_leaf=3, oob_score=True, **ABSOLUTE).fit(X, y)
    assert model.oob_score_ > 0.55
    assert model.feature_importances_[-1] > 0.1
    assert np.isin(model.predict_quantiles(X, [0.1, 0.9]), y).all()
    ge.save(model, tmp_path / "model")
    assert_array_equal(ge.load(tmp_path / "model").predict(X), model.predict(X))
    explained = shap_values(model, X[:20])
    assert_allclose(explained.values.sum(axis=1) + explained.base_values, model.predict(X[:20]))
    check_all(model, X[:50])


@pytest.mark.parametrize("constraints", [None, [1, 1, 0, 1, 0, -1]])
def test_every_device_and_batches_give_the_same_forest(place, constraints):
    X, y = friedman(150)
    y, weights = y if constraints else np.c_[y, y[::-1]], np.linspace(0.1, 2, 150)
    settings = {"max_depth": 4, "bootstrap": False, "monotonic_cst": constraints} | ABSOLUTE
    expected, model = (ge.RandomForestRegressor(2, **settings) for _ in range(2))
    expected.fit_batches(lambda: zip(*(np.split(x, 3) for x in (X, y, weights)), strict=True))
    assert_same_model(model.fit(place.put(X), place.put(y), place.put(weights)), expected)
