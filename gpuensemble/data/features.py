"""X as a matrix, whatever its columns hold.

For a fit, a categorical column first holds each row's index among its categories, or MISSING.
`CategoryEncoder` turns those into what the trees see, once the targets and weights are known.
"""

from collections.abc import Container, Hashable, Iterator
from numbers import Integral
from typing import Any

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.data import arrays, columns, frames
from gpuensemble.data.columns import LEVELS, NUMBERS, Coded, Column
from gpuensemble.data.encoding import PLAIN, CategoryEncoding, DatetimeEncoding, Encoding
from gpuensemble.data.sparse import as_sparse, is_sparse
from gpuensemble.data.text import inference
from gpuensemble.data.text.format import TextFormat
from gpuensemble.data.text.inference import Counts
from gpuensemble.data.text.numbers import is_scale

# float32 holds every integer up to here.
EXACT_IN_SINGLE = 2**24
NEEDS_MARK = "must hold numbers, or be among categorical_features."


def learn_features(
    X: Any, categorical_features: Any, undecided: dict[int, Counts] | None = None
) -> tuple[Matrix, Encoding]:
    """The matrix for a first fit, and its encoding with levels that have no numbers yet.

    One batch cannot say what a column of text holds. Its values are counted into `undecided`, if
    that is given, and are missing in the matrix.
    """
    X, names = _open(X, "X", fitting=True)
    marked = _read_marks(categorical_features, names, X.shape[1])
    if is_sparse(X) and marked:
        raise ValueError("categorical_features cannot be used with a sparse X.")
    if not marked and not _has_typed_columns(X):
        return _as_plain(X, "X", fitting=True), PLAIN
    levels, clocks, formats, parts = {}, {}, {}, []
    series = frames.series_of(X) if frames.is_frame(X) else None
    with _home(X).active():
        for feature, (column, label) in enumerate(
            _columns(X, names, "X", range(X.shape[1]), series)
        ):
            counts = None
            if feature in marked:
                kind = LEVELS
            elif not inference.has_text(column) or column.is_declared:
                kind = columns.kind_of(column, label) or NUMBERS
            elif undecided is not None:
                undecided[feature] = inference.count_values(column)
                kind, column = NUMBERS, np.full(X.shape[0], np.nan, np.float32)
            else:
                kind, its_format = inference.infer_kind(
                    counts := inference.count_values(column), label
                )
                if kind != LEVELS:
                    formats[feature] = its_format
                    column = _parsed(column, kind, its_format, label)
            if kind == NUMBERS:
                parts.append(_as_numbers(column, label, fitting=True))
            elif kind != LEVELS:
                clocks[feature] = DatetimeEncoding(kind, columns.choose_origin(column))
                parts.append(columns.as_seconds(column, clocks[feature].origin))
            elif feature in marked or frames.is_frame(X):
                coded = columns.as_categories(column, label)
                order = (
                    None if feature in marked else series and frames.category_order(series[feature])
                )
                levels[feature] = _learn_levels(coded, order, counts, label)
                parts.append(coded.spread(_places(coded, levels[feature], label)))
            else:
                raise ValueError(f"{label} {NEEDS_MARK}")
        return _assemble(parts), Encoding(levels, clocks, formats)


def plain_columns(frame: Any) -> list[np.ndarray]:
    """A frame's columns for a first fit, if all are arrays of numbers as they are; else none."""
    series = frames.series_of(frame)
    if not all(map(frames.is_plain, series)):
        return []
    read = list(_columns(frame, frames.column_names(frame), "X", (), series))
    if not all(isinstance(one, np.ndarray) and one.dtype.kind in "biuf" for one, _ in read):
        return []
    return [_as_numbers(column, label, fitting=True) for column, label in read]


def count_columns(X: Any, features: Container[int]) -> dict[int, Counts]:
    """The values of some columns of any type, as if they were Python objects."""
    X, names = _open(X, "X", fitting=True)
    return {
        feature: inference.count_values(columns.as_objects(column, label))
        for feature, (column, label) in enumerate(_columns(X, names, "X", features))
        if feature in features
    }


def read_features(X: Any, name: str, encoding: Encoding, *, fitting: bool = False) -> Matrix:
    """The matrix that fitted trees take, or with `fitting` the one for growing more of them."""
    if encoding.is_plain and type(X) is np.ndarray and X.dtype.kind == "f":
        return arrays.as_matrix(X, name, fitting=fitting)
    formats = encoding.formats
    by_column = bool(formats) and any(is_scale(one.unit) for one in formats.values())
    X, names = _open(X, name, fitting, encoding.is_plain, by_column)
    if encoding.is_plain and not _has_typed_columns(X):
        return _as_plain(X, name, fitting)
    if is_sparse(X):
        raise ValueError(f"{name} is sparse, but the model has categorical_features or times.")
    parts = []
    with _home(X).active():
        for feature, (column, label) in enumerate(_columns(X, names, name, encoding.categories)):
            if feature in encoding.categories:
                parts.append(_read_levels(column, label, encoding.categories[feature], fitting))
                continue
            clock = encoding.datetimes.get(feature)
            if isinstance(column, Coded) or (by_column and frames.is_frame(X)):
                known = formats.get(feature, TextFormat())
                column = _parsed(column, clock.kind if clock else NUMBERS, known, label)
            parts.append(_read_quantity(column, label, clock, fitting))
        return _assemble(parts)


