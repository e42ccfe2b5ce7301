"""Boosting from a linear model, which is kept as trees."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import root_mean_squared_error

import gpuensemble as ge
from gpuensemble import inspection
from gpuensemble.base.ridge import fit_ridge
from tests.support import assert_same_trees, booster, raw_scores, table

SLOPES = np.array([3.0, -2.0, 1.0, 0.5, 0.0])


def linear(n_rows=400, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, len(SLOPES)))
    return X, X @ SLOPES + 7 + noise * rng.normal(size=n_rows)


def start_alone(n_classes=0, **parameters):
    return booster(n_classes, n_estimators=1, learning_rate=1e-12, linear_start=1.0, **parameters)


def test_the_start_is_the_regression():
    (X, y), (X_new, y_new) = linear(), linear(noise=0.0, seed=1)
    assert root_mean_squared_error(y_new, start_alone().fit(X, y).predict(X_new)) < 0.04
    half = start_alone().set_params(linear_start=0.5).fit(X, y).predict(X_new)
    assert root_mean_squared_error((y_new + y.mean()) / 2, half) < 0.04


def test_for_two_classes_it_is_the_logistic_regression():
    X, score = linear(4_000, noise=0.0)
    y = score - 10 + np.random.default_rng(1).logistic(size=len(X)) > 0
    expected = LogisticRegression().fit(X, y).decision_function(X)
    assert root_mean_squared_error(expected, start_alone(2).fit(X, y).decision_function(X)) < 0.1


def test_ridge_solves_its_equations_and_shrinks_noise():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(300), rng.integers(-100, 100, (300, 8))])
    noise, weights, variances = rng.normal(size=300), rng.integers(1, 4, 300) / 2, design.var(0)
    signal, penalties = design[:, 1] + noise, 4.0 ** np.arange(-3, 7)
    found = fit_ridge(design, signal, weights, variances, penalties, 300)
    matrix = design.T * weights @ design + np.diag(found.penalty * variances)
    assert_allclose(matrix @ found.coefficients, design.T @ (weights * signal), rtol=1e-6)
    assert found.penalty < 1 < 200 < fit_ridge(design, noise, weights, variances, penalties, 300)[1]


def test_the_defaults_learn_a_slope_far_better_than_without():
    (X, y), (X_new, y_new) = linear(), linear(2_000, seed=1)
    with_it, without = (
        ge.GradientBoostingRegressor(linear_start=own, random_state=0).fit(X, y).predict(X_new)
        for own in ("auto", 0.0)
    )
    assert root_mean_squared_error(y_new, with_it) < 0.13
    assert root_mean_squared_error(y_new, without) > 0.17


def test_the_defaults_drop_it_for_a_sharp_rule():
    X = np.random.default_rng(0).normal(size=(3_000, 4))
    y = 5.0 * (X[:, 0].round(1) > 0)
    model = ge.GradientBoostingRegressor(random_state=0).fit(X.round(1), y)
    assert model.auto_parameters_["linear_start"] == 0
    assert_allclose(model.predict(X.round(1)), y, atol=0.01)


@pytest.mark.parametrize(
    "limit",
    [{"max_depth": 2}, {"max_leaf_nodes": 4}, {"min_samples_leaf": 30}, {"initial_score": 0.0}],
    ids=str,
)
def test_the_defaults_leave_it_out_where_it_would_break_a_limit(limit):
    model = ge.GradientBoostingRegressor(random_state=0, **limit).fit(*linear())
    assert model.tree_ensemble_.trees.n_trees == model.n_estimators_


@pytest.mark.parametrize("n_classes", [0, 2])
def test_every_backend_and_form_of_x_gives_the_same_trees(place, n_classes):
    X, y = table(n_classes=n_classes, missing=0.1)
    y, weights = y + (0 if n_classes else np.nan_to_num(X[:, 1])), np.linspace(0.0, 2.0, len(y))
    model = booster(n_classes, linear_start=0.9)
    expected = clone(model).fit(X, y, weights)
    assert expected.tree_ensemble_.trees.n_trees > 3
    assert_same_trees(clone(model).fit(place.put(X), y, weights), expected)
    assert_same_trees(clone(model).fit(sparse.csr_array(X), y, weights), expected)


def test_rounds_keep_their_numbers_and_meaning():
    X, y = linear()
    model = booster(n_estimators=6, linear_start=0.9).fit(X, y, X_val=X, y_val=y)
    stages = list(model.staged_predict(X))
    assert model.apply(X).shape == (400, 6) == (400, len(stages))
    assert inspection.tree_table(model, 0).depth.max() == 3
    assert_array_equal(stages[-1], model.predict(X))
    errors = [root_mean_squared_error(y, stage) for stage in stages]
    assert_allclose(errors, model.evals_result_["validation"]["rmse"])
    assert_allclose(np.square(errors), model.train_score_, rtol=1e-4)
    first, rest = (model.slice_rounds(*rounds).predict(X) for rounds in ((0, 2), (2, 6)))
    assert_allclose(first, stages[1])
    assert_allclose(first + rest - y.mean(), stages[-1])


def test_a_warm_start_and_the_chosen_parameters_repeat_the_model():
    X, y = linear()
    warm = booster(linear_start=0.9, warm_start=True).fit(X, y).set_params(n_estimators=7)
    assert_same_trees(warm.fit(X, y), booster(linear_start=0.9, n_estimators=7).fit(X, y))
    auto = ge.GradientBoostingRegressor(random_state=0).fit(X, y)
    again = clone(auto).set_params(n_estimators=auto.n_estimators_, **auto.auto_parameters_)
    assert auto.auto_parameters_["linear_start"] == 0.9
    assert_same_trees(again.fit(X, y), auto)


def test_explanations_and_files_hold():
    X, y = linear()
    X[::7, 0] = np.nan
    model = booster(linear_start=1.0).fit(X, y)
    assert np.argsort(-model.feature_importances_).tolist() == [0, 1, 2, 3, 4]
    explained = inspection.shap_values(model, X)
    assert_allclose(explained.values.sum(axis=1) + explained.base_values, model.predict(X))
    assert_allclose(explained.values[:, 1], -2 * (X[:, 1] - X[:, 1].mean()), atol=0.4)
    ge.save(model, file := io.BytesIO())
    for copy in ge.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict(X), model.predict(X))


def test_monotonic_constraints_hold_against_the_data():
    X, y = linear()
    model = booster(linear_start=1.0, monotonic_cst=[0, 1, 0, 0, 0]).fit(X, y)
    rows = np.repeat(X[:1], 50, axis=0)
    rows[:, 1] = np.linspace(-1, 1, 50)
    assert (np.diff(model.predict(rows)) >= 0).all()


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_and_wild_values_do_not_matter(unit):
    X, y = linear(1_000)
    plain = start_alone().fit(X, y).predict(X)
    assert_allclose(
        start_alone().fit(X * unit, y * unit).predict(X * unit) / unit, plain, atol=0.03
    )
    X[:2, 0], X[2, 1] = (np.inf, -np.inf), 1e300
    assert root_mean_squared_error(plain[3:], start_alone().fit(X, y).predict(X)[3:]) < 0.1


@pytest.mark.parametrize("n_classes", [0, 2])
def test_nothing_to_fit_adds_no_tree(n_classes):
    X, y = table(n_classes=n_classes)
    constant_targets = [] if n_classes else [(X, np.zeros_like(y)), (X[:1], y[:1])]
    for own in (np.ones_like(X), y), *constant_targets:
        model = booster(n_classes, linear_start=1.0).fit(*own)
        assert np.ptp(raw_scores(model, X)) < 0.01


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="linear_start needs the squared error"):
        booster(3, linear_start=0.5).fit(*table(n_classes=3))
    with pytest.raises(ValueError, match="linear_start needs the squared error"):
        booster(loss="huber", linear_start=0.5).fit(*table())
    with pytest.raises(ValueError, match="up to 256 features; X has 300"):
        booster(linear_start=0.5).fit(*table(n_columns=300))
