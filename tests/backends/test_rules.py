"""The rules against NumPy and their own promises, and the backends' versions of the shim."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules import elementary, fixed_point, sampling

LINE = np.r_[np.linspace(-700, 700, 2001), np.linspace(-3, 3, 2001)]
FUNCTIONS = [
    (elementary.exp, np.exp, LINE, 1e-15),
    (elementary.log, np.log, np.r_[np.exp(LINE * 0.98), 1 + LINE * 1e-9], 1e-15),
    (elementary.sigmoid, scipy.special.expit, LINE, 1e-15),
    (elementary.softplus, lambda x: np.logaddexp(0, x), LINE, 2e-8),
]


@pytest.mark.parametrize(("rule", "reference", "x", "tolerance"), FUNCTIONS)
def test_elementary_functions_are_accurate_and_the_same_everywhere(
    place, rule, reference, x, tolerance
):
    backend = backend_of(place.put(x))
    with backend.active():
        result = place.get(backend.map(rule, place.put(x)))
    assert_array_equal(result, rule(x))
    assert_allclose(result, reference(x), rtol=tolerance)


def test_draws_are_distinct_uniform_and_unrelated_between_keys():
    index = np.arange(50_000)
    draws = np.array([sampling.draw(key, index) for key in (0, 1, 2, 2**32 - 1)])
    for row in draws:
        assert len(set(row)) == len(row)
        assert scipy.stats.kstest(row / sampling.DRAW_RANGE, "uniform").pvalue > 0.001
        assert abs(np.corrcoef(row[1:], row[:-1])[0, 1]) < 0.02
    assert_allclose(np.corrcoef(draws), np.eye(4), atol=0.02)


@given(st.dictionaries(st.integers(1, 227), st.integers(1, 2**27), min_size=1, max_size=12))
def test_units_resolve_the_mean_and_cannot_overflow(rows_by_magnitude):
    counts = np.zeros(fixed_point.N_MAGNITUDES, dtype=np.int64)
    counts[list(rows_by_magnitude)] = list(rows_by_magnitude.values())
    unit = fixed_point.choose_unit(counts, 0, 61, 0)
    least = sum(n * 2.0 ** (m - 127) for m, n in rows_by_magnitude.items()) / unit
    assert 2 * least + counts.sum() < 2**62
    assert least / counts.sum() >= 2**fixed_point.MEAN_BITS


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=40), st.randoms())
def test_exact_sum_is_accurate_in_any_order(values, random):
    total = exact_sum(np.array(values))
    assert abs(total - math.fsum(values)) <= max(map(abs, values)) * 2**-60 + abs(total) * 2**-52
    random.shuffle(values)
    assert exact_sum(np.array(values)) == total
