"""Random problems for the boosting primitives, and everything a backend makes of them."""

import numpy as np
import scipy.sparse
from hypothesis import strategies as st

from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.boosting import Objective, TreeParameters
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.data.binning import byte_columns, find_bins
from gpuensemble.data.weights import read_weights
from gpuensemble.model.trees import Trees
from gpuensemble.objectives import classification, nonpointwise, regression, robust, tweedie
from gpuensemble.tree.grower import draw_sample, grow
from tests.support import table

# name: (the parameter of each output, the target from a numeric one)
LOSSES = {
    "SQUARED_ERROR": ([0, 0], lambda y: [y, -2 * y]),
    "BINARY_LOG_LOSS": ([0], lambda y: [np.float32(y > 0)]),
    "MULTICLASS_LOG_LOSS": ([0, 0, 0], lambda y: [np.float32(np.digitize(y, [-0.5, 0.5]))]),
    "PINBALL": ([0.2, 0.9], lambda y: [y]),
    "HUBER": ([0.7], lambda y: [y]),
    "POISSON": ([0], lambda y: [np.floor(np.exp(y))]),
    "GAMMA": ([0], lambda y: [np.exp(y)]),
    "TWEEDIE": ([1.3], lambda y: [np.maximum(y, 0)]),
    "EXPONENTIAL": ([0, 0], lambda y: [np.float32(y > 0), np.float32(y > 1)]),
    "GIVEN": ([0], lambda y: [y * y]),
}
RULES = {
    "SQUARED_ERROR": regression.SquaredError.rules,
    "BINARY_LOG_LOSS": classification.BinaryLogLoss.rules,
    "MULTICLASS_LOG_LOSS": classification.MulticlassLogLoss.rules,
    "PINBALL": robust.Quantile.rules,
    "HUBER": robust.Huber.rules,
    "POISSON": tweedie.Poisson.create(1, {}).rules,
    "GAMMA": tweedie.Gamma.create(1, {}).rules,
    "TWEEDIE": tweedie.Tweedie.rules,
    "EXPONENTIAL": classification.Exponential.rules,
    "GIVEN": nonpointwise.ArrayLoss.rules,
}
OPTIONS = {
    "missing": st.sampled_from([0.1, 0.7]),
    "weighting": st.sampled_from(["whole", "spread"]),
    "max_bins": st.sampled_from([5, 1000]),
    "max_depth": st.sampled_from([1, 2, 7, 50]),
    "max_leaves": st.sampled_from([2, 3, 11, 40]),
    "min_rows": st.integers(2, 30),
    "count_by_hessian": st.booleans(),
    "is_monotone": st.just(True),
    "n_groups": st.sampled_from([2, 70]),
    "subsample": st.floats(0.01, 1),
    "tree_share": st.floats(0, 1),
    "level_share": st.floats(0, 1),
    "node_share": st.floats(0, 1),
    "strictness": st.floats(0, 3),
    "sets_values": st.just(True),
}
SHAPE = {
    "n_rows": st.sampled_from([2, 40, 300, 900]),
    "n_columns": st.sampled_from([1, 4, 11, 35]),
    "loss": st.sampled_from(list(LOSSES)),
    "seed": st.integers(0, 1000),
}
CASES = st.fixed_dictionaries(
    SHAPE, optional={**OPTIONS, "n_levels": st.sampled_from([2, 33, 255])}
)
SPARSE_CASES = st.fixed_dictionaries({**SHAPE, "zeros": st.floats(0, 1)}, optional=OPTIONS)


def to_sparse(X, put):
    """X as a Sparse matrix, in which some zeros are stored."""
    stored = scipy.sparse.csr_array((X != 0) | (np.arange(X.size).reshape(X.shape) % 17 == 0))
    data = X[stored.nonzero()]
    return Sparse(put(data), put(stored.indices), put(stored.indptr.astype(np.int64)), X.shape)


def _as_pages(X):
    return Pages(lambda: [X] if len(X) else [], X.shape, MemoryBudget())


