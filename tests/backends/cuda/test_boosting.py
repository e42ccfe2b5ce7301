"""Trees grown on CUDA equal the portable ones, record for record, on every path of the kernels."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import array_api_compat.numpy
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.fixed_point import MAX_SUM_BITS
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.data.binning import byte_columns, find_bins
from gpuensemble.data.weights import Weights
from gpuensemble.tree.grower import draw_sample, grow
from tests import simulator
from tests.boosting_cases import RULES, to_sparse

encode = pytest.importorskip("gpuensemble.backends.cuda.binning.encode", exc_type=ImportError)
pytestmark = pytest.mark.parametrize("place", ["cupy"], indirect=True)

ORACLE = PortableBackend(array_api_compat.numpy, "cpu")


@dataclass
class Case:
    X: np.ndarray
    target: np.ndarray
    loss: str = "SQUARED_ERROR"
    n_outputs: int = 1
    n_rounds: int = 2
    max_depth: int = 4
    weights: np.ndarray | None = None
    repeats: np.ndarray | None = None
    row_share: float = 1.0
    n_tree_columns: int | None = None
    n_level_columns: int | None = None
    n_node_columns: int | None = None
    penalties: list[float] = field(default_factory=lambda: [1.0, 0.0, 1e-3, 0.0, 0.3])
    max_leaves: int = 0
    min_rows: int = 1
    count_by_hessian: int = 0
    categorical: tuple[int, ...] = ()
    category_noise: float = 0.0
    directions: np.ndarray | None = None
    as_sparse: bool = False


FORMS = pytest.mark.parametrize("as_sparse", [False, True], ids=["dense", "sparse"])
PENALTIES = "reg_lambda", "reg_alpha", "min_hessian", "min_gain", "learning_rate"
UNPENALISED = [0.0, 0.0, 0.0, 0.0, 0.5]


def parameters_of(case):
    n_features = case.X.shape[1]
    n_columns = case.n_tree_columns or n_features
    feature_metadata = np.zeros((n_features, record.GROUPS), dtype=np.int64)
    feature_metadata[:, record.SOURCE] = np.arange(n_features)
    feature_metadata[list(case.categorical), record.IS_CATEGORICAL] = 1
    is_monotone = case.directions is not None
    if is_monotone:
        feature_metadata[:, record.DIRECTION] = case.directions
    return TreeParameters(
        **dict(zip(PENALTIES, case.penalties, strict=True)),
        category_smoothing=2.0,
        category_noise=case.category_noise,
        is_monotone=int(is_monotone),
        feature_metadata=feature_metadata,
        max_depth=case.max_depth,
        max_leaves=case.max_leaves,
        min_rows=case.min_rows,
        count_by_hessian=case.count_by_hessian,
        count_bits=len(case.X).bit_length() if case.min_rows > 1 else 0,
        row_threshold=int(case.row_share * DRAW_RANGE),
        n_tree_columns=n_columns,
        n_tree_features=n_columns,
        n_level_features=case.n_level_columns or n_columns,
        n_node_features=case.n_node_columns or case.n_level_columns or n_columns,
    )


def start(backend, case):
    """A workspace, and the raw scores of the training and validation rows."""

    def put(x):
        return None if x is None else backend.from_host(x)

    def encode(X):
        is_sparse = case.as_sparse and backend is not ORACLE
        return backend.encode(to_sparse(X, put) if is_sparse else put(X), edges)

    n_rows, n_features = case.X.shape
    is_categorical = np.isin(np.arange(n_features), case.categorical)
    edges = byte_columns(find_bins(ORACLE, case.X, Weights(), 256, is_categorical))
    raw, validation_raw = (put(np.zeros((case.n_outputs, n))) for n in (n_rows, n_rows // 2))
    inputs = map(put, (case.target[None, :], np.zeros(case.n_outputs), case.weights, case.repeats))
    extra_bits = MAX_SUM_BITS * (case.loss == "SQUARED_ERROR")
    objective = Objective(RULES[case.loss], raw, *inputs, 0.75, 1.0, 1.0, extra_bits)
    validation = encode(-case.X[: n_rows // 2]), validation_raw
    workspace = backend.boosting_workspace(
        encode(case.X), raw, objective, parameters_of(case), [validation]
    )
    return workspace, raw, validation_raw


def grow_tree(workspace, case, tree):
    sample = draw_sample(7, tree, np.arange(case.X.shape[1]), parameters_of(case))
    workspace.init_root(tree % case.n_outputs, sample)
    grow(workspace, case.max_depth)
    workspace.finish_tree()


def boost(backend, case):
    """The trees, the losses and raw scores, and the workspace."""
    with backend.active():
        workspace, *scores = start(backend, case)
        for tree in range(case.n_rounds * case.n_outputs):
            if tree % case.n_outputs == 0:
                workspace.take_gradients()
            grow_tree(workspace, case, tree)
            workspace.keep_tree(None)
        return workspace.trees(), [workspace.losses(), *map(backend.to_host, scores)], workspace


def assert_same_parts(found, expected):
    for part, expected_part in zip(found, expected, strict=True):
        assert_array_equal(part, expected_part)


def check(case):
    """Compare with the portable backend, and return the trees and the CUDA workspace."""
    trees, scores, workspace = boost(cuda.backend_on(None), case)
    expected_trees, expected_scores, _ = boost(ORACLE, case)
    for tree, expected in zip(trees, expected_trees, strict=True):
        assert_same_parts(tree, expected)
    assert_same_parts(scores, expected_scores)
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
    for node, left in enumerate(tree.nodes[:, record.LEFT]):
        if left:
            depth[left : left + 2] = depth[node] + 1
    return depth


@pytest.mark.parametrize("weighting", ["none", "weights", "repeats"])
@pytest.mark.parametrize(
    ("loss", "n_classes"),
    [("SQUARED_ERROR", 0), ("BINARY_LOG_LOSS", 2), ("MULTICLASS_LOG_LOSS", 3)],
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
@FORMS
def test_rows_across_chunks_and_blocks(place, n_rows, as_sparse):
    check(Case(*table(n_rows, 3), max_depth=min(n_rows, 4), as_sparse=as_sparse))


@pytest.mark.parametrize("n_features", [1, 8, 9, 32, 33, 131])
def test_columns_across_groups_and_feature_blocks(place, n_features):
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
        {"n_level_columns": 5},
        {"n_node_columns": 1},
        {"n_node_columns": 69},
        {"row_share": 0.8, "n_tree_columns": 40, "n_level_columns": 23, "n_node_columns": 11},
    ],
    ids=str,
)
@FORMS
def test_sampling(place, sampling, as_sparse):
    check(Case(*table(300, 70), max_depth=3, as_sparse=as_sparse, **sampling))


@pytest.mark.parametrize(
    "penalties",
    [[0.0, 0.0, 0.0, 0.0, 1.0], [5.0, 3.0, 40.0, 6.0, 0.1], [1.0, 0.0, 1.0, 1e9, 0.1]],
    ids=["none", "all", "no split"],
)
def test_penalties(place, penalties):
    check(Case(*table(900, 4), max_depth=5, penalties=penalties))


@FORMS
def test_ties_go_to_the_lowest_column_and_bin(place, as_sparse):
    X, target = table(400, 2)
    trees, _ = check(Case(np.tile(X.round(), 36), target, as_sparse=as_sparse))
    assert max(tree.nodes[:, record.FEATURE].max() for tree in trees) == 1


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("spread", "n_digits"), [(2.0**-18, 1), (2.0**-35, 2), (2.0**-60, 3)])
def test_large_statistics_carry_exactly(place, sign, spread, n_digits):
    from gpuensemble.backends.cuda.boosting.state import State

    n_rows = 400 if n_digits == 3 else 6000
    X, target = table(n_rows, 3)
    # Few bins, so that each sums many rows; and tiny targets, which make the unit small.
    target = sign * (1 + abs(target) / 8) * np.where(np.arange(n_rows) % 10 == 0, spread, 1.0)
    trees, workspace = check(Case(np.where(X > 1.5, 1.0, 0.0), target, n_rounds=1))
    assert place.get(workspace.tree.state.words).view(State.dtype)["n_digits"] == n_digits
    assert abs(trees[0].nodes[0, record.GRADIENT]) > 2**35


def test_repeats_that_sum_to_the_limit(place):
    X, target = table(64, 3)
    check(Case(X, target, repeats=np.array([2**31 - 63] + [1] * 63)))


def limit_pool(monkeypatch, n_kept, n_blocks):
    from gpuensemble.backends.cuda.boosting import dense
    from gpuensemble.backends.cuda.runtime import device

    free = (3 * n_kept + 1) * n_blocks * 8 * encode.BLOCK_CELLS
    monkeypatch.setattr(device.Gpu, "free_bytes", lambda gpu: free / dense.POOL_FRACTION)


@pytest.mark.parametrize("n_kept", [0, 1, 3])
def test_an_exhausted_pool(place, monkeypatch, n_kept):
    limit_pool(monkeypatch, n_kept, 1)
    _, workspace = check(Case(*table(1500, 4), max_depth=5))
    assert workspace.search.n_kept == n_kept


def test_a_fit_on_a_crowded_card(place, cupy, simulated):
    case = Case(*table(600, 40), max_depth=8, n_rounds=1)
    with simulated.device(memory_bytes=1 << 28):
        crowd = cupy.empty(cuda.backend_on(None).gpu.free_bytes() - (24 << 20), dtype=cupy.uint8)
        _, workspace = check(case)
        del crowd
    assert 0 < workspace.search.n_kept < 64


@pytest.fixture
def fusing(place, monkeypatch):
    """Two feature blocks suffice for fused nodes, and a few thousand rows take all routes."""
    from gpuensemble.backends.cuda.boosting import dense, fused

    monkeypatch.setattr(dense, "FILLING_NODES", 1 << 20)
    monkeypatch.setattr(dense, "RESUMMED_ROWS", 150)
    with simulator.device(shared_bytes=99 << 10) if simulator.is_running() else nullcontext():
        if cuda.backend_on(None).gpu.capacity.shared_bytes < fused.SHARED_BYTES:
            pytest.skip("too little shared memory")
        yield


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"penalties": [5.0, 3.0, 40.0, 6.0, 0.1]},
        {"row_share": 0.7, "n_tree_columns": 35, "n_level_columns": 20, "n_node_columns": 9},
        {"max_leaves": 9},
        {"repeats": np.arange(2500) % 7 + 1},
        {"weights": 2.0 ** -(np.arange(2500) % 9)},
    ],
    ids=lambda options: "-".join(options),
)
def test_fused_nodes(fusing, options):
    check(Case(*table(2500, 41), max_depth=6, n_rounds=1, **options))


@pytest.mark.parametrize("n_kept", [0, 3])
def test_fused_nodes_in_several_batches(fusing, monkeypatch, n_kept):
    limit_pool(monkeypatch, n_kept, 2)
    check(Case(*table(1500, 33), max_depth=5, n_rounds=1))


def test_fused_nodes_break_ties_by_column_and_bin(fusing):
    X, target = table(400, 2)
    trees, _ = check(Case(np.tile(X.round(), 18), target, n_rounds=1))
    assert trees[0].nodes[:, record.FEATURE].max() == 1


def test_wide_and_narrow_nodes_in_one_tree(fusing):
    from gpuensemble.backends.cuda.boosting.state import INT32_RANGE

    X, target = table(3000, 33)
    # Tiny targets make the unit small, and few bins make the cells large.
    target = (1 + abs(target)) * np.where(np.arange(3000) % 10 == 0, 2.0**-14, 1.0)
    trees, workspace = check(
        Case(X.round(), target, max_depth=6, n_rounds=1, penalties=UNPENALISED)
    )
    n_searched = np.count_nonzero(depth_of(trees[0]) < 6)
    norms = workspace.tree.norms.get()[3:n_searched]
    assert 0 < norms.min() < INT32_RANGE < norms.max()


@pytest.mark.parametrize("options", [{"categorical": (1,)}, {"directions": np.arange(34) % 3 - 1}])
def test_narrow_histograms_beside_options(place, options):
    X, target = table(800, 34)
    X[:, 1] = np.arange(800) * 7 % 30
    check(Case(X, target + X[:, 1] % 3, n_rounds=1, **options))


MONOTONE = pytest.mark.parametrize("is_monotone", [False, True], ids=["free", "monotone"])


@FORMS
@MONOTONE
@pytest.mark.parametrize("alpha", [0.0, 1e-10])
def test_scores_that_float32_cannot_tell_apart(place, as_sparse, is_monotone, alpha):
    X, target = table(1200, 9)
    # Every gain is about 1e-9 of its node's score.
    case = Case(X, 1 + 3e-5 * target, penalties=[0.0, alpha, 0.0, 0.0, 0.5], n_rounds=1)
    case.as_sparse = as_sparse
    case.directions = np.arange(9) % 3 - 1 if is_monotone else None
    trees, _ = check(case)
    assert len(trees[0].nodes) > 7


@FORMS
@MONOTONE
@pytest.mark.parametrize(
    ("scale", "penalties"),
    [
        (1e-38, [0.0, 0.0, 0.0, 0.0, 0.5]),
        (1e39, [0.0, 0.0, 0.0, 0.0, 0.5]),
        (1e-30, [0.0, 0.0, 0.0, 0.0, 0.5]),
        (1e25, [1.0, 1e25, 0.0, 0.0, 0.5]),
        (1.0, [1e13, 0.0, 0.0, 0.0, 0.5]),
        (1.0, [1e60, 0.0, 0.0, 0.0, 0.5]),
        (1.0, [1.0, 1e60, 0.0, 0.0, 0.5]),
        (1.0, [1.0, 0.0, 1e60, 0.0, 0.5]),
    ],
    ids=str,
)
def test_extreme_magnitudes(place, as_sparse, is_monotone, scale, penalties):
    X, target = table(500, 4)
    directions = np.array([1, 0, -1, 0]) if is_monotone else None
    options = {"penalties": penalties, "directions": directions, "as_sparse": as_sparse}
    check(Case(X, scale * target, n_rounds=1, **options))


@FORMS
def test_a_bushy_tree_outgrows_its_arrays(place, as_sparse):
    X = np.random.default_rng(0).random((2500, 3))
    case = Case(
        X, X.sum(axis=1), max_depth=2500, penalties=UNPENALISED, n_rounds=1, as_sparse=as_sparse
    )
    trees, workspace = check(case)
    assert len(trees[0].nodes) > workspace.blind_capacity
    assert np.bincount(depth_of(trees[0])).max() > 512


def test_a_narrow_deep_tree_needs_little_memory(place):
    X = np.arange(60.0)[:, None]
    case = Case(X, np.arange(60.0) % 2, max_depth=60, penalties=UNPENALISED)
    trees, workspace = check(case)
    assert depth_of(trees[0]).max() > 40
    assert workspace.capacity == workspace.blind_capacity


def test_the_logs_are_fetched_when_they_fill(place, monkeypatch):
    monkeypatch.setattr("gpuensemble.backends.cuda.boosting.logs.LOG_TREES", 2)
    monkeypatch.setattr("gpuensemble.backends.cuda.boosting.logs.LOG_LOSSES", 3)
    check(Case(*table(100, 2), max_depth=2, n_rounds=7))


@FORMS
@pytest.mark.parametrize("max_leaves", [2, 3, 5, 24])
def test_best_first_buffers_follow_the_leaves(place, max_leaves, as_sparse):
    X = np.random.default_rng(0).random((1500, 2))
    # On noise, deep splits often displace shallow ones.
    noise = np.random.default_rng(1).normal(size=1500)
    case = Case(
        X, noise, max_depth=1500, max_leaves=max_leaves, penalties=UNPENALISED, as_sparse=as_sparse
    )
    trees, workspace = check(case)
    assert {len(tree.nodes) for tree in trees} == {2 * max_leaves - 1}
    assert workspace.capacity < 24 * max_leaves


def test_nothing_grows_below_a_displaced_split(place):
    # Every node of the even half has a small gain, and each level of the other half a larger one.
    x = np.arange(4096.0)
    target = np.where(x < 2048, x / 4096, 1000 + 100 * (x % 2))
    X = np.c_[x >= 2048, np.where(x < 2048, x // 8, np.minimum(x - 2048, 30))]
    trees, _ = check(Case(X, target, max_depth=30, max_leaves=8, penalties=UNPENALISED, n_rounds=1))
    assert depth_of(trees[0]).max() == 7


@pytest.mark.parametrize("category_noise", [0.0, 7.0, 1e9])
@pytest.mark.parametrize("is_monotone", [False, True])
def test_bitsets_beside_ranges(place, category_noise, is_monotone):
    X, target = table(1800, 19)
    rng, categorical = np.random.default_rng(0), (0, 7, 18)
    for column, n_levels in zip(categorical, (255, 2, 70), strict=True):
        levels = rng.permutation(1800) % n_levels
        X[:, column] = np.where(np.isnan(X[:, column]) & (column > 0), np.nan, levels)
        target += rng.normal(size=n_levels)[levels]
    directions = np.isin(np.arange(19), [1, 9]) if is_monotone else None
    case = Case(
        X,
        target,
        categorical=categorical,
        category_noise=category_noise,
        directions=directions,
    )
    trees, _ = check(case)
    has_bitsets = (trees[0].nodes[:, record.HIGH] == record.BY_BITSET).any()
    assert has_bitsets == (category_noise < 1e9)


def test_categories_with_equal_keys_keep_their_order(place):
    levels = np.arange(600.0) % 200
    # Too few rows on either side forces the cut into the middle of the equal levels.
    check(Case(levels[:, None], 1.0 * (levels % 7 == 0), categorical=(0,), min_rows=200))


@FORMS
def test_row_counts_beside_large_hessians(place, as_sparse):
    weights = np.exp(6 * np.random.default_rng(0).normal(size=700))
    check(Case(*table(700, 3), weights=weights / weights.max(), min_rows=25, as_sparse=as_sparse))
    check(Case(*table(700, 3), weights=weights / weights.max(), min_rows=25, count_by_hessian=1))


@pytest.mark.parametrize("n_stored", [0, 1, 511, 512, 1024])
def test_sparse_entries_at_the_ends_of_chunks(place, n_stored):
    X = np.zeros((1100, 1))
    X[:n_stored, 0] = np.arange(n_stored) % 5 * 2 - 5
    check(Case(X, np.sin(X[:, 0]), as_sparse=True))


def test_a_million_mostly_empty_columns(place):
    X, target = table(300, 6)
    X[abs(X) < 0.8] = 0
    narrow, wide = Case(X, target, n_rounds=1), Case(np.empty((0, 10**6)), target)
    (expected,), _, _ = boost(ORACLE, narrow)
    backend, spread = cuda.backend_on(None), 199_999
    with backend.active():
        data, indices, indptr = to_sparse(X, backend.from_host)[:3]
        rows = Sparse(data, indices * spread, indptr, (300, 10**6))
        codes = backend.encode(rows, byte_columns(find_bins(backend, rows, Weights(), 256)))
        raw, *inputs = map(backend.from_host, (np.zeros((1, 300)), target[None, :], np.zeros(1)))
        objective = Objective(
            RULES[narrow.loss], raw, *inputs, None, None, 0.75, 1.0, 1.0, MAX_SUM_BITS
        )
        workspace = backend.boosting_workspace(codes, raw, objective, parameters_of(wide), [])
        workspace.take_gradients()
        grow_tree(workspace, wide, 0)
        tree = workspace.current_tree()
    tree.nodes[:, record.FEATURE] //= spread
    assert_same_parts(tree, expected)


def test_gradients_and_trees_that_are_not_used(place):
    case, backend = Case(*table(500, 3), n_rounds=1), cuda.backend_on(None)
    (expected,), ((loss,), *_), _ = boost(ORACLE, case)
    with backend.active():
        workspace, _, _ = start(backend, case)
        for _ in range(2):
            for _ in range(4):
                workspace.take_gradients()
            grow_tree(workspace, case, 0)
        workspace.keep_tree(None)
        (tree,) = workspace.trees()
        assert workspace.losses() == [loss] * 8
    assert_same_parts(tree, expected)
