"""Ordinary data on which the defaults could go wrong."""

import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_poisson_deviance

import gpuensemble as ge
from gpuensemble.backends import compile_time
from gpuensemble.base import progress
from gpuensemble.boosting import auto
from tests.support import assert_same_trees, booster, table

N_TRAIN = 800


def regressor(**settings):
    return ge.GradientBoostingRegressor(random_state=0, **settings)


def error(model, X, y, **arguments):
    """On the rows after the first N_TRAIN: the RMSE, or under a robust loss the MAE."""
    predicted = model.fit(X[:N_TRAIN], y[:N_TRAIN], **arguments).predict(X[N_TRAIN:])
    power = 2 if model.loss == "squared_error" else 1
    return np.mean(np.abs(predicted - y[N_TRAIN:]) ** power) ** (1 / power)


def hard_case(name):
    rng = np.random.default_rng(0)
    X, noise = rng.uniform(-1, 1, (3000, 4)), rng.normal(0, 0.1, 3000)
    if name == "mostly zeros":
        is_positive = rng.random(3000) < np.where((X[:, :3] > 0).all(axis=1), 0.9, 0.1)
        return X, is_positive * (10 + noise), "absolute_error"
    y = {
        "product": 5 * X[:, :3].prod(axis=1),
        "parity": np.sign(X).prod(axis=1),
        "product beside a slope": X[:, 3] + 5 * X[:, :3].prod(axis=1),
        "sharp rules": 10.0 * (X[:, 0] > 0.3) + 5 * ((X[:, 1] < -0.6) & (X[:, 2] > 0)),
    }[name]
    return np.sign(X) if name == "parity" else X, y + noise, "squared_error"


@pytest.mark.parametrize("has_validation", [False, True])
@pytest.mark.parametrize(
    "name", ["product", "parity", "product beside a slope", "sharp rules", "mostly zeros"]
)
def test_the_defaults_are_not_far_behind_plain_settings(name, has_validation):
    X, y, loss = hard_case(name)
    validation = {"X_val": X[-400:], "y_val": y[-400:]} if has_validation else {}
    plain = error(regressor(loss=loss, n_estimators=100), X, y)
    assert error(regressor(loss=loss), X, y, **validation) < 1.15 * plain


def test_a_search_of_several_candidates_gives_the_same_bits_on_every_backend(place):
    X = np.random.default_rng(0).uniform(-1, 1, (150, 2))
    y = np.sign(X).prod(axis=1) + X[:, 1] / 9
    y[0] = 1e9
    quick = {"learning_rate": 0.5, "validation_fraction": 0.6, "early_stopping_rounds": 1}
    expected, actual = (
        regressor(loss="quantile", **quick).fit(put(X), y) for put in (np.asarray, place.put)
    )
    assert_same_trees(expected, actual)
    assert expected.auto_parameters_ == actual.auto_parameters_
    assert expected.auto_parameters_["max_bins"] == 256


@pytest.mark.parametrize("n_estimators", ["auto", 100])
@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_wild_targets(loss, n_estimators):
    X, y = table(3000)
    wild, model = y.copy(), regressor(loss=loss, n_estimators=n_estimators)
    wild[:8] = [1e9, -1e9, 1e3, 1e3, 1e6, 1e30, -1e4, 1e9]
    assert error(model, X, wild) < 1.1 * error(model, X, y)


def test_robust_losses_follow_a_small_cluster_of_far_targets():
    X, y = table(3000)
    X[:, 1] = is_far = np.arange(3000) % 40 == 0
    model = regressor(loss="absolute_error").fit(X[:N_TRAIN], (y + 1e4 * is_far)[:N_TRAIN])
    assert_allclose(np.median(model.predict(X[N_TRAIN:])[is_far[N_TRAIN:]]), 1e4, rtol=0.05)


