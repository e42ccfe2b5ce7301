"""Categorical columns of plain arrays, on every backend."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.inspection import partial_dependence
from sklearn.linear_model import Ridge

import gpuensemble as ge
from tests.support import FAMILIES, answers, small

families = pytest.mark.parametrize("kind", FAMILIES)


def levelled(n_levels, n_rows, n_classes=2, seed=0):
    """A number, and levels whose effect has nothing to do with their order."""
    rng = np.random.default_rng(seed)
    level, x = rng.permutation(n_rows) % n_levels, rng.normal(size=n_rows)
    y = rng.normal(size=n_levels)[level] + x / 2
    if n_classes:
        y = y.argsort().argsort() * n_classes // n_rows
    return np.column_stack([x, level]), y


@pytest.mark.parametrize("n_levels", [31, 32, 33, 255, 256, 257, 5000])
@pytest.mark.parametrize("kind", [ge.GradientBoostingClassifier, ge.RandomForestClassifier])
def test_any_number_of_levels_gives_one_model_everywhere(place, kind, n_levels):
    X, y = levelled(n_levels, max(2 * n_levels, 300), n_classes=3)
    model = small(kind, categorical_features=[1], n_estimators=1, max_depth=2)
    new = X[:50] * [1, 2]
    expected = answers(model.fit(X, y), new)
    model.fit(place.put(X), place.put(y))
    assert len(model.categories_[1]) == n_levels
    assert place.get(answers(model, place.put(new))).tobytes() == expected.tobytes()


@families
def test_weighted_rows_and_missing_levels_give_one_model_everywhere(place, kind):
    X, y = levelled(300, 500)
    X = np.column_stack([X, np.where(X[:, 1] % 7 == 0, np.nan, X[:, 1] % 7 - 2.5)])
    weights = np.arange(len(y)) % 9 * 0.3
    model = small(kind, categorical_features=[False, True, True])
    expected = answers(model.fit(X, y, weights), X)
    given = place.put(X)
    model.fit(given, place.put(y), place.put(weights))
    assert_array_equal(place.get(answers(model, given)), expected)
    assert_array_equal(place.get(given), X)


@families
@pytest.mark.parametrize("n_levels", [6, 400])
def test_names_and_rows_of_no_weight_change_nothing(kind, n_levels):
    X, y = levelled(n_levels, 1200)
    model = small(kind, categorical_features=[1])
    expected = answers(model.fit(X, y), X)
    assert len(np.unique(expected)) > 1
    renamed = X.astype(object)
    renamed[:, 1] = [f"level {(7 * level) % 401}" for level in X[:, 1]]
    assert_array_equal(answers(model.fit(renamed, y), renamed), expected)
    extra = np.vstack([X[::-1] + np.array([0, 3]), X])
    model.fit(extra, np.tile(y, 2), np.repeat([0, 1], len(y)))
    assert_array_equal(answers(pickle.loads(pickle.dumps(model)), X), expected)
    unseen, missing = (X * [1, 0] + [0, level] for level in (n_levels + 1, np.nan))
    assert_array_equal(answers(model, unseen), answers(model, missing))


@pytest.mark.parametrize("kind", [k for k in FAMILIES if hasattr(k(), "warm_start")])
def test_a_warm_start_keeps_the_levels(kind):
    X, y = levelled(300, 900)
    X = np.column_stack([X, X[:, 1] % 5])
    whole = small(kind, categorical_features=[1, 2], n_estimators=4).fit(X, y)
    model = small(kind, categorical_features=[1, 2], n_estimators=2, warm_start=True).fit(X, y)
    assert_array_equal(answers(model.set_params(n_estimators=4).fit(X, y), X), answers(whole, X))
    model.set_params(n_estimators=5).fit(X[::-1] + 1, y[::-1])
    assert model.categories_ == whole.categories_
    with pytest.raises(ValueError, match="categorical_features of the earlier fit"):
        model.set_params(n_estimators=6, categorical_features=[1]).fit(X, y)


@pytest.mark.parametrize("n_levels", [2, 100, 255, 256, 1000])
@pytest.mark.parametrize("kind", [ge.DecisionTreeClassifier, ge.DecisionTreeRegressor])
def test_a_tree_reproduces_distinct_rows(kind, n_levels):
    X = np.indices((n_levels, 2)).reshape(2, -1).T
    y = np.random.default_rng(0).integers(3, size=len(X))
    assert_array_equal(kind(categorical_features=[0, 1]).fit(X, y).predict(X), y)


@pytest.mark.parametrize("kind", [ge.GradientBoostingRegressor, ge.RandomForestRegressor])
def test_rare_levels_help_if_they_matter_and_do_no_harm_if_not(kind):
    X, y = levelled(1000, 12_000, n_classes=0)
    model = kind(n_estimators=50, min_samples_leaf=5, random_state=0)

    def score(X, y, marks):
        model.set_params(categorical_features=marks).fit(X[:8000], y[:8000])
        return model.score(X[8000:], y[8000:])

    assert score(X, y, [1]) > 0.85
    y = X[:, 0] + np.random.default_rng(1).normal(size=len(y))
    assert score(X, y, [1]) > score(X, y, None) - 0.02


@pytest.mark.parametrize("as_outputs", [False, True])
def test_pooled_levels_keep_the_classes_that_they_tell_apart(as_outputs):
    rng = np.random.default_rng(0)
    level = rng.integers(400, size=8000)
    y = np.where(rng.random(8000) < 0.5, rng.choice([0, 2, 4], 8000), 1 + 2 * (level % 2))
    forest = small(ge.RandomForestRegressor if as_outputs else ge.RandomForestClassifier)
    forest.set_params(categorical_features=[0]).fit(
        level[:, None], np.eye(5)[y] if as_outputs else y
    )
    shares = (forest.predict if as_outputs else forest.predict_proba)(np.arange(400)[:, None])
    assert np.mean((shares[:, 3] > shares[:, 1]) == np.arange(400) % 2) > 0.98


def test_a_rare_or_unseen_level_is_an_anomaly():
    X = np.append(np.arange(300) % 3 * 2, 3)[:, None]
    forest = ge.IsolationForest(max_samples=1.0, categorical_features=[0], random_state=0).fit(X)
    scores = forest.score_samples([[0], [2], [4], [3], [1]])
    assert scores[3:].max() < scores[:3].min()


@pytest.mark.parametrize("n_levels", [70, 300])
def test_the_sides_of_a_split_are_told_by_name(n_levels):
    frame = pd.DataFrame({"c": [f"n{i % n_levels}" for i in range(3000)] + [None] * 20})
    y = [int(isinstance(name, str) and name[-1] in "147") for name in frame["c"]]
    tree = ge.DecisionTreeClassifier(max_depth=1).fit(frame, y)
    sides = tree._encoding.sides(tree._members.nodes, 0)
    with_missing, other = sides[:2] if sides.missing_left else sides[1::-1]
    assert set(other) == {f"n{i}" for i in range(n_levels) if i % 10 in (1, 4, 7)}
    assert len(with_missing) + len(other) == n_levels
    assert set(tree.apply(pd.DataFrame({"c": sides.left}))) == {1}


def test_large_integers_and_text_as_levels():
    for X in (2**62 + np.arange(3)[:, None], [["a"], ["b"], ["c"]], [[0.5], [-1], [np.inf]]):
        tree = ge.DecisionTreeRegressor(categorical_features=[0]).fit(X, [5, 1, 3])
        assert_array_equal(tree.predict(X[::-1]), [3, 1, 5])
    frame = pd.DataFrame({"id": pd.array([2**62, 2**62 + 1, None])})
    tree = ge.DecisionTreeRegressor(categorical_features=["id"]).fit(frame, [5, 1, 3])
    assert_array_equal(tree.predict(frame), [5, 1, 3])


def test_partial_dependence_on_a_level():
    frame = pd.DataFrame({"c": list("bacb"), "x": 0.0})
    tree = ge.DecisionTreeRegressor().fit(frame, [2, 1, 3, 2])
    assert partial_dependence(tree, frame, ["c"], categorical_features=["c"]).average.tolist() == [
        [1, 2, 3]
    ]


@pytest.mark.parametrize(
    "marks", [[2], [-1], [True], ["a"], "a", 0, [0.0], [0, "a"], [[0]], {0: 1}], ids=repr
)
def test_meaningless_marks_are_refused(marks):
    with pytest.raises(ValueError, match="categorical_features"):
        ge.DecisionTreeRegressor(categorical_features=marks).fit(np.eye(2), [0, 1])


def test_an_ensemble_takes_its_trees_marks_and_refuses_what_it_cannot_use():
    X, y = levelled(4, 40)
    tree = ge.DecisionTreeRegressor(categorical_features=[1])
    assert list(ge.BaggingRegressor(tree).fit(X, y).categories_) == [1]
    for member in (tree, Ridge()):
        with pytest.raises(ValueError, match="categorical_features"):
            ge.BaggingRegressor(member, categorical_features=[0]).fit(X, y)
    with pytest.raises(ValueError, match=r"Column 0 of X .* categorical_features"):
        tree.fit([["a", "b"]], [0])
    with pytest.raises(ValueError, match="Complex data not supported: Column 1"):
        tree.fit(pd.DataFrame({0: [1.0], 1: [1j]}), [0])
