"""Trees, forests, bagging and AdaBoost are the same model wherever and however they are fitted."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier

import gpuensemble as ge
from tests.support import answers, assert_same_model, table
from tests.threads import all_threads

TREE = ge.DecisionTreeClassifier(max_depth=2, criterion="entropy", class_weight="balanced")
MODELS = [
    ge.DecisionTreeClassifier(max_leaf_nodes=6, class_weight="balanced"),
    ge.DecisionTreeRegressor(criterion="poisson", min_weight_fraction_leaf=0.1, ccp_alpha=1e-3),
    ge.RandomForestClassifier(3, oob_score=True, class_weight="balanced_subsample", max_depth=4),
    ge.RandomForestClassifier(3, bootstrap="stratified", voting="hard", criterion="entropy"),
    ge.RandomForestRegressor(3, oob_score=True, min_samples_leaf=6, max_bins=16),
    ge.ExtraTreesClassifier(3, min_impurity_decrease=0.01, max_bins=1000),
    ge.ExtraTreesRegressor(3, max_depth=5, max_features=2),
    ge.BaggingClassifier(TREE, 3, bootstrap="balanced", bootstrap_features=True),
    ge.BaggingRegressor(None, 3, bootstrap=False, max_samples=0.4, max_features=2),
    ge.AdaBoostClassifier(n_estimators=4, keep_sample_weights=True),
    ge.AdaBoostClassifier(TREE, n_estimators=3, algorithm="M2"),
    ge.AdaBoostRegressor(n_estimators=3, loss="exponential"),
    ge.IsolationForest(n_estimators=3, max_samples=9, contamination=0.1),
]
METHODS = ["predict", "predict_log_proba", "decision_function", "predict_quantiles", "apply"]


@pytest.mark.filterwarnings("ignore:The first member's error")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**32 - 1))
def test_every_backend_gives_the_same_bits(place, model, seed):
    rng = np.random.default_rng(seed)
    X, y = table(90, 4, rng.choice([2, 3]) * is_classifier(model), rng.choice([0, 0.2]), seed)
    X, y = X.astype(rng.choice([np.float32, np.float64])), np.abs(y)
    weights = [np.ones(90), rng.integers(0, 4, 90), rng.lognormal(size=90)][rng.integers(3)]
    has_outputs = model.__sklearn_tags__().target_tags.multi_output and rng.random() < 0.3
    if has_outputs and not isinstance(model, ge.RandomForestClassifier):
        y = np.column_stack([y, y[::-1]])
    expected = clone(model).set_params(random_state=seed).fit(X, y, weights)
    actual = clone(expected)
    if "n_jobs" in actual.get_params():
        actual.set_params(n_jobs=3)
    with all_threads() as helpers:
        actual = pickle.loads(pickle.dumps(actual.fit(*map(place.put, (X, y, weights)))))
    assert helpers or place.name != "numpy" or "n_jobs" not in actual.get_params()

    assert_same_model(actual, expected)
    for name, value in vars(expected).items():
        if name.startswith(("oob_", "offset_", "estimator_e", "estimator_w", "sample_weights_")):
            assert_array_equal(getattr(actual, name), value, err_msg=name)
    for method in METHODS:
        if hasattr(expected, method) and (method != "predict_quantiles" or y.ndim == 1):
            result = getattr(actual, method)(place.put(X))
            result = list(map(place.get, result)) if isinstance(result, list) else place.get(result)
            assert_array_equal(result, getattr(expected, method)(X), err_msg=method, strict=True)
    if hasattr(expected, "score"):
        assert actual.score(*map(place.put, (X, y, weights))) == expected.score(X, y, weights)


@pytest.mark.parametrize("make_state", [int, np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize(
    "model", [m for m in MODELS if hasattr(m, "warm_start")], ids=lambda model: type(model).__name__
)
def test_ten_and_ten_members_are_twenty(model, make_state):
    X, y = table(n_classes=3 * is_classifier(model), missing=0.1)
    whole = clone(model).set_params(n_estimators=20, random_state=make_state(5)).fit(X, y)
    parts = clone(model).set_params(n_estimators=10, random_state=make_state(5), warm_start=True)
    parts = pickle.loads(pickle.dumps(parts.fit(X, y))).set_params(n_estimators=20).fit(X, y)
    assert_same_model(parts, whole)
    assert_array_equal(answers(parts, X), answers(whole, X))
    assert_array_equal(parts.estimators_samples_, whole.estimators_samples_)
    assert_array_equal(getattr(parts, "oob_scores_", 0), getattr(whole, "oob_scores_", 0))
