"""Importances, the decomposition of an error, and trees as text."""

import numpy as np
import pandas as pd
import pytest
import sklearn.inspection
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import check_scoring
from sklearn.svm import SVC

import gpuensemble as ge
from gpuensemble.backends import backend_of
from gpuensemble.inspection import (
    bias_variance,
    feature_importances,
    permutation,
    permutation_importance,
    tree_table,
    tree_text,
)
from tests.inspection.test_shap import FEW, MODELS, SEEDED, classes, frame
from tests.support import booster, exact_stump, table

SCORED = {name: case[:2] for name, case in MODELS.items() if name != "isolation"} | {
    "median": (ge.AdaBoostRegressor(**FEW), np.asarray),
    "quantiles": (booster(loss="quantile", quantile=[0.45, 0.5]), np.asarray),
    "text labels": (booster(3), lambda y: np.array(list("uvw"))[classes(3)(y)]),
}


def falls_by_predicting(score, X, n_repeats=2):
    """The definition, with the shuffles of random_state=0."""
    X, falls = pd.DataFrame(X), np.empty((X.shape[1], n_repeats))
    for feature, repeat in np.ndindex(falls.shape):
        donors = permutation.shuffle(backend_of(np.empty(0)), 0, repeat, len(X))
        shuffled = X.copy()
        shuffled.isetitem(feature, X.iloc[donors, feature].to_numpy())
        falls[feature, repeat] = score(X) - score(shuffled)
    return falls


@pytest.mark.parametrize("name", SCORED)
def test_permutation_importance_is_the_fall_in_the_score(name):
    model, target = SCORED[name]
    X, y = table(400, missing=0.1)
    y, weights = target(y), np.arange(200) % 3 * 0.7
    model = clone(model).fit(X[:200], y[:200])
    X, y = X[200:], y[200:]
    for given in (None, weights):
        result = permutation_importance(model, X, y, n_repeats=2, sample_weight=given, **SEEDED)
        expected = falls_by_predicting(lambda rows, w=given: model.score(rows, y, w), X)
        assert expected.any()
        assert_allclose(result.repeats, expected, atol=1e-12)
        assert_allclose(result.values, expected.mean(axis=1), atol=1e-12)
        assert_allclose(result.std, expected.std(axis=1), atol=1e-12)


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        (booster(), "neg_mean_absolute_error"),
        (booster(2), "neg_log_loss"),
        (ge.RandomForestClassifier(**FEW), "roc_auc"),
        (ge.AdaBoostClassifier(**FEW), "neg_brier_score"),
        (ge.IsolationForest(**FEW), lambda model, X, y: model.score_samples(X).std()),
    ],
)
def test_permutation_importance_of_levels_under_a_scorer(model, scoring):
    X, y = frame()
    y = y > 0 if is_classifier(model) else y
    scorer = check_scoring(model.fit(X, y), scoring)
    result = permutation_importance(model, X, y, scoring=scoring, n_repeats=2, **SEEDED)
    expected = falls_by_predicting(lambda rows: scorer(model, rows, y), X)
    assert_allclose(result.repeats, expected, atol=1e-12)
    assert result.feature_names == list(X)
    assert result.values[1] != 0


@pytest.mark.parametrize("weights", [None, np.arange(150) % 4 * 1.0])
def test_out_of_bag_importance_uses_the_trees_that_did_not_draw_a_row(weights, monkeypatch):
    monkeypatch.setattr(permutation, "MOST_COUNTS", 300)
    monkeypatch.setattr(permutation, "MOST_CHANGES", 1)
    X, y = table(150)
    model = ge.RandomForestRegressor(3, warm_start=True, **SEEDED).fit(X, y, weights)
    model.set_params(n_estimators=5).fit(X, y, weights)
    is_out = np.array([~np.isin(np.arange(150), drawn) for drawn in model.estimators_samples_])
    is_out &= weights is None or weights > 0
    answered = is_out.any(axis=0)
    assert not answered.all()

    def score(rows):
        total = (is_out * [tree.predict(rows) for tree in model.estimators_]).sum(axis=0)
        return sklearn.metrics.r2_score(y[answered], total[answered] / is_out.sum(axis=0)[answered])

    result = permutation_importance(model, X, y, n_repeats=2, out_of_bag=True, **SEEDED)
    assert_allclose(result.repeats, falls_by_predicting(score, X), atol=1e-12)


