"""Binning, pointwise rules and prediction on CUDA equal the portable ones."""

import array_api_compat.numpy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda
from gpuensemble.backends.portable import PortableBackend
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.rules import elementary
from gpuensemble.backends.rules.splits import LAST_BIN, LEAF

pytest.importorskip("cupy")
pytestmark = pytest.mark.parametrize("place", ["emulated", "cupy"], indirect=True)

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
    backend = cuda.backend(None)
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
    assert_array_equal(found.n_cuts, expected.n_cuts)
    used = np.arange(expected.below.shape[1]) < expected.n_cuts[:, None]
    assert_array_equal(found.below[used], expected.below[used])
    assert_array_equal(found.above[used], expected.above[used])


@DTYPES
@pytest.mark.parametrize("n_rows", [1, 7, 256, 3001])
@pytest.mark.parametrize("n_bins", [2, 16, 255, 1000])
@pytest.mark.parametrize("weighted", [False, True])
def test_cuts(backend, dtype, n_rows, n_bins, weighted):
    X = awkward_columns(n_rows, dtype)
    weights = 1 << np.random.default_rng(1).integers(0, 33, n_rows) if weighted else None
    on_device = backend.from_host(weights) if weighted else None
    found = backend.find_cuts(backend.from_host(X), on_device, n_bins)
    assert_same_cuts(found, ORACLE.find_cuts(X, weights, n_bins))


@DTYPES
@pytest.mark.parametrize("batch_cells", [1, 2000])
def test_cuts_in_several_batches(backend, monkeypatch, dtype, batch_cells):
    monkeypatch.setattr("gpuensemble.backends.cuda.cuts.BATCH_CELLS", batch_cells)
    X, weights = awkward_columns(500, dtype), np.arange(1, 501)
    found = backend.find_cuts(backend.from_host(X), backend.from_host(weights), 32)
    assert_same_cuts(found, ORACLE.find_cuts(X, weights, 32))


@pytest.mark.parametrize("n_bins", [3, 5, 8])
def test_cuts_where_weights_often_equal_the_cap(backend, n_bins):
    X = np.random.default_rng(0).geometric(0.15, size=(26, 150)).astype(np.float32)
    found = backend.find_cuts(backend.from_host(X), None, n_bins)
    assert_same_cuts(found, ORACLE.find_cuts(X, None, n_bins))


def edges_around_values(X):
    """Edges on the columns' own values, and so close beside them that only float64 can tell."""
    values = np.nan_to_num(X[:84].astype(np.float64), posinf=1e300, neginf=-1e300)
    with np.errstate(over="ignore", under="ignore"):
        near = np.concatenate([values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])
    edges = np.full((X.shape[1], LAST_BIN), np.inf)
    edges[:, : len(near)] = np.sort(near, axis=0).T
    return edges


@DTYPES
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_binning_with_any_strides(backend, dtype, view):
    whole = awkward_columns(400, dtype)
    X, on_device = view(whole), view(backend.from_host(whole))
    assert_same_cuts(backend.find_cuts(on_device, None, 8), ORACLE.find_cuts(X, None, 8))
    edges = edges_around_values(X)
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
    monkeypatch.setattr("gpuensemble.backends.cuda.predict.BATCH_LEAVES", 3000)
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


def test_a_model_without_splits_predicts(backend):
    X = awkward_columns(5, np.float32)
    nodes = random_trees(X, 1, 1)
    raw = backend.from_host(np.zeros((1, 5)))
    backend.predictor(nodes).add(backend, backend.from_host(X), raw, 0, 1)
    assert_array_equal(backend.to_host(raw), np.full((1, 5), nodes.value[nodes.left[0]]))
