"""Random problems for the forest primitives, and everything a backend makes of them."""

import numpy as np
from hypothesis import strategies as st

from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.forest import (
    BootstrapSampler,
    ForestPlan,
    RowStatistics,
    TreeBatch,
)
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.rules import impurity
from gpuensemble.data.binning import find_bins
from gpuensemble.data.weights import Weights
from gpuensemble.tree.grower import grow
from tests.support import table

CASES = st.fixed_dictionaries(
    {
        "n_rows": st.sampled_from([1, 2, 30, 150, 700]),
        "n_columns": st.sampled_from([1, 3, 11]),
        "seed": st.integers(0, 1000),
    },
    optional={
        "n_classes": st.sampled_from([2, 5, 40]),
        "n_outputs": st.just(2),
        "criterion": st.sampled_from(["ENTROPY", "POISSON"]),
        "is_random": st.just(True),
        "missing": st.sampled_from([0.1, 0.8]),
        "max_bins": st.sampled_from([2, 9, 300, 65_535]),
        "max_depth": st.integers(1, 5),
        "min_rows_split": st.integers(3, 20),
        "min_rows_leaf": st.integers(2, 9),
        "column_share": st.floats(0, 1),
        "largest_weight": st.sampled_from([3, 2**30]),
        "strictness": st.floats(0, 5),
        "n_draws": st.integers(0, 40),
        "least_exponent": st.sampled_from([-3, -700]),
    },
)
LEVELS = st.fixed_dictionaries(
    {"n_levels": st.sampled_from([1, 2, 7, 70, 255])}, optional={"light_levels": st.just(True)}
)
OPTIONS = st.sampled_from(
    [{"is_monotonic": True}, {"uses_medians": True}, {"is_monotonic": True, "uses_medians": True}]
)
DENSITIES = st.sampled_from([0.0, 0.02, 0.3, 1.0])


def as_sparse(X, put):
    """X without most of its zeros."""
    is_stored = (X != 0) | (np.arange(X.size).reshape(X.shape) % 53 == 7)
    indptr = np.cumulative_sum(is_stored.sum(axis=1), include_initial=True)
    indices = np.nonzero(is_stored)[1].astype(np.int32)
    return Sparse(put(X[is_stored]), put(indices), put(indptr), X.shape)