def test_out_of_bag_importance_is_not_drawn_to_many_values():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(2, size=1500), rng.normal(size=1500)])
    y = np.where(rng.random(1500) < 0.7, X[:, 0], 1 - X[:, 0])
    model = ge.RandomForestClassifier(40, **SEEDED).fit(X, y)
    assert feature_importances(model).ranking()[0][0] == "x1"
    assert permutation_importance(model, X, y, **SEEDED).values[1] > 0.1
    signal, noise = permutation_importance(model, X, y, out_of_bag=True, **SEEDED).values
    assert signal > 0.05 > 0.02 > abs(noise)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (booster(3, n_estimators=2, categorical_features=[1]), {}),
        (booster(n_estimators=2), {"scoring": "neg_mean_absolute_error"}),
        (booster(n_estimators=2, loss="quantile", quantile=[0.2, 0.8]), {}),
        (ge.RandomForestClassifier(max_depth=5, **FEW), {"out_of_bag": True}),
        (ge.AdaBoostRegressor(**FEW), {}),
    ],
)
def test_every_backend_gives_the_same_importances(place, model, options):
    X, y = table(300, 4, n_classes=3, missing=0.1)
    model.fit(X, y)
    expected, result = (
        permutation_importance(model, *rows, n_repeats=2, **options, **SEEDED)
        for rows in ((X, y), (place.put(X), place.put(y)))
    )
    assert_array_equal(result.repeats, expected.repeats)


def test_many_repeats_on_deep_trees_whatever_the_threads_and_the_form():
    X, y = table(3000, 8)
    X[:, 5] = 0.0
    model = ge.RandomForestRegressor(10, n_jobs=1, **SEEDED).fit(X, y)
    expected = permutation_importance(model, X, y, n_repeats=10, **SEEDED).repeats
    assert_allclose(expected, falls_by_predicting(lambda rows: model.score(rows, y), X, 10))
    model.set_params(n_jobs=3)
    result = permutation_importance(model, csr_array(X), y, n_repeats=10, **SEEDED)
    assert_array_equal(result.repeats, expected)
    assert not expected[5].any()


def test_what_has_no_permutation_importance_says_why():
    X, y = table()
    forest = ge.RandomForestRegressor(**FEW).fit(X, y)
    for model in (booster(), ge.ExtraTreesRegressor(**FEW)):
        with pytest.raises(ValueError, match="bootstrap=True"):
            permutation_importance(model.fit(X, y), X, y, out_of_bag=True)
    with pytest.raises(ValueError, match="rows that the model was fitted to; X has 50"):
        permutation_importance(forest, X[:50], y[:50], out_of_bag=True)
    with pytest.raises(ValueError, match="X has 2 features"):
        permutation_importance(forest, X[:, :2], y)
    with pytest.raises(ValueError, match=r"\by\b"):
        permutation_importance(forest, X, y[:50])
    with pytest.raises(ValueError, match="n_repeats must be an integer from 1"):
        permutation_importance(forest, X, y, n_repeats=0)
    with pytest.raises(ValueError, match="scoring must be"):
        permutation_importance(forest, X, y, scoring=["r2"])
    with pytest.raises(ValueError, match="pass scoring"):
        permutation_importance(ge.IsolationForest(**FEW).fit(X), X, None)


