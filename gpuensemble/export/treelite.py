"""Export to Treelite, through version 4 of its checkpoint format.

Its model builder takes several calls for each node, where a checkpoint takes whole arrays.
"""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gpuensemble.aliases import ArrayLike, EstimatorLike
from gpuensemble.export.category_lists import category_lists
from gpuensemble.export.codes import check_numeric_categories, codes_by_feature, describe
from gpuensemble.export.models import check_link, each_tree, exported, leaf_values
from gpuensemble.extras import needs_extra
from gpuensemble.forest import IsolationForest
from gpuensemble.model.ensemble import TreeEnsemble

if TYPE_CHECKING:
    import treelite

# Treelite's enums.
FLOAT64 = 3
BINARY_CLASSIFIER, REGRESSOR, MULTICLASS_CLASSIFIER, ISOLATION_FOREST = 0, 1, 2, 4
LESS_OR_EQUAL = 3
NUMERICAL_TEST, CATEGORICAL_TEST = 1, 2
EVERY = -1  # as the target or class that a tree adds to

VERSION = 4, 4, 0
POSTPROCESSORS = {
    "identity": "identity",
    "sigmoid": "sigmoid",
    "softmax": "softmax",
    "exp": "exponential",
}


def to_treelite(
    model: EstimatorLike, *, raw: bool = False, use_codes: bool = False
) -> "treelite.Model":
    """Export a model to Treelite, where it computes in float64 on the rows of `as_matrix`.

    It predicts an array (n_rows, n_targets, n_classes): a regressor's values, a classifier's
    probabilities (of two classes, the second's), or an isolation forest's `-score_samples`. What
    Treelite cannot compute is a `ValueError`.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    raw : bool, default=False
        Whether it predicts the scores before the link.
    use_codes : bool, default=False
        Whether it will get the `category_codes` of numeric categories such as -1, 0.5 or 100000, as
        `as_matrix` gives them. It cannot read those numbers, so they are otherwise refused.

    Returns
    -------
    model : treelite.Model
        For `treelite.gtil.predict`, or a compiler of Treelite models.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, export
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [1, 2])
    >>> export.to_treelite(model).num_tree  # doctest: +SKIP
    1
    """
    with needs_extra("treelite", "to_treelite"):
        import treelite

    ensemble = exported(model, raw)
    check_link(ensemble, "Treelite", POSTPROCESSORS)
    check_numeric_categories(ensemble.columns, use_codes, "Treelite")
    # Treelite's own mean divides once, at the end, as a forest does: equal votes stay equal.
    averages = ensemble.total_weight == ensemble.trees.n_trees
    factor = ensemble.scale / (1.0 if averages else ensemble.total_weight)
    is_score = _score_grid(ensemble)
    parts = [*_header(ensemble, is_score, averages, _task(model, is_score, raw), describe(model))]
    parts += _trees(ensemble, is_score, factor)
    return treelite.Model.deserialize_bytes(b"".join(parts))


def _score_grid(ensemble: TreeEnsemble) -> np.ndarray:
    """Which cells of Treelite's grid of targets by classes hold the scores, in order."""
    n_classes = [len(classes) for classes in ensemble.columns.classes]
    if sum(n_classes) != ensemble.n_outputs:
        return np.ones((ensemble.n_outputs, 1), dtype=np.bool_)
    return np.arange(max(n_classes)) < np.array(n_classes)[:, None]


def _task(model: EstimatorLike, is_score: np.ndarray, raw: bool) -> int:
    if is_score.shape[1] > 1:
        return MULTICLASS_CLASSIFIER
    if raw:
        return REGRESSOR
    if isinstance(model, IsolationForest):
        return ISOLATION_FOREST
    return BINARY_CLASSIFIER if model.columns_.classes else REGRESSOR


