"""Tables of trees that were grown on categorical columns or sparse rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.data.binning import find_bins
from gpuensemble.data.encoding import PLAIN
from gpuensemble.data.weights import Weights
from gpuensemble.model.dependence import partial_dependence
from gpuensemble.model.tree_arrays import TreeArrays
from gpuensemble.model.trees import Trees
from gpuensemble.tree.forest_grower import ForestGrower, ForestParameters
from gpuensemble.tree.sampling import ColumnSample, RowSample, RowSampler
from gpuensemble.tree.statistics import RowWeights, ValueStatistics
from tests.forest_cases import as_sparse

IS_CATEGORICAL = np.array([True, False, True, True])
GROWTHS = [
    ForestParameters(),
    ForestParameters("random"),
    ForestParameters(max_leaf_nodes=9),
    ForestParameters(ccp_alpha=0.01),
]


def rows_with_categories(n_rows=300):
    rng = np.random.default_rng(0)
    X = rng.integers([255, 10**6, 3, 40], size=(n_rows, 4)).astype(np.float64)
    y = rng.normal(size=40)[X[:, 3].astype(int)] + X[:, 1] / 10**6 + rng.normal(size=n_rows)
    X[:, 2:][rng.random((n_rows, 2)) < 0.1] = np.nan
    return X, y


def grow_table(X, y, growth, is_categorical=None, n_chosen=4, repeats=None):
    """Three trees on all rows, each a batch of its own."""
    backend, n_rows = backend_of(y), len(y)
    with backend.active():
        weights = RowWeights.of(backend, Weights(), n_rows)
        if repeats is not None:
            weights = weights._replace(integers=repeats)
        statistics = ValueStatistics(backend, y[:, None], "squared_error", weights)
        bins = find_bins(backend, X, Weights(), 65_535, is_categorical)
        columns = ColumnSample(0, X.shape[1], n_chosen)
        grower = ForestGrower(backend, X, bins, statistics, growth, columns, 1, is_categorical)
        counts = RowSampler(backend, RowSample.whole(n_rows)).counts(range(1))
        tables = [grower.grow(range(tree, tree + 1), counts) for tree in range(3)]
    return Trees.concatenate(tables), columns.of(range(3))


def leaves_of(table, X):
    backend = backend_of(X)
    with backend.active():
        return table.predictor(backend).leaves(backend, X, 0, len(table))


def assert_same_nodes(one, other):
    for name, part in one.nodes._asdict().items():
        assert_array_equal(getattr(other.nodes, name), part, err_msg=name, strict=True)


@pytest.mark.parametrize("growth", GROWTHS)
def test_rows_reach_the_leaves_that_they_were_counted_in(growth):
    X, y = rows_with_categories()
    table, _ = grow_table(X, y, growth, IS_CATEGORICAL)
    places = leaves_of(table, X) + table.nodes.start[:-1]
    counted = table.n_rows * (table.nodes.feature < 0)
    assert len(table.nodes.sets) > 3
    assert_array_equal(np.bincount(places.ravel(), minlength=len(counted)), counted)
    if growth in GROWTHS[:2]:
        assert_array_equal(table.nodes.value[table.nodes.left[places], 0], np.tile(y, (3, 1)).T)


@pytest.mark.parametrize("n_chosen", [1, 3])
def test_a_member_answers_on_its_own_columns(n_chosen):
    X, y = rows_with_categories()
    table, columns = grow_table(X, y, ForestParameters(), IS_CATEGORICAL, n_chosen)
    members = [
        leaves_of(table.slice(range(i, i + 1), own), X[:, own]) for i, own in enumerate(columns)
    ]
    assert_array_equal(np.hstack(members), leaves_of(table, X))


@pytest.mark.parametrize("growth", [*GROWTHS, ForestParameters(min_samples_split=1000)])
def test_bitsets_survive_a_pickle(growth):
    table, _ = grow_table(*rows_with_categories(), growth, IS_CATEGORICAL)
    assert_same_nodes(pickle.loads(pickle.dumps(table)), table)


def test_the_view_tells_where_categories_go():
    X, y = rows_with_categories()
    table = grow_table(X, y, ForestParameters(max_depth=4), IS_CATEGORICAL)[0].slice(
        range(1, 2), np.arange(4)
    )
    view, leaves = TreeArrays(table, 4, "squared_error"), leaves_of(table, X)[:, 0]
    assert np.flatnonzero(np.isnan(view.threshold)).tolist() == list(view.left_levels)
    categories = X[:, view.feature[0]]
    is_known = ~np.isnan(categories)
    went_left = view.paths_to(leaves).toarray()[is_known, view.children_left[0]] == 1
    assert_array_equal(view.left_levels[0][categories[is_known].astype(int)], went_left)
    assert_array_equal(view.apply(X), leaves)
    assert_allclose(partial_dependence(table, PLAIN, X, [0, 1, 2, 3]), view.predict(X).T)


def test_rare_categories_do_not_fit_noise():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(255, size=(600, 3)), rng.normal(size=600)])
    y = X[:, 3] + rng.normal(size=600)
    table, _ = grow_table(X, y, ForestParameters(max_depth=2), np.arange(4) < 3)
    assert set(table.nodes.feature) == {-1, 3}


def test_whole_weights_rank_categories_as_repeated_rows_do():
    X, y = rows_with_categories()
    repeats = np.arange(len(y)) % 7 + 1
    weighted, _ = grow_table(X, y, ForestParameters(), IS_CATEGORICAL, repeats=repeats)
    repeated, _ = grow_table(
        X.repeat(repeats, 0), y.repeat(repeats), ForestParameters(), IS_CATEGORICAL
    )
    assert_same_nodes(weighted, repeated)


def test_sparse_rows_give_the_trees_of_dense_ones():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 30)) * (rng.random((200, 30)) < 0.1), rng.normal(size=200)
    forms = X, as_sparse(X, np.asarray)
    assert_same_nodes(*(grow_table(form, y, ForestParameters(), n_chosen=20)[0] for form in forms))