@pytest.mark.parametrize(
    "model",
    [
        booster(n_estimators=20),
        booster(2, n_estimators=20),
        ge.DecisionTreeRegressor(max_depth=4),
        ge.RandomForestRegressor(**FEW),
        ge.ExtraTreesClassifier(**FEW),
        ge.BaggingClassifier(**FEW),
        ge.AdaBoostClassifier(**FEW),
        ge.AdaBoostRegressor(**FEW),
    ],
)
def test_scikit_learns_inspection_takes_our_models(model):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"slope": rng.normal(size=300), "noise": rng.normal(size=300)})
    X["kind"] = rng.choice(["low", "high"], 300)
    y = X["slope"] + 0.8 * (X["kind"] == "high")
    y = y > 0.4 if is_classifier(model) else y
    model.fit(X, y)
    curve = sklearn.inspection.partial_dependence(model, X, ["slope"], grid_resolution=4)
    assert curve["average"][0, -1] > curve["average"][0, 0] + 0.2
    steps = sklearn.inspection.partial_dependence(
        model, X, ["kind"], categorical_features=["kind"], method="brute"
    )
    by_level = dict(zip(steps["grid_values"][0], steps["average"][0], strict=True))
    assert by_level["high"] >= by_level["low"]
    theirs = sklearn.inspection.permutation_importance(model, X, y, n_repeats=10, **SEEDED)
    ours = permutation_importance(model, X, y, n_repeats=10, **SEEDED)
    assert_allclose(ours.values, theirs.importances_mean, atol=0.02, rtol=0.15)


@pytest.mark.parametrize(
    "model",
    [booster(3), ge.RandomForestClassifier(max_depth=4, **FEW), ge.AdaBoostRegressor(**FEW)],
)
def test_importances_are_those_of_the_trees_tables(model):
    X, y = frame()
    model.fit(X, classes(3)(y))
    n_trees = 9 if hasattr(model, "max_leaf_nodes") and hasattr(model, "loss") else 3
    nodes = pd.concat(pd.DataFrame(tree_table(model, i).to_dict()) for i in range(n_trees))
    covers = nodes.groupby("feature")["cover"]
    splits, cover = (part.reindex(list(X), fill_value=0) for part in (covers.size(), covers.sum()))
    assert_array_equal(feature_importances(model, "split").values, splits)
    assert_allclose(feature_importances(model, "cover").values, cover / cover.sum())
    assert_array_equal(feature_importances(model).values, model.feature_importances_)


def test_what_has_no_importances_says_why():
    X, y = table()
    with pytest.raises(ValueError, match="kind must be 'gain' or 'split' or 'cover'"):
        feature_importances(booster().fit(X, y), "weight")
    with pytest.raises(ValueError, match="no gain"):
        feature_importances(ge.IsolationForest(**FEW).fit(X))
    for inspect in (feature_importances, tree_table, tree_text):
        with pytest.raises(NotFittedError):
            inspect(ge.RandomForestRegressor())
        with pytest.raises(TypeError, match="LinearRegression"):
            inspect(LinearRegression().fit(X, y))


def test_a_table_agrees_with_the_arrays_of_its_tree():
    X, y = table(n_classes=3)
    model = ge.RandomForestClassifier(**FEW).fit(X, y)
    nodes, tree = tree_table(model, -1), model.estimators_[2].tree_
    assert_array_equal(nodes.left, tree.children_left)
    assert_array_equal(nodes.right, tree.children_right)
    assert_allclose(nodes.cover, tree.weighted_n_node_samples)
    assert_allclose(nodes.value, tree.value[:, 0], atol=1e-15)
    loss = tree.impurity * tree.weighted_n_node_samples
    assert_allclose(nodes.gain[0], loss[0] - loss[1] - loss[2], rtol=1e-5)
    assert list(nodes.to_dict())[-3:] == ["value[0]", "value[1]", "value[2]"]
    with pytest.raises(ValueError, match="index must be an integer from -3 to 2; got 3"):
        tree_table(model, 3)


