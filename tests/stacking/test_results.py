"""A stack's out-of-fold predictions and scores, and its HTML."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import KFold, TimeSeriesSplit, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC
from sklearn.utils import estimator_html_repr

import gpuensemble as ge
from tests.stacking.test_stacking import our_stack
from tests.support import table

CV = KFold(3)
WEIGHTS = 1.0 + np.arange(90) % 4 * 0.7


def tree():
    return ge.DecisionTreeClassifier(max_depth=3, random_state=0)


def assert_scores_are_those_of_cross_validation(stack, X, y, metric, **weights):
    assert list(stack.oof_scores_) == [name for name, _ in stack.estimators]
    for name, member in stack.estimators:
        predicted = cross_val_predict(member, X, y, cv=CV, params=weights)
        assert stack.oof_scores_[name] == pytest.approx(metric(y, predicted, **weights)), name


@pytest.mark.parametrize("final", [None, ge.SuperLearnerClassifier()])
@pytest.mark.parametrize("method", ["auto", "predict"])
@pytest.mark.parametrize("labels", [[4, -3], ["b", "c", "a"]])
def test_a_classifier_scores_its_members_by_weighted_accuracy(labels, method, final):
    X, y = table(90, n_classes=len(labels))
    y = np.array(labels)[y]
    members = [("tree", tree()), ("bayes", GaussianNB()), ("margins", RidgeClassifier())]
    stack = ge.StackingClassifier(members, final, cv=CV, stack_method=method).fit(X, y, WEIGHTS)
    assert_scores_are_those_of_cross_validation(stack, X, y, accuracy_score, sample_weight=WEIGHTS)


@pytest.mark.parametrize("method", ["auto", "predict"])
def test_several_labels_must_all_be_right(method):
    X, y = table(90)
    y = np.column_stack([y > 0, X[:, 0] > 0]).astype(int)
    members = [("tree", tree()), ("each", OneVsRestClassifier(LogisticRegression()))]
    stack = ge.StackingClassifier(members, tree(), cv=CV, stack_method=method).fit(X, y)
    assert_scores_are_those_of_cross_validation(stack, X, y, accuracy_score)


def test_a_constant_label_is_always_right():
    X, y = table(90)
    y = np.column_stack([y > 0, y * 0, X[:, 0] > 0]).astype(int)
    stack = ge.StackingClassifier([("tree", tree())], tree(), cv=CV).fit(X, y)
    assert_scores_are_those_of_cross_validation(stack, X, y, accuracy_score)


def test_a_regressor_has_the_predictions_of_cross_validation_and_no_passed_columns():
    X, y = table(90)
    stack = ge.StackingRegressor([("a", Ridge()), ("b", Ridge(99.0))], cv=CV, passthrough=True)
    stack.fit(X, y, WEIGHTS)
    assert_scores_are_those_of_cross_validation(stack, X, y, r2_score, sample_weight=WEIGHTS)
    expected = cross_val_predict(Ridge(99.0), X, y, cv=CV, params={"sample_weight": WEIGHTS})
    assert stack.oof_predictions_.shape == (90, 2)
    assert_allclose(stack.oof_table("predictions")["b"], expected)


def test_prefit_members_are_scored_on_the_given_rows():
    X, y = table(90, n_classes=3)
    member = GaussianNB().fit(X[:40], y[:40] + 5)
    stack = ge.StackingClassifier([("m", member)], cv="prefit").fit(X[40:], y[40:] + 5)
    assert stack.oof_scores_ == {"m": member.score(X[40:], y[40:] + 5)}
    assert_array_equal(stack.oof_predictions_, member.predict_proba(X[40:]))


def test_predictions_that_name_no_class_have_no_score():
    members = [("pairs", SVC(decision_function_shape="ovo")), ("values", Ridge())]
    stack = ge.StackingClassifier(members, cv=CV).fit(*table(90, n_classes=3))
    assert np.isnan(stack.oof_table()["score"]).all()


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_rows_never_predicted_are_nan_and_every_backend_agrees(place, n_classes):
    X, y = table(90, 3, n_classes)
    weights = np.arange(90) % 4 * 0.7
    expected = our_stack(n_classes, cv=TimeSeriesSplit(2)).fit(X, y, weights)
    stack = our_stack(n_classes, cv=TimeSeriesSplit(2)).fit(*map(place.put, (X, y, weights)))
    assert stack.oof_scores_ == expected.oof_scores_
    assert stack.oof_predictions_.device == place.put(X).device
    predictions = np.column_stack(list(stack.oof_table("predictions").values()))
    assert_array_equal(predictions, expected.oof_predictions_)

    is_predicted = ~np.isnan(predictions).any(axis=1)
    assert_array_equal(is_predicted, (weights > 0) & (np.arange(90) >= np.argmax(is_predicted)))
    assert 25 < np.argmax(is_predicted) < 35
    if not n_classes:
        y, own, weights = (x[is_predicted] for x in (y, predictions[:, 1], weights))
        assert stack.oof_scores_["tree"] == pytest.approx(r2_score(y, own, sample_weight=weights))


def test_the_tables_name_members_and_classes():
    X, y = table(90, n_classes=3)
    members = [("a", tree()), ("gone", "drop"), ("a1", RidgeClassifier())]
    stack = ge.StackingClassifier(members, cv=CV)
    with pytest.raises(NotFittedError):
        stack.oof_table()
    stack.fit(X, np.array(["x", "y", "z"])[y])
    assert pd.DataFrame(stack.oof_table()).to_dict("list") == {
        "member": ["a", "a1"],
        "method": ["predict_proba", "decision_function"],
        "score": list(stack.oof_scores_.values()),
    }
    assert list(stack.oof_table("predictions")) == [f"{m}__{c}" for m in ("a", "a1") for c in "xyz"]
    with pytest.raises(ValueError, match="kind must be"):
        stack.oof_table("score")


def test_a_stored_stack_keeps_the_scores_and_none_of_the_rows(tmp_path):
    stack = our_stack(0).fit(*table(20_000))
    ge.save(stack, tmp_path / "stack")
    pickled = pickle.dumps(stack)
    assert max(len(pickled), (tmp_path / "stack").stat().st_size) < 20_000
    for loaded in ge.load(tmp_path / "stack"), pickle.loads(pickled):
        assert loaded.oof_scores_ == stack.oof_scores_
        assert not hasattr(loaded, "oof_predictions_")
        with pytest.raises(AttributeError, match="saved or pickled"):
            loaded.oof_table("predictions")
    assert stack.oof_predictions_.shape == (20_000, 2)


def test_the_html_shows_members_and_their_names_as_text():
    members = [("<b>one", tree()), ("two", GaussianNB()), ("gone", "drop")]
    stack = ge.StackingClassifier(members, cv=CV)
    for html in map(estimator_html_repr, (stack, clone(stack).fit(*table(n_classes=2)))):
        for name in "&lt;b&gt;one", "GaussianNB", "final_estimator", "LogisticRegression":
            assert f">{name}</" in html
        assert "<b>one" not in html
