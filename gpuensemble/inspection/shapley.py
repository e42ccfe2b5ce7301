"""Exact Shapley values of a sum of trees."""

import math

import numpy as np

from gpuensemble.aliases import Array, EstimatorLike, TableLike
from gpuensemble.backends import move
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import FREE_BYTES_PER_VALUE, Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.shap import ShapProblem
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.shap import LANES
from gpuensemble.base import prediction
from gpuensemble.inspection.columns import dense_columns
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.inspection.preorder import Layout, layout_of
from gpuensemble.inspection.results import ShapValues
from gpuensemble.model.ensemble import TreeEnsemble

# The largest sum of the trees is below 2**VALUE_BITS units. The rest of an int64 is for a
# feature's main effect, which is its value less all its interactions.
VALUE_BITS = 55
LARGEST_EXPONENT = 1023
# Rows are explained in chunks of at most this many, with at most this many contributions.
CHUNK_ROWS = 1 << 16
CHUNK_VALUES = 1 << 24
# Under device="cuda", this many host rows are explained on the GPU.
GPU_ROWS = 2 * LANES
# For `Backend.for_work`, this many nodes count as a tree, and interactions this many times as much.
NODES_PER_TREE, PAIRS_COST = 20, 8


def shap_values(
    model: EstimatorLike, X: TableLike, background: TableLike | None = None
) -> ShapValues:
    """Attribute each row's raw output to its features, by exact TreeSHAP.

    A row's `values` and `base_values` add up to the `decision_function` of a boosting or AdaBoost
    classifier, the `predict_proba` of any other classifier, and the `predict` of a regressor (its
    logarithm under a log link). Of two classes, the second is explained.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, bagged trees, or an AdaBoost classifier of trees.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        The result is where X is. So is the work, unless the model has `device="cuda"`.
    background : like X, default=None
        An unknown feature takes its value from each of these rows in turn, so the time grows with
        their number. Without them, it goes both ways at a split, in proportion to the cover.

    Returns
    -------
    explanation : ShapValues
        Its `values` have the shape (n_samples, n_features), and a last axis for several outputs.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> model = DecisionTreeRegressor().fit(X, y)
    >>> inspection.shap_values(model, X).values.round(9).tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    """
    return _explain(model, X, background, pairs=False)


def shap_interaction_values(
    model: EstimatorLike, X: TableLike, background: TableLike | None = None
) -> ShapValues:
    """Attribute each row's raw output to pairs of features, by exact TreeSHAP.

    Off the diagonal is half of each pair's Shapley interaction index. A feature's line of the
    matrix adds up to its SHAP value.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, bagged trees, or an AdaBoost classifier of trees.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        The result is where X is. So is the work, unless the model has `device="cuda"`.
    background : like X, default=None
        As in `shap_values`.

    Returns
    -------
    explanation : ShapValues
        Its `values` have a symmetric matrix of features by features for each row.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, inspection
    >>> X, y = [[0, 5], [1, 5]], [1, 3]
    >>> model = DecisionTreeRegressor().fit(X, y)
    >>> inspection.shap_interaction_values(model, X).values.shape
    (2, 2, 2)
    """
    return _explain(model, X, background, pairs=True)