def test_a_tree_as_text():
    X = pd.DataFrame({"<b>": ["Oslo", "Rome", "Rome", "Rome", "Rome"], "安全": [1, 1, 1, 2, 2.0]})
    model = ge.DecisionTreeRegressor(**SEEDED).fit(X, [9.0, 1.0, 1.0, 2.0, 2.0])
    lines = tree_text(model).splitlines()
    assert lines[0] in ("<b> in {Oslo}", "<b> in {Rome} or missing")
    assert [line.replace(" or missing", "") for line in lines if line.startswith(" " * 8)] == [
        "        yes: [y: 1]",
        "        no:  [y: 2]",
    ]
    assert sum("安全 <= 1.5" in line for line in lines) == 1
    assert tree_text(model, max_depth=0) == "[y: 3] ..."
    assert tree_table(booster(3).fit(*table(n_classes=3)), 4).output_names == ["1"]


@pytest.mark.parametrize(
    ("column", "condition"),
    [
        ([1700000000, 1700000001], "x <= 1700000000.5"),
        ([0.0, np.nan], "x is not missing"),
        (pd.to_datetime(["2024-05-01", "2024-05-02"]), "x <= 2024-05-01T12:00:00"),
        (pd.to_timedelta([1, 2], unit="min"), "x <= 90 s"),
    ],
)
def test_conditions_are_in_the_columns_own_terms(column, condition):
    model = exact_stump().fit(pd.DataFrame({"x": column}), [0.0, 1.0])
    assert tree_table(model).condition[0].removesuffix(" or missing") == condition


def test_bias_and_variance_of_a_mean_are_the_textbooks():
    X, y = table(100)
    result = bias_variance(
        ge.BaggingRegressor(DummyRegressor(), 4), X, y, X, y, n_repeats=150, **SEEDED
    )
    # A member adds a second bootstrap's variance to that of the sample, which all of them share.
    assert result.covariance == pytest.approx(y.var() / 100, rel=0.3)
    assert result.member_variance == pytest.approx(2 * y.var() / 100, rel=0.2)
    assert result.correlation == pytest.approx(0.5, abs=0.1)
    assert result.bias_squared == pytest.approx(y.var(), rel=0.01)
    assert result.variance == pytest.approx(result.member_variance / 4 + result.covariance * 3 / 4)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_random_features_make_members_less_alike(n_classes):
    X, y = frame(600)
    y = np.array(list("uvw"))[classes(n_classes)(y)]
    split = X[:400], y[:400], X[400:], y[400:]
    tree, bagged, random = (
        bias_variance(model, *split, n_repeats=5, **SEEDED)
        for model in (
            ge.DecisionTreeClassifier(),
            ge.RandomForestClassifier(20, max_features=None),
            ge.ExtraTreesClassifier(20, max_features=1, bootstrap=True),
        )
    )
    assert tree.correlation is None
    assert tree.variance > 2 * bagged.variance
    assert 0 < random.correlation < bagged.correlation < 1
    assert tree.error == pytest.approx(tree.bias_squared + tree.variance)


def test_bias_and_variance_on_every_backend(place):
    X, y = table(60, 2)
    model, arrays = ge.RandomForestRegressor(2, max_depth=2), (X, y, X, y)
    expected, result = (
        bias_variance(model, *given, n_repeats=2, **SEEDED)
        for given in (arrays, map(place.put, arrays))
    )
    assert vars(result) == pytest.approx(vars(expected))
    assert not hasattr(model, "n_features_in_")


def test_what_has_no_bias_and_variance_says_why():
    X, y = table(n_classes=2)
    with pytest.raises(TypeError, match="predict_proba"):
        bias_variance(SVC(), X, y, X, y)
    with pytest.raises(ValueError, match="n_repeats must be an integer from 2"):
        bias_variance(booster(), X, y, X, y, n_repeats=1)
    with pytest.raises(ValueError, match="y has 9 rows"):
        bias_variance(booster(), X, y[:9], X, y)
    with pytest.raises(ValueError, match="label 2, which y lacks"):
        bias_variance(booster(2), X, y, X, y + 1)