def test_poisson_learns_small_counts_beside_large_ones():
    X = np.random.default_rng(0).normal(size=(2000, 2))
    X[:, 1] = is_large = X[:, 1] > 0
    y = np.random.default_rng(1).poisson(np.where(is_large, 1e5, np.exp(X[:, 0])))
    model = regressor(loss="poisson", n_estimators=100, learning_rate=0.3, max_depth=3).fit(X, y)
    assert mean_poisson_deviance(y[~is_large], model.predict(X[~is_large])) < 1.2


def test_tweedie_takes_whole_newton_steps():
    X, y = np.repeat([[0.0], [1.0]], 50, axis=0), np.repeat([1e-9, 2.0], 50)
    model = regressor(loss="tweedie", n_estimators=1, learning_rate=1, reg_lambda=0).fit(X, y)
    assert_allclose(np.log(model.predict(X[:1])), -2.0, rtol=1e-3)


def test_default_intervals_cover_what_they_say():
    X, y = table(6000)
    model = regressor(loss="quantile", quantile=[0.05, 0.95]).fit(X[:N_TRAIN], y[:N_TRAIN])
    low, high = model.predict(X[N_TRAIN:]).T
    assert_allclose(np.mean((low <= y[N_TRAIN:]) & (y[N_TRAIN:] <= high)), 0.9, atol=0.025)


def test_the_unit_of_the_weights_does_not_matter():
    X, y = table(3000)
    weights = np.random.default_rng(0).integers(500, 1500, N_TRAIN)
    whole, small = (error(regressor(), X, y, sample_weight=w) for w in (weights, weights / 1000))
    assert_allclose(whole, small, rtol=0.02)


@pytest.mark.parametrize("settings", [{}, {"loss": "quantile", "quantile": [0.1, 0.9]}], ids=str)
def test_auto_parameters_repeat_the_final_stage(settings, tmp_path):
    X, y = table(300)
    X = pd.DataFrame(X).add_prefix("x").assign(x1=lambda frame: frame["x1"].astype("category"))
    X, y, weights = pd.concat([X, X], ignore_index=True), np.tile(y, 2), np.full(600, 7)
    ge.save(regressor(**settings).fit(X, y, weights), tmp_path / "model")
    model = ge.load(tmp_path / "model")
    again = clone(model).set_params(n_estimators=model.n_estimators_, **model.auto_parameters_)
    assert_array_equal(again.fit(X, y, weights).predict(X), model.predict(X))
    assert model.search_learning_rate_ == 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantile_shift": 1.0}, "is for loss='quantile'"),
        ({"loss": "quantile", "quantile_shift": [1.0, 2.0]}, "2 entries"),
        ({"loss": "quantile", "quantile_shift": 1.0, "warm_start": True}, "excludes warm_start"),
        ({"start_depth": 4, "max_depth": 3}, "at most max_depth"),
    ],
)
def test_settings_without_a_meaning_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        booster(**settings).fit(*table())


def test_compiling_does_not_count_towards_the_time_limit(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(compile_time, "_waits", [])
    followed = progress.Progress(booster(time_limit=10))
    with compile_time.counted():
        now[0] += 60
    now[0] += 9
    assert not followed.is_late
    now[0] += 2
    assert followed.is_late


def test_a_time_limit_that_leaves_no_time_to_search_says_so():
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        regressor(time_limit=1e-9).fit(*table())


@pytest.mark.parametrize(
    ("settings", "is_refitted"),
    [
        ({}, False),
        ({"learning_rate": 0.25}, True),
        ({"validation_fraction": 0.2}, True),
        ({"validation_split": "last"}, True),
    ],
)
def test_a_long_search_of_a_huge_table_is_the_model(monkeypatch, settings, is_refitted):
    for name, value in {"LARGE_TABLE": 0, "HUGE_TABLE": 0, "ROUND_BUDGET": 10}.items():
        monkeypatch.setattr(auto, name, value)
    X, y, _ = hard_case("product")
    model = regressor(**settings).fit(X, y)
    again = clone(model).set_params(n_estimators=model.n_estimators_, **model.auto_parameters_)
    again.set_params(validation_fraction="auto", validation_split="stratified")
    assert np.array_equal(again.fit(X, y).predict(X), model.predict(X)) == is_refitted
    assert model.score(X, y) > 0.9
