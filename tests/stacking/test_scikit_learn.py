"""Stacks inside scikit-learn, and gpuensemble's models inside scikit-learn's own ensembles."""

import numpy as np
import pytest
import sklearn
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris, make_multilabel_classification
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import estimator_checks

import gpuensemble as ge
from tests.support import booster, reference_table, table

CHECKED = [
    ge.StackingClassifier(
        [("tree", ge.DecisionTreeClassifier(random_state=0)), ("linear", LogisticRegression())],
        cv=2,
    ),
    ge.StackingRegressor(
        [("tree", ge.DecisionTreeRegressor(random_state=0)), ("linear", Ridge(tol=1e-13))],
        Ridge(),
        cv=2,
    ),
    ge.SuperLearnerRegressor(),
    ge.FeatureWeightedRegressor(),
    ge.DynamicSelectionRegressor(),
]


@pytest.mark.filterwarnings("ignore:The least populated class")
@estimator_checks.parametrize_with_checks(CHECKED)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
    ],
)
def test_checks_of_names(check):
    """Not the one that wants reordered columns refused: test_column_labels.py has them matched."""
    check("StackingRegressor", CHECKED[1])


@pytest.mark.parametrize("passthrough", [False, True])
@pytest.mark.parametrize("method", ["auto", "predict"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier_answers_as_scikit_learns(n_classes, method, passthrough):
    X, y = table(n_classes=n_classes)
    y = np.array(["c", "a", "b"])[y]
    members = [("boost", booster(n_classes)), ("no", "drop"), ("svm", LinearSVC()), ("r", Ridge())]
    ours, theirs = (
        kind(members, stack_method=method, passthrough=passthrough).fit(X, y)
        for kind in (ge.StackingClassifier, sklearn.ensemble.StackingClassifier)
    )
    for name in "transform", "predict_proba", "decision_function":
        assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-9)
    assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert ours.stack_method_ == theirs.stack_method_
    assert ours.named_estimators_.no == "drop"
    assert set(ours.get_params()) >= set(theirs.get_params())


def test_a_regressor_answers_as_scikit_learns():
    X, y = table()
    weights = 1.0 + np.arange(200) % 3 / 2
    ours, theirs = (
        kind([("boost", booster()), ("ridge", Ridge())], BayesianRidge())
        .fit(X, y, sample_weight=weights)
        .predict(X, return_std=True)
        for kind in (ge.StackingRegressor, sklearn.ensemble.StackingRegressor)
    )
    assert_allclose(ours, theirs)


def test_several_labels():
    X, y = make_multilabel_classification(120, n_classes=3, random_state=0)
    members = [
        ("near", KNeighborsClassifier()),
        ("trees", ge.ExtraTreesClassifier(5, random_state=0)),
    ]
    ours, theirs = (
        kind(members, KNeighborsClassifier()).fit(X, y)
        for kind in (ge.StackingClassifier, sklearn.ensemble.StackingClassifier)
    )
    assert_array_equal(ours.transform(X), theirs.transform(X))
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_array_equal(ours.predict_proba(X) > 0.5, ours.predict(X))
    assert ours.score(X, y) == theirs.score(X, y)


def test_a_precomputed_kernel_is_cut_both_ways():
    X, y = table(n_classes=2)
    plain = ge.StackingClassifier([("svm", SVC(kernel="linear"))], refit=False).fit(X, y)
    kernel = ge.StackingClassifier([("svm", SVC(kernel="precomputed"))], refit=False)
    assert_allclose(
        kernel.fit(X @ X.T, y).transform(X[:9] @ X.T), plain.transform(X[:9]), atol=0.01
    )


def test_a_search_sets_members_and_their_parameters():
    stack = ge.StackingRegressor([("boost", booster()), ("ridge", Ridge())], cv=2)
    grid = {"boost__n_estimators": [1, 30], "ridge": ["drop"], "final_estimator": [Ridge()]}
    best = GridSearchCV(stack, grid, cv=2).fit(*table()).best_estimator_
    assert [member.n_estimators for member in best.estimators_] == [30]
    assert isinstance(stack.named_estimators.ridge, Ridge)


def test_metadata_routing_lets_a_member_go_without_weights():
    X, y = table()
    weights, offset = 1.0 + np.arange(200) % 3, np.linspace(0, 1, 200)
    with sklearn.config_context(enable_metadata_routing=True):
        boost = booster().set_fit_request(sample_weight=True, offset=True)
        stack = ge.StackingRegressor(
            [("boost", boost), ("near", KNeighborsRegressor())], cv=KFold(2)
        )
        stack.fit(X, y, weights, offset=offset)
    expected = booster().fit(X, y, weights, offset=offset).predict(X)
    assert_array_equal(stack.transform(X)[:, 0], expected)


def reference_split():
    return train_test_split(*reference_table(), test_size=0.2, random_state=0)


def test_the_reference_figure():
    X, X_test, y, y_test = reference_split()
    members = [
        ("forest", ge.RandomForestClassifier(10, random_state=0)),
        ("near", KNeighborsClassifier()),
        ("linear", LogisticRegression()),
    ]
    stack = ge.StackingClassifier(members, LogisticRegression()).fit(X, y)
    assert stack.score(X_test, y_test) == pytest.approx(0.91, abs=0.015)


def test_a_neural_network_as_member_and_combiner():
    X, X_test, y, y_test = reference_split()
    network = MLPClassifier(8, learning_rate_init=0.03, tol=0.003, random_state=0)
    members = [("boost", booster(2, n_estimators=30)), ("network", network)]
    assert ge.StackingClassifier(members, network, cv=3).fit(X, y).score(X_test, y_test) > 0.87


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_voting_classifier(voting):
    X, X_test, y, y_test = reference_split()
    members = [
        ("boost", booster(2, n_estimators=30)),
        ("forest", ge.RandomForestClassifier(30, random_state=0)),
        ("ada", ge.AdaBoostClassifier(random_state=0)),
    ]
    model = sklearn.ensemble.VotingClassifier(members, voting=voting).fit(X, y)
    assert model.score(X_test, y_test) > 0.87


def test_voting_regressor():
    X, y = table()
    members = [("boost", booster()), ("bag", ge.BaggingRegressor(random_state=0))]
    mean = np.mean([member.fit(X, y).predict(X) for _, member in members], axis=0)
    assert_allclose(sklearn.ensemble.VotingRegressor(members).fit(X, y).predict(X), mean)


@pytest.mark.parametrize(
    "member", [booster(2, n_estimators=30), ge.RandomForestClassifier(10, random_state=0)]
)
def test_output_codes(member):
    X, X_test, y, y_test = train_test_split(*load_iris(return_X_y=True), random_state=0)
    model = OutputCodeClassifier(member, code_size=4, random_state=0).fit(X, y)
    assert model.score(X_test, y_test) > 0.9
