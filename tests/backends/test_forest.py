"""Every backend's forest primitives against the portable ones."""

import itertools

import array_api_strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.forest import (
    BootstrapSampler,
    ForestPlan,
    RowStatistics,
    TreeBatch,
)
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules import impurity
from gpuensemble.data.binning import find_bins
from gpuensemble.data.weights import Weights
from gpuensemble.tree.grower import grow
from tests.forest_cases import CASES, DENSITIES, LEVELS, OPTIONS, grow_case
from tests.support import table

PORTABLE = PortableBackend(array_api_strict, array_api_strict.Device("device1"))

# Each criterion compiles the search anew, and only the scan that all layouts share looks at it.
ONE_CRITERION = {"criterion": "VARIANCE"}
WITH_SPARSE = pytest.mark.parametrize("place", ["numpy", "cupy"], indirect=True)


def assert_as_portable(place, **case):
    expected = grow_case(PORTABLE.from_host, **case | {"is_sparse": False})
    # Against the portable backend itself, what is left to check is that the trees add up.
    actual = expected if place.name == "strict" else grow_case(place.put, n_jobs=3, **case)
    for tree, reference in zip(actual, expected, strict=True):
        for name, part in reference.items():
            assert_array_equal(tree[name], part, err_msg=name, strict=True)
        is_leaf = tree["feature"] < 0
        assert tree["n_rows"][is_leaf].sum() == np.count_nonzero(tree["counts"])
        assert_array_equal(tree["leaf extra"], tree["weight"][is_leaf])
        assert_array_equal(tree["leaf sums"].sum(axis=0), tree["root sums"])


@settings(max_examples=60)
@given(case=CASES)
def test_any_problem(place, case):
    assert_as_portable(place, **case)


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize(("max_bins", "n_classes"), [(256, 0), (256, 7), (65_535, 0), (5000, 3)])
def test_large_nodes(place, is_random, max_bins, n_classes):
    sizes = {"n_rows": 20_000, "n_columns": 4, "n_trees": 1, "max_depth": 4, "missing": 0.05}
    assert_as_portable(place, **sizes, is_random=is_random, max_bins=max_bins, n_classes=n_classes)


@settings(max_examples=40)
@given(case=CASES, levels=LEVELS)
def test_any_problem_with_levels(place, case, levels):
    assert_as_portable(place, **case | ONE_CRITERION, **levels)


@settings(max_examples=40)
@given(case=CASES, options=OPTIONS, levels=st.just({}) | LEVELS)
def test_any_problem_with_constraints_or_medians(place, case, options, levels):
    assert_as_portable(place, **case | ONE_CRITERION, **options, **levels)


@WITH_SPARSE
@settings(max_examples=20)
@given(case=CASES, options=OPTIONS, density=DENSITIES)
def test_any_sparse_problem_with_constraints_or_medians(place, case, options, density):
    assert_as_portable(place, **case | ONE_CRITERION, **options, density=density, is_sparse=True)


@pytest.mark.parametrize(
    "options", [{"uses_medians": True}, {"n_classes": 2, "criterion": "ENTROPY"}]
)
def test_constraints_in_large_nodes_of_many_bins(place, options):
    sizes = {"n_rows": 5000, "n_columns": 4, "n_trees": 1, "max_depth": 5, "max_bins": 3000}
    assert_as_portable(place, **sizes, **options, missing=0.05, is_monotonic=True)


@WITH_SPARSE
@settings(max_examples=40)
@given(case=CASES, density=DENSITIES)
def test_any_sparse_problem(place, case, density):
    assert_as_portable(place, **case | ONE_CRITERION, density=density, is_sparse=True)


@WITH_SPARSE
@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("column_share", [0.01, 0.3, 1.0])
def test_many_sparse_columns(place, is_random, column_share):
    case = {"n_rows": 150, "n_columns": 120, "n_trees": 2, "max_depth": 12, "n_classes": 3}
    case |= {"is_random": is_random, "column_share": column_share}
    assert_as_portable(place, **case, density=0.02, is_sparse=True)


@pytest.mark.parametrize("kind", [{}, {"n_levels": 9}, {"density": 0.1, "is_sparse": True}])
def test_cpu_search_resumes_within_a_node(monkeypatch, kind):
    case = {"n_rows": 400, "n_columns": 90, "n_jobs": 2, **kind}
    expected = grow_case(np.asarray, **case)
    monkeypatch.setattr("gpuensemble.backends.cpu.forest.workspace.BUDGET", 1)
    np.testing.assert_equal(grow_case(np.asarray, **case), expected)


