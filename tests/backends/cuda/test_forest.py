"""Each route through the CUDA forest kernels gives the portable backend's trees."""

from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.protocol.forest import (
    BootstrapSampler,
    ForestPlan,
    RowStatistics,
    TreeBatch,
)
from gpuensemble.backends.rules.impurity import VARIANCE
from gpuensemble.data.binning import find_bins
from gpuensemble.data.weights import Weights
from gpuensemble.tree.grower import grow
from tests.backends.cuda.test_primitives import ORACLE
from tests.backends.test_forest import PORTABLE, assert_as_portable
from tests.forest_cases import grow_case

pytest.importorskip("cupy")
ON_CUDA = pytest.mark.parametrize("place", ["cupy"], indirect=True)

HUGE = {"n_rows": 7000, "n_trees": 2, "max_depth": 3}
LARGE = {"n_rows": 900, "n_trees": 2, "max_depth": 7}
SPARSE = {"density": 0.2, "is_sparse": True}
MONOTONIC = {"n_columns": 4, "is_monotonic": True}
ROUTES = {
    "huge, several groups": {**HUGE, "n_columns": 8},
    "huge, carries between halves": {**HUGE, "n_columns": 2, "largest_weight": 2**33},
    "huge, many classes": {**HUGE, "n_columns": 2, "n_classes": 30},
    "huge, 16 bits": {**HUGE, "n_columns": 2, "max_bins": 3000},
    "huge, further columns": {**HUGE, "n_columns": 9, "column_share": 0, "min_rows_leaf": 2000},
    "16 bits in groups": {**LARGE, "n_columns": 5, "max_bins": 400},
    "16 bits, ranked": {**LARGE, "n_columns": 2, "max_bins": 65_535, "n_classes": 9},
    "many classes": {**LARGE, "n_columns": 2, "n_classes": 120, "criterion": "ENTROPY"},
    "many outputs": {**LARGE, "n_columns": 2, "n_classes": 3, "n_outputs": 7},
    "huge, exponents": {**HUGE, "n_columns": 2, "n_outputs": 2, "least_exponent": -3},
    "preallocated, exponents": {
        **LARGE,
        **SPARSE,
        "n_trees": 1,
        "n_columns": 2,
        "least_exponent": -40,
    },
    "long rows": {"n_rows": 90, "n_columns": 70, "n_trees": 1, "max_depth": 4},
    "long rows of 16 bits": {**LARGE, "n_columns": 40, "max_bins": 400, "column_share": 0.05},
    "many columns": {"n_rows": 60, "n_columns": 5000, "n_trees": 1, "column_share": 0.001},
    "levels, huge": {**HUGE, "n_columns": 7, "n_levels": 255, "light_levels": True},
    "levels, huge, 16 bits": {**HUGE, "n_columns": 3, "n_levels": 40, "max_bins": 3000},
    "levels in groups of 16 bits": {**LARGE, "n_columns": 5, "n_levels": 99, "max_bins": 400},
    "levels, many classes": {**LARGE, "n_columns": 2, "n_levels": 255, "n_classes": 150},
    "preallocated, huge": {**HUGE, "n_trees": 1, "n_columns": 3, "n_levels": 9},
    "preallocated, unused slots": {"n_rows": 90, "n_columns": 2, "n_trees": 1, "max_depth": 7},
    "preallocated, sparse": {**LARGE, **SPARSE, "n_trees": 1, "n_columns": 3},
    "monotonic, huge": {**HUGE, "n_columns": 3, "is_monotonic": True, "least_exponent": -3},
    "monotonic, preallocated": {**LARGE, **MONOTONIC, "n_trees": 1, "n_classes": 2, "n_levels": 9},
    "monotonic, medians, sparse": {**LARGE, **MONOTONIC, **SPARSE, "uses_medians": True},
    "medians, two outputs": {**LARGE, "n_columns": 2, "n_outputs": 2, "uses_medians": True},
    "sparse": {**HUGE, **SPARSE, "n_columns": 8},
    "sparse, ranked": {**LARGE, **SPARSE, "n_columns": 3, "max_bins": 65_535, "n_classes": 9},
    "sparse, many outputs": {**LARGE, **SPARSE, "n_columns": 3, "n_classes": 9, "n_outputs": 7},
}