def _header(
    ensemble: TreeEnsemble, is_score: np.ndarray, averages: bool, task: int, attributes: str
) -> Iterator[bytes]:
    nodes, n_trees = ensemble.trees.nodes, ensemble.trees.n_trees
    has_vectors = nodes.value.shape[1] > 1
    target, label = np.divmod(nodes.output, is_score.shape[1])
    if has_vectors:
        target, label = (np.full(n_trees, EVERY if n > 1 else 0) for n in is_score.shape)
    baseline = np.zeros(is_score.shape)
    baseline[is_score] = ensemble.baseline

    yield struct.pack("<3i2BQ", *VERSION, FLOAT64, FLOAT64, n_trees)
    yield struct.pack("<iB?i", ensemble.columns.n_features, task, averages, len(is_score))
    yield _array(is_score.sum(axis=1), "<i4")
    yield _array(is_score.shape if has_vectors else (1, 1), "<i4")
    yield _array(target, "<i4")
    yield _array(label, "<i4")
    is_one_vs_all = ensemble.link.name == "sigmoid" and is_score.shape[1] > 1
    yield _text("multiclass_ova" if is_one_vs_all else POSTPROCESSORS[ensemble.link.name])
    yield struct.pack("<2f", 1.0, 1.0)  # the postprocessors' own factors, which are only float32
    yield _array(baseline, "<f8")
    yield _text(attributes)
    yield struct.pack("<i", 0)  # optional fields


def _trees(ensemble: TreeEnsemble, is_score: np.ndarray, factor: float) -> Iterator[bytes]:
    nodes, statistics = ensemble.trees.nodes, ensemble.trees.cover_and_gain()
    lists = category_lists(ensemble.columns, nodes, codes_by_feature(ensemble.columns))
    for own, tree in each_tree(nodes):
        is_split, has_list = ~tree.is_leaf, lists.has_list[own]
        has_threshold, missing_left = is_split & ~has_list, lists.missing_left[own] & is_split
        values, n_nodes = leaf_values(tree) * factor, len(is_split)
        has_vector = ~is_split & (values.shape[1] > 1)
        vectors = np.zeros((np.count_nonzero(has_vector), *is_score.shape))
        vectors[:, is_score] = values[has_vector]
        vector_start = np.cumulative_sum(has_vector * is_score.size, include_initial=True)
        list_start = lists.start[own.start : own.stop + 1]
        cover, gain = (statistic[own] for statistic in statistics)

        yield struct.pack("<i?", n_nodes, has_list.any())
        yield _array(has_threshold * NUMERICAL_TEST + has_list * CATEGORICAL_TEST, "i1")
        yield _array(left := tree.left_child, "<i4")
        yield _array(left + is_split, "<i4")
        yield _array(tree.feature, "<i4")
        yield _array(missing_left, "?")
        yield _array(np.where(has_vector, 0.0, values[:, 0]), "<f8")
        yield _array(np.where(has_threshold, tree.threshold, 0.0), "<f8")
        yield _array(has_threshold * LESS_OR_EQUAL, "i1")
        yield _array(has_list & missing_left, "?")  # whether the listed codes go right
        yield _array(vectors, "<f8")
        yield from _ranges(vector_start)
        yield _array(lists.codes[list_start[0] : list_start[-1]], "<u4")
        yield from _ranges(list_start - list_start[0])
        # Each statistic is followed by where it is present. Counts of rows are left out.
        yield _array((), "<u8") + _array((), "?")
        yield _array(cover, "<f8") + _array(np.ones(n_nodes), "?")
        yield _array(gain, "<f8") + _array(is_split, "?")
        yield struct.pack("<2i", 0, 0)  # optional fields of the tree and of its nodes


def _array(values: ArrayLike, dtype: str) -> bytes:
    array = np.asarray(values).astype(dtype, copy=False)
    return struct.pack("<Q", array.size) + array.tobytes()


def _text(text: str) -> bytes:
    return _array(np.frombuffer(text.encode(), dtype=np.uint8), "u1")


def _ranges(start: np.ndarray) -> tuple[bytes, bytes]:
    return _array(start[:-1], "<u8"), _array(start[1:], "<u8")
