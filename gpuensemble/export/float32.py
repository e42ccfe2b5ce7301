"""Thresholds for a runtime that rounds its input to float32, and what that rounding can change."""

import warnings

import numpy as np

from gpuensemble.aliases import ArrayLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.data.columns import DATETIMES
from gpuensemble.data.features import EXACT_IN_SINGLE
from gpuensemble.data.matrix import row_chunks
from gpuensemble.model.ensemble import Columns
from gpuensemble.model.structure import parents_of
from gpuensemble.model.trees import Trees

SINGLE = np.finfo(np.float32)
# The last bits of a float64. They are 0 midway between two float32 values of like size.
LAST_BITS = 2**10 - 1
_OTHER_TARGETS = "to_onnx and to_treelite compare in float64."


def first_above(threshold: np.ndarray, decimals: bool = False) -> np.ndarray:
    """The float32 for which `x < it` equals `x <= threshold` for every float32 x.

    With `decimals`, x stands for the shortest decimal that rounds to it, as 0.2 does for
    0.200000003. Only the x nearest the threshold is in doubt. A threshold of +inf has no answer.
    """
    with np.errstate(over="ignore", under="ignore"):
        meant = nearest = threshold.astype(np.float32)
        if decimals:
            distinct, indices = np.unique(nearest, return_inverse=True)
            meant = np.array([float(np.format_float_scientific(x)) for x in distinct])[indices]
        return np.where(meant > threshold, nearest, np.nextafter(nearest, np.float32(np.inf)))


def _numeric_splits(columns: Columns, nodes: Nodes) -> np.ndarray:
    """The indices of the splits that rounding can upset."""
    is_numeric = ~np.isin(nodes.feature, [LEAF, *columns.encoding.categories])
    return np.flatnonzero(is_numeric & (nodes.threshold < np.inf))


def cuts_of(columns: Columns, nodes: Nodes, decimals: bool) -> np.ndarray:
    """By node, `first_above` at the splits that have one, and NaN elsewhere. None is infinite."""
    splits, cuts = _numeric_splits(columns, nodes), np.full(len(nodes.feature), np.nan, np.float32)
    cuts[splits] = np.minimum(first_above(nodes.threshold[splits], decimals), SINGLE.max)
    return cuts


def check_rows(
    columns: Columns, trees: Trees, decimals: bool, exact: np.ndarray, n_jobs: int | None
) -> None:
    """Refuse if any row, rounded to float32, reaches another leaf under the `cuts_of` the trees."""
    cuts = cuts_of(columns, trees.nodes, decimals)
    backend, n_moved, features = backend_of(exact, n_jobs), 0, set()
    nodes, parent = trees.nodes, parents_of(trees.nodes)
    with backend.active(), np.errstate(over="ignore", under="ignore"):
        last_left = np.nextafter(cuts, np.float32(-np.inf))
        cut_nodes = nodes._replace(threshold=np.where(np.isnan(cuts), nodes.threshold, last_left))
        ours, theirs = trees.predictor(backend), backend.predictor(cut_nodes)
        for rows in row_chunks(backend, exact, trees.n_trees):
            given, rounded = (
                predictor.leaves(backend, x, 0, trees.n_trees) + nodes.start[:-1]
                for predictor, x in ((ours, rows), (theirs, rows.astype(np.float32)))
            )
            is_moved = given != rounded
            n_moved += int(is_moved.any(axis=1).sum())
            forks = _forks(parent, given[is_moved], rounded[is_moved])
            features.update(nodes.feature[forks].tolist())
    if n_moved:
        raise ValueError(
            f"XGBoost rounds to float32, which sends {n_moved:,} of the {len(exact):,} rows of X "
            f"down another branch, in columns {_names(columns, list(features))}. {_OTHER_TARGETS} "
            "exact_for='decimals' suits float64 values of up to six digits, and the default "
            "suits an X that is float32."
        )


def _forks(parent: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The last node that the paths to two nodes share. A node stands after its parent."""
    while (one != other).any():
        one, other = (
            np.where(one > other, parent[one], one),
            np.where(other > one, parent[other], other),
        )
    return one


def check_thresholds(columns: Columns, nodes: Nodes, decimals: bool) -> None:
    """Without rows to try: refuse what shows a need for float64, and warn of what may have one."""
    splits = _numeric_splits(columns, nodes)
    splits = splits[np.isfinite(nodes.threshold[splits])]
    if not decimals:  # rounding moves no value across the thresholds of an imported model
        with np.errstate(over="ignore", under="ignore"):
            bounds = nodes.threshold[splits]
            below, above = (x.astype(np.float32) for x in (bounds, np.nextafter(bounds, np.inf)))
        splits = splits[below == above]
    feature, size = nodes.feature[splits], np.abs(nodes.threshold[splits])
    dates = [column for column, one in columns.encoding.datetimes.items() if one.kind == DATETIMES]
    merged = _merged(nodes, splits, decimals)
    causes = {
        "on dates, of which float32 keeps only minutes": feature[np.isin(feature, dates)],
        "beyond 2^24, where float32 skips whole numbers": feature[size > EXACT_IN_SINGLE],
        "too near 0 for float32": feature[(size > 0.0) & (size < SINGLE.tiny)],
        "with no float32 between them on one path": nodes.feature[merged],
    }
    for cause, features in causes.items():
        if len(features):
            raise ValueError(
                f"XGBoost rounds to float32, and columns {_names(columns, features)} have "
                f"thresholds {cause}. {_OTHER_TARGETS} If your values lie far enough apart, pass "
                "them as X to have that checked."
            )
    if not decimals and len(features := feature[size.view(np.int64) & LAST_BITS != 0]):
        warnings.warn(
            f"XGBoost rounds to float32, so a float64 value of columns {_names(columns, features)} "
            "on or next to a threshold can take the other branch. Pass X to have that checked, or "
            "exact_for='decimals' if the values have at most six digits.",
            stacklevel=3,
        )


def _merged(nodes: Nodes, splits: np.ndarray, decimals: bool) -> np.ndarray:
    """Those of the splits that float32 cannot tell from a different one above them."""
    cuts = np.full(len(nodes.feature), np.nan, np.float32)
    cuts[splits] = first_above(nodes.threshold[splits], decimals)
    in_order = first_above(np.unique(nodes.threshold[splits]), decimals)
    splits = splits[np.isin(cuts[splits], in_order[1:][in_order[1:] == in_order[:-1]])]
    parent, above, merged = parents_of(nodes), splits, [splits[:0]]
    while (has_parent := parent[above] >= 0).any():
        splits, above = splits[has_parent], parent[above[has_parent]]
        is_alike = (nodes.feature[splits] == nodes.feature[above]) & (cuts[splits] == cuts[above])
        merged.append(splits[is_alike & (nodes.threshold[splits] != nodes.threshold[above])])
    return np.concatenate(merged)


def _names(columns: Columns, features: ArrayLike) -> str:
    names, distinct = columns.feature_names, np.unique(features).tolist()
    more = f" and {len(distinct) - 10} more" if len(distinct) > 10 else ""
    return f"{[names[feature] for feature in distinct[:10]]}{more}"
