"""Censored tables for the tests of survival models."""

import numpy as np

from gpuensemble import GradientBoostingSurvival

LOSSES = {"cox": {}} | {
    name: {"loss": "aft", "aft_distribution": name} for name in ("normal", "logistic", "extreme")
}


def survival(loss="cox", **parameters):
    settings = {"n_estimators": 4, "max_depth": 3, "random_state": 0}
    return GradientBoostingSurvival(**settings | LOSSES[loss] | parameters)


def censored(n_rows=150, scale=0.5, seed=0):
    """X, and columns of event and time: log-normal about `exp(3 + X[:, 0])`, with ties."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    time, end = np.exp(3 + X[:, 0] + scale * rng.normal(size=n_rows)), rng.uniform(0, 90, n_rows)
    return X, np.column_stack([time <= end, np.ceil(np.minimum(time, end) * 4) / 4])


def intervals(y):
    """Bounds around those times: exact, right-censored, left-censored and two-sided."""
    event, time = y.T
    kind = np.arange(len(y)) % 3
    lower = np.where(event == 1, time * np.array([1.0, 0.0, 0.7])[kind], time)
    return np.column_stack([lower, np.where(event == 1, time * (1 + 0.3 * (kind > 0)), np.inf)])
