"""The launches and host waits that docs/cuda.md states."""

import numpy as np
import pytest

import gpuensemble as ge
from gpuensemble.backends import cuda
from tests.test_cuda_boosting import Case, boost

X = np.random.default_rng(0).normal(size=(300, 5))
Y = X[:, 0] * X[:, 1]


@pytest.fixture
def cost(cupy, simulated):
    """The kernels and waits of a fit."""

    def of(model, y, **arguments):
        with simulated.measure() as measured:
            model.fit(cupy.asarray(X), y, **arguments)
        return np.array([measured.launches.total(), measured.waits])

    with simulated.device(memory_bytes=1 << 30):
        yield of


@pytest.mark.parametrize(
    ("model", "y", "arguments", "most"),
    [
        (ge.GradientBoostingRegressor(), Y, {}, (28, 0)),
        (ge.GradientBoostingClassifier(), np.arange(300) % 3, {}, (83, 0)),
        (ge.GradientBoostingRegressor(max_depth=6, max_leaf_nodes=9), Y, {}, (29, 0)),
        (ge.GradientBoostingRegressor(), Y, {"X_val": X, "y_val": Y}, (31, 1)),
        (ge.GradientBoostingRegressor(loss="absolute_error"), Y, {}, (29, 2)),
        (ge.GradientBoostingRegressor(loss="huber"), Y, {}, (30, 3)),
        (ge.AdaBoostClassifier(random_state=0), Y > 0, {}, (9, 17)),
        (ge.RandomForestRegressor(max_depth=4, random_state=0), Y, {}, (0, 0)),
    ],
    ids=["plain", "softmax", "best first", "validated", "absolute", "huber", "adaboost", "forest"],
)
def test_one_more_round(cost, model, y, arguments, most):
    fewer, more = (cost(model.set_params(n_estimators=n), y, **arguments) for n in (4, 5))
    assert (more - fewer <= most).all(), more - fewer


@pytest.mark.parametrize(
    ("parameters", "launches", "waits"),
    [
        ({"max_depth": 1}, 8, 0),
        ({"max_depth": 8}, 36, 0),
        ({"max_depth": 10, "subsample": 0.5}, 44, 0),
        ({"max_depth": 4, "colsample_bynode": 0.5}, 24, 0),
        ({"max_depth": 4, "colsample_bytree": 0.5, "random_state": 0}, 21, 0),
        ({"max_depth": None, "gamma": 1e9}, 44, 1),
    ],
    ids=str,
)
def test_launches_and_waits_of_one_more_tree(cost, parameters, launches, waits):
    one, two = (cost(ge.GradientBoostingRegressor(n_estimators=n, **parameters), Y) for n in (1, 2))
    assert tuple(two - one) == (launches, waits)


@pytest.mark.parametrize(
    "options",
    [
        {"as_sparse": True},
        {"max_leaves": 9, "max_depth": 300},
        {"categorical": (0,), "min_rows": 3},
    ],
    ids=str,
)
def test_options_add_no_wait_between_rounds(simulated, options):
    waits = []
    for n_rounds in (1, 3):
        with simulated.measure() as measured:
            boost(cuda.backend(None), Case(abs(X * 4).round(), Y, n_rounds=n_rounds, **options))
        waits.append(measured.waits)
    assert waits[0] == waits[1]
