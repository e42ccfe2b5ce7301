"""X as a matrix, whatever its columns hold.

For a fit, a categorical column first holds each row's place among `Levels.names`, or MISSING.
`data.levels` turns those into what the trees see, once the targets and weights are known.
"""

from collections.abc import Container, Hashable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from gpuensemble.backends import backend_of
from gpuensemble.backends.matrices import Matrix
from gpuensemble.backends.protocol import Array, Backend
from gpuensemble.data import arrays, columns, frames
from gpuensemble.data.columns import LEVELS, NUMBERS, Coded, Column
from gpuensemble.data.encoding import PLAIN, Clock, Encoding, Levels
from gpuensemble.data.sparse import as_sparse, is_sparse

# float32 holds every integer up to here.
EXACT_IN_SINGLE = 2**24


def learn_features(X: Any, categorical_features: Any) -> tuple[Matrix, Encoding]:
    """The matrix for a first fit, and its encoding with levels that have no numbers yet."""
    X, names = _open(X, "X", fitting=True)
    marked = _read_marks(categorical_features, names, X.shape[1])
    if is_sparse(X) and marked:
        raise ValueError("categorical_features cannot be used with a sparse X.")
    if not marked and not _has_typed_columns(X):
        return _as_plain(X, "X", fitting=True), PLAIN
    levels, clocks, parts = {}, {}, []
    series = frames.series_of(X) if frames.is_frame(X) else []
    with _home(X).active():
        for feature, (column, label) in enumerate(_columns(X, names, "X", range(X.shape[1]))):
            kind = LEVELS if feature in marked else columns.kind_of(column, label) or NUMBERS
            if kind == NUMBERS:
                parts.append(_as_numbers(column, label, fitting=True))
            elif kind != LEVELS:
                clocks[feature] = Clock(kind, columns.choose_origin(column))
                parts.append(columns.as_seconds(column, clocks[feature].origin))
            elif feature in marked or frames.is_frame(X):
                coded = columns.as_levels(column, label)
                order = None if feature in marked else frames.category_order(series[feature])
                values = coded.values if order is None else map(columns.as_level, order)
                present = (v for v in values if type(v) is str or not columns.is_missing(v))
                distinct = list(dict.fromkeys(present))
                levels[feature] = Levels(distinct) if order is None else Levels.ordered(distinct)
                parts.append(coded.spread(levels[feature].places(coded.values)))
            else:
                raise ValueError(f"{label} must hold numbers, or be among categorical_features.")
        return _assemble(parts), Encoding(levels, clocks)


def read_features(X: Any, name: str, encoding: Encoding, *, fitting: bool = False) -> Matrix:
    """The matrix that fitted trees take, or with `fitting` the one for growing more of them."""
    if encoding.is_plain and type(X) is np.ndarray and X.dtype.kind == "f":
        return arrays.as_matrix(X, name, fitting=fitting)
    X, names = _open(X, name, fitting, is_plain=encoding.is_plain)
    if encoding.is_plain and not _has_typed_columns(X):
        return _as_plain(X, name, fitting)
    if is_sparse(X):
        raise ValueError(f"{name} is sparse, but the model has categorical_features or times.")
    parts = []
    with _home(X).active():
        for feature, (column, label) in enumerate(_columns(X, names, name, encoding.levels)):
            if feature in encoding.levels:
                parts.append(_read_levels(column, label, encoding.levels[feature], fitting))
            else:
                parts.append(_read_quantity(column, label, encoding.clocks.get(feature), fitting))
        return _assemble(parts)


def _open(X: Any, name: str, fitting: bool, is_plain: bool = False) -> tuple[Any, list[Any] | None]:
    """X as a frame, a sparse matrix or an array, and its columns' names.

    Where the encoding `is_plain`, there is no use for the names of what becomes an array.
    """
    names = None
    if frames.is_frame(X):
        block = frames.as_one_block(X)
        names = None if is_plain and block is not None else frames.column_names(X)
        X = X if block is None else block
    elif not is_sparse(X):
        X = arrays.as_array(X, name)
    arrays.check_shape(tuple(X.shape), name, fitting)
    return X, names


def _has_typed_columns(X: Any) -> bool:
    return frames.is_frame(X) or (isinstance(X, np.ndarray) and X.dtype.kind in "OUSTMm")


def _as_plain(X: Any, name: str, fitting: bool) -> Matrix:
    return (
        as_sparse(X, name, fitting) if is_sparse(X) else arrays.as_matrix(X, name, fitting=fitting)
    )


def _home(X: Any) -> Backend:
    return backend_of(np.empty(0) if frames.is_frame(X) else X, 1)


