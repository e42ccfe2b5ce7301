"""`monotonic_cst` in trees and their ensembles."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import gpuensemble as ge
from gpuensemble.inspection import shap_values
from tests.export_cases import check_all

DIRECTIONS = [1, -1, 0, 1]


def wavy(n_rows=600, seed=0):
    """Its trend follows the constraints in the first two columns, and opposes it in the last."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4)).astype(np.float32)
    waves = np.sin(4 * X[:, 0]) + np.cos(3 * X[:, 1]) + X[:, 0] * X[:, 2] / 2
    return X, X[:, 0] - X[:, 1] - X[:, 3] / 3 + waves + rng.normal(0, 0.3, n_rows)


def response(model, X):
    return model.predict_proba(X)[:, 1] if is_classifier(model) else model.predict(X)


def assert_monotonic(model, X):
    grid = np.r_[-np.inf, np.linspace(-3, 3, 40), np.inf]
    for feature in np.flatnonzero(DIRECTIONS):
        rows = X[:60].repeat(len(grid), axis=0)
        rows[:, feature] = np.tile(grid, 60)
        steps = np.diff(response(model, rows).reshape(60, -1)) * DIRECTIONS[feature]
        assert steps.min() >= 0
        assert feature == 3 or steps.max() > 0


@pytest.mark.parametrize("criterion", ["squared_error", "poisson", "gini", "entropy"])
def test_a_tree_is_scikit_learns(criterion):
    X, y = wavy()
    kind = "DecisionTreeRegressor"
    if criterion in ("gini", "entropy"):
        kind, y = "DecisionTreeClassifier", y > 0
    y = np.exp(y / 3) if criterion == "poisson" else y
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y))
    settings = {"criterion": criterion, "max_depth": 4, "min_samples_leaf": 12}
    ours, theirs = (
        getattr(module, kind)(monotonic_cst=DIRECTIONS, **settings) for module in (ge, sklearn.tree)
    )
    paths = [tree.fit(X, y, weights).cost_complexity_pruning_path(X, y) for tree in (ours, theirs)]
    assert_allclose(response(ours, X), response(theirs, X), rtol=1e-8, atol=1e-10)
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)
    assert_allclose(paths[0].impurities[-1], paths[1].impurities[-1], rtol=1e-5)
    free = clone(ours).set_params(monotonic_cst=None).fit(X, y, weights)
    assert not np.allclose(response(ours, X), response(free, X))


@pytest.mark.parametrize(
    "model",
    [
        ge.DecisionTreeRegressor(max_leaf_nodes=40),
        ge.DecisionTreeClassifier(ccp_alpha=1e-3, class_weight={0: 1, 1: 3.3}),
        ge.RandomForestRegressor(5, max_features=2),
        ge.RandomForestRegressor(5, criterion="absolute_error", min_samples_leaf=3),
        ge.RandomForestClassifier(5, voting="hard"),
        ge.ExtraTreesRegressor(5),
        ge.ExtraTreesClassifier(5),
    ],
    ids=repr,
)
def test_predictions_are_monotonic_with_missing_values(model):
    X, y = wavy()
    is_missing = np.random.default_rng(2).random(X.shape) < 0.15
    X[is_missing], y = np.nan, y + 3 * is_missing[:, 0] + 2 * is_missing[:, 1]
    model = clone(model).set_params(monotonic_cst=DIRECTIONS, random_state=0)
    assert_monotonic(model.fit(X, y > 0 if is_classifier(model) else y), X)


@pytest.mark.parametrize("kind", [ge.BaggingRegressor, ge.AdaBoostRegressor])
def test_the_trees_of_other_ensembles_keep_their_constraints(kind):
    X, y = wavy()
    tree = ge.DecisionTreeRegressor(max_depth=5, monotonic_cst=DIRECTIONS)
    assert_monotonic(kind(tree, n_estimators=5, random_state=0).fit(X, y), X)


def test_a_wild_target_and_sparse_rows():
    X, y = wavy()
    X[np.abs(X) < 0.7], y[X[:, 0].argmax()] = 0, 1e30
    model = ge.RandomForestRegressor(4, monotonic_cst=DIRECTIONS, random_state=0)
    expected = model.fit(X, y).predict(X)
    assert_monotonic(model, X)
    assert_array_equal(model.fit(scipy.sparse.csr_array(X), y).predict(X), expected)


def test_names_and_ordered_categories():
    rng = np.random.default_rng(0)
    names, grade = [f"grade {i}" for i in rng.permutation(60)], rng.integers(60, size=2000)
    X = pd.DataFrame({"shop": rng.choice(list("abc"), 2000)})
    X["grade"] = pd.Categorical.from_codes(grade, names, ordered=True)
    y = grade / 20 + rng.normal(size=60)[grade] + (X.shop == "b")
    model = ge.RandomForestRegressor(5, monotonic_cst={"grade": 1}, random_state=0).fit(X, y)
    for shop in "abc":
        grades = pd.Categorical(names, names, ordered=True)
        steps = np.diff(model.predict(pd.DataFrame({"shop": shop, "grade": grades})))
        assert steps.min() >= 0
        assert steps.sum() > 2
    with pytest.raises(ValueError, match=r"'shop'.* no order"):
        model.set_params(monotonic_cst={"shop": 1}).fit(X, y)


@pytest.mark.parametrize(
    ("model", "make_y", "message"),
    [
        (ge.RandomForestClassifier(2), lambda y: np.digitize(y, [-1, 1]), "more than two classes"),
        (ge.DecisionTreeRegressor(), lambda y: np.c_[y, y], "single output"),
    ],
)
def test_what_has_no_meaning_is_refused(model, make_y, message):
    X, y = wavy(50)
    with pytest.raises(ValueError, match=message):
        clone(model).set_params(monotonic_cst=DIRECTIONS).fit(X, make_y(y))


@pytest.mark.parametrize("kind", [ge.RandomForestRegressor, ge.RandomForestClassifier])
def test_clipped_leaves_are_stored_explained_and_exported(kind, tmp_path):
    X, y = wavy()
    model = kind(15, monotonic_cst={0: 1, 1: -1}, oob_score=True, max_depth=7, random_state=0)
    model.fit(X, y > 0 if is_classifier(model) else y)
    assert model.oob_score_ > 0.6
    ge.save(model, tmp_path / "model")
    for other in (ge.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(response(other, X), response(model, X))
        assert_array_equal(other.estimators_[3].tree_.impurity, model.estimators_[3].tree_.impurity)
    explained = shap_values(model, X[:20])
    total = explained.values.sum(axis=1) + explained.base_values
    assert_allclose(total.reshape(20, -1)[:, -1], response(model, X[:20]), atol=1e-9)
    check_all(model, X[:50])


def test_quantiles_are_training_targets():
    X, y = wavy()
    model = ge.RandomForestRegressor(5, monotonic_cst=DIRECTIONS, random_state=0).fit(X, y)
    assert np.isin(model.predict_quantiles(X, [0.1, 0.9]), y).all()
