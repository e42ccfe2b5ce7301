"""`gpuensemble.sklearn` beside scikit-learn. `nox -s scikit-learn` runs the latter's own tests."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble as theirs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.inspection import partial_dependence
from sklearn.naive_bayes import MultinomialNB
from sklearn.tree import DecisionTreeClassifier, export_text

import gpuensemble as ge
import gpuensemble.sklearn as ours

rng = np.random.default_rng(0)
# Few enough values that each has a bin, and a target in which no two splits tie.
X = rng.integers(12, size=(500, 4)) / 4
VALUE = X[:, 0] * X[:, 1] - X[:, 2] + rng.normal(size=500)
TWO, THREE = np.where(VALUE > 0.5, "yes", "no"), np.digitize(VALUE, [-0.5, 2])
WEIGHTS = rng.random(500)


def pair(name, y, weights=None, **parameters):
    rounds = {"max_iter": 8, "max_leaf_nodes": 5} if "Hist" in name else {"n_estimators": 8}
    parameters = {"random_state": 0, **rounds, **parameters}
    return [getattr(module, name)(**parameters).fit(X, y, weights) for module in (ours, theirs)]


def raw(model):
    return getattr(model, "decision_function", model.predict)(X)


def assert_alike(models, attributes, tolerance):
    assert_allclose(*map(raw, models), atol=tolerance)
    for name in attributes.split():
        assert_allclose(*(getattr(model, name) for model in models), atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", sorted(set(theirs.__all__) & set(ours.__all__)))
def test_names_and_defaults_are_the_originals(name):
    own, original = (inspect.signature(getattr(module, name)) for module in (ours, theirs))
    assert set(theirs.__all__) <= set(ours.__all__)
    assert issubclass(getattr(ours, name), getattr(theirs, name))
    for one in original.parameters.values():
        if one.default != "from_dtype":  # which None means here
            assert own.parameters[one.name].default == one.default, one.name


@pytest.mark.parametrize(
    ("kind", "y", "weights", "parameters"),
    [
        ("Regressor", VALUE, WEIGHTS, {"l2_regularization": 9.0, "validation_fraction": None}),
        ("Regressor", VALUE, np.ceil(3 * WEIGHTS), {"scoring": "r2", "tol": 0.2}),
        ("Regressor", np.exp(VALUE / 3) * 50, None, {"loss": "poisson", "l2_regularization": 900}),
        ("Classifier", TWO, None, {"class_weight": "balanced", "scoring": "neg_log_loss"}),
        ("Classifier", THREE, None, {"l2_regularization": 2.0, "min_samples_leaf": 1}),
    ],
)
def test_the_histogram_booster_is_the_original(kind, y, weights, parameters):
    parameters |= {"early_stopping": True, "n_iter_no_change": 2, "max_depth": 2}
    models = pair(f"HistGradientBoosting{kind}", y, weights, **parameters)
    assert_alike(models, "n_iter_ train_score_ validation_score_", 1e-3)
    if weights is None and "class_weight" not in parameters:
        assert_allclose(*(partial_dependence(m, X, [1])["average"] for m in models), atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "y", "weights", "parameters"),
    [
        ("Regressor", VALUE, WEIGHTS, {"min_samples_split": 150, "ccp_alpha": 0.02}),
        ("Regressor", VALUE, None, {"n_iter_no_change": 2, "tol": 1.0, "init": "zero"}),
        ("Regressor", VALUE, None, {"loss": "huber", "alpha": 0.7}),
        ("Classifier", TWO, WEIGHTS, {"loss": "exponential"}),
        ("Classifier", THREE, WEIGHTS, {"init": MultinomialNB()}),
    ],
)
def test_the_exact_booster_is_the_original(kind, y, weights, parameters):
    models = pair(f"GradientBoosting{kind}", y, weights, min_samples_leaf=20, **parameters)
    assert_alike(models, "n_estimators_ train_score_ feature_importances_", 1e-5)
    assert len({model.apply(X).shape for model in models}) == 1
    trees = [model[-1][0] for model in models]
    assert_allclose(*(tree.predict(X) for tree in trees), atol=1e-5)
    for name in ("impurity", "n_node_samples"):
        by_row = (getattr(tree.tree_, name)[tree.apply(X)] for tree in trees)
        assert_allclose(*by_row, atol=1e-5)
    assert "feature_" in export_text(trees[0])


@pytest.mark.parametrize(
    ("model", "rounds"),
    [
        (ours.GradientBoostingClassifier(subsample=0.6, max_features=2), "n_estimators"),
        (ours.HistGradientBoostingClassifier(early_stopping=True, max_features=0.5), "max_iter"),
        (ours.BaggingClassifier(DecisionTreeClassifier(max_depth=3)), "n_estimators"),
        (ours.RandomForestClassifier(max_depth=3), "n_estimators"),
    ],
)
def test_a_stored_model_goes_on_as_if_it_had_never_paused(model, rounds, tmp_path):
    whole = clone(model).set_params(random_state=1, **{rounds: 6}).fit(X, THREE)
    model = clone(whole).set_params(**{rounds: 3}).fit(X, THREE)
    if not hasattr(model, "max_samples"):
        ge.save(model, tmp_path / "model")
        model = ge.load(tmp_path / "model")
    model = pickle.loads(pickle.dumps(model))
    assert type(model) is type(whole)
    model.set_params(warm_start=True, **{rounds: 6}).fit(X, THREE)
    assert_array_equal(model.predict_proba(X), whole.predict_proba(X))
    for name in ("train_score_", "validation_score_", "oob_improvement_", "node_statistics_"):
        assert_array_equal(getattr(model, name, 0), getattr(whole, name, 0))


@pytest.mark.parametrize(
    "kind", [ours.GradientBoostingRegressor, ours.HistGradientBoostingRegressor]
)
def test_every_backend_gives_the_same_bits(place, kind):
    model = kind(loss="absolute_error", max_depth=2, n_iter_no_change=1, tol=0.1, random_state=0)
    model.set_params(**{"early_stopping": True} if hasattr(model, "max_iter") else {})
    expected = clone(model).fit(X, VALUE, WEIGHTS).predict(X)
    assert_array_equal(model.fit(*map(place.put, (X, VALUE, WEIGHTS))).predict(X), expected)


def test_the_monitor_sees_the_model_so_far_and_ends_the_fit():
    def monitor(number, model, names):
        assert_allclose(model.predict(X), names["raw_predictions"][:, 0])
        assert len(model.oob_improvement_) == number + 1
        return number == 2

    model = ours.GradientBoostingRegressor(subsample=0.5, random_state=0)
    assert len(model.fit(X, VALUE, monitor=monitor)) == 3


def test_categories_are_those_that_scikit_learn_would_take():
    kinds = pd.Categorical(X[:, 0], ordered=True)
    frame = pd.DataFrame({"a": kinds, "b": X[:, 1]})
    for given, expected in [("from_dtype", [True, False]), (["b"], [False, True]), (None, None)]:
        model = ours.HistGradientBoostingRegressor(max_iter=20, categorical_features=given)
        assert_array_equal(model.fit(frame, VALUE).is_categorical_, expected)
        assert model.score(frame, VALUE) > 0.5
    assert frame["a"].cat.ordered


def test_scikit_learns_trees_are_grown_as_ours():
    model = ours.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), random_state=0)
    native = ge.AdaBoostClassifier(ge.DecisionTreeClassifier(max_depth=2), random_state=0)
    assert_array_equal(raw(model.fit(X, TWO)), raw(native.fit(X, TWO)))
    assert type(model[0]) is ge.DecisionTreeClassifier


def test_an_ensemble_is_a_sequence_and_true_even_unfitted():
    forest = ge.RandomForestRegressor(n_estimators=3, oob_score=True, random_state=0)
    assert forest
    with pytest.warns(UserWarning, match="rows were never out of bag"):
        forest.fit(X, VALUE)
    assert (len(forest), list(forest), forest[-1]) == (3, forest[:], forest.estimators_[2])


class FormatRecorder(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.format_ = X.format
        return self

    def predict(self, X):
        return np.full(X.shape[0], X.format == self.format_)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_bagged_member_gets_the_sparse_format_that_was_given(form):
    matrix = sparse.coo_array(X).asformat(form)
    model = ge.BaggingRegressor(FormatRecorder(), 2, max_features=2).fit(matrix, VALUE)
    assert model[0].format_ == form
    assert model.predict(matrix).all()


class Shifted(RegressorMixin, BaseEstimator):
    def fit(self, X, y, copy_of_y=None):
        self.is_aligned_ = np.array_equal(y, copy_of_y)
        return self

    def predict(self, X, shift=0.0):
        return np.full(len(X), shift)


@config_context(enable_metadata_routing=True)
def test_metadata_reaches_bagged_members_row_for_row():
    member = Shifted().set_fit_request(copy_of_y=True).set_predict_request(shift=True)
    model = ours.BaggingRegressor(member, 2, n_jobs=1)
    assert model.fit(X, VALUE, WEIGHTS > 0.5, copy_of_y=VALUE)[1].is_aligned_
    assert_array_equal(model.predict(X, shift=3.0), 3.0)
    assert_array_equal(model.predict(X), 0.0)
