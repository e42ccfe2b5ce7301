"""The same bits on every backend and for any number of threads."""

import array_api_strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpuensemble.backends.cpu.boosting import workspace as cpu_boosting
from gpuensemble.backends.cpu.boosting.split import MIN_CHUNK_ROWS
from tests.support import assert_same_trees, booster, raw_scores, table
from tests.threads import all_threads

WEIGHTS = {
    "none": lambda rng, n: None,
    "whole": lambda rng, n: rng.integers(1, 5, n),
    "large": lambda rng, n: rng.integers(1, 20_000, n),
    "spread": lambda rng, n: np.exp(6 * rng.normal(size=n)),
}
PARAMETERS = st.fixed_dictionaries(
    {"n_estimators": st.integers(1, 3), "random_state": st.integers(0, 2**32 - 1)},
    optional={
        "max_depth": st.sampled_from([1, 2, 5, None]),
        "learning_rate": st.floats(0.01, 2),
        "min_child_weight": st.floats(0, 5),
        "reg_lambda": st.floats(0, 10),
        "reg_alpha": st.floats(0, 2),
        "gamma": st.floats(0, 1),
        "subsample": st.floats(0.01, 1),
        "colsample_bytree": st.floats(0.01, 1),
        "colsample_bylevel": st.floats(0.01, 1),
        "colsample_bynode": st.floats(0.01, 1),
        "max_bins": st.integers(2, 256),
        "max_delta_step": st.floats(0.01, 2),
        "initial_score": st.floats(-1, 1),
        "learning_rate_schedule": st.just([0.5, 1, 2].__getitem__),
    },
)


def assert_identical(place, X, y, weights, n_classes, parameters):
    """Fit where `place` says, with three threads, and on one thread of the CPU."""
    n_train = len(y) - len(y) // 5
    half = slice(len(y) // 2, None)
    fits = []
    for put, n_jobs in ((np.asarray, 1), (place.put, 3)):
        train = [None if a is None else put(a[:n_train]) for a in (X, y, weights)]
        model = booster(n_classes, n_jobs=n_jobs, **parameters)
        with all_threads() as helpers:
            fits.append(model.fit(*train, X_val=put(X[half]), y_val=put(y[half])))
    expected, actual = fits
    assert 2 in helpers or place.name != "numpy" or len(y) < 30_000
    assert_same_trees(expected, actual)
    assert expected.evals_result_ == actual.evals_result_
    for method in {"apply", "predict", "predict_proba" if n_classes else "predict"}:
        answer = getattr(actual, method)(place.put(X))
        assert_array_equal(place.get(answer), getattr(expected, method)(X), strict=True)


@settings(max_examples=30)
@given(
    shape=st.tuples(st.integers(10, 400), st.sampled_from([1, 2, 7, 9, 33])),
    n_classes=st.sampled_from([0, 2, 4]),
    missing=st.sampled_from([0.0, 0.05, 0.7]),
    weighting=st.sampled_from(list(WEIGHTS)),
    dtype=st.sampled_from([np.float32, np.float64]),
    parameters=PARAMETERS,
)
def test_any_shape_and_parameters(place, shape, n_classes, missing, weighting, dtype, parameters):
    X, y = table(*shape, n_classes, missing, parameters["random_state"])
    y[:n_classes] = np.arange(n_classes)
    weights = WEIGHTS[weighting](np.random.default_rng(0), len(y))
    assert_identical(place, X.astype(dtype), y, weights, n_classes, parameters)


@pytest.mark.parametrize("weighting", WEIGHTS)
def test_rows_that_many_threads_share(place, weighting):
    X, y = table(30_000, 9, 2, missing=0.05)
    weights = WEIGHTS[weighting](np.random.default_rng(0), len(y))
    assert_identical(place, X, y, weights, 2, {"n_estimators": 2, "subsample": 0.9})


def portable(X):
    return array_api_strict.asarray(X, device=array_api_strict.Device("device1"))


@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        pytest.param((700_000, 2), {"max_depth": 2}, id="sums that outgrow a packed word"),
        pytest.param((20_000, 70), {"colsample_bytree": 0.9}, id="several tiles"),
        pytest.param((6_000, 3), {"max_depth": 14}, id="trees below the sweep"),
    ],
)
def test_the_cpu_kernels_large_paths(shape, parameters):
    X, y = table(*shape, missing=0.02)
    expected = booster(n_estimators=2, **parameters).fit(portable(X), y)
    for n_jobs in (1, 2, 7):
        with all_threads() as helpers:
            actual = booster(n_estimators=2, n_jobs=n_jobs, **parameters).fit(X, y)
        assert bool(helpers) == (n_jobs > 1)
        assert_same_trees(expected, actual)
    assert_array_equal(actual.predict(X), np.from_dlpack(expected.predict(portable(X))))
    assert_array_equal(actual.apply(X), np.from_dlpack(expected.apply(portable(X))))


def test_a_full_pool_of_histograms_changes_nothing(monkeypatch):
    X, y = table(20_000, 12)
    expected = booster(max_depth=9).fit(X, y)
    monkeypatch.setattr(cpu_boosting, "POOL_BYTES", 0)
    assert_same_trees(expected, booster(max_depth=9).fit(X, y))


def test_a_row_is_predicted_alike_alone_and_in_a_batch(place):
    X, y = table(700, 6, 3, missing=0.1)
    model = booster(3, n_estimators=8).fit(X, y)
    batch = place.get(raw_scores(model, place.put(X)))
    for rows in (slice(0, 1), slice(100, 131), slice(300, 557)):
        assert_array_equal(place.get(raw_scores(model, place.put(X[rows]))), batch[rows])


@pytest.mark.parametrize("n_chunks", [2, 5, 16, 17, 22])
def test_any_number_of_partial_histograms_adds_up(n_chunks):
    X, y = table(n_chunks * MIN_CHUNK_ROWS, 4)
    alone, shared = (booster(n_estimators=3, n_jobs=n) for n in (1, 7))
    with all_threads():
        assert_same_trees(shared.fit(X, y), alone.fit(X, y))
