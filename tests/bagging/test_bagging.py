"""Bagging, of the engine's trees and of other estimators."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from gpuensemble import BaggingClassifier, BaggingRegressor, DecisionTreeClassifier
from tests.support import reference_table, table


def member_columns(model, X):
    return zip(model.estimators_, (X[:, f] for f in model.estimators_features_), strict=True)


def test_the_reference_figure():
    model = BaggingClassifier(n_estimators=100, oob_score=True, random_state=0)
    assert model.fit(*reference_table()).oob_score_ == pytest.approx(0.885, abs=0.012)


@pytest.mark.parametrize("member", [None, Ridge(), KNeighborsRegressor()], ids=str)
@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("n_rows", [20, 120])
def test_each_member_has_its_own_rows_and_columns(member, replace, n_rows):
    X, y = table(n_columns=8)
    sampling = {"bootstrap": replace, "bootstrap_features": replace, "max_features": 0.5}
    model = BaggingRegressor(member, max_samples=n_rows, random_state=0, **sampling).fit(X, y)
    assert_allclose(
        model.predict(X), np.mean([m.predict(x) for m, x in member_columns(model, X)], 0)
    )
    for drawn, size in ((model.estimators_samples_, n_rows), (model.estimators_features_, 4)):
        assert np.shape(drawn) == (10, size)
        assert any(len(set(each)) < size for each in drawn) == replace
        assert len(set(map(tuple, drawn))) > 5
    (last, x), rows = list(member_columns(model, X))[-1], model.estimators_samples_[-1]
    if member is None:
        assert last.tree_.value[0, 0, 0] == pytest.approx(y[rows].mean())
    else:
        assert_allclose(last.predict(x), type(member)().fit(x[rows], y[rows]).predict(x))


@pytest.mark.parametrize("n_draws", [5, 25])
def test_rows_drawn_without_replacement_are_equally_likely(n_draws):
    model = BaggingRegressor(None, 1000, max_samples=n_draws, bootstrap=False, random_state=0)
    counts = np.bincount(np.concatenate(model.fit(*table(50)).estimators_samples_))
    assert_allclose(counts, 20 * n_draws, atol=4 * np.sqrt(20 * n_draws))


def test_weights_act_without_a_bootstrap_too():
    X, y = table()
    weights = np.where(np.arange(200) < 100, 50.0, 1.0)
    model = BaggingRegressor(Ridge(), bootstrap=False, random_state=0)
    assert_allclose(model.fit(X, y, weights).predict(X), Ridge().fit(X, y, weights).predict(X))
    drawn = np.concatenate(model.set_params(max_samples=30).fit(X, y, weights).estimators_samples_)
    assert np.mean(drawn < 100) > 0.95
    with pytest.raises(ValueError, match="takes no sample_weight"):
        BaggingRegressor(KNeighborsRegressor(), bootstrap=False).fit(X, y, weights)


def test_a_member_may_miss_a_class():
    X, y = table()[0], np.repeat(["a", "b", "c"], [1, 100, 99])
    model = BaggingClassifier(KNeighborsClassifier(1), random_state=0, oob_score=True).fit(X, y)
    share = np.mean([0 in rows for rows in model.estimators_samples_])
    assert 0 < share < 1
    assert model.predict_proba(X[:1])[0, 0] == pytest.approx(share)
    assert model.oob_decision_function_[0, 0] == 0


def test_members_without_probabilities_vote():
    X, y = table(n_classes=3)
    model = BaggingClassifier(RidgeClassifier(), max_features=3, random_state=0).fit(X, y)
    pairs = list(member_columns(model, X))
    assert_allclose(model.predict_proba(X), np.mean([np.eye(3)[m.predict(x)] for m, x in pairs], 0))
    assert_allclose(
        model.decision_function(X), np.mean([m.decision_function(x) for m, x in pairs], 0)
    )
    assert not hasattr(BaggingClassifier(), "decision_function")


def test_frames_and_sparse_matrices_reach_other_estimators():
    X, y = table()
    frame = pd.DataFrame({"city": np.where(y > 0, "north", "south"), "x": X[:, 0]})
    member = make_pipeline(make_column_transformer((OneHotEncoder(), ["city"])), Ridge())
    model = BaggingRegressor(member, 4, oob_score=True, random_state=0).fit(frame, y, X[:, 0] > -1)
    assert min(model.oob_score_, model.score(frame, y)) > 0.4
    dense, sparse = (
        BaggingRegressor(KNeighborsRegressor(algorithm="brute"), 3, max_features=4, random_state=0)
        .fit(x, y)
        .predict(x)
        for x in (X, scipy.sparse.coo_array(X))
    )
    assert_allclose(sparse, dense)


def test_other_estimators_give_the_same_model_anywhere(place):
    X, y = table(6000, n_classes=3)
    member = sklearn.tree.DecisionTreeClassifier(max_features=1, max_depth=3)
    expected = BaggingClassifier(member, random_state=0, n_jobs=1).fit(X, y)
    model = BaggingClassifier(member, 4, random_state=0, warm_start=True).fit(
        place.put(X), place.put(y)
    )
    model.set_params(n_estimators=10, n_jobs=2 if place.name == "numpy" else None).fit(X, y)
    assert type(model.estimators_[0]) is type(member)
    assert_array_equal(place.get(model.predict_proba(place.put(X))), expected.predict_proba(X))


def test_a_tree_member_keeps_its_parameters():
    X, y = table()[0], np.repeat([0, 1], [150, 50])
    member = DecisionTreeClassifier(max_depth=2, class_weight="balanced", max_bins=4)
    model = BaggingClassifier(member, bootstrap="stratified", random_state=0).fit(X, y)
    assert_allclose([tree.tree_.value[0, 0] for tree in model.estimators_], 0.5)
    assert {tree.get_depth() for tree in model.estimators_} == {2}
    assert len({t for e in model.estimators_ for t in e.tree_.threshold[e.tree_.feature == 0]}) <= 3
