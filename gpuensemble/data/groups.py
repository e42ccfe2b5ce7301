"""Rows that stay on one side of every internal split: the user's groups, and copies of a row."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpuensemble.aliases import ArrayLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.arrays import as_vector, on_host
from gpuensemble.data.columns import is_missing
from gpuensemble.data.copies import Copies, Partition
from gpuensemble.data.dataset import Dataset


def read_group_ids(
    groups: ArrayLike, n_rows: int, kept: np.ndarray | None, name: str = "groups"
) -> np.ndarray | None:
    """Validate the `groups` of a fit, and number them `by_first_appearance` in the kept rows."""
    if groups is None:
        return None
    labels = on_host(as_vector(groups, name, n_rows))
    labels = labels if kept is None else labels[kept]
    if labels.dtype.kind == "O":
        numbers: dict[object, int] = {}
        labels = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
        has_missing = any(map(is_missing, numbers))
    else:
        has_missing = bool((labels != labels).any())
    if has_missing:
        raise ValueError(f"{name} has missing values. Give each such row a group of its own.")
    return by_first_appearance(labels)


def by_first_appearance(keys: np.ndarray) -> np.ndarray:
    """Return an int64 id for each distinct key, counted from 0 in the order in which they come."""
    first, ids, _ = Partition.by(keys)
    return np.argsort(np.argsort(first)).astype(np.int64)[ids]


def joined(given: np.ndarray | None, copies: Copies | None) -> np.ndarray | None:
    """Return the ids of the user's groups, merged where they share copies of a row."""
    if copies is None:
        return given
    if given is None:
        return by_first_appearance(copies.ids)
    n_given = int(given.max()) + 1
    shape = (n_given + int(copies.ids.max()) + 1,) * 2
    links = coo_array(
        (np.ones(len(given), dtype=np.bool_), (given, np.int64(n_given) + copies.ids)), shape
    )
    merged = connected_components(links, directed=False)[1][given]
    # A few shared rows can chain most groups into one, which would leave nothing to hold out.
    return given if 2 * np.bincount(merged).max() > len(given) else by_first_appearance(merged)


def with_groups(
    backend: Backend, data: Dataset, given: np.ndarray | None, copies: Copies | None
) -> Dataset:
    """Set `groups` and `n_copies`, from what `read_group_ids` and `copies_in` have returned."""
    ids = joined(given, copies)
    return data._replace(
        groups=None if ids is None else backend.from_host(ids),
        n_copies=1.0 if copies is None else len(copies.ids) / copies.n_distinct,
    )