@ON_CUDA
@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_route(place, route, is_random):
    assert_as_portable(place, **route, is_random=is_random, missing=0.05)


def grow_tree(backend, X, y, max_depth):
    """One tree on all rows, whose nodes each try one column first."""
    (n_rows, n_columns), put = X.shape, backend.from_host
    plan = ForestPlan(VARIANCE, False, 1, 1, 1, max_depth, 2, 1, n_columns, 1)
    with backend.active():
        rows = RowStatistics(
            put(np.ones(n_rows, dtype=np.int64)),
            put(np.zeros((n_rows, 1), dtype=np.int32)),
            put(y[:, None]),
            put(y[:, None] * 1.0),
        )
        workspace = backend.forest_workspace(put(X), find_bins(ORACLE, X, Weights(), 256), plan)
        counts = put(np.ones((1, n_rows), dtype=np.int32))
        limits = put(np.ones(1, dtype=np.int64)), put(np.zeros(1))
        limits += put(np.zeros((1, n_columns), dtype=np.int64)), None
        workspace.init_root(
            rows, TreeBatch(counts, np.array([5]), np.arange(n_columns)[None], *limits)
        )
        grow(workspace, max_depth)
        nodes = workspace.nodes()
        # The root's children lie above leaves of several depths.
        inner = workspace.summarise(np.arange(1, min(3, len(nodes.left))), rows.weights, 3)
        return *nodes, *inner, *workspace.summarise(np.arange(1), None, 0)


@ON_CUDA
@pytest.mark.parametrize("n_rows", [32, 33, 2500])
@pytest.mark.parametrize("odd_rows", [[], [-1], [3, 4, 20, -1]])
def test_nearly_pure_nodes_with_one_useful_column(place, n_rows, odd_rows):
    X, y = np.zeros((n_rows, 40)), np.full(n_rows, -7)
    X[:, 17], y[odd_rows] = np.arange(n_rows), 5
    expected = grow_tree(ORACLE, X, y, 6)
    for part, reference in zip(grow_tree(cuda.backend_on(None), X, y, 6), expected, strict=True):
        assert_array_equal(part, reference, strict=True)


@ON_CUDA
@pytest.mark.parametrize("order", [None, np.array([2, 0, 3, 1])])
@pytest.mark.parametrize("ends", [None, np.array([1, 2, 3, 9])])
def test_draws_with_an_empty_stratum(place, order, ends):
    strata = np.array([[0, 2, 300], [2, 3, 0], [3, 4 if ends is None else 9, 7]])
    counts = []
    for backend in (PORTABLE, cuda.backend_on(None)):
        with backend.active():
            runs = (None if part is None else backend.from_host(part) for part in (order, ends))
            drawn = backend.count_draws(BootstrapSampler(4, *runs, strata), np.arange(6)[::2])
            counts.append(backend.to_host(drawn))
    assert_array_equal(*counts, strict=True)


@pytest.mark.parametrize("n_classes", [0, 30])
def test_little_memory_makes_smaller_batches_of_the_same_trees(cupy, simulated, n_classes):
    case = {**HUGE, "n_trees": 5, "n_columns": 4, "n_classes": n_classes}
    grown, launches = [], []
    for free_bytes in (1 << 28, 1 << 19):  # beside the rows
        with patch.object(Gpu, "free_bytes", return_value=free_bytes), simulated.measure() as cost:
            grown.append(grow_case(cupy.asarray, **case))
        launches.append(cost.launches)
    np.testing.assert_equal(*grown)
    assert [count["write_roots"] for count in launches] == [1, 3]
    assert launches[0]["sum_huge"] > 0
    assert (launches[1]["sum_huge"] > 0) == (n_classes == 0)


def test_waits_and_launches_follow_the_depth_alone(cupy, simulated):
    def effort(n_trees, max_depth):
        with simulated.measure() as cost:
            grow_case(cupy.asarray, 400, 3, n_trees=n_trees, max_depth=max_depth)
        return np.array([cost.waits, cost.launches.total()])

    for n_trees in (2, 20):
        waits, launches = effort(n_trees, 6) - effort(n_trees, 5)
        assert waits == 2
        assert launches <= 7
