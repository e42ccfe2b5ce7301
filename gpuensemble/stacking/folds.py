"""Which rows each fold fits and predicts."""

from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection

from gpuensemble.base import parameters as valid
from gpuensemble.stacking.tables import cut, on_host

DEFAULT_FOLDS = 5
# By whether there are classes, and whether there are groups.
_SPLITTERS = {
    (False, False): model_selection.KFold,
    (False, True): model_selection.GroupKFold,
    (True, False): model_selection.StratifiedKFold,
    (True, True): model_selection.StratifiedGroupKFold,
}


class Fold(NamedTuple):
    train: np.ndarray
    test: np.ndarray  # ascending and distinct


def make_folds(
    cv: Any, X: Any, y: Any, groups: Any, kept: np.ndarray | None, stratify: bool
) -> list[Fold]:
    """Folds of the `kept` rows, numbered among those. X, y and groups have all given rows."""
    if cv is None or valid.is_integer(cv):
        cv = _SPLITTERS[stratify, groups is not None](int(cv or DEFAULT_FOLDS))
        y = y if stratify else None
    elif groups is not None and not hasattr(cv, "split"):
        raise ValueError("groups has no effect when cv lists the folds. Pass a splitter instead.")
    # Other splitters may hold something for each given row, so they must see them all.
    is_stock = getattr(model_selection, type(cv).__name__, None) is type(cv)
    if is_stock and not isinstance(cv, model_selection.PredefinedSplit):
        X, y, groups, kept = cut(X, kept), cut(y, kept), cut(groups, kept), None
    number = np.arange(X.shape[0])
    if kept is not None:
        number = np.full(X.shape[0], -1)
        number[kept] = np.arange(len(kept))
    pairs = cv.split(X, on_host(y), groups) if hasattr(cv, "split") else cv
    folds = [_read_fold(number, train, test) for train, test in pairs]
    if not any(len(fold.test) for fold in folds):
        raise ValueError("cv holds out no row, so the final estimator has nothing to learn from.")
    return [fold for fold in folds if len(fold.test)]


def _read_fold(number: np.ndarray, train: Any, test: Any) -> Fold:
    try:
        train, test = (number[on_host(rows)] for rows in (train, test))
    except IndexError as error:
        raise ValueError(f"cv must give pairs of row numbers of X: {error}") from None
    train, is_held_out = train[train >= 0], np.zeros(len(number), dtype=bool)
    is_held_out[test[test >= 0]] = True
    if is_held_out[train].any():
        raise ValueError(
            "A fold of cv trains on rows that it holds out, which would leak y to the final "
            "estimator. For members that are fitted already, set cv='prefit'."
        )
    if len(train) == 0:
        raise ValueError("A fold of cv has no row to train on.")
    return Fold(train, np.flatnonzero(is_held_out))
