"""Which rows each fold fits and predicts. Groups and copies of a row stay together."""

from typing import Any, TypeAlias

import numpy as np
from sklearn import model_selection

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.base import parameters as valid
from gpuensemble.data.copies import Copies, find_copies
from gpuensemble.data.features import learn_features
from gpuensemble.data.folds import (
    Fold,
    is_stock,
    read_folds,
    stock_folds,
    takes_groups,
    with_whole_groups,
)
from gpuensemble.data.frames import is_frame, is_sparse_frame, series_of
from gpuensemble.data.groups import joined, read_group_ids
from gpuensemble.data.sparse import is_sparse
from gpuensemble.stacking.tables import on_host, table_backend, take

# A number of folds, "prefit", a splitter, or pairs of train and test rows.
CrossValidation: TypeAlias = Any

DEFAULT_FOLDS = 5
# Fewer copies cannot mislead the final estimator, and leave the folds as scikit-learn has them.
MIN_COPIED_FRACTION = 0.01
# By whether there are classes, and whether there are groups.
_SPLITTERS = {
    (False, False): model_selection.KFold,
    (False, True): model_selection.GroupKFold,
    (True, False): model_selection.StratifiedKFold,
    (True, True): model_selection.StratifiedGroupKFold,
}


def make_folds(
    cv: CrossValidation,
    X: TableLike,
    y: ArrayLike,
    groups: ArrayLike,
    kept: np.ndarray | None,
    stratify: bool,
) -> list[Fold]:
    """Folds of the `kept` rows, numbered among those. X, y and groups have all given rows."""
    n_rows, is_count = X.shape[0], cv is None or valid.is_integer(cv)
    if not is_count and not hasattr(cv, "split"):
        if groups is not None:
            raise ValueError(
                "groups has no effect when cv lists the folds. Pass a splitter instead."
            )
        return read_folds(cv, "cv", n_rows, kept)
    if is_count:
        cv = _SPLITTERS[stratify, groups is not None](int(cv or DEFAULT_FOLDS))
    target = take(y, kept)
    copies = _copies(take(X, kept), target, stratify)
    ids = joined(read_group_ids(groups, n_rows, kept), copies)
    if is_stock(cv):
        if copies is None and takes_groups(cv):
            ids = None  # it goes by the order of the user's own labels
        labels = None if is_count and not stratify else on_host(target)
        return stock_folds(cv, "cv", labels, target.shape[0], take(groups, kept), ids)
    folds = read_folds(cv.split(X, on_host(y), groups), "cv", n_rows, kept)
    return folds if ids is None else with_whole_groups(folds, ids, "cv")


def _copies(X: TableLike, y: ArrayLike, has_classes: bool) -> Copies | None:
    if 0 in X.shape:  # for the members to refuse
        return None
    copies = find_copies(_as_numbers(X), _as_numbers(y), has_classes)
    has_many = copies is not None and copies.n_distinct < (1 - MIN_COPIED_FRACTION) * y.shape[0]
    return copies if has_many else None


def _as_numbers(X: TableLike) -> Matrix:
    """Whatever the members take, as a matrix whose rows are equal where those of X are."""
    if is_sparse(X) or is_sparse_frame(X):
        return learn_features(X, None)[0]
    if is_frame(X):
        columns = [np.asarray(series) for series in series_of(X)]
    elif isinstance(X, np.ndarray) and X.dtype.kind not in "biuf":
        columns = list(X.reshape(len(X), -1).T)
    else:
        xp = table_backend(X).xp
        table = xp.reshape(X, (X.shape[0], -1))
        return table if table.dtype == xp.float32 else xp.astype(table, xp.float64, copy=False)
    numbers = np.column_stack([x if x.dtype.kind in "biuf" else _codes(x) for x in columns])
    # Documents do not recur by chance, as whole numbers do.
    return numbers + (0.5 if len(X.shape) == 1 else 0.0)


def _codes(column: np.ndarray) -> np.ndarray:
    codes: dict[str, int] = {}
    return np.array([codes.setdefault(repr(value), len(codes)) for value in column.tolist()])
