"""Binning, pointwise rules and prediction on CUDA equal the portable ones."""

import array_api_compat.numpy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.matrices import Edges, Sparse
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules import elementary
from gpuensemble.backends.rules.splits import BITSET_WORDS, LAST_BIN, LEAF
from tests.boosting_cases import to_sparse

pytest.importorskip("cupy")
pytestmark = pytest.mark.parametrize("place", ["cupy"], indirect=True)

ORACLE = PortableBackend(array_api_compat.numpy, "cpu")
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])
VIEWS = {
    "rows": lambda X: X,
    "reversed": lambda X: X[::-1, ::-1],
    "stepped": lambda X: X[::2, ::3],
    "columns": lambda X: X.T,
}


@pytest.fixture
def backend(place):
    backend = cuda.backend_on(None)
    with backend.active():
        yield backend


def awkward_columns(n_rows, dtype):
    rng = np.random.default_rng(n_rows)
    info = np.finfo(dtype)
    extremes = [-np.inf, info.min, -info.smallest_subnormal, -0.0, 0.0, info.max, np.inf, np.nan]
    smooth = rng.normal(size=n_rows)
    columns = [
        smooth,
        np.where(rng.random(n_rows) < 0.3, np.nan, smooth),
        np.full(n_rows, np.nan),
        np.full(n_rows, -2.5),
        rng.choice(extremes, n_rows),
        smooth * float(info.smallest_normal) / 64,
        np.where(rng.random(n_rows) < 0.9, 0.0, smooth),
        np.where(np.arange(n_rows) < 200, smooth + 10, 0.0),
        rng.zipf(1.3, n_rows),
        -rng.zipf(1.1, n_rows),
        rng.geometric(0.02, n_rows),
        *(rng.permutation(n_rows) % n_values for n_values in (2, 3, 16, 17, 254, 255, 256, 300)),
    ]
    return np.stack(columns, axis=1).astype(dtype)


def assert_same_cuts(found, expected):
    for part, expected_part in zip(found, expected, strict=True):
        assert_array_equal(part, expected_part, strict=True)


@DTYPES
@pytest.mark.parametrize("n_rows", [1, 7, 256, 3001])
@pytest.mark.parametrize("n_bins", [2, 16, 255, 1000])
@pytest.mark.parametrize("weighted", [False, True])
def test_cuts(backend, dtype, n_rows, n_bins, weighted):
    X = awkward_columns(n_rows, dtype)
    weights = 1 << np.random.default_rng(1).integers(0, 33, n_rows) if weighted else None
    on_device = backend.from_host(weights) if weighted else None
    expected = ORACLE.find_cuts(X, weights, n_bins)
    for matrix in (backend.from_host(X), to_sparse(X, backend.from_host)):
        assert_same_cuts(backend.find_cuts(matrix, on_device, n_bins), expected)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_sparse_matrix_with_nothing_to_cut(backend, value):
    n_stored = 0 if value == 0 else 2
    parts = np.full(n_stored, value), np.zeros(n_stored, np.int32), np.arange(3) * n_stored // 2
    found = backend.find_cuts(Sparse(*map(backend.from_host, parts), (2, 1)), None, 9)
    assert_same_cuts(found, ORACLE.find_cuts(np.full((2, 1), value), None, 9))


