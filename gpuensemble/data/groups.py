"""Rows that stay on one side of every internal split: the user's groups, and copies of a row."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.arrays import as_vector
from gpuensemble.data.columns import is_missing
from gpuensemble.data.copies import Copies, Partition, find_copies
from gpuensemble.data.examples import Examples


def read_group_ids(groups: Any, n_rows: int, kept: np.ndarray | None) -> np.ndarray | None:
    """The `groups` of a fit as `by_first_appearance` among the kept rows."""
    if groups is None:
        return None
    labels = as_vector(groups, "groups", n_rows)
    labels = backend_of(labels).to_host(labels) if not isinstance(labels, np.ndarray) else labels
    labels = labels if kept is None else labels[kept]
    if labels.dtype.kind == "O":
        numbers: dict[Any, int] = {}
        labels = np.array([numbers.setdefault(label, len(numbers)) for label in labels.tolist()])
        has_missing = any(map(is_missing, numbers))
    else:
        has_missing = bool((labels != labels).any())
    if has_missing:
        raise ValueError("groups has missing values. Give each such row a group of its own.")
    return by_first_appearance(labels)


def by_first_appearance(keys: np.ndarray) -> np.ndarray:
    """An int64 id for each distinct key, counted from 0 in the order in which they come."""
    first, ids, _ = Partition.by(keys)
    return np.argsort(np.argsort(first)).astype(np.int64)[ids]


def joined(given: np.ndarray | None, copies: Copies | None) -> np.ndarray | None:
    """The ids of the user's groups, merged where they share copies of a row."""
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


def with_groups(backend: Backend, data: Examples, given: np.ndarray | None) -> Examples:
    """The rows with their `groups` and `n_copies`. Their levels must not be encoded yet.

    `given` comes from `read_group_ids`.
    """
    copies = find_copies(data.X, data.target, bool(data.classes))
    ids = joined(given, copies)
    return data._replace(
        groups=None if ids is None else backend.from_host(ids),
        n_copies=1.0 if copies is None else len(copies.ids) / copies.n_distinct,
    )
