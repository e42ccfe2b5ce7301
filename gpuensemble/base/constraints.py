"""Monotonic and interaction constraints, as metadata of the features."""

from collections.abc import Collection, Iterable, Mapping
from itertools import combinations
from numbers import Real

import numpy as np

from gpuensemble.aliases import ArrayLike
from gpuensemble.base.parameters import is_integer
from gpuensemble.data.encoding import Encoding

MonotonicConstraints = Collection[int] | Mapping[int | str, int] | None

# Each node and feature carries a bit for every group.
MAX_GROUPS = 32_768


def read_directions(given: ArrayLike, names: list[str], n_features: int) -> np.ndarray:
    """`monotonic_cst` as int64 (n_features,). `names` is empty if the columns have none."""
    directions = np.zeros(n_features, dtype=np.int64)
    if not isinstance(given, Mapping):
        listed = list(given) if _is_collection(given) else []
        if len(listed) != n_features:
            raise ValueError(
                f"monotonic_cst must be None, a dict, or a list with an entry for each of the "
                f"{n_features} features; got {given!r}."
            )
        given = dict(enumerate(listed))
    for feature, direction in given.items():
        if not isinstance(direction, Real) or direction not in (-1, 0, 1):
            raise ValueError(
                f"monotonic_cst must hold -1, 0 or 1; got {direction!r} for feature {feature!r}."
            )
        directions[_position(feature, names, n_features, "monotonic_cst")] = float(direction)
    return directions


def check_directions(
    directions: np.ndarray, names: list[str], encoding: Encoding, is_multiclass: bool
) -> None:
    if is_multiclass and directions.any():
        raise ValueError(
            "monotonic_cst has no meaning for more than two classes, whose probabilities "
            "cannot all rise together."
        )
    for feature, column in encoding.categories.items():
        if directions[feature] and not column.is_ordered:
            raise ValueError(
                f"monotonic_cst has a direction for {names[feature] if names else feature!r}, "
                "which is categorical: its categories have no order."
            )


def read_groups(given: ArrayLike, names: list[str], n_features: int) -> np.ndarray:
    """`interaction_cst` as int64 (n_features, n_words), a bit for each group of a feature."""
    groups: list[Iterable[int]]
    if isinstance(given, str) and given in ("pairwise", "no_interactions"):
        size = min(2 if given == "pairwise" else 1, n_features)
        _check_count(n_features * (n_features - 1) // 2 if size == 2 else n_features)
        groups = list(combinations(range(n_features), size))
    elif _is_collection(given) and all(map(_is_collection, given)):
        groups = [[_position(f, names, n_features, "interaction_cst") for f in g] for g in given]
        groups.append(set(range(n_features)).difference(*groups))
        _check_count(len(groups) - 1)
    else:
        raise ValueError(
            "interaction_cst must be None, 'pairwise', 'no_interactions' or a list of lists of "
            f"features; got {given!r}."
        )
    words = np.zeros((n_features, -(-len(groups) // 64)), dtype=np.uint64)
    for number, group in enumerate(groups):
        words[list(group), number // 64] |= np.uint64(1 << number % 64)
    return words.view(np.int64)


def _is_collection(x: object) -> bool:
    return isinstance(x, Iterable) and hasattr(x, "__len__") and not isinstance(x, str | bytes)


def _check_count(n_groups: int) -> None:
    if n_groups > MAX_GROUPS:
        raise ValueError(f"interaction_cst makes {n_groups:,} groups; the limit is {MAX_GROUPS:,}.")


def _position(feature: ArrayLike, names: list[str], n_features: int, parameter: str) -> int:
    if is_integer(feature) and 0 <= feature < n_features:
        return int(feature)
    if isinstance(feature, str) and feature in names:
        return names.index(feature)
    choices = f"positions from 0 to {n_features - 1}" + (" or column names" if names else "")
    raise ValueError(f"{parameter} names the feature {feature!r}, which X lacks; use {choices}.")
