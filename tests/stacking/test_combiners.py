"""The combiners on their own: X is the members' predictions, then any features."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.base import clone, is_classifier
from sklearn.neighbors import NearestNeighbors

import gpuensemble as ge
from gpuensemble.backends.portable import neighbours
from gpuensemble.stacking.combiners import feature_weighted
from tests.support import answers

COMBINERS = [
    ge.SuperLearnerRegressor(),
    ge.SuperLearnerClassifier(),
    ge.FeatureWeightedRegressor(n_members=3),
    ge.FeatureWeightedClassifier(n_members=3),
    ge.DynamicSelectionRegressor(7, n_members=3, n_selected=2),
    ge.DynamicSelectionClassifier(7, n_members=3),
]


def inputs_for(combiner, n_rows=101):
    """Three members of unequal skill, and features with ties, gaps and a constant."""
    rng = np.random.default_rng(0)
    if is_classifier(combiner):
        y = np.arange(n_rows) % 3
        odds = np.exp(np.eye(3)[y] * [[[1]], [[2]], [[0]]] + rng.normal(size=(3, n_rows, 3)))
        X = np.hstack(odds / odds.sum(axis=2, keepdims=True))
    else:
        y = rng.normal(size=n_rows)
        X = y[:, None] + rng.normal(size=(n_rows, 3)) * [0.5, 1.0, 2.0]
    features = rng.normal(size=(n_rows, 4)) * [1, 1, 0, np.nan]
    features[::9, 0], features[3, 1] = np.nan, np.inf
    return np.hstack([X, features]) if combiner.n_members else X, y


@pytest.mark.parametrize("combiner", COMBINERS, ids=repr)
def test_every_backend_gives_the_same_bits(place, combiner, monkeypatch):
    monkeypatch.setattr(feature_weighted, "CHUNK_VALUES", 1500)
    monkeypatch.setattr(neighbours, "CHUNK_PAIRS", 4000)
    X, y = inputs_for(combiner)
    weights = np.arange(101) % 5 * 0.7
    expected = clone(combiner).fit(X, y, weights)
    fitted = clone(combiner).fit(*map(place.put, (X, y, weights)))
    assert_array_equal(place.get(answers(fitted, place.put(X))), answers(expected, X))
    assert_array_equal(place.get(fitted.member_weights(place.put(X))), expected.member_weights(X))
    assert fitted.score(place.put(X), place.put(y)) == expected.score(X, y) > 0.6
    assert_array_equal(answers(fitted, X[5:6]), answers(expected, X)[5:6])
    if is_classifier(combiner):
        assert_allclose(answers(fitted, X).sum(axis=1), 1.0)
        assert answers(fitted, X).min() > 0.0


@pytest.mark.parametrize("combiner", COMBINERS, ids=repr)
def test_whole_weights_are_repeated_rows(combiner):
    X, y = inputs_for(combiner)
    counts = np.arange(101) % 4
    repeated = clone(combiner).fit(np.repeat(X, counts, axis=0), np.repeat(y, counts))
    assert_allclose(answers(clone(combiner).fit(X, y, counts), X), answers(repeated, X), atol=1e-10)


@pytest.mark.parametrize("combiner", COMBINERS[::2], ids=repr)
@pytest.mark.parametrize("factor", [2.0**-600, 2.0**600])
def test_rescaling_rescales_the_predictions(combiner, factor):
    X, y = inputs_for(combiner)
    scaled = clone(combiner).fit(X * factor, y * factor).predict(X * factor)
    assert_array_equal(scaled, clone(combiner).fit(X, y).predict(X) * factor)


@pytest.mark.parametrize("seed", range(20))
def test_the_super_learner_finds_the_best_mean(seed):
    rng = np.random.default_rng(seed)
    size, rank = rng.integers(1, 9, 2)
    y = rng.normal(size=30)
    X = y[:, None] + rng.normal(size=(30, rank)) @ rng.normal(0.5, size=(rank, size))
    weights = ge.SuperLearnerRegressor().fit(X, y).weights_

    def loss(weights):
        return np.mean((X @ weights - y) ** 2)

    total = {"type": "eq", "fun": lambda weights: weights.sum() - 1}
    best = minimize(
        loss, np.ones(size) / size, bounds=[(0, 1)] * size, constraints=total, tol=1e-12
    )
    assert weights.min() >= 0.0
    assert weights.sum() == pytest.approx(1.0)
    assert loss(weights) <= best.fun + 1e-9


def test_wild_and_repeated_members_do_not_disturb_the_others():
    X, y = inputs_for(COMBINERS[0])
    crowd = np.column_stack([X, X[:, 0], np.full(101, 1e200)])
    weights = ge.SuperLearnerRegressor().fit(crowd, y).weights_
    assert_allclose(weights[:3], ge.SuperLearnerRegressor().fit(X, y).weights_, atol=0.02)
    chosen = ge.DynamicSelectionRegressor().fit(crowd, y).member_weights(crowd)
    assert chosen[:, [0, 3]].sum(axis=1).mean() > 0.9


def test_feature_weights_are_recovered():
    first, second, feature = np.random.default_rng(0).uniform(3, 4, (3, 500))
    X, y = np.column_stack([first, second, feature]), feature * first - 2 * second + 5
    model = ge.FeatureWeightedRegressor(1e-9, n_members=2).fit(X, y)
    assert_allclose(model.predict(X), y)
    assert_allclose(
        model.member_weights(X), np.column_stack([feature, np.full(500, -2)]), rtol=1e-6
    )
    stiff = model.set_params(alpha=1e15).fit(X, y)
    assert_allclose(stiff.predict(X), (first + second) / 2)


@pytest.mark.parametrize("kind", [ge.FeatureWeightedClassifier, ge.DynamicSelectionClassifier])
def test_each_expert_is_heard_in_its_own_region(kind):
    rng = np.random.default_rng(0)
    y, side, guess = rng.integers(2, size=600), rng.uniform(-1, 1, 600), rng.random(600)
    experts = [np.where(knows, 0.15 + 0.7 * y, guess) for knows in (side < 0, side > 0)]
    X = np.column_stack([*experts, side])
    model = kind(n_members=2).fit(X[:400], y[:400])
    assert model.score(X[400:], y[400:]) > 0.96
    plain = ge.SuperLearnerClassifier().fit(X[:400, :2], y[:400])
    assert plain.score(X[400:, :2], y[400:]) < 0.92


@pytest.mark.parametrize("stride", [1, 2])
def test_dynamic_selection_against_a_search_for_neighbours(stride):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 5)) * [1, 1, 1, 1, 100], rng.normal(size=200)
    places = X[:, 3:] / X[:, 3:].std(axis=0)
    near = stride * NearestNeighbors(n_neighbors=9).fit(places[::stride]).kneighbors(places)[1]
    best = ((X[:, :3] - y[:, None]) ** 2)[near].sum(axis=1).argmin(axis=1)
    model = ge.DynamicSelectionRegressor(9, n_members=3, max_references=200 // stride).fit(X, y)
    assert_array_equal(model.predict(X), X[np.arange(200), best])


@pytest.mark.parametrize(
    ("combiner", "X", "message"),
    [
        (ge.SuperLearnerClassifier(), np.full((6, 3), 2.0), "takes probabilities"),
        (ge.SuperLearnerClassifier(), np.full((6, 4), 0.3), r"4 column.*take 3 each"),
        (ge.SuperLearnerRegressor(), np.full((6, 2), np.nan), "predictions in X contain NaN"),
        (ge.FeatureWeightedRegressor(n_members=3), np.ones((6, 2)), "3 member"),
        (ge.FeatureWeightedRegressor(0.0), np.ones((6, 2)), "alpha must be"),
        (ge.DynamicSelectionRegressor(n_selected=3), np.ones((6, 2)), "n_selected is 3"),
    ],
)
def test_bad_input_is_named(combiner, X, message):
    with pytest.raises(ValueError, match=message):
        combiner.fit(X, np.arange(6) % 3)