def boost_case(
    put,
    n_rows,
    n_columns,
    loss="SQUARED_ERROR",
    seed=0,
    missing=0.0,
    zeros=0.0,
    n_levels=0,
    n_dummies=0,
    weighting=None,
    max_bins=256,
    max_depth=4,
    max_leaves=0,
    min_rows=1,
    count_by_hessian=False,
    is_monotone=False,
    n_groups=0,
    subsample=1.0,
    tree_share=1.0,
    level_share=1.0,
    node_share=1.0,
    strictness=0.0,
    sets_values=False,
    as_sparse=False,
    n_jobs=None,
    part=None,
    as_pages=None,
):
    """A dict of the trees of two rounds, their leaves, the losses, and scores by three routes.

    With `part`, a pair of peers and row numbers, the workspace is a shard of those rows.
    `as_pages(X, use)` turns the host's training and validation rows into `Pages`.
    """
    rng = np.random.default_rng(seed)
    X, y = table(n_rows, n_columns, 0, missing, seed)
    is_categorical = (np.arange(n_columns) % 3 == 0) & (n_levels > 0)
    for feature in np.flatnonzero(is_categorical):
        levels = rng.integers(n_levels, size=n_rows)
        X[:, feature] = np.where(np.isnan(X[:, feature]), np.nan, levels)
        y += rng.normal(size=n_levels)[levels] / n_columns**0.5
    if n_dummies:  # the last columns: of two features, and then flags that exclude nothing
        dummies = np.hstack([np.eye(n_dummies)[rng.integers(n_dummies, size=n_rows)] for _ in "ab"])
        flags = rng.choice([2, 0, 5, np.nan], (n_rows, 9), p=[0.9, 0.05, 0.03, 0.02])
        few = np.c_[dummies, np.ones(n_rows), flags, rng.integers(2, size=(n_rows, 9))]
        X, y = np.c_[X, few], y + np.nan_to_num(few - few[0]) @ rng.normal(0, 0.3, few.shape[1])
        is_categorical, n_columns = np.pad(is_categorical, (0, few.shape[1])), X.shape[1]
    X[rng.random(X.shape) < zeros] = 0
    X = X.astype(np.float32 if seed % 2 else np.float64)
    rows, validation_rows = (
        to_sparse(x, put) if as_sparse else put(x) for x in (X, X[::-2].copy())
    )
    parameters, make_target = LOSSES[loss]
    n_outputs = len(parameters)
    sample_weight = {
        "whole": rng.integers(1, 5, n_rows),
        "spread": np.exp(4 * rng.normal(size=n_rows)),
    }

    backend, result = backend_of(put(y), n_jobs), {}
    with backend.active():
        weights, _ = read_weights(sample_weight.get(weighting), "w", n_rows, backend)
        edges = byte_columns(find_bins(backend, rows, weights, max_bins, is_categorical))
        sources = edges.features
        directions = rng.integers(-1, 2, n_columns) * ~is_categorical * is_monotone
        groups = rng.integers(-(2**63), 2**63, (2, n_columns, -(-n_groups // 64)))
        groups = groups[0] & groups[1] & (3 if n_groups == 2 else -(2**63) + 5)
        feature_metadata = np.c_[np.arange(n_columns), directions, is_categorical, groups][sources]
        penalties = "reg_lambda reg_alpha min_hessian min_gain category_smoothing category_noise"
        n_tree_features = max(int(tree_share * n_columns), 1)
        n_level_features = max(int(level_share * n_tree_features), 1)
        params = TreeParameters(
            **dict.fromkeys(penalties.split(), strictness / weights.scale),
            learning_rate=0.3,
            max_step=1.0 if loss in ("POISSON", "GAMMA", "TWEEDIE") else np.inf,
            is_monotone=int(is_monotone),
            feature_metadata=np.ascontiguousarray(feature_metadata),
            max_depth=min(max_depth, n_rows),
            max_leaves=max_leaves,
            min_rows=min_rows,
            count_by_hessian=int(count_by_hessian),
            count_bits=(4 * n_rows).bit_length() if min_rows > 1 else 0,
            row_threshold=int(subsample * 2**32),
            n_tree_columns=int(np.sort(np.bincount(sources))[-n_tree_features:].sum()),
            n_tree_features=n_tree_features,
            n_level_features=n_level_features,
            n_node_features=max(int(node_share * n_level_features), 1),
        )
        shard = None if part is None else Shard(*part, n_rows, 2 + np.diff(edges.start))

        def own(x):
            if x is None or shard is None:
                return x
            return put(np.ascontiguousarray(backend.to_host(x)[..., shard.rows]))

        raw, predicted = own(put(np.zeros((n_outputs, n_rows)))), put(np.zeros((n_outputs, n_rows)))
        validation_raw = put(np.zeros((n_outputs, validation_rows.shape[0])))
        objective = Objective(
            RULES[loss],
            own(put(y[None, :])) if loss == "GIVEN" else raw,
            own(put(np.stack(make_target(y)))),
            put(np.array(parameters, dtype=float)),
            own(weights.values),
            own(weights.repeats),
            *(0.5, 0.75, 0.25),
            extra_bits=seed % 3 * 30,
        )
        training_rows = rows if shard is None else _as_pages(X[shard.rows])
        if as_pages is not None:
            training_rows = as_pages(X if shard is None else X[shard.rows], "boosting")
            validation_rows = as_pages(X[::-2], "validation")
        validation = backend.encode(validation_rows, edges), validation_raw
        codes = backend.encode(training_rows, edges)
        workspace = backend.boosting_workspace(codes, raw, objective, params, [validation], shard)
        for tree in range(2 * n_outputs):
            if tree % n_outputs == 0:
                workspace.take_gradients()
            workspace.init_root(tree % n_outputs, draw_sample(seed, tree, sources, params))
            grow(workspace, params.max_depth)
            workspace.finish_tree()
            values = None
            if sets_values:
                result[f"leaves {tree}"] = backend.to_host(workspace.leaves()).copy()
                values = backend.from_host(workspace.current_tree().values / 2)
                weights = backend.to_host(backend.node_weights(workspace))
                result[f"weights {tree}"] = weights[: values.shape[0]]
            workspace.keep_tree(values)
        workspace.take_gradients()
        result["losses"] = np.array(workspace.losses(), dtype=object)
        for number, tree in enumerate(workspace.trees()):
            result |= {f"{name} {number}": array for name, array in tree._asdict().items()}
        fitted = Trees.from_grown(workspace.trees(), edges, is_categorical, n_outputs)
        predictor = fitted.predictor(backend)
        predictor.add(backend, rows, predicted, 0, fitted.n_trees)
        reached = predictor.leaves(backend, rows, 0, fitted.n_trees)
        scores = {
            "raw": raw,
            "validation": validation_raw,
            "predicted": predicted,
            "reached": reached,
        }
        return result | {name: backend.to_host(array) for name, array in scores.items()}
