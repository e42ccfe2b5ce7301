"""Test loss beside XGBoost's, on data that is hard for fixed-point sums."""

import numpy as np
import pytest
import scipy.special
from sklearn.datasets import make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from tests.support import booster


def test_friedman(place):
    data = make_friedman1(1000, 10, noise=0.5, random_state=0)
    X, X_test, y, y_test = map(place.put, train_test_split(*data, test_size=0.2, random_state=0))
    model = booster(n_estimators=10, learning_rate=0.3).fit(X, y)
    assert model.score(X_test, y_test) == pytest.approx(0.859, abs=0.015)


def problem(kind, n_rows, seed):
    """X, y, weights, and the number of classes. Columns have few values, so bins cannot differ."""
    rng = np.random.default_rng(seed)
    X = np.round(rng.normal(size=(n_rows, 8)), 1)
    signal = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3]
    noise = rng.normal(size=n_rows)
    match kind:
        case "plain":
            return X, signal + noise, None, 0
        case "heavy tails":
            return X, np.exp(signal / 2 + X[:, 4]) + rng.standard_t(2.5, n_rows), None, 0
        case "spread weights":
            return X, signal + noise, np.exp(3 * X[:, 5]), 0
        case "binary, spread weights":
            return X, (signal + noise > 0) * 1, np.exp(3 * X[:, 5]), 2
        case "rare class":
            return X, (rng.random(n_rows) < scipy.special.expit(signal - 8)) * 1, None, 2
        case _:
            return X, np.digitize(signal + noise, [-1, 0, 1, 6]), None, 5


@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "heavy tails",
        "spread weights",
        "binary, spread weights",
        "rare class",
        "multiclass",
    ],
)
def test_loss_is_within_one_percent_of_xgboosts(kind):
    xgboost = pytest.importorskip("xgboost")
    X, y, weights, n_classes = problem(kind, 100_000, seed=0)
    X_test, y_test, _, _ = problem(kind, 100_000, seed=1)
    settings = {"n_estimators": 60, "learning_rate": 0.15, "max_depth": 5}
    peer = (xgboost.XGBClassifier if n_classes else xgboost.XGBRegressor)(n_jobs=1, **settings)
    ours, theirs = (
        log_loss(y_test, model.predict_proba(X_test))
        if n_classes
        else root_mean_squared_error(y_test, model.predict(X_test))
        for model in (
            booster(n_classes, **settings).fit(X, y, weights),
            peer.fit(X, y, sample_weight=weights),
        )
    )
    assert ours <= 1.01 * theirs


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_a_group_of_tiny_scale_is_learned_beside_a_huge_one(share):
    rng = np.random.default_rng(0)
    X = np.c_[rng.random(20_000) < share, rng.integers(0, 2, 20_000)]
    small = X[:, 0] == 1
    y = np.where(small, 1e-3 * X[:, 1], 1e6 * (1 + rng.normal(size=len(X))))
    model = booster(n_estimators=60, learning_rate=0.5).fit(X, y)
    # The small group's own gain is too slight to win a split, but its mean must come out.
    assert model.predict(X[small]).mean() == pytest.approx(y[small].mean(), rel=0.02)


def test_light_rows_are_learned_beside_heavy_ones(place):
    X = np.repeat(np.arange(4.0), 500)[:, None]
    y = np.repeat([0.0, 5.0, 1.0, 3.0], 500)
    weights = np.repeat([1e7, 1e7, 1.5, 1.5], 500)
    model = booster(n_estimators=4, learning_rate=1.0).fit(*map(place.put, (X, y, weights)))
    np.testing.assert_allclose(place.get(model.predict(place.put(X))), y, atol=1e-3)
