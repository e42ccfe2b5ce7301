"""Folds that a scikit-learn splitter, or the user, has chosen."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from sklearn import model_selection
from sklearn.utils.metadata_routing import get_routing_for_object

from gpuensemble.aliases import ArrayLike, EstimatorLike
from gpuensemble.data.arrays import on_host


class Fold(NamedTuple):
    train: np.ndarray
    test: np.ndarray  # ascending and distinct


def is_stock(splitter: EstimatorLike) -> bool:
    """Whether it can split any rows. Others may hold something for each row that was given."""
    kind = type(splitter)
    is_known = getattr(model_selection, kind.__name__, None) is kind
    return is_known and kind is not model_selection.PredefinedSplit


def takes_groups(splitter: EstimatorLike) -> bool:
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def stock_folds(
    splitter: EstimatorLike,
    name: str,
    y: ArrayLike,
    n_rows: int,
    groups: ArrayLike,
    ids: np.ndarray | None,
) -> list[Fold]:
    """The folds of a splitter that `is_stock`. `groups` are the user's.

    The rows of one of the `ids`, which are `by_first_appearance`, stay together.
    """
    if takes_groups(splitter):
        groups = groups if groups is None or ids is None else ids
        pairs = splitter.split(np.empty((n_rows, 0)), y, groups)
    elif ids is None:
        pairs = splitter.split(np.empty((n_rows, 0)), y)
    else:  # the first row of each stands for all
        firsts = np.unique(ids, return_index=True)[1]
        chosen = splitter.split(np.empty((len(firsts), 0)), None if y is None else y[firsts])
        pairs = (tuple(np.flatnonzero(np.isin(ids, side)) for side in pair) for pair in chosen)
    return read_folds(pairs, name, n_rows, None)


def read_folds(
    pairs: Iterable[tuple[ArrayLike, ArrayLike]], name: str, n_rows: int, kept: np.ndarray | None
) -> list[Fold]:
    """Folds of the `kept` rows, numbered among those, from pairs that number all `n_rows`."""
    number = np.arange(n_rows)
    if kept is not None:
        number = np.full(n_rows, -1)
        number[kept] = np.arange(len(kept))
    folds = [_read_fold(number, name, train, test) for train, test in pairs]
    if not any(len(fold.test) for fold in folds):
        raise ValueError(f"{name} holds out no row.")
    return [fold for fold in folds if len(fold.test)]


def _read_fold(number: np.ndarray, name: str, train: ArrayLike, test: ArrayLike) -> Fold:
    try:
        train, test = (
            number[on_host(rows) if hasattr(rows, "device") else rows] for rows in (train, test)
        )
    except IndexError as error:
        raise ValueError(f"{name} must give pairs of row numbers of X: {error}") from None
    train, is_held_out = train[train >= 0], np.zeros(len(number), dtype=bool)
    is_held_out[test[test >= 0]] = True
    if is_held_out[train].any():
        hint = " For members that are fitted already, set cv='prefit'." if name == "cv" else ""
        raise ValueError(
            f"A fold of {name} trains on rows that it holds out, which would leak y.{hint}"
        )
    if len(train) == 0:
        raise ValueError(f"A fold of {name} has no row to train on.")
    return Fold(train, np.flatnonzero(is_held_out))


def with_whole_groups(folds: list[Fold], groups: np.ndarray, name: str) -> list[Fold]:
    """In each fold, a group's rows all go where its first one does. Groups are counted from 0."""
    leaders, whole = np.unique(groups, return_index=True)[1][groups], []
    for fold in folds:
        moved = Fold(*(np.flatnonzero(np.isin(leaders, rows)) for rows in fold))
        if len(moved.train) and len(moved.test):
            whole.append(moved)
    if not whole:
        raise ValueError(
            f"No fold of {name} has a whole group on either side. The rows of a group, and the "
            "copies of a row, must stay together: pass a splitter that does so, or no groups."
        )
    return whole
