"""Columns that need many thresholds, and targets of very different sizes."""

import numpy as np
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone

import gpuensemble as ge
from tests.support import answers, assert_same_model, small


def cycle(X):
    return np.sin(400 * X[:, 0])


def rule(X):
    return 10.0 * ((X[:, 0] > 0.3137) != (X[:, 1] > 0.2))


def heavy_tail(X):
    return 1 / (1.001 - X[:, 0])


def wild_cycle(X):
    return np.where(X[:, 1] > 0.999, 1e20, cycle(X))


def problem(signal, n_rows=3000, noise=0.1):
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, 5))
    return X, signal(X) + noise * rng.normal(size=n_rows)


def count_thresholds(model, feature):
    trees = [member.tree_ for member in model.estimators_]
    return len(np.unique(np.concatenate([t.threshold[t.feature == feature] for t in trees])))


@pytest.mark.parametrize("signal", [cycle, rule, heavy_tail, wild_cycle])
def test_default_bins_are_as_good_as_exact_ones(signal):
    X, y = problem(signal, 10_000)

    def error(**bins):
        model = ge.RandomForestRegressor(20, random_state=0, **bins).fit(X[:5000], y[:5000])
        squares = (model.predict(X[5000:]) - y[5000:]) ** 2
        return np.sqrt(squares[squares < 1e6].mean())

    assert error() < 1.03 * error(max_bins=65_535) < error(max_bins=256)


def test_a_noisy_table_keeps_coarse_bins():
    X, y = problem(lambda X: X.sum(axis=1), noise=0.5)
    default = ge.RandomForestRegressor(3, random_state=0).fit(X, y)
    assert_same_model(default, clone(default).set_params(max_bins=256).fit(X, y))


@pytest.mark.parametrize(
    "model", [small(ge.BaggingClassifier, bootstrap=False), small(ge.AdaBoostClassifier)]
)
def test_a_sharp_boundary_is_placed_between_its_neighbours(model):
    X = problem(rule)[0]
    y = X[:, 0] > 0.3137
    assert clone(model).fit(X, y).score(X, y) == 1.0


def test_the_bins_do_not_depend_on_the_form_of_the_rows():
    X, y = problem(cycle)
    counts, model = 1 + np.arange(3000) % 2, small(ge.ExtraTreesRegressor, max_depth=None)
    expected = clone(model).fit(X, y, counts)
    assert count_thresholds(expected, 0) > 256
    assert_same_model(clone(model).fit(csr_array(X), y, counts), expected)
    batches = [(X[i : i + 700], y[i : i + 700], counts[i : i + 700]) for i in range(0, 3000, 700)]
    assert_same_model(clone(model).fit_batches(lambda: batches), expected)
    repeated = model.fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_array_equal(repeated.predict(X + 1e-4), expected.predict(X + 1e-4))


def test_every_backend_chooses_the_same_bins(place):
    X, y = problem(wild_cycle, 1100)
    model = small(ge.RandomForestRegressor, n_estimators=2, max_depth=2)
    expected = clone(model).fit(X, y)
    assert_same_model(model.fit(place.put(X), place.put(y)), expected)
    coarse = model.set_params(max_bins=256).fit(X, y)
    assert not np.array_equal(answers(coarse, X), answers(expected, X))


@pytest.mark.parametrize("criterion", ["squared_error", "poisson"])
@pytest.mark.parametrize("wild", [1e20, 1e250])
def test_beside_a_wild_target_the_tree_is_as_without_it(criterion, wild):
    X, y = problem(lambda X: 2 + np.sin(5 * X[:, 0]) * X[:, 1], 500)
    X[0, 4], y[0] = 2.0, wild
    parameters = {"criterion": criterion, "min_samples_split": 30, "random_state": 0}
    clean = ge.DecisionTreeRegressor(**parameters).fit(X[1:], y[1:])
    X[0, :4] = np.median(X[:, :4], axis=0)
    tree = ge.DecisionTreeRegressor(**parameters).fit(X, y)
    assert_allclose(tree.predict(X), [wild, *clean.predict(X[1:])], rtol=1e-11)


@pytest.mark.parametrize("n_outputs", [1, 2])
@pytest.mark.parametrize("limit", [{}, {"min_impurity_decrease": 1e6}, {"max_leaf_nodes": 30}])
def test_a_tree_on_a_heavy_tail_is_scikit_learns(n_outputs, limit):
    X, y = problem(lambda X: 60 * X[:, 0] + 5 * X[:, 1], 600, noise=1.0)
    X, y = X.astype(np.float32), np.exp(np.column_stack([y, 0.9 * y])[:, :n_outputs])
    # With one column, no two splits tie, though a few rows outweigh all the others.
    X, parameters = X[:, :1], {"min_samples_leaf": 8, **limit}
    ours = ge.DecisionTreeRegressor(**parameters).fit(X, y)
    theirs = sklearn.tree.DecisionTreeRegressor(**parameters).fit(X, y)
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-9)
    actual, expected = (tree.tree_.impurity[tree.apply(X)] for tree in (ours, theirs))
    assert_allclose(actual, expected, rtol=1e-5)
