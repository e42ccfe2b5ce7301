"""Limits on the shape of trees, and class weights."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.class_weight import compute_sample_weight

from tests.support import assert_same_trees, booster, exact_stump, raw_scores, table


def paths(model):
    """The set of features on the way to each leaf."""
    nodes, found = model._trees.nodes, []
    waiting = [(root, 0, frozenset()) for root in nodes.start[:-1]]
    for root, node, used in waiting:
        feature, left = int(nodes.feature[root + node]), nodes.left[root + node]
        if feature < 0:
            found.append(used)
        else:
            waiting += [(root, left + side, used | {feature}) for side in (0, 1)]
    return found


@pytest.mark.parametrize(
    "limits",
    [{"max_leaf_nodes": 9}, {"max_leaf_nodes": 9, "max_depth": 3}, {"max_leaf_nodes": 40}],
)
def test_best_first_growth_is_scikit_learns(place, limits):
    X, y = table(250, 3)
    limits = {"min_samples_leaf": 3, **limits}
    model = exact_stump(**{"max_depth": "auto", **limits}).fit(place.put(X), y)
    expected = DecisionTreeRegressor(random_state=0, **limits).fit(X, y).predict(X)
    assert_allclose(model.predict(X), expected, atol=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_classes", [0, 2])
def test_leaves_have_their_least_rows(place, n_classes, weighted):
    X, y = table(n_classes=n_classes)
    weights = np.random.default_rng(0).uniform(1, 30, 200) if weighted else None
    model = booster(n_classes, min_samples_leaf=13, max_depth=6).fit(place.put(X), y, weights)
    sizes = [np.unique(leaves, return_counts=True)[1].min() for leaves in model.apply(X).T]
    assert min(sizes) == 13


@pytest.mark.parametrize(
    ("constraint", "groups"),
    [
        ([[0, 4], [4, 2]], [{0, 4}, {2, 4}, {1, 3}]),
        ("no_interactions", [{f} for f in range(5)]),
        ("pairwise", [{f, g} for f in range(5) for g in range(f)]),
    ],
)
def test_a_path_stays_within_one_group(place, constraint, groups):
    X, y = table()
    model = booster(interaction_cst=constraint, max_depth=5, learning_rate=1).fit(place.put(X), y)
    assert all(any(path <= group for group in groups) for path in paths(model))
    assert max(map(len, paths(model))) == max(map(len, groups))


def test_groups_beyond_one_word_of_bits(place):
    X = np.random.default_rng(0).integers(0, 2, (200, 14)) * 1.0
    model = exact_stump(max_depth=3, interaction_cst="pairwise")
    y = X[:, 12] * X[:, 13]
    assert_allclose(model.fit(place.put(X), y).predict(X), y, atol=1e-6)


def test_features_may_be_named():
    X, y = table()
    frame = pd.DataFrame(X, columns=list("abcde"))
    named = booster(monotonic_cst={"c": -1}, interaction_cst=[{"a", "e"}]).fit(frame, y)
    placed = booster(monotonic_cst=np.array([0, 0, -1, 0, 0]), interaction_cst=[(0, 4)]).fit(X, y)
    assert_same_trees(named, placed)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("monotonic_cst", [1, 0], "each of the 300 features"),
        ("monotonic_cst", {0: 2}, "-1, 0 or 1"),
        ("monotonic_cst", {"age": 1}, "'age', which X lacks"),
        ("interaction_cst", [0, 1], "list of lists"),
        ("interaction_cst", [[0, 300]], "0 to 299"),
        ("interaction_cst", "pairwise", "the limit is"),
    ],
)
def test_unusable_constraints_are_refused(name, value, message):
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        booster(**{name: value}).fit(*table(10, 300))


def test_many_bins_tell_all_values_apart(place):
    X = np.arange(1000.0)[:, None]
    y = X[:, 0] > 700
    assert_allclose(exact_stump(max_bins=1000).fit(place.put(X), y).predict(X), y, atol=1e-6)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1.5, 2: 4}])
def test_class_weights_are_sample_weights_in_validation_too(place, class_weight):
    X, y = table(n_classes=5)
    y = np.minimum(y, 2)
    weights = compute_sample_weight(class_weight, y)
    expected = booster(3).fit(
        X, y, weights, X_val=X[:30], y_val=y[:30], sample_weight_val=weights[:30]
    )
    model = booster(3, class_weight=class_weight).fit(place.put(X), y, X_val=X[:30], y_val=y[:30])
    assert_allclose(raw_scores(model, X), raw_scores(expected, X), atol=1e-5)
    assert_allclose(*(m.evals_result_["validation"]["log_loss"] for m in (model, expected)), 1e-5)


def test_a_class_of_weight_zero_is_never_predicted():
    X, y = table(n_classes=3)
    model = booster(3, class_weight={1: 0}).fit(X, y, offset=X[:, :3])
    assert model.predict_proba(X)[:, 1].max() < 1e-9
