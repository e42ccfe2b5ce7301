"""The losses and the metric of censored times against their definitions, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from gpuensemble import concordance_index
from gpuensemble.backends import backend_of
from gpuensemble.data.censoring import read_times
from gpuensemble.data.dataset import read_dataset
from gpuensemble.objectives import LOSSES
from gpuensemble.objectives.distributions import DISTRIBUTIONS
from tests.survival_cases import censored, intervals

SCIPY = {"normal": stats.norm, "logistic": stats.logistic, "extreme": stats.gumbel_l}


def derivatives(put, get, name, options, y, raw, weights=None):
    """The gradients and the Hessians, and the mean loss."""
    raw = put(raw[None, :])
    with (backend := backend_of(raw, 1)).active():
        times = read_times(
            y, "y", "bounds" if name == "aft" else "auto", takes_bounds=True, takes_zero=True
        )
        data = read_dataset(backend, raw.T, times, weights)
        out = backend.xp.empty_like(raw), backend.xp.empty_like(raw)
        loss = LOSSES["survival"][name].create(1, options).likelihood(backend, data)(raw, out)()
        return np.vstack([get(x) for x in out]), loss


def use_survival_kernels(cupy):
    at, y = (cupy.asarray, cupy.asnumpy), np.array([[1, 2], [1, 3]])
    derivatives(*at, "cox", {}, y[:, ::-1], np.zeros(2))
    derivatives(*at, "aft", {}, y, np.zeros(2))


def on_both(place, *arguments):
    found, loss = derivatives(place.put, place.get, *arguments)
    on_cpu = derivatives(np.asarray, np.asarray, *arguments)
    assert_array_equal(found, on_cpu[0])
    assert loss == on_cpu[1]
    return *found, loss


@pytest.mark.parametrize("spread", [0.0, 400.0])
def test_cox_matches_the_partial_likelihood(place, spread):
    """With a spread, each risk set is dwarfed by the rows that have left it."""
    rng, (event, time) = np.random.default_rng(0), (y := censored(1100)[1]).T
    raw, weights = rng.normal(size=1100) - spread * time / time.max(), rng.integers(1, 4, 1100)
    gradients, hessians, loss = on_both(place, "cox", {}, y, raw, weights)
    is_at_risk = time >= time[:, None]
    log_sums = special.logsumexp(np.where(is_at_risk, raw + np.log(weights), -np.inf), axis=1)
    expected = (event * weights) @ np.exp(np.where(is_at_risk, raw - log_sums[:, None], -np.inf))
    assert_allclose(hessians, expected, rtol=1e-11)
    assert_allclose(gradients, expected - event, atol=1e-10)
    own = event * (1 - raw + log_sums - np.log(is_at_risk @ weights))
    assert loss == pytest.approx(np.average(own, weights=weights), rel=1e-11)


@pytest.mark.parametrize("has_intervals", [False, True])
@pytest.mark.parametrize("name", SCIPY)
def test_aft_matches_the_likelihood(place, name, has_intervals):
    (X, y), scale, step, errors = censored(60), 0.8, 1e-3, SCIPY[name]
    y = intervals(y) if has_intervals else np.c_[y[:, 1], np.where(y[:, 0], y[:, 1], np.inf)]

    def values(raw):
        with np.errstate(divide="ignore"):
            low, high = (np.log(y.T) - raw) / scale
            mass = np.where(
                low > 0,
                errors.sf(low) - errors.sf(high),
                np.diff(errors.cdf([low, high]), axis=0)[0],
            )
            return -np.where(low == high, errors.logpdf(low), np.log(mass))

    raw, options = 3 + X[:, 0], {"aft_distribution": name, "aft_scale": scale}
    gradients, hessians, loss = on_both(place, "aft", options, y, raw)
    below, at, above = (values(raw + shift) for shift in (-step, 0, step))
    assert loss == pytest.approx(at.mean(), rel=1e-12)
    assert_allclose(gradients / scale**2, (above - below) / (2 * step), rtol=1e-5, atol=1e-6)
    assert_allclose(hessians / scale**2, (above - 2 * at + below) / step**2, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("side", [1.0, -1.0])
@pytest.mark.parametrize("name", SCIPY)
def test_the_tails_are_accurate_far_out(name, side):
    z, errors = np.linspace(-250, 5 if name == "extreme" else 250, 4001), SCIPY[name]
    tail, log_mass = DISTRIBUTIONS[name](z, side), (errors.logsf if side > 0 else errors.logcdf)(z)
    assert_allclose(tail.log_mass, log_mass, rtol=1e-13, atol=1e-12)
    assert_allclose(tail.hazard, np.exp(errors.logpdf(z) - log_mass), rtol=1e-10, atol=1e-100)


@pytest.mark.parametrize("name", SCIPY)
def test_far_and_narrow_intervals_pull_the_right_way(name):
    y = np.array([[1, 1 + 1e-13], [1, 1.001], [1, 2], [0, 1], [1, np.inf], [0, np.inf]])
    for raw in (-40.0, 40.0):
        options = {"aft_distribution": name, "aft_scale": 0.1}
        found, loss = derivatives(np.asarray, np.asarray, "aft", options, y, np.full(6, raw))
        pulls = np.sign(found[0]) * (abs(found[0]) > 1e-3)
        assert pulls.tolist() == ([1, 1, 1, 1, 0, 0] if raw > 0 else [-1, -1, -1, 0, -1, 0])
        assert np.isfinite([*found[1], loss]).all()
        assert (found[1] > 0).all()


@pytest.mark.parametrize("has_intervals", [False, True])
def test_concordance_counts_every_pair(place, has_intervals):
    (X, y), rng = censored(128), np.random.default_rng(0)
    y[:, 1] = np.ceil(y[:, 1] / 8)
    risk, weights = np.round(-2 * X[:, 0]) + 1e-9 * rng.random(128), rng.uniform(0.5, 2, 128)
    bounds = intervals(y) if has_intervals else np.c_[y[:, 1], np.where(y[:, 0], y[:, 1], np.inf)]
    (lower, upper), gaps = bounds.T, risk[:, None] - risk
    is_known = (upper[:, None] < lower) | ((upper[:, None] == lower) & (lower < upper))
    credit = np.where(abs(gaps) <= 1e-8, 0.5, gaps > 0)
    expected = np.average(credit, weights=is_known * np.outer(weights, weights))
    found = concordance_index(bounds if has_intervals else y, place.put(risk), weights)
    assert found == pytest.approx(expected, rel=1e-9)
    assert found == concordance_index(bounds, risk, weights)


@pytest.mark.parametrize("length", [1, 32, 33, 64, 1024, 2049, 3100])
def test_running_sums_have_one_order(place, length):
    x = np.random.default_rng(0).lognormal(0, 9, length)
    on_cpu, placed = x.copy(), place.put(x.copy())
    for own in on_cpu, placed:
        with (backend := backend_of(own, 1)).active():
            backend.accumulate(own)
    assert_array_equal(place.get(placed), on_cpu)
    assert_allclose(on_cpu, np.cumsum(x), rtol=1e-13)
