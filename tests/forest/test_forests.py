"""Random forests and extra trees."""

import pickle

import numpy as np
import pytest
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import balanced_accuracy_score, f1_score, r2_score
from sklearn.model_selection import train_test_split

from gpuensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from tests.support import answers, reference_table, table


def forest(n_classes, n_estimators=8, **parameters):
    kind = RandomForestClassifier if n_classes else RandomForestRegressor
    return kind(n_estimators, random_state=0, **parameters)


def test_the_reference_figures():
    X, y = reference_table()
    assert forest(2, 100, oob_score=True).fit(X, y).oob_score_ == pytest.approx(0.897, abs=0.012)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=42)
    assert forest(2, 50).fit(X, y).score(X_test, y_test) == pytest.approx(0.925, abs=0.02)


@pytest.mark.parametrize(
    "kind",
    [RandomForestClassifier, RandomForestRegressor, ExtraTreesClassifier, ExtraTreesRegressor],
)
def test_as_accurate_as_scikit_learn(kind):
    X, y = table(3000, n_classes=3 * ("Class" in kind.__name__), missing=0.05)
    ours, theirs = (
        k(50, random_state=0).fit(X[:800], y[:800])
        for k in (kind, getattr(sklearn.ensemble, kind.__name__))
    )
    assert ours.score(X[800:], y[800:]) > theirs.score(X[800:], y[800:]) - 0.015
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=0.03)


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize("min_samples_leaf", [1, 4])
def test_a_forest_is_the_mean_of_its_trees(n_classes, min_samples_leaf):
    X, y = table(n_classes=n_classes, missing=0.1)
    model = forest(n_classes, 3, min_samples_leaf=min_samples_leaf, warm_start=True).fit(X, y)
    model.set_params(n_estimators=7).fit(X, y)
    trees = [pickle.loads(pickle.dumps(tree)) for tree in model.estimators_]
    assert len(pickle.dumps(model.estimators_[-1])) < len(pickle.dumps(model)) / 1.5
    assert_allclose(answers(model, X), np.mean([answers(t, X) for t in trees], axis=0), atol=1e-12)
    assert_array_equal(model.apply(X).T, [tree.apply(X) for tree in trees])
    assert_allclose(model.feature_importances_, np.mean([t.feature_importances_ for t in trees], 0))
    paths, starts = model.decision_path(X)
    assert_array_equal(
        paths[:, starts[2] : starts[3]].toarray(), trees[2].decision_path(X).toarray()
    )
    for tree, rows in zip(trees, model.estimators_samples_, strict=True):
        assert tree.tree_.n_node_samples[0] == len(set(rows))
        root_impurity = (
            1 - np.sum((np.bincount(y[rows]) / 200) ** 2) if n_classes else y[rows].var()
        )
        assert tree.tree_.impurity[0] == pytest.approx(root_impurity)


def test_hard_voting_counts_labels():
    X, y = table(n_classes=3)
    model = forest(3, max_depth=2, voting="hard").fit(X, y)
    votes = np.mean([np.eye(3)[tree.predict(X)] for tree in model.estimators_], axis=0)
    assert_array_equal(model.predict_proba(X), votes)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_out_of_bag_answers_come_from_the_trees_that_missed_the_row(n_classes):
    X, y = table(n_classes=n_classes)
    weights = np.arange(200) % 7 > 0
    model = forest(n_classes, 5, oob_score=True, max_depth=4).fit(X, y, weights)
    is_out = np.array([weights & ~np.isin(np.arange(200), s) for s in model.estimators_samples_])
    by_tree = np.array([answers(tree, X).reshape(200, -1) for tree in model.estimators_])
    seen = is_out.any(axis=0)
    expected = (by_tree * is_out[..., None]).sum(axis=0)[seen] / is_out.sum(axis=0)[seen, None]
    actual = model.oob_decision_function_ if n_classes else model.oob_prediction_[:, None]
    assert (weights & ~seen).any()
    assert np.isnan(actual[~seen]).all()
    assert_allclose(actual[seen], expected, atol=1e-12)
    score = (
        np.mean(actual[seen].argmax(axis=1) == y[seen])
        if n_classes
        else r2_score(y[seen], expected)
    )
    assert model.oob_score_ == model.oob_scores_[-1] == pytest.approx(score)
    smaller = forest(n_classes, 2, oob_score=True, max_depth=4).fit(X, y, weights)
    assert model.oob_scores_[1] == smaller.oob_score_
    assert not hasattr(model.set_params(oob_score=False).fit(X, y), "oob_score_")


def test_out_of_bag_with_several_labels_and_a_metric():
    X, y = table(n_classes=4)
    y = np.column_stack([y > 1, y == 3])
    model = forest(2, 40, oob_score=lambda *pair: f1_score(*pair, average="macro")).fit(X, y)
    assert model.oob_decision_function_.shape == (200, 2, 2)
    predicted = model.oob_decision_function_.argmax(axis=1)
    assert model.oob_score_ == f1_score(y, predicted, average="macro")


@pytest.mark.parametrize(
    ("parameters", "rare_weight"),
    [
        ({"class_weight": "balanced"}, 1),
        ({"class_weight": "balanced_subsample"}, 1),
        ({"bootstrap": "balanced", "max_samples": 1.0}, 1),
        ({}, 50),
    ],
)
def test_rows_that_are_drawn_often_are_scored_out_of_bag_too(parameters, rare_weight):
    X, y = table(1000)[0], np.arange(1000) % 40 == 0  # no column tells the rare class
    model = forest(2, 40, oob_score=balanced_accuracy_score, **parameters)
    model.fit(X, y, np.where(y, rare_weight, 1))
    assert not np.isnan(model.oob_decision_function_).any()
    assert model.oob_score_ == pytest.approx(0.5, abs=0.05)


