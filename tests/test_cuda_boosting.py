"""Trees grown on CUDA equal the portable ones, record for record, on every path of the kernels."""

from dataclasses import dataclass, field

import array_api_compat.numpy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda
from gpuensemble.backends.portable import PortableBackend
from gpuensemble.backends.protocol import Limits, Objective
from gpuensemble.backends.rules import losses, splits
from gpuensemble.backends.rules.fixed_point import MAX_SUM_BITS
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.data.weights import Weights
from gpuensemble.tree.binning import find_bins
from gpuensemble.tree.grower import draw_sample, grow

pytest.importorskip("cupy")
pytestmark = pytest.mark.parametrize("place", ["emulated", "cupy"], indirect=True)

ORACLE = PortableBackend(array_api_compat.numpy, "cpu")


@dataclass
class Case:
    X: np.ndarray
    target: np.ndarray
    loss: losses.Loss = losses.SQUARED_ERROR
    n_outputs: int = 1
    n_rounds: int = 2
    max_depth: int = 4
    weights: np.ndarray | None = None
    repeats: np.ndarray | None = None
    row_share: float = 1.0
    n_tree_columns: int | None = None
    n_node_columns: int | None = None
    penalties: list[float] = field(default_factory=lambda: [1.0, 0.0, 1e-3, 0.0, 0.3])


