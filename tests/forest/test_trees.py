"""Single trees, against scikit-learn's where no two splits tie."""

import pickle

import numpy as np
import pytest
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.inspection import partial_dependence

from gpuensemble import DecisionTreeClassifier, DecisionTreeRegressor
from tests.support import answers, table

NODE_ARRAYS = [
    "feature",
    "threshold",
    "n_node_samples",
    "weighted_n_node_samples",
    "impurity",
    "value",
]


def problem(criterion, n_outputs=1, n_classes=3):
    """Values that float32 holds, and weights under which gains do not tie."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (600, 4)).astype(np.float32)
    y = np.exp(
        X[:, :n_outputs] * X[:, 3:] / 2 + X[:, 2:3] + 0.3 * rng.normal(size=(600, n_outputs))
    )
    kind, weights = DecisionTreeRegressor, rng.uniform(1, 3, 600)
    if criterion in ("gini", "entropy"):
        kind, y = DecisionTreeClassifier, y.argsort(axis=0).argsort(axis=0) * n_classes // 600
        # In sums of other weights, scikit-learn's rounding makes pure nodes look impure.
        weights = np.round(weights * 4096) / 4096
    return kind, X, y.squeeze(), weights


def twins(kind, *data, **parameters):
    theirs = getattr(sklearn.tree, kind.__name__)(**parameters, random_state=0)
    return kind(**parameters, random_state=0).fit(*data), theirs.fit(*data)


def category_order(tree):
    order = [0]
    for node in order:
        if tree.children_left[node] >= 0:
            order += [tree.children_left[node], tree.children_right[node]]
    return order


@pytest.mark.parametrize(
    "limits",
    [
        {"max_depth": 3, "min_samples_leaf": 5},
        {"min_samples_leaf": 25},
        {"min_samples_leaf": 0.03, "min_samples_split": 0.15},
        {"min_weight_fraction_leaf": 0.05},
        {"max_leaf_nodes": 11, "min_samples_leaf": 10},
        {"min_impurity_decrease": 0.015, "min_samples_leaf": 10},
        {"ccp_alpha": 0.015, "min_samples_leaf": 10},
        {"ccp_alpha": 0.015, "max_leaf_nodes": 9, "min_samples_leaf": 10},
    ],
    ids=str,
)
@pytest.mark.parametrize(("n_outputs", "n_classes"), [(1, 2), (1, 3), (2, 2), (2, 3)])
@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson"])
def test_the_tree_is_scikit_learns(criterion, n_outputs, n_classes, limits):
    kind, X, y, weights = problem(criterion, n_outputs, n_classes)
    data = (X, y, None if kind is DecisionTreeRegressor and n_classes == 2 else weights)
    ours, theirs = twins(kind, *data, criterion=criterion, **limits)
    order = category_order(theirs.tree_)
    for name in NODE_ARRAYS:
        actual, expected = getattr(ours.tree_, name), getattr(theirs.tree_, name)[order]
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, err_msg=name)
    assert category_order(ours.tree_) == list(range(len(order)))
    assert (ours.get_depth(), ours.get_n_leaves()) == (theirs.get_depth(), theirs.get_n_leaves())
    assert_array_equal(np.take(order, ours.apply(X)), theirs.apply(X))
    assert_array_equal(ours.decision_path(X).toarray(), theirs.decision_path(X).toarray()[:, order])
    assert_allclose(answers(ours, X), answers(theirs, X), atol=1e-9)
    assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)
    if n_outputs == 1 or n_classes == 2:
        assert ours.score(*data) == pytest.approx(theirs.score(*data))


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5.5}, {0: 0, 1: 1, 2: 3}])
def test_class_weights_multiply_the_rows_weights(class_weight):
    _, X, y, weights = problem("gini")
    factors = class_weight
    if class_weight == "balanced":
        factors = dict(enumerate(weights.sum() / 3 / np.bincount(y, weights)))
    ours = DecisionTreeClassifier(max_depth=2, class_weight=class_weight).fit(X, y, weights)
    theirs = sklearn.tree.DecisionTreeClassifier(max_depth=2, class_weight=factors)
    assert_allclose(ours.predict_proba(X), theirs.fit(X, y, weights).predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_the_pruning_path_is_scikit_learns(criterion):
    kind, *data = problem(criterion)
    ours, theirs = (
        t.cost_complexity_pruning_path(*data) for t in twins(kind, *data, min_samples_leaf=20)
    )
    assert_allclose(ours.ccp_alphas, theirs.ccp_alphas, rtol=1e-5)
    assert_allclose(ours.impurities, theirs.impurities, rtol=1e-5)


@pytest.mark.parametrize("criterion", ["gini", "squared_error"])
def test_scikit_learns_tools_take_our_trees(criterion):
    kind, *data = problem(criterion)
    ours, theirs = twins(kind, *data, max_depth=3, min_samples_leaf=10)
    ours = pickle.loads(pickle.dumps(ours))
    assert sklearn.tree.export_text(ours, show_weights=True) == sklearn.tree.export_text(
        theirs, show_weights=True
    )
    assert sklearn.tree.export_graphviz(ours, filled=True).count("->") == ours.tree_.node_count - 1
    curves = [partial_dependence(t, data[0], [2, 3], grid_resolution=5) for t in (ours, theirs)]
    assert_allclose(curves[0].average, curves[1].average, atol=1e-9)


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_distinct_rows_are_fitted_perfectly(splitter):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=3000), np.zeros(3000), np.full(3000, np.nan)])
    values = rng.normal(size=(3000, 2)) * 10.0 ** rng.integers(-30, 30, (3000, 2))
    for y in (values, values[:, 0], 1e15 + rng.integers(9, size=3000)):
        tree = DecisionTreeRegressor(splitter=splitter, max_features=1, random_state=0).fit(X, y)
        assert_array_equal(tree.predict(X), y)
    y = rng.integers(5, size=3000)
    assert DecisionTreeClassifier(splitter=splitter, max_features=1).fit(X, y).score(X, y) == 1


def test_a_split_that_gains_nothing_is_still_made():
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert_array_equal(DecisionTreeClassifier().fit(X, y).predict(X), y)


def test_a_target_far_from_zero_gives_the_same_splits():
    X, y = table(2000)
    y = np.round(y * 8)
    near, far = (
        DecisionTreeRegressor(max_depth=5, random_state=0).fit(X, y + c) for c in (0, 1e15)
    )
    assert_array_equal(far.apply(X), near.apply(X))
    assert_allclose(far.tree_.impurity, near.tree_.impurity, rtol=1e-6)


def test_a_tree_as_deep_as_it_has_rows():
    X, y = np.arange(1500.0)[:, None], np.arange(1500) % 2
    tree = pickle.loads(pickle.dumps(DecisionTreeClassifier().fit(X, y)))
    assert tree.get_depth() > 1000
    assert tree.score(X, y) == 1


@pytest.mark.parametrize("y", [[-1, 2, 3], [0, 0, 0]])
def test_poisson_refuses_what_is_not_a_count(y):
    with pytest.raises(ValueError, match=r"poisson.* y "):
        DecisionTreeRegressor(criterion="poisson").fit(np.eye(3), y)


def test_a_tiny_target_keeps_its_precision_beside_a_large_one(place):
    X, y = table(2000)
    model = DecisionTreeRegressor(max_depth=4).fit(place.put(X), place.put(np.c_[y, y * 1e-14]))
    large, tiny = place.get(model.predict(place.put(X))).T
    np.testing.assert_allclose(tiny, large * 1e-14, rtol=1e-9)