def test_a_score_that_misses_a_class_is_not_reported():
    X, y = table()[0], np.repeat(["a", "b", "c"], [100, 99, 1])
    with pytest.warns(UserWarning, match=r"classes \['c'\]"):
        model = forest(3, bootstrap="stratified", oob_score=True).fit(X, y)
    assert np.isnan([model.oob_score_, *model.oob_scores_]).all()


@pytest.mark.parametrize("n_classes", [0, 3])
def test_copies_of_rows_change_neither_the_forest_nor_its_score(n_classes):
    X, y = table(n_classes=n_classes)
    once = forest(n_classes, 10, oob_score=True).fit(X, y)
    copied = forest(n_classes, 10, oob_score=True).fit(np.tile(X, (5, 1)), np.tile(y, 5))
    assert_array_equal(answers(copied, X + 0.1), answers(once, X + 0.1))
    assert copied.oob_score_ == pytest.approx(once.oob_score_)


def test_survey_weights_do_not_count_as_rows():
    X, y = table()
    model = forest(0, 1, max_samples=0.3).fit(X, y, np.arange(500, 700))
    assert len(model.estimators_samples_[0]) == 60


def test_a_single_row_is_never_out_of_bag():
    with pytest.warns(UserWarning, match="No row"):
        assert np.isnan(forest(0, oob_score=True).fit([[1]], [1]).oob_score_)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"bootstrap": "stratified"}, [180, 17, 3]),
        ({"bootstrap": "stratified", "max_samples": 10}, [9, 1, 1]),
        ({"bootstrap": "balanced"}, [3, 3, 3]),
        ({"bootstrap": "balanced", "max_samples": 0.3}, [20, 20, 20]),
    ],
)
def test_bootstraps_by_class(parameters, expected):
    X, y = table()[0], np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [180, 17, 3]))
    model = forest(3, **parameters).fit(X, y)
    for tree, rows in zip(model.estimators_, model.estimators_samples_, strict=True):
        assert np.bincount(y[rows]).tolist() == expected
        assert_allclose(tree.tree_.value[0, 0] * len(rows), expected)


def test_balanced_subsample_evens_out_every_tree():
    X, y = table()[0], np.repeat([0, 1, 2], [160, 25, 15])
    for tree in forest(3, class_weight="balanced_subsample").fit(X, y).estimators_:
        assert_allclose(tree.tree_.value[0, 0], 1 / 3, rtol=1e-6)
        assert tree.tree_.weighted_n_node_samples[0] == pytest.approx(200)


def test_weights_are_chances_under_a_bootstrap():
    X, y = table(n_classes=2)
    weights = np.where(np.arange(200) % 2, 1.5, 0.5)
    model = forest(2, 50, class_weight={0: 1, 1: 4}, max_samples=0.5).fit(X, y, weights)
    rows, chances = np.concatenate(model.estimators_samples_), weights * (1 + 3 * y)
    assert len(rows) == 50 * int(chances.sum() / 2)
    kind = 2 * y + np.arange(200) % 2
    assert_allclose(
        np.bincount(kind[rows]) / len(rows), np.bincount(kind, chances) / chances.sum(), rtol=0.1
    )


@pytest.mark.parametrize("min_samples_leaf", [1, 20])
def test_quantiles_are_ordered_and_cover(min_samples_leaf):
    rng = np.random.default_rng(0)
    X = rng.random((6000, 6))
    y = 5 * X[:, 0] + (0.1 + X[:, 1]) * rng.normal(size=6000)
    model = forest(0, 100, min_samples_leaf=min_samples_leaf, max_features=3).fit(
        X[:3000], y[:3000]
    )
    low, median, high = model.predict_quantiles(X[3000:], [0.05, 0.5, 0.95]).T
    assert ((low <= median) & (median <= high)).all()
    assert_allclose(
        [np.mean(y[3000:] <= q) for q in (low, median, high)], [0.05, 0.5, 0.95], atol=0.03
    )
    assert np.corrcoef(high - low, X[3000:, 1])[0, 1] > 0.7
    assert_array_equal(model.predict_quantiles(X[3000:], 0.5), median)
    assert np.isin(median, y[:3000]).all()


@pytest.mark.parametrize("quantiles", [1.5, [], [[0.5]], "median", np.nan])
def test_meaningless_quantiles_are_refused(quantiles):
    with pytest.raises(ValueError, match="quantiles must be"):
        forest(0).fit(*table()).predict_quantiles(table()[0], quantiles)


@pytest.mark.parametrize("n_classes", [0, 2, 100])
@pytest.mark.parametrize("min_samples_leaf", [1, 5])
@pytest.mark.parametrize("kind", ["RandomForest", "ExtraTrees"])
def test_a_pickle_is_a_third_of_scikit_learns(kind, n_classes, min_samples_leaf):
    name = kind + ("Classifier" if n_classes else "Regressor")
    ours, theirs = (
        len(
            pickle.dumps(
                k(15, min_samples_leaf=min_samples_leaf, random_state=0).fit(
                    *table(2000, 5, n_classes)
                )
            )
        )
        for k in (globals()[name], getattr(sklearn.ensemble, name))
    )
    assert ours < theirs / 3


def test_verbose_reports_progress(capsys):
    forest(0).fit(*table())
    assert not capsys.readouterr().out
    forest(0, verbose=1).fit(*table())
    assert "8/8" in capsys.readouterr().err