def _open(
    X: Any, name: str, fitting: bool, is_plain: bool = False, by_column: bool = False
) -> tuple[Any, list[Any] | None]:
    """X as a frame, a sparse matrix or an array, and its columns' names.

    Where the encoding `is_plain`, there is no use for the names of what becomes an array. A frame
    that must be read `by_column` never does.
    """
    names = None
    if frames.is_frame(X):
        block = None if by_column else frames.as_one_block(X)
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
    X: Any,
    names: list[Any] | None,
    name: str,
    exact: Container[int],
    series: list[Any] | None = None,
) -> Iterator[tuple[Column, str]]:
    """Each column and what messages call it. The integers of those in `exact` are not rounded."""
    series = series or (frames.series_of(X) if frames.is_frame(X) else None)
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
    if not all(isinstance(item, str | tuple) for item in items):
        raise ValueError(
            "categorical_features must be None or a list of indices, of names or of booleans; "
            f"got {marks!r}."
        )
    if unknown := [str(item) for item in items if item not in (names or [])]:
        raise ValueError(f"categorical_features names {unknown}, but X has no such columns.")
    return {feature for feature, own_name in enumerate(names or []) if own_name in items}


def _learn_levels(
    column: Coded, order: list[Any] | None, counts: Counts | None, label: str
) -> CategoryEncoding:
    if counts is not None:
        return CategoryEncoding(inference.categories_of(counts, label))
    values = column.values if order is None else map(columns.as_category, order)
    names = list(dict.fromkeys(v for v in values if type(v) is str or not columns.is_missing(v)))
    return CategoryEncoding(names, is_ordered=order is not None)


def _read_levels(column: Column, label: str, levels: CategoryEncoding, fitting: bool) -> Array:
    coded = columns.as_categories(column, label)
    places = _places(coded, levels, label)
    return coded.spread(places if fitting else np.asarray(levels.numbers)[places])


def _places(column: Coded, levels: CategoryEncoding, label: str) -> np.ndarray:
    """`CategoryEncoding.places`, where a number and the text that spells it are one level."""
    places = levels.places(column.values)
    unseen = np.flatnonzero(places[:-1] < 0).tolist()
    if not unseen or not levels.names:
        return places
    name_kinds = {issubclass(one, str) for one in levels.types}
    for is_text in name_kinds:
        others = [i for i in unseen if isinstance(column.values[i], str) != is_text]
        if others := [i for i in others if not columns.is_missing(column.values[i])]:
            given = [column.values[i] for i in others]
            found = inference.match_spellings(given, levels.names, label)
            if found is not None:
                places[others] = found
            elif len(name_kinds) == 1 and places.max() < 0 and not columns.is_empty(column):
                raise ValueError(
                    f"{label} has values like {given[-1]!r}, but was fitted on {levels.names[0]!r}."
                )
    return places


def _parsed(column: Column, kind: str, known: TextFormat, label: str) -> Column:
    """A column of numbers or times without any text."""
    if is_scale(known.unit) and not columns.is_empty(column):
        is_coded = isinstance(column, Coded)
        if not is_coded or not all(isinstance(v, str) for v in inference.count_values(column)):
            raise ValueError(
                f"{label} has bare numbers where fit had text in {known.unit!r}, so their scale "
                "is not clear. Write all its values alike, as text or as numbers."
            )
    return inference.parse(column, kind, known, label) if inference.has_text(column) else column


def _read_quantity(
    column: Column, label: str, clock: DatetimeEncoding | None, fitting: bool
) -> Array:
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
    dtype = common_dtype(xp, parts)
    matrix = xp.empty((len(parts), parts[0].shape[0]), dtype=dtype, device=home.device)
    for feature, part in enumerate(parts):
        matrix[feature, :] = part if xp is np else xp.astype(part, dtype)
    return matrix.T


def common_dtype(xp: Any, parts: list[Array]) -> Any:
    return xp.float32 if all(_is_exact_in_single(xp, part) for part in parts) else xp.float64


def _is_exact_in_single(xp: Any, x: Array) -> bool:
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":  # `isdtype` would slow a single row
        return x.itemsize <= 4
    if x.dtype == xp.float32 or arrays.fits_float32(xp, x.dtype):
        return True
    return xp.isdtype(x.dtype, "integral") and arrays.largest_size(xp, x) <= EXACT_IN_SINGLE