def boost(backend, case):
    """The trees, the raw scores of the training and validation rows, and the workspace."""

    def put(x):
        return None if x is None else backend.from_host(x)

    n_rows, n_features = case.X.shape
    n_columns = case.n_tree_columns or n_features
    limits = Limits(
        np.array(case.penalties),
        case.max_depth,
        int(case.row_share * DRAW_RANGE),
        n_columns,
        case.n_node_columns or n_columns,
    )
    edges = find_bins(ORACLE, case.X, Weights(), 256).edges
    with backend.active():
        inputs = put(case.target), put(case.weights), put(case.repeats)
        objective = Objective(case.loss, *inputs, 0.75, MAX_SUM_BITS * case.loss.scale_free)
        raw, validation_raw = (put(np.zeros((case.n_outputs, n))) for n in (n_rows, n_rows // 2))
        validation = backend.encode(put(-case.X[: n_rows // 2]), edges), validation_raw
        codes = backend.encode(put(case.X), edges)
        workspace = backend.boosting_workspace(codes, raw, objective, limits, validation)
        for tree in range(case.n_rounds * case.n_outputs):
            if tree % case.n_outputs == 0:
                workspace.take_gradients()
            workspace.plant(tree % case.n_outputs, draw_sample(7, tree, n_features, n_columns))
            grow(workspace, case.max_depth)
            workspace.keep_tree()
        return workspace.trees(), backend.to_host(raw), backend.to_host(validation_raw), workspace


def check(case):
    """Compare with the portable backend, and return the trees and the CUDA workspace."""
    trees, raw, validation_raw, workspace = boost(cuda.backend(None), case)
    expected_trees, expected_raw, expected_validation_raw, _ = boost(ORACLE, case)
    for tree, expected in zip(trees, expected_trees, strict=True):
        assert_array_equal(tree.terms, expected.terms)
        assert_array_equal(tree.nodes, expected.nodes)
    assert_array_equal(raw, expected_raw)
    assert_array_equal(validation_raw, expected_validation_raw)
    return trees, workspace


def table(n_rows, n_features):
    rng = np.random.default_rng(n_rows)
    X = rng.normal(size=(n_rows, n_features))
    target = np.sin(3 * X[:, 0]) + X[:, -1] * X[:, n_features // 2] + rng.normal(size=n_rows)
    X[:, 1::3] = X[:, 1::3].round()
    missing = rng.random(X.shape) < 0.2
    missing[:, 1::2] = False
    return np.where(missing, np.nan, X), target + missing[:, 0]


def depth_of(tree):
    depth = np.zeros(len(tree.nodes), dtype=int)
    for node, left in enumerate(tree.nodes[:, splits.LEFT]):
        if left:
            depth[left : left + 2] = depth[node] + 1
    return depth


@pytest.mark.parametrize("weighting", ["none", "weights", "repeats"])
@pytest.mark.parametrize(
    ("loss", "n_classes"),
    [(losses.SQUARED_ERROR, 0), (losses.BINARY_LOG_LOSS, 2), (losses.MULTICLASS_LOG_LOSS, 3)],
    ids=["squared", "binary", "multiclass"],
)
def test_losses_and_weights(place, loss, n_classes, weighting):
    X, target = table(2000, 5)
    if n_classes:
        target = np.digitize(target, [0.0, 1.0][: n_classes - 1]).astype(np.float32)
    rng = np.random.default_rng(0)
    choices = {"weights": rng.random(2000) + 1e-3, "repeats": rng.integers(1, 9, 2000)}
    given = {name: values for name, values in choices.items() if name == weighting}
    check(Case(X, target, loss, n_outputs=3 if n_classes == 3 else 1, **given))


@pytest.mark.parametrize("n_rows", [2, 33, 511, 512, 513, 769, 30000])
def test_rows_across_chunks_and_blocks(place, n_rows):
    check(Case(*table(n_rows, 3), max_depth=min(n_rows, 4)))


@pytest.mark.parametrize("n_features", [1, 8, 9, 32, 33, 131])
def test_columns_across_groups_and_tiles(place, n_features):
    check(Case(*table(600, n_features), max_depth=3))


@pytest.mark.parametrize("max_depth", [1, 2, 3])
def test_shallow_trees(place, max_depth):
    check(Case(*table(600, 4), max_depth=max_depth))


@pytest.mark.parametrize(
    "sampling",
    [
        {"row_share": 0.5},
        {"row_share": 1e-9},
        {"n_tree_columns": 37},
        {"n_node_columns": 1},
        {"n_node_columns": 69},
        {"row_share": 0.8, "n_tree_columns": 40, "n_node_columns": 11},
    ],
    ids=str,
)
def test_sampling(place, sampling):
    check(Case(*table(1200, 70), max_depth=3, **sampling))


@pytest.mark.parametrize(
    "penalties",
    [[0.0, 0.0, 0.0, 0.0, 1.0], [5.0, 3.0, 40.0, 6.0, 0.1], [1.0, 0.0, 1.0, 1e9, 0.1]],
    ids=["none", "all", "no split"],
)
def test_penalties(place, penalties):
    check(Case(*table(900, 4), max_depth=5, penalties=penalties))


def test_ties_go_to_the_lowest_column_and_bin(place):
    X, target = table(400, 2)
    trees, _ = check(Case(np.tile(X.round(), 36), target))
    assert max(tree.nodes[:, splits.FEATURE].max() for tree in trees) == 1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("spread", "n_digits"), [(2.0**-18, 1), (2.0**-35, 2), (2.0**-60, 3)])
def test_large_statistics_carry_exactly(place, sign, spread, n_digits):
    from gpuensemble.backends.cuda.frontier import N_DIGITS

    n_rows = 400 if n_digits == 3 else 6000
    X, target = table(n_rows, 3)
    # Few bins, so that each sums many rows; and tiny targets, which make the unit small.
    target = sign * (1 + abs(target) / 8) * np.where(np.arange(n_rows) % 10 == 0, spread, 1.0)
    trees, workspace = check(Case(np.where(X > 1.5, 1.0, 0.0), target, n_rounds=1))
    assert place.get(workspace.tree.state)[N_DIGITS] == n_digits
    assert abs(trees[0].nodes[0, splits.GRADIENT]) > 2**35


def test_repeats_that_sum_to_the_limit(place):
    X, target = table(64, 3)
    check(Case(X, target, repeats=np.array([2**31 - 63] + [1] * 63)))


@pytest.mark.parametrize("n_kept", [0, 1, 3])
def test_an_exhausted_pool(place, monkeypatch, n_kept):
    from gpuensemble.backends.cuda.frontier import TILE_CELLS

    room = (3 * n_kept + 1) * 8 * TILE_CELLS
    share = room / cuda.backend(None).gpu.capacity.memory_bytes
    monkeypatch.setattr("gpuensemble.backends.cuda.levels.POOL_SHARE", share)
    _, workspace = check(Case(*table(1500, 4), max_depth=5))
    assert workspace.pool.n_kept == n_kept


def test_a_bushy_tree_outgrows_its_arrays(place):
    X = np.random.default_rng(0).random((2500, 3))
    case = Case(X, X.sum(axis=1), max_depth=2500, penalties=[0.0, 0.0, 0.0, 0.0, 0.5], n_rounds=1)
    trees, workspace = check(case)
    assert len(trees[0].nodes) > workspace.blind_capacity
    assert np.bincount(depth_of(trees[0])).max() > 512


def test_a_narrow_deep_tree_needs_little_room(place):
    X = np.arange(60.0)[:, None]
    case = Case(X, np.arange(60.0) % 2, max_depth=60, penalties=[0.0, 0.0, 0.0, 0.0, 0.5])
    trees, workspace = check(case)
    assert depth_of(trees[0]).max() > 40
    assert workspace.capacity == workspace.blind_capacity


def test_the_log_is_fetched_when_it_fills(place, monkeypatch):
    monkeypatch.setattr("gpuensemble.backends.cuda.finish.LOG_TREES", 2)
    check(Case(*table(100, 2), max_depth=2, n_rounds=7))