def test_sparse_weights_that_wrap_around_across_columns(backend):
    few = awkward_columns(40, np.float64)
    weights = np.full(40, 2**46 // 41)
    X = to_sparse(few, backend.from_host)
    X = X._replace(indices=X.indices + 300_000, shape=(40, 300_000 + few.shape[1]))
    found = backend.find_cuts(X, backend.from_host(weights), 5)
    assert_same_cuts(found._replace(start=found.start[300_000:]), ORACLE.find_cuts(few, weights, 5))


@DTYPES
@pytest.mark.parametrize("batch_cells", [1, 2000])
@pytest.mark.parametrize(("module", "n_bins"), [("cuts", 32), ("ragged_cuts", 280)])
def test_cuts_in_several_batches(backend, monkeypatch, dtype, batch_cells, module, n_bins):
    monkeypatch.setattr(f"gpuensemble.backends.cuda.binning.{module}.BATCH_CELLS", batch_cells)
    X, weights = awkward_columns(500, dtype), np.arange(1, 501)
    found = backend.find_cuts(backend.from_host(X), backend.from_host(weights), n_bins)
    assert_same_cuts(found, ORACLE.find_cuts(X, weights, n_bins))


@pytest.mark.parametrize("n_bins", [3, 5, 8])
def test_cuts_where_weights_often_equal_the_cap(backend, n_bins):
    X = np.random.default_rng(0).geometric(0.15, size=(26, 150)).astype(np.float32)
    for matrix in (backend.from_host(X), to_sparse(X, backend.from_host)):
        assert_same_cuts(backend.find_cuts(matrix, None, n_bins), ORACLE.find_cuts(X, None, n_bins))


def edges_around_values(X):
    """Edges on the columns' own values, and so close beside them that only float64 can tell."""
    values = np.nan_to_num(X[:84].astype(np.float64), posinf=1e300, neginf=-1e300)
    with np.errstate(over="ignore", under="ignore"):
        near = np.concatenate([values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])
    edges = np.full((X.shape[1], LAST_BIN), np.inf)
    edges[:, : len(near)] = np.sort(near, axis=0).T
    return edges


def ragged_edges(X):
    """Columns of 0 to 252 edges; features have none, one or two of them."""
    features = np.repeat(np.arange(X.shape[1]), (np.arange(X.shape[1]) + 1) % 3)
    table = edges_around_values(X)[features]
    used = (table < np.inf) & (np.arange(LAST_BIN) < np.arange(len(table))[:, None] * 51 % 300)
    return Edges(table[used], np.cumulative_sum(used.sum(axis=1), include_initial=True), features)


@DTYPES
def test_binning_a_sparse_matrix(backend, dtype):
    X = awkward_columns(400, dtype)
    edges = ragged_edges(X)
    codes = backend.encode(to_sparse(X, backend.from_host), edges)
    start, rows, columns, bins, zero_bins = map(backend.to_host, codes[:5])
    dense = np.tile(zero_bins, (400, 1))
    dense[rows, columns] = bins
    assert_array_equal(dense, ORACLE.encode(X, edges))
    assert_array_equal(np.diff(start), (dense != zero_bins).sum(axis=1))


@DTYPES
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_binning_with_any_strides(backend, dtype, view):
    whole = awkward_columns(400, dtype)
    X, on_device = view(whole), view(backend.from_host(whole))
    assert_same_cuts(backend.find_cuts(on_device, None, 8), ORACLE.find_cuts(X, None, 8))
    edges = ragged_edges(X)
    bins = backend.to_host(backend.encode(on_device, edges).bins)
    assert_array_equal(bins.T, ORACLE.encode(X, edges))


@pytest.mark.parametrize("name", ["exp", "log", "sigmoid", "softplus"])
def test_rules_give_the_same_bits(backend, name):
    rule, rng = getattr(elementary, name), np.random.default_rng(0)
    x = rng.normal(size=6000) * 10.0 ** rng.integers(-20, 4, 6000)
    if name == "log":
        x = 10.0 ** rng.uniform(-299, 299, 6000)
    assert_array_equal(backend.to_host(backend.map(rule, backend.from_host(x)[::2])), rule(x[::2]))


def test_softmax(backend):
    raw = np.random.default_rng(0).normal(size=(7, 2000)) * np.geomspace(1e-3, 1e3, 2000)
    with np.errstate(under="ignore"):
        expected = ORACLE.softmax(raw)
    assert_array_equal(backend.to_host(backend.softmax(backend.from_host(raw))), expected)


def random_trees(X, n_trees, n_outputs, width=1):
    rng = np.random.default_rng(0)
    edges = edges_around_values(X)
    trees = []
    for n_nodes in [1, *(2 * rng.integers(1, 60, n_trees - 1) + 1)]:
        left = np.zeros(n_nodes, dtype=np.int32)
        n_made = 1
        for node in range(n_nodes):
            if n_made < n_nodes and (node == n_made - 1 or rng.random() < 0.7):
                left[node], n_made = n_made, n_made + 2
        trees.append(left)
    left = np.concatenate(trees)
    feature = rng.integers(1, X.shape[1], len(left), dtype=np.int32)
    return Nodes(
        start=np.cumulative_sum([len(tree) for tree in trees], include_initial=True),
        output=np.arange(n_trees, dtype=np.int32) // 2 % n_outputs,
        feature=np.where(left > 0, feature, np.int32(LEAF)),
        threshold=edges[feature, rng.integers(0, LAST_BIN, len(left))],
        missing_left=rng.random(len(left)) < 0.5,
        left=np.where(left > 0, left, rng.integers(40, size=len(left), dtype=np.int32)),
        value=rng.normal(size=(40, width)),
    )


# The transposed matrix has too many columns for shared memory.
@DTYPES
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(("n_outputs", "width"), [(1, 1), (3, 1), (2, 5)])
def test_prediction(backend, monkeypatch, dtype, view, n_outputs, width):
    monkeypatch.setattr("gpuensemble.backends.cuda.predict.predictor.BATCH_LEAVES", 3000)
    whole = awkward_columns(700, dtype)[:, :15]
    X, on_device = view(whole), view(backend.from_host(whole))
    nodes = random_trees(X, 13, n_outputs, width)
    predictor, oracle = backend.predictor(nodes), ORACLE.predictor(nodes)
    leaves = backend.to_host(predictor.leaves(backend, on_device, 2, 13))
    assert_array_equal(leaves, oracle.leaves(ORACLE, X, 2, 13), strict=True)
    expected = np.random.default_rng(0).normal(size=(n_outputs + width - 1, len(X)))
    raw = backend.from_host(expected)
    for first, stop in [(0, 1), (1, 1), (1, 10), (10, 13)]:
        predictor.add(backend, on_device, raw, first, stop)
        oracle.add(ORACLE, X, expected, first, stop)
        assert_array_equal(backend.to_host(raw), expected)


@DTYPES
@pytest.mark.parametrize("n_columns", [6, 200], ids=["staged", "in place"])
@pytest.mark.parametrize("as_sparse", [False, True])
def test_prediction_by_sets(backend, dtype, n_columns, as_sparse):
    rng = np.random.default_rng(0)
    X = rng.integers(-3, 260, (300, n_columns)) * rng.choice([0, 1, 1, np.nan], (300, n_columns))
    X = X.astype(dtype)
    nodes, is_categorical = random_trees(X, 13, 1), np.arange(n_columns) % 2 == 1
    rows = rng.integers(9, size=len(nodes.feature))
    nodes = nodes._replace(
        threshold=np.where(is_categorical[nodes.feature], rows, nodes.threshold),
        is_categorical=is_categorical,
        sets=rng.integers(-(2**63), 2**63, (9, BITSET_WORDS)),
    )
    on_device = to_sparse(X, backend.from_host) if as_sparse else backend.from_host(X)
    for kind in (nodes, nodes._replace(is_categorical=is_categorical[:0], sets=nodes.sets[:0])):
        leaves = backend.predictor(kind).leaves(backend, on_device, 0, 13)
        assert_array_equal(backend.to_host(leaves), ORACLE.predictor(kind).leaves(ORACLE, X, 0, 13))


def test_sums_of_more_groups_than_shared_memory_holds(backend):
    rng = np.random.default_rng(0)
    groups, amounts = rng.integers(-1, 1500, 9000, np.int32), rng.integers(-(2**50), 2**50, 9000)
    found = backend.group_sums(backend.from_host(groups), backend.from_host(amounts), 1500)
    assert_array_equal(found, ORACLE.group_sums(groups, amounts, 1500))


def test_a_model_without_splits_predicts(backend):
    X = awkward_columns(5, np.float32)
    nodes = random_trees(X, 1, 1)
    raw = backend.from_host(np.zeros((1, 5)))
    backend.predictor(nodes).add(backend, backend.from_host(X), raw, 0, 1)
    assert_array_equal(backend.to_host(raw), np.full((1, 5), nodes.value[nodes.left[0]]))
