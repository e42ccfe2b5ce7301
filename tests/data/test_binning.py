"""Bin edges."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.backends.cpu.binning import cuts
from gpuensemble.data import binning
from gpuensemble.data.binning import find_bins
from gpuensemble.data.weights import Weights, read_weights


def edges_of(place, column, max_bins=256, weights=None):
    X = place.put(np.asarray(column)[:, None])
    backend = backend_of(X)
    with backend.active():
        bins = find_bins(backend, X, read_weights(weights, "w", len(column), backend)[0], max_bins)
    return bins.edges


def test_few_values_each_keep_a_bin_however_rare(place):
    column = np.r_[np.zeros(20_000), np.arange(1.0, 255), np.nan]
    assert_array_equal(edges_of(place, column), np.arange(254) + 0.5)


def test_edges_are_quantiles(place):
    column = np.random.default_rng(0).permutation(1000).astype(np.float32)
    assert_array_equal(edges_of(place, column, 4), [249.5, 499.5, 749.5])


def test_edges_are_weighted_quantiles(place):
    column = np.arange(1000.0)
    weights = np.where(column < 500, 1.5, 4.5)
    assert_allclose(edges_of(place, column, 4, weights), [499.5, 666.5, 833.5], atol=1)


@pytest.mark.parametrize("frequent", [-9.0, 0.0, 9.0])
def test_a_frequent_value_leaves_the_bins_to_the_others(place, frequent):
    column = np.r_[np.full(20_000, frequent), np.linspace(-1, 1, 1000)]
    assert len(edges_of(place, column)) >= 250


def test_extreme_values_are_told_apart(place):
    big, tiny = np.finfo(float).max, np.finfo(float).smallest_subnormal
    values = np.array([-np.inf, -big, -tiny, 0.0, tiny, 1.0, np.nextafter(1, 2), big, np.inf])
    edges = edges_of(place, np.r_[values, -0.0])
    assert_array_equal(np.searchsorted(edges, values), np.arange(len(values)))


@pytest.mark.parametrize("column", [[np.nan] * 3, [2.0] * 3, [2.0, np.nan]])
def test_a_column_without_two_values_has_no_edges(place, column):
    assert len(edges_of(place, column)) == 0


def test_weighted_float32_is_cut_like_float64(place):
    rng = np.random.default_rng(0)
    column = np.r_[rng.normal(size=900), [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0] * 20]
    column, weights = column.astype(np.float32), rng.integers(1, 9, len(column))
    expected = edges_of(place, column.astype(np.float64).repeat(weights), 40)
    assert_array_equal(edges_of(place, column, 40, weights), expected)


def test_bins_are_the_same_in_short_runs(monkeypatch):
    X = np.random.default_rng(0).integers(1, [2, 40, 3, 2, 90, 7, 20], (60, 7)).astype(float)
    backend = backend_of(X)
    with backend.active():
        whole = find_bins(backend, X, Weights(), 16)
        monkeypatch.setattr(cuts, "CUTS_PER_RUN", 30)
        monkeypatch.setattr(binning, "EDGES_PER_CHUNK", 5)
        for found, expected in zip(find_bins(backend, X, Weights(), 16), whole, strict=True):
            assert_array_equal(found, expected)