def _explain(
    model: EstimatorLike, X: TableLike, background: TableLike | None, pairs: bool
) -> ShapValues:
    ensemble = ensemble_of(model)
    if ensemble.is_median:
        raise TypeError(
            "AdaBoostRegressor predicts a median of its trees, not a sum, so TreeSHAP does not "
            "apply to it. permutation_importance does."
        )
    matrix = prediction.read(model, X)
    others = None if background is None else prediction.read(model, background, "background")
    n_nodes = len(ensemble.trees.cover) * ensemble.trees.nodes.value.shape[1]
    n_nodes *= (1 if others is None else others.shape[0]) * (PAIRS_COST if pairs else 1)
    backend = prediction.shap_backend(model, matrix, GPU_ROWS, n_nodes // NODES_PER_TREE + 1)
    xp, n_rows, n_outputs = backend.xp, matrix.shape[0], ensemble.n_outputs
    layout = layout_of(ensemble.trees, n_outputs)
    factor = 1.0 / ensemble.total_weight * ensemble.scale
    with backend.active():
        problem, mean = _problem(backend, ensemble, layout, others, pairs)
        shape = n_rows, *[matrix.shape[1]] * (1 + pairs), n_outputs
        values = xp.empty(shape, dtype=xp.float64, device=backend.device)
        base_values = xp.empty((n_rows, n_outputs), dtype=xp.float64, device=backend.device)
        base_values[...] = backend.from_host(ensemble.baseline + factor * mean)

        def explain(backend: Backend, rows: Matrix) -> Array:
            part = _solve(backend, problem, dense_columns(backend, rows, layout.features))
            return _among_features(backend, part * factor, layout.features, matrix.shape[1])

        affordable = backend.free_bytes() // FREE_BYTES_PER_VALUE // math.prod(shape[1:])
        size = min(CHUNK_ROWS, CHUNK_VALUES // problem.n_contributions, affordable)
        backend.map_rows(explain, matrix, values, max(size // LANES, 1) * LANES)
        if ensemble.link.name == "sort":
            order = xp.argsort(prediction.scores(model, backend, matrix).T, axis=1)
            base_values = xp.take_along_axis(base_values, order, axis=1)
            order = xp.reshape(order, (n_rows, *[1] * (1 + pairs), n_outputs))
            values = xp.take_along_axis(values, xp.broadcast_to(order, shape), axis=len(shape) - 1)
        if n_outputs == 1 and not ensemble.keeps_axis:
            values, base_values = values[..., 0], base_values[..., 0]
        return ShapValues(
            values=like(values, X),
            base_values=like(base_values, X),
            data=like(_shown(backend, model, X, matrix), X),
            feature_names=ensemble.columns.feature_names,
            output_names=ensemble.output_names,
            levels=model.categories_,
        )


def _problem(
    backend: Backend, ensemble: TreeEnsemble, layout: Layout, others: Matrix | None, pairs: bool
) -> tuple[ShapProblem, np.ndarray]:
    """The SHAP problem, and the sum of the trees when no feature is known."""
    background, mean = np.empty((0, len(layout.features))), layout.mean
    if others is not None:
        others = move(others, backend)
        background = backend.to_host(dense_columns(backend, others, layout.features))
        sums = backend.xp.unstack(ensemble.sum_of_trees(backend, others))
        mean = np.array([exact_sum(output) for output in sums]) / len(background)
    exponents = VALUE_BITS - np.frexp(layout.bound)[1] - len(background).bit_length()
    scales = np.ldexp(1.0, np.minimum(exponents, LARGEST_EXPONENT))
    return ShapProblem(layout.preorder, scales, background, pairs), mean


def _solve(backend: Backend, problem: ShapProblem, columns: Array) -> Array:
    """The SHAP values: (n_rows, n_columns, n_outputs), with a second axis for pairs."""
    xp, (n_rows, n_columns) = backend.xp, columns.shape
    # The last block is filled up with the last row.
    rows = xp.arange(-(-n_rows // LANES) * LANES, device=backend.device)
    blocks = xp.reshape(
        xp.take(columns, xp.minimum(rows, n_rows - 1), axis=0), (-1, LANES, n_columns)
    )
    blocks = xp.reshape(xp.reshape(blocks.mT, (-1,)), (-1, n_columns, LANES))
    contributions = backend.explainer().contributions(problem, blocks, n_rows)
    shape = -1, *[n_columns] * (1 + problem.pairs), len(problem.scales)
    contributions = xp.reshape(contributions.mT, shape)[:n_rows, ...]
    if problem.pairs:
        # In half units, so that the halves of an index are exact.
        contributions = contributions + xp.permute_dims(contributions, (0, 2, 1, 3))
        diagonal = xp.eye(n_columns, dtype=xp.int64, device=backend.device)[:, :, None]
        contributions -= diagonal * xp.sum(contributions * (1 - diagonal), axis=2, keepdims=True)
    n_parts = float(max(len(problem.background), 1) * (1 + problem.pairs))
    return to_float(contributions) / backend.from_host(problem.scales) / n_parts


def _among_features(backend: Backend, part: Array, features: np.ndarray, n_features: int) -> Array:
    """With zeros for the features that no tree tests."""
    if len(features) == n_features:
        return part
    xp, position = backend.xp, np.full(n_features, len(features))
    position[features] = np.arange(len(features))
    for axis in range(1, part.ndim - 1):
        zeros = xp.zeros_like(part[(*[slice(None)] * axis, slice(1), ...)])
        part = xp.take(xp.concat([part, zeros], axis=axis), backend.from_host(position), axis=axis)
    return part


def _shown(backend: Backend, model: EstimatorLike, X: TableLike, matrix: Matrix) -> Array:
    """`ShapValues.data`."""
    features = np.arange(matrix.shape[1])
    if not model.categories_:
        return dense_columns(backend, matrix, features)
    # As for a fit, X has each category's position, and a negative number for a missing one.
    data = dense_columns(backend, prediction.read(model, X, fitting=True), features)
    is_categorical = backend.from_host(np.isin(features, list(model.categories_)))
    return backend.xp.where(is_categorical & (data < 0.0), np.nan, data)
