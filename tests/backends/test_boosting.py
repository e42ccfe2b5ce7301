"""Every backend's boosting primitives against the portable ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.backends.cpu.boosting import bundles, frequent
from gpuensemble.backends.protocol.matrices import Edges
from tests.backends.test_forest import PORTABLE
from tests.boosting_cases import CASES, SPARSE_CASES, boost_case
from tests.threads import all_threads


def assert_as_portable(place, as_sparse=False, **case):
    expected = boost_case(PORTABLE.from_host, **case)
    # Against the portable backend itself, what is left to check is that the scores agree.
    is_portable = place.name == "strict"
    actual = (
        expected if is_portable else boost_case(place.put, n_jobs=3, as_sparse=as_sparse, **case)
    )
    for name, part in expected.items():
        assert_array_equal(actual[name], part, err_msg=name, strict=True)
    assert_array_equal(actual["predicted"], actual["raw"])
    assert_array_equal(actual["validation"], actual["raw"][:, ::-2])


@settings(max_examples=60)
@given(case=CASES)
def test_any_problem(place, case):
    assert_as_portable(place, **case)


@settings(max_examples=40)
@given(case=SPARSE_CASES)
def test_any_sparse_problem(place, case):
    if place.name == "strict":
        pytest.skip("the Array API has no sparse matrices")
    assert_as_portable(place, as_sparse=True, **case)


@pytest.mark.parametrize(
    "case",
    [
        {"n_levels": 200, "max_depth": 11, "sets_values": True, "subsample": 0.8},
        {"n_levels": 9, "max_depth": 60, "max_leaves": 300, "missing": 0.1},
        {"is_monotone": True, "min_rows": 50, "n_groups": 70, "max_depth": 7, "max_bins": 700},
        {"zeros": 0.9, "as_sparse": True, "max_depth": 12, "missing": 0.1, "sets_values": True},
    ],
    ids=lambda case: "-".join(case),
)
def test_large_trees(place, case):
    assert_as_portable(place, n_rows=12_000, n_columns=5, loss="HUBER", **case)


@pytest.mark.parametrize(
    "case",
    [
        {"n_dummies": 270, "max_depth": 2, "seed": 3},
        {"n_dummies": 20, "n_levels": 9, "tree_share": 0.8, "node_share": 0.5, "missing": 0.1},
        {"n_dummies": 9, "weighting": "spread", "seed": 2, "subsample": 0.7, "max_bins": 700},
        {"n_dummies": 20, "is_monotone": True, "min_rows": 9, "max_leaves": 11, "max_depth": 5},
    ],
    ids=lambda case: "-".join(case),
)
def test_bundled_columns(place, case, monkeypatch):
    found, find = [], bundles.find_bundles
    monkeypatch.setattr(
        bundles, "find_bundles", lambda *args: found.append(find(*args)) or found[-1]
    )
    assert_as_portable(place, n_rows=4_200, n_columns=4, loss="HUBER", **case)
    assert place.name != "numpy" or found[0] is not None


@pytest.mark.parametrize(
    "case",
    [
        {"max_depth": 9, "max_bins": 5, "missing": 0.1, "sets_values": True},
        {"max_depth": 1, "max_bins": 700, "seed": 3},
        {"tree_share": 0.5, "node_share": 0.5, "subsample": 0.7, "strictness": 3, "seed": 1},
        {"weighting": "spread", "seed": 2, "max_leaves": 11, "max_depth": 50},
        {"is_monotone": True, "min_rows": 9, "n_groups": 70, "max_depth": 6},
    ],
    ids=lambda case: "-".join(case),
)
def test_frequent_sparse_columns(place, case, monkeypatch):
    if place.name != "numpy":
        pytest.skip("only the CPU treats them apart")
    levels, search = [], frequent.FrequentColumns.search
    monkeypatch.setattr(
        frequent.FrequentColumns, "search", lambda self: levels.append(search(self)) or levels[-1]
    )
    monkeypatch.setattr(frequent, "MIN_ENTRIES", 1)
    monkeypatch.setattr(frequent, "POOL_BYTES", 1 << 18)
    monkeypatch.setattr(frequent, "LEAST_SLOTS", 4)
    shape = {"n_rows": 3_000, "n_columns": 6, "n_dummies": 9, "zeros": 0.6}
    with all_threads():
        assert_as_portable(place, as_sparse=True, loss="HUBER", **shape, **case)
    assert any(levels)


@pytest.mark.parametrize(("n_rows", "max_depth"), [(6_000, 11), (900, 900)], ids=["cut", "whole"])
def test_a_deep_tree_is_added_by_its_lists_of_rows(place, n_rows, max_depth):
    assert_as_portable(place, n_rows=n_rows, n_columns=4, loss="HUBER", max_depth=max_depth)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_of_few_values_are_cut_and_binned_alike(order, dtype):
    rng = np.random.default_rng(0)
    choices = [[0, 1], [3], [np.nan], [np.nan, 1, -2], [-np.inf, np.inf], range(16), range(17)]
    X = np.stack([rng.choice(values, 4_201) for values in choices * 6], axis=1)
    X[-1, 7:14], X[2_000, 14:21] = 0.5, -7
    X = np.asarray(X, dtype, order=order)
    backend = backend_of(X, 2)
    with backend.active():
        expected = PORTABLE.find_cuts(PORTABLE.from_host(X), None, 255)
        for actual, part in zip(backend.find_cuts(X, None, 255), expected, strict=True):
            assert_array_equal(actual, part)
        edges = Edges(expected.below, expected.start, np.arange(X.shape[1]))
        codes = backend.encode(X, edges).columns[:, : len(X)]
    for x, own, actual in zip(X.T, np.split(edges.values, edges.start[1:-1]), codes, strict=True):
        assert_array_equal(actual, np.where(np.isnan(x), 0, np.searchsorted(own, x) + 1))


@settings(max_examples=25)
@given(
    n_rows=st.sampled_from([1, 12, 300, 70_000]),
    n_groups=st.sampled_from([1, 3, 40]),
    level=st.sampled_from([0.5, 0.25, 1e-9, 0.95]),
    digits=st.sampled_from([0, 12]),
    is_weighted=st.booleans(),
)
def test_sums_and_quantiles_of_groups(place, n_rows, n_groups, level, digits, is_weighted):
    rng = np.random.default_rng(n_rows)
    groups, values = (
        rng.integers(-1, n_groups, n_rows, np.int32),
        rng.normal(size=n_rows).round(digits),
    )
    weights = rng.integers(1, 4 if is_weighted else 2, n_rows)
    backend, members = backend_of(place.put(values), 3), [groups == g for g in range(n_groups)]
    with backend.active():
        given_weights = place.put(weights) if is_weighted else None
        quantiles = backend.group_quantiles(
            place.put(groups), place.put(values), given_weights, n_groups, level
        )
        sums = backend.group_sums(place.put(groups), place.put(weights), n_groups)
    assert_array_equal(sums, [weights[m].sum() for m in members])
    expected = [
        np.quantile(values[m].repeat(weights[m]), level, method="averaged_inverted_cdf")
        if m.any()
        else 0
        for m in members
    ]
    np.testing.assert_allclose(place.get(quantiles), expected, rtol=0, atol=1e-15)
