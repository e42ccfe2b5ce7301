"""Trees under `colsample_bytree`, `colsample_bylevel` and `colsample_bynode`, by brute force."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from gpuensemble.backends.rules.record import NEXT_LEVEL
from gpuensemble.backends.rules.sampling import child_key, draw
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.tree import grower
from tests.support import booster, exact_stump

ROOT_KEY, COLUMN_KEY = 12, 34
DEPTH = 4


def lowest_draws(key, features, fraction):
    return sorted(features, key=lambda f: draw(key, f))[: max(int(fraction * len(features)), 1)]


def fitted_means(X, y, features, by_level, by_node, key, level_key, depth=0):
    """Each row's leaf value in the best tree, from a search of every threshold."""
    allowed = lowest_draws(key, lowest_draws(level_key, features, by_level), by_node)
    sides = [X[:, f] <= value for f in allowed for value in np.unique(X[:, f])[:-1]]
    means = np.full(len(y), y.mean())
    if sides and depth < DEPTH:
        left = min(sides, key=lambda s: y[s].var() * s.sum() + y[~s].var() * (~s).sum())
        for side, rows in enumerate([left, ~left]):
            keys = child_key(key, side), child_key(level_key, NEXT_LEVEL), depth + 1
            means[rows] = fitted_means(X[rows], y[rows], features, by_level, by_node, *keys)
    return means


@pytest.mark.parametrize("form", ["dense", "sparse", "best-first", "streamed"])
@pytest.mark.parametrize("fractions", [(1, 0.25, 1), (0.75, 0.5, 0.5), (1, 1, 0.5), (1, 0.01, 1)])
def test_a_node_searches_its_draw_of_its_levels_draw(place, monkeypatch, form, fractions):
    if form != "dense" and place.name != "numpy":
        pytest.skip("these forms start from the host")
    monkeypatch.setattr(grower, "_keys", lambda seed, batch: [[0, ROOT_KEY, COLUMN_KEY]])
    rng = np.random.default_rng(0)
    X = rng.integers(6, size=(400, 16)).astype(float)
    y = np.sin(X).sum(axis=1) + rng.normal(size=400)
    by_tree, by_level, by_node = fractions
    model = exact_stump(
        max_depth=DEPTH,
        max_leaf_nodes=2**DEPTH if form == "best-first" else None,
        colsample_bytree=by_tree,
        colsample_bylevel=by_level,
        colsample_bynode=by_node,
    )
    if form == "streamed":
        model.fit_batches(lambda: [(X[:150], y[:150]), (X[150:], y[150:])])
    else:
        model.fit(sparse.csr_array(X) if form == "sparse" else place.put(X), y)
    features = lowest_draws(COLUMN_KEY, range(16), by_tree)
    keys = ROOT_KEY, child_key(ROOT_KEY, NEXT_LEVEL)
    expected = fitted_means(X, y, features, by_level, by_node, *keys)
    assert_allclose(model.predict(X), expected, atol=1e-4)


@pytest.mark.parametrize("max_bins", [256, 1000, "staggered"])
def test_levels_draw_anew_and_evenly(max_bins):
    X = np.random.default_rng(0).normal(size=(1200, 5))
    sampling = {"colsample_bylevel": 0.2, "max_bins": max_bins, "learning_rate": 1e-3}
    model = booster(n_estimators=300, max_depth=2, **sampling).fit(X, X.sum(axis=1))
    nodes = model._trees.nodes
    root, left, right = (nodes.feature[nodes.start[:-1] + node] for node in range(3))
    assert (left == right)[(left != LEAF) & (right != LEAF)].all()
    assert_allclose(np.bincount(root) / 300, 0.2, atol=0.08)
    assert np.mean(root == left) == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize("value", [0, 1.5, None, "auto"])
def test_only_a_fraction_is_accepted(value):
    with pytest.raises(ValueError, match="colsample_bylevel"):
        booster(colsample_bylevel=value).fit(np.eye(4), np.arange(4))
