"""The search under a clock that a test controls, and the choice of the members' weights."""

import itertools
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import gpuensemble as ge
from gpuensemble.automl import deadline
from gpuensemble.automl.member import Member
from gpuensemble.automl.table import host_backend
from gpuensemble.automl.task import make_task
from gpuensemble.backends import compile_time
from gpuensemble.data.dataset import read_dataset
from tests.support import table


@pytest.fixture
def clock(monkeypatch):
    """Each look at it takes a millisecond, and no kernel takes time to load."""
    ticks = itertools.count()
    monkeypatch.setattr(deadline, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1e3))
    monkeypatch.setattr(compile_time.Stopwatch, "seconds", 0.0)
    return deadline.time.perf_counter


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("limit", [0.3, 1.0, 4.0])
def test_it_ends_within_the_limit_and_uses_most_of_it(clock, limit, n_jobs):
    X, y = table(600)
    model = ge.AutoEnsembleRegressor(time_limit=limit, random_state=0, n_jobs=n_jobs).fit(X, y)
    assert 0.6 * limit < clock() < 1.05 * limit
    assert model.score(X, y) > 0.5
    board = model.leaderboard_
    assert all(s == "fitted" for s, w in zip(board["status"], board["weight"], strict=True) if w)


def test_a_limit_that_has_passed_at_the_start_gets_a_warning(clock):
    with pytest.warns(ConvergenceWarning, match="learned little"):
        model = ge.AutoEnsembleClassifier(time_limit=1e-6).fit(*table(n_classes=2))
    assert model.leaderboard_["status"][:2] == ["fitted", "not tried"]
    assert model.predict_proba(table()[0]).shape == (200, 2)


def test_compiling_counts_only_as_far_as_loading_would(clock, monkeypatch):
    monkeypatch.setattr(compile_time.Stopwatch, "seconds", 1.0)
    assert_allclose(deadline.Deadline(10.0).seconds_left(), 9.8, atol=0.01)
    monkeypatch.setattr(compile_time.Stopwatch, "seconds", 32.5)
    assert_allclose(deadline.Deadline(10.0).seconds_left(), 39.8, atol=0.01)


def test_a_weak_member_is_dropped_after_one_fold(monkeypatch):
    X = np.random.default_rng(0).integers(9, size=(2_000, 3)).astype(float)
    y, kinds, fit = (X[:, 0] % 2 + X[:, 1] % 3) * 1.0, [], Member.fit
    monkeypatch.setattr(Member, "fit", lambda m, *a, **k: kinds.append(m.kind) or fit(m, *a, **k))
    board = ge.AutoEnsembleRegressor(n_members=3, random_state=0).fit(X, y).leaderboard_
    assert (board["member"][-1], board["status"][-1]) == ("kernel_ridge", "dropped")
    assert math.isnan(board["rmse"][-1])
    assert kinds.count("linear") == 1


def test_an_error_in_a_member_ends_the_fit_and_its_threads(monkeypatch):
    monkeypatch.setattr(Member, "_fit_network", lambda *_: 1 / 0)
    model, before = ge.AutoEnsembleRegressor(n_members=4), threading.active_count()
    with pytest.raises(ZeroDivisionError, match=r"member '(kernel_ridge|mlp)'"):
        model.fit(*table())
    assert threading.active_count() <= before
    assert not hasattr(model, "n_features_in_")


def selector(y, eval_metric=None, weights=None):
    X, labelled = np.arange(len(y) * 1.0)[:, None], y.dtype.kind != "f"
    data = read_dataset(host_backend(), X, y, weights, labelled=labelled)
    return make_task(SimpleNamespace(eval_metric=eval_metric), data, None).selector(
        np.arange(len(y))
    )


def test_weights_follow_the_errors_and_the_rows_weights():
    y = np.random.default_rng(0).normal(size=200)
    members = [(y + shift)[:, None] for shift in (1.0, -3.0, 50.0)]
    assert_allclose(selector(y).weights(members, False), [0.75, 0.25, 0.0])
    halves = [np.where(np.arange(200) < 100, a, b)[:, None] for a, b in ((y, y + 1), (y + 1, y))]
    assert_allclose(selector(y, None, np.repeat([4, 1], 100)).weights(halves, False), [0.8, 0.2])


@pytest.mark.parametrize(
    ("n_rows", "error", "share"),
    [(20, 0.05, 0.4), (400, 0.05, 0.2), (400, 0.5, 0.0), (5_000, 0.001, 0.0)],
)
def test_few_rows_of_classes_leave_the_first_member_a_share_if_it_is_cheap(n_rows, error, share):
    y, weights = np.arange(n_rows) % 2, np.array([0.0, 1.0])
    members = [np.abs(y - error)[:, None], y[:, None] * 1.0]
    assert_allclose(selector(y).shrink_to_first(members, weights), [share, 1 - share])
    assert_allclose(selector(y * 1.0).shrink_to_first(members, weights), weights)


def test_the_users_metric_decides():
    y = np.random.default_rng(0).normal(size=200)
    members = [(y + 1.0)[:, None], (y + 30.0 * (np.arange(200) < 2))[:, None]]
    assert selector(y).weights(members, False)[0] > 0.8
    assert selector(y, "mae").weights(members, True).tolist() == [0.0, 1.0]
    assert selector(y, "neg_mean_absolute_error").weights(members, True).tolist() == [0.0, 1.0]