def _columns(
    X: Any, names: list[Any] | None, name: str, exact: Container[int]
) -> Iterator[tuple[Column, str]]:
    """Each column and what messages call it. The integers of those in `exact` are not rounded."""
    series = frames.series_of(X) if frames.is_frame(X) else None
    for feature, own_name in enumerate(range(X.shape[1]) if names is None else names):
        label = f"Column {own_name!r} of {name}"
        if series is not None:
            yield frames.read_series(series[feature], label, feature in exact), label
        elif isinstance(X, np.ndarray) and X.dtype.kind in "OUST":
            yield _read_objects(X[:, feature], label, feature in exact), label
        else:
            yield X[:, feature], label


def _read_objects(values: np.ndarray, label: str, exact: bool) -> Column:
    types = set(map(type, values.tolist()))
    # What cannot be a level gets the message of a failed conversion, which scikit-learn expects.
    is_hopeless = not all(issubclass(one, Hashable) for one in types)
    if is_hopeless or types <= ({float} if exact else {float, int}):
        return arrays.to_numbers(values, label)
    return columns.code_objects(values, label)


def _read_marks(marks: Any, names: list[Any] | None, n_features: int) -> set[int]:
    if marks is None or (isinstance(marks, str) and marks == "from_dtype"):
        return set()
    is_list = np.iterable(marks) and not isinstance(marks, str | bytes | dict)
    items: list[Any] = list(marks) if is_list else [None]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != n_features:
            raise ValueError(
                f"As a mask, categorical_features must have {n_features} entries; got {len(items)}."
            )
        return set(np.flatnonzero(items).tolist())
    if all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
        if outside := [int(item) for item in items if not 0 <= item < n_features]:
            raise ValueError(
                f"categorical_features must be indices from 0 to {n_features - 1}; got {outside}."
            )
        return set(map(int, items))
    if not all(isinstance(item, str) for item in items):
        raise ValueError(
            "categorical_features must be None or a list of indices, of names or of booleans; "
            f"got {marks!r}."
        )
    if unknown := [str(item) for item in items if item not in (names or [])]:
        raise ValueError(f"categorical_features names {unknown}, but X has no such columns.")
    return {feature for feature, own_name in enumerate(names or []) if own_name in items}


def _read_levels(column: Column, label: str, levels: Levels, fitting: bool) -> Array:
    coded = columns.as_levels(column, label)
    places = levels.places(coded.values)
    # Numbers in place of text, or the reverse, would all pass for unseen levels.
    if levels.names and places.max() < 0 and not columns.is_empty(column):
        given = [value for value in coded.values if not columns.is_missing(value)]
        is_text = {isinstance(value, str) for value in given}
        if is_text.isdisjoint(issubclass(one, str) for one in levels.types):
            raise ValueError(
                f"{label} has values like {given[-1]!r}, but was fitted on {levels.names[0]!r}."
            )
    return coded.spread(places if fitting else np.asarray(levels.numbers)[places])


def _read_quantity(column: Column, label: str, clock: Clock | None, fitting: bool) -> Array:
    is_coded = isinstance(column, Coded)
    kind = (
        columns.kind_of_values(column.values, label) if is_coded else columns.kind_of(column, label)
    )
    expected = NUMBERS if clock is None else clock.kind
    if kind == expected:
        if clock is None:
            return _as_numbers(column, label, fitting)
        return columns.as_seconds(column, clock.origin)
    if not columns.is_empty(column):
        raise ValueError(f"{label} must hold {expected}, as it did in fit; it holds {kind}.")
    rows = column.codes if is_coded else column
    xp = backend_of(rows).xp
    return xp.full_like(rows, xp.nan, dtype=xp.float32)


def _as_numbers(column: Column, label: str, fitting: bool) -> Array:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return column
    if isinstance(column, Coded):
        if fitting:
            arrays.check_objects_told_apart(column.values, label)
        return columns.as_numbers(column)
    xp = np if isinstance(column, np.ndarray) else backend_of(column).xp
    arrays.check_real(xp, column.dtype, label)
    if fitting:
        arrays.check_told_apart(xp, column, label)
    return column


def _assemble(parts: list[Array]) -> Array:
    """A new matrix of those columns, each contiguous: in float32 if that changes no value."""
    home = backend_of(parts[0], 1)
    xp = home.xp
    dtype = xp.float32 if all(_is_exact_in_single(xp, part) for part in parts) else xp.float64
    matrix = xp.empty((len(parts), parts[0].shape[0]), dtype=dtype, device=home.device)
    for feature, part in enumerate(parts):
        matrix[feature, :] = part if xp is np else xp.astype(part, dtype)
    return matrix.T


def _is_exact_in_single(xp: Any, x: Array) -> bool:
    if x.dtype == xp.float32 or arrays.fits_float32(xp, x.dtype):
        return True
    return xp.isdtype(x.dtype, "integral") and arrays.largest_size(xp, x) <= EXACT_IN_SINGLE
