"""Export to Treelite, through version 4 of its checkpoint format.

Its model builder takes several calls for each node, where a checkpoint takes whole arrays.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.export.category_lists import level_lists
from gpuensemble.export.codes import check_numeric_levels, codes_of, describe
from gpuensemble.export.formula import (
    Formula,
    classes_of,
    formula_of,
    node_statistics,
    refuse_median,
)
from gpuensemble.export.trees import tree_slices
from gpuensemble.extras import needs_extra
from gpuensemble.forest import IsolationForest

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


def to_treelite(model: Any, *, raw: bool = False, use_codes: bool = False) -> Any:
    """The model as a `treelite.Model` in float64, which takes the rows of `as_matrix`.

    It predicts an array (n_rows, n_targets, n_classes): a regressor's values, a classifier's
    probabilities (of two classes, the second's), or an isolation forest's `-score_samples`. What
    Treelite cannot compute is a `ValueError`.

    Parameters
    ----------
    model : fitted estimator
    raw : bool, default=False
        Whether it predicts the scores before the link.
    use_codes : bool, default=False
        Whether it will get the `category_codes` of numeric levels such as -1, 0.5 or 100000, as
        `as_matrix` gives them. It cannot read those numbers, so they are otherwise refused.
    """
    with needs_extra("treelite", "to_treelite"):
        import treelite

    formula = formula_of(model, raw)
    refuse_median(formula, "Treelite")
    check_numeric_levels(model, use_codes, "Treelite")
    if formula.link == "sort":
        raise ValueError(
            "A model of several quantiles sorts them in each row, and Treelite cannot sort. Use "
            "to_onnx or to_xgboost, or export with raw=True and sort the answers."
        )
    # Treelite's own mean divides once, at the end, as a forest does: equal votes stay equal.
    averages = formula.total == formula.table.n_trees
    factor = formula.slope / (1.0 if averages else formula.total)
    is_score = _score_grid(model, formula)
    parts = [*_header(model, formula, is_score, averages, raw)]
    parts += _trees(model, formula, is_score, factor)
    return treelite.Model.deserialize_bytes(b"".join(parts))


def _score_grid(model: Any, formula: Formula) -> np.ndarray:
    """Which cells of Treelite's grid of targets by classes hold the scores, in order."""
    n_classes = [len(classes) for classes in classes_of(model)]
    if sum(n_classes) != formula.width:
        return np.ones((formula.width, 1), dtype=np.bool_)
    return np.arange(max(n_classes)) < np.array(n_classes)[:, None]


def _task(model: Any, is_score: np.ndarray, raw: bool) -> int:
    if is_score.shape[1] > 1:
        return MULTICLASS_CLASSIFIER
    if raw:
        return REGRESSOR
    if isinstance(model, IsolationForest):
        return ISOLATION_FOREST
    return BINARY_CLASSIFIER if classes_of(model) else REGRESSOR


def _header(
    model: Any, formula: Formula, is_score: np.ndarray, averages: bool, raw: bool
) -> Iterator[bytes]:
    nodes, n_trees = formula.table.nodes, formula.table.n_trees
    has_vectors = nodes.value.shape[1] > 1
    target, label = np.divmod(nodes.output, is_score.shape[1])
    if has_vectors:
        target, label = (np.full(n_trees, EVERY if n > 1 else 0) for n in is_score.shape)
    baseline = np.zeros(is_score.shape)
    baseline[is_score] = formula.baseline

    yield struct.pack("<3i2BQ", *VERSION, FLOAT64, FLOAT64, n_trees)
    task = _task(model, is_score, raw)
    yield struct.pack("<iB?i", model.n_features_in_, task, averages, len(is_score))
    yield _array(is_score.sum(axis=1), "<i4")
    yield _array(is_score.shape if has_vectors else (1, 1), "<i4")
    yield _array(target, "<i4")
    yield _array(label, "<i4")
    yield _text(POSTPROCESSORS[formula.link])
    yield struct.pack("<2f", 1.0, 1.0)  # the postprocessors' own factors, which are only float32
    yield _array(baseline, "<f8")
    yield _text(describe(model))
    yield struct.pack("<i", 0)  # optional fields


def _trees(model: Any, formula: Formula, is_score: np.ndarray, factor: float) -> Iterator[bytes]:
    nodes = formula.table.nodes
    codes = {feature: codes_of(levels) for feature, levels in model._encoding.categories.items()}
    lists, statistics = level_lists(model, nodes, codes), node_statistics(model)
    for own in tree_slices(nodes):
        is_split, has_list = nodes.feature[own] != LEAF, lists.has_list[own]
        has_threshold, missing_left = is_split & ~has_list, lists.missing_left[own] & is_split
        values, n_nodes = formula.leaf_values(own) * factor, len(is_split)
        has_vector = ~is_split & (values.shape[1] > 1)
        vectors = np.zeros((np.count_nonzero(has_vector), *is_score.shape))
        vectors[:, is_score] = values[has_vector]
        vector_start = np.cumulative_sum(has_vector * is_score.size, include_initial=True)
        list_start = lists.start[own.start : own.stop + 1]
        cover, gain = (statistic[own] for statistic in statistics)

        yield struct.pack("<i?", n_nodes, has_list.any())
        yield _array(has_threshold * NUMERICAL_TEST + has_list * CATEGORICAL_TEST, "i1")
        yield _array(np.where(is_split, nodes.left[own], -1), "<i4")
        yield _array(np.where(is_split, nodes.left[own] + 1, -1), "<i4")
        yield _array(np.where(is_split, nodes.feature[own], -1), "<i4")
        yield _array(missing_left, "?")
        yield _array(np.where(has_vector, 0.0, values[:, 0]), "<f8")
        yield _array(np.where(has_threshold, nodes.threshold[own], 0.0), "<f8")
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


def _array(values: Any, dtype: str) -> bytes:
    array = np.asarray(values).astype(dtype, copy=False)
    return struct.pack("<Q", array.size) + array.tobytes()


def _text(text: str) -> bytes:
    return _array(np.frombuffer(text.encode(), dtype=np.uint8), "u1")


def _ranges(start: np.ndarray) -> tuple[bytes, bytes]:
    return _array(start[:-1], "<u8"), _array(start[1:], "<u8")