def grow_case(
    put,
    n_rows,
    n_columns,
    seed=0,
    n_trees=3,
    n_classes=0,
    n_outputs=1,
    criterion="VARIANCE",
    is_random=False,
    missing=0.0,
    max_bins=256,
    max_depth=None,
    min_rows_split=2,
    min_rows_leaf=1,
    column_share=1.0,
    largest_weight=1,
    strictness=0.0,
    n_draws=None,
    least_exponent=0,
    n_levels=0,
    light_levels=False,
    density=None,
    is_sparse=False,
    is_monotonic=False,
    uses_medians=False,
    n_jobs=None,
    as_pages=None,
):
    """For each tree, a dict of its counts, its nodes, and summaries of its leaves and its root.

    With `n_levels`, every other column is categorical. With `density`, the first column stays full
    and the others are mostly 0. `as_pages(X, "forest")` turns the host's rows into `Pages`.
    """
    rng = np.random.default_rng(seed)
    if uses_medians:
        n_classes, least_exponent, criterion = 0, 0, "VARIANCE"
    if is_monotonic:
        n_classes, n_outputs = min(n_classes, 2), 1
    X, y = table(n_rows, n_columns, n_classes, missing, seed)
    X[rng.random(X.shape) < 0.01] = np.inf
    is_categorical = (np.arange(n_columns) % 2 == 0) & (n_levels > 0)
    if n_levels:
        values = X[:, is_categorical]
        levels = rng.permutation(n_levels)[values.argsort(0).argsort(0) * n_levels // n_rows]
        X[:, is_categorical] = np.where(np.isnan(values), np.nan, levels)
    if density is not None:
        X[(rng.random(X.shape) >= density) & ((np.arange(n_columns) > 0) | (density == 0))] = 0.0
    target = np.stack([y if o == 0 else rng.permutation(y) for o in range(n_outputs)], axis=1)
    weights = rng.integers(1, largest_weight + 1, n_rows)
    width = n_classes or 1
    if n_classes:
        channels, amounts = target + width * np.arange(n_outputs), np.ones_like(target)
    else:
        amounts = np.round(target * 100).astype(np.int64)
        amounts = np.maximum(amounts, 0) if criterion in ("ENTROPY", "POISSON") else amounts
        channels, target = np.tile(np.arange(n_outputs), (n_rows, 1)), amounts
    parts = weights, channels.astype(np.int32), amounts * weights[:, None], target * 1.0
    rows = RowStatistics(*map(put, parts))
    if least_exponent and not n_classes:
        rows = rows._replace(exponents=put(rng.integers(least_exponent, 1, n_rows)))
    plan = ForestPlan(
        criterion=getattr(impurity, criterion),
        is_random=is_random,
        n_trees=n_trees,
        n_outputs=n_outputs,
        n_channels=width * n_outputs,
        max_depth=min(max_depth or n_rows, n_rows),
        min_rows_split=min_rows_split,
        min_rows_leaf=min_rows_leaf,
        n_tree_columns=n_columns,
        n_node_columns=max(int(column_share * n_columns), 1),
        is_categorical=is_categorical,
        uses_medians=uses_medians,
    )
    if is_monotonic:
        directions = np.resize([1, -1, 0, 1], n_columns) * ~is_categorical
        plan = plan._replace(monotonic_cst=directions)
    keys, columns = (
        rng.integers(2**32, size=n_trees),
        rng.integers(n_columns, size=(n_trees, n_columns)),
    )
    sampler = BootstrapSampler(
        n_rows, None, None, np.array([[0, n_rows, n_rows if n_draws is None else n_draws]])
    )
    limit = np.full(n_trees, strictness * largest_weight)
    light = rng.integers(8, size=(n_trees, n_columns)) * largest_weight * light_levels
    backend, results = backend_of(put(X), n_jobs), []
    with backend.active():
        bins = find_bins(backend, put(X), Weights(), max_bins, is_categorical)
        matrix = as_sparse(X, put) if is_sparse else put(X)
        workspace = backend.forest_workspace(
            as_pages(X, "forest") if as_pages else matrix, bins, plan
        )
        for first in range(0, n_trees, workspace.batch_size):
            batch = slice(first, first + workspace.batch_size)
            counts = backend.count_draws(sampler, keys[batch])
            least = limit[batch].astype(np.int64) + 1, limit[batch] / 4, light[batch]
            workspace.init_root(
                rows, TreeBatch(counts, keys[batch], columns[batch], *map(put, least), None)
            )
            grow(workspace, plan.max_depth)
            nodes = workspace.nodes()
            places = np.flatnonzero(nodes.feature < 0)
            leaves = workspace.summarise(places, rows.weights, 2)
            roots = workspace.summarise(nodes.start[:-1], None, 1)
            medians = workspace.medians()._asdict() if uses_medians else {}
            if rows.exponents is not None or uses_medians:
                leaves, roots = (x._replace(sums=0 * x.sums) for x in (leaves, roots))
            for tree, drawn in enumerate(backend.to_host(counts)):
                begin, end = nodes.start[tree : tree + 2]
                own = (begin <= places) & (places < end)
                results.append(
                    {"counts": drawn}
                    | {name: getattr(nodes, name)[begin:end] for name in nodes._fields[1:]}
                    | {name: part[begin:end] for name, part in medians.items() if drawn.any()}
                    | {f"leaf {name}": part[own] for name, part in leaves._asdict().items()}
                    | {f"root {name}": part[tree] for name, part in roots._asdict().items()}
                )
    return results
