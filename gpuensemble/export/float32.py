"""Thresholds for a runtime that rounds its input to float32, and what that rounding can change."""

import warnings
from typing import Any

import numpy as np

from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.data.columns import MOMENTS
from gpuensemble.data.examples import row_chunks
from gpuensemble.data.features import EXACT_IN_SINGLE
from gpuensemble.export.codes import read_with_numbers
from gpuensemble.export.trees import parents_of
from gpuensemble.inspection.models import feature_names
from gpuensemble.tree.table import TreeTable

SINGLE = np.finfo(np.float32)
# The last bits of a float64. They are 0 midway between two float32 values of like size.
LAST_BITS = 2**10 - 1
_OTHER_TARGETS = "to_onnx and to_treelite compare in float64."


def first_above(threshold: np.ndarray) -> np.ndarray:
    """The float32 for which `x < it` equals `x <= threshold` for every float32 x.

    A threshold of +inf has none.
    """
    with np.errstate(over="ignore", under="ignore"):
        nearest = threshold.astype(np.float32)
        return np.where(nearest > threshold, nearest, np.nextafter(nearest, np.float32(np.inf)))


def check_rows(model: Any, table: TreeTable, X: Any) -> None:
    """Refuse if rounding X to float32 sends any of its rows to another leaf."""
    numbers = {feature: levels.numbers[:-1] for feature, levels in model._encoding.levels.items()}
    exact = read_with_numbers(model, X, numbers)
    backend, n_moved, features = backend_of(exact, model.n_jobs), 0, set()
    nodes, parent = table.nodes, parents_of(table.nodes)
    with backend.active(), np.errstate(over="ignore", under="ignore"):
        predictor = table.predictor(backend)
        for rows in row_chunks(backend, exact, table.n_trees):
            given, rounded = (
                predictor.leaves(backend, x, 0, table.n_trees) + nodes.start[:-1]
                for x in (rows, rows.astype(np.float32))
            )
            is_moved = given != rounded
            n_moved += int(is_moved.any(axis=1).sum())
            forks = _forks(parent, given[is_moved], rounded[is_moved])
            features.update(nodes.feature[forks].tolist())
    if n_moved:
        raise ValueError(
            f"XGBoost rounds to float32, which sends {n_moved:,} of the {len(exact):,} rows of X "
            f"down another branch, in columns {_names(model, list(features))}. {_OTHER_TARGETS} If "
            "the model's answers for the rounded rows will do, pass X as float32."
        )


def _forks(parent: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The last node that the paths to two nodes share. A node stands after its parent."""
    while (one != other).any():
        one, other = (
            np.where(one > other, parent[one], one),
            np.where(other > one, parent[other], other),
        )
    return one


def check_thresholds(model: Any, nodes: Nodes) -> None:
    """Without rows to try: refuse what shows a need for float64, and warn of what may have one."""
    is_numeric = ~np.isin(nodes.feature, [LEAF, *model._encoding.levels])
    splits = np.flatnonzero(is_numeric & np.isfinite(nodes.threshold))
    feature, size = nodes.feature[splits], np.abs(nodes.threshold[splits])
    dates = [column for column, clock in model._encoding.clocks.items() if clock.kind == MOMENTS]
    causes = {
        "on dates, of which float32 keeps only minutes": feature[np.isin(feature, dates)],
        "beyond 2^24, where float32 skips whole numbers": feature[size > EXACT_IN_SINGLE],
        "too near 0 for float32": feature[(size > 0.0) & (size < SINGLE.tiny)],
        "with no float32 between them on one path": nodes.feature[_merged(nodes, splits)],
    }
    for cause, features in causes.items():
        if len(features):
            raise ValueError(
                f"XGBoost rounds to float32, and columns {_names(model, features)} have "
                f"thresholds {cause}. {_OTHER_TARGETS} If your values lie far enough apart, pass "
                "them as X to have that checked."
            )
    if len(features := feature[size.view(np.int64) & LAST_BITS != 0]):
        warnings.warn(
            f"XGBoost rounds to float32, so a float64 value of columns {_names(model, features)} "
            "on or next to a threshold can take the other branch. Pass X to have that checked.",
            stacklevel=3,
        )


def _merged(nodes: Nodes, splits: np.ndarray) -> np.ndarray:
    """Those of the splits that float32 cannot tell from a different one above them."""
    cuts = first_above(np.unique(nodes.threshold[splits]))
    splits = splits[np.isin(first_above(nodes.threshold[splits]), cuts[1:][cuts[1:] == cuts[:-1]])]
    parent, above, merged = parents_of(nodes), splits, [splits[:0]]
    while (has_parent := parent[above] >= 0).any():
        splits, above = splits[has_parent], parent[above[has_parent]]
        own, other = nodes.threshold[splits], nodes.threshold[above]
        is_same = (own != other) & (first_above(own) == first_above(other)) & np.isfinite(other)
        merged.append(splits[is_same & (nodes.feature[splits] == nodes.feature[above])])
    return np.concatenate(merged)


def _names(model: Any, features: Any) -> str:
    names, distinct = feature_names(model), np.unique(features).tolist()
    more = f" and {len(distinct) - 10} more" if len(distinct) > 10 else ""
    return f"{[names[feature] for feature in distinct[:10]]}{more}"