@pytest.mark.parametrize("n_rows", [25, 400])
@pytest.mark.parametrize("kind", ["values", "gini", "entropy"])
@pytest.mark.parametrize("seed", range(4))
def test_a_stump_finds_the_best_set(place, n_rows, kind, seed):
    rng = np.random.default_rng(seed)
    levels = np.array([0, 3, 63, 64, 127, 200, 254, np.nan])[: 7 + seed % 2]
    index, weights = rng.integers(len(levels), size=n_rows), rng.integers(1, 9, n_rows)
    y = rng.integers(-99, 99, n_rows) if kind == "values" else rng.integers(2, size=n_rows)

    def loss(is_left):
        total = 0.0
        for side in (is_left, ~is_left):
            mean = weights[side] @ y[side] / max(weights[side].sum(), 1)
            errors = y[side] - mean
            total += weights[side] @ (-np.log1p(-abs(errors)) if kind == "entropy" else errors**2)
        return total

    is_entropy = kind == "entropy"
    channels, amounts = (y, weights) if is_entropy else (0 * y, y * weights)
    parts = weights, channels.astype(np.int32)[:, None], amounts[:, None], y[:, None] * 1.0
    criterion = impurity.ENTROPY if is_entropy else impurity.VARIANCE
    plan = ForestPlan(criterion, False, 1, 1, 1 + is_entropy, 1, 2, 1, 1, 1, np.array([True]))
    X, counts = place.put(levels[index, None]), place.put(np.ones((1, n_rows), dtype=np.int32))
    backend, zero = backend_of(X), np.zeros(1, dtype=np.int64)
    with backend.active():
        bins = find_bins(backend, X, Weights(), 256, plan.is_categorical)
        workspace = backend.forest_workspace(X, bins, plan)
        limits = map(place.put, (zero + 1, zero * 1.0, zero[None]))
        trees = TreeBatch(counts, zero, zero[None], *limits, None)
        workspace.init_root(RowStatistics(*map(place.put, parts)), trees)
        grow(workspace, 1)
        nodes = workspace.nodes()
    in_set = np.unpackbits(nodes.bitsets[0].view(np.uint8), bitorder="little").astype(bool)
    codes = np.nan_to_num(levels + 1).astype(int)[index]
    subsets = itertools.product([False, True], repeat=len(levels))
    assert loss(in_set[codes]) == pytest.approx(min(loss(np.array(s)[index]) for s in subsets))
    assert in_set[codes].sum() == nodes.n_rows[1]
    assert_array_equal(np.delete(in_set, codes), nodes.missing_left[0])


def test_many_columns_and_trees(place):
    assert_as_portable(place, n_rows=40, n_columns=300, n_trees=40, column_share=0.03, n_classes=2)


def test_draws_follow_strata_and_weights(place):
    order, ends = np.array([4, 0, 2, 1, 3]), np.cumsum([1, 3, 2**40, 2**40, 2**41])
    strata = np.array([[0, 4, 4000], [4, ends[-1], 8000]])
    counts = []
    for backend in (PORTABLE, backend_of(place.put(order))):
        with backend.active():
            sampler = BootstrapSampler(5, backend.from_host(order), backend.from_host(ends), strata)
            counts.append(backend.to_host(backend.count_draws(sampler, np.arange(3))))
    assert_array_equal(*counts, strict=True)
    assert_array_equal(counts[0][:, [0, 4]].sum(axis=1), 4000)
    assert_allclose(counts[0], [[3000, 2000, 2000, 4000, 1000]] * 3, rtol=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("max_bins", "width"), [(256, 1), (256, 3), (65_535, 1), (65_535, 20)])
@pytest.mark.parametrize("n_rows", [1, 5000])
def test_prediction_of_deep_trees_with_vector_leaves(place, dtype, max_bins, width, n_rows):
    trees = grow_case(np.asarray, 1500, 4, n_trees=5, max_bins=max_bins, missing=0.1)
    fields = ("feature", "threshold", "missing_left", "left")
    joined = {name: np.concatenate([tree[name] for tree in trees]) for name in fields}
    rng, is_leaf = np.random.default_rng(0), joined["feature"] < 0
    joined["left"][is_leaf] = rng.integers(50, size=is_leaf.sum())
    start = np.cumsum([0, *(len(tree["left"]) for tree in trees)])
    nodes = Nodes(start, np.arange(5, dtype=np.int32) % 2, **joined, value=rng.random((50, width)))
    X = table(n_rows, 4, missing=0.1, seed=1)[0].astype(dtype)
    results = []
    for backend in (PORTABLE, backend_of(place.put(X))):
        with backend.active():
            predictor, rows = backend.predictor(nodes), backend.from_host(X)
            raw = backend.from_host(np.full((width + 1, n_rows), 0.1))
            predictor.add(backend, rows, raw, 1, 5)
            leaves = predictor.leaves(backend, rows, 1, 5)
            results.append((backend.to_host(raw), backend.to_host(leaves)))
    (expected_raw, expected_leaves), (raw, leaves) = results
    assert_array_equal(raw, expected_raw)
    assert_array_equal(leaves, expected_leaves, strict=True)
    assert is_leaf[start[1:5] + leaves].all()
