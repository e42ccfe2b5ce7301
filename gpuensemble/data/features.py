"""Input validation for X, which becomes a matrix whatever its columns hold.

For a fit, a categorical column first holds each row's index among its categories, or MISSING.
`CategoryEncoder` turns those into what the trees see, once the targets and weights are known.
"""

from collections.abc import Container, Hashable, Iterator, Mapping
from numbers import Integral

import numpy as np

from gpuensemble.aliases import Array, ArrayLike, DType, Namespace, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.data import arrays, columns, frames
from gpuensemble.data.columns import CATEGORIES, NUMBERS, Cell, Column, DictionaryColumn
from gpuensemble.data.encoding import (
    PLAIN,
    CategoryEncoding,
    Conventions,
    DatetimeEncoding,
    Encoding,
)
from gpuensemble.data.records import Records, is_records
from gpuensemble.data.sparse import as_sparse, is_sparse
from gpuensemble.data.text import inference
from gpuensemble.data.text.format import TextFormat
from gpuensemble.data.text.inference import Counts
from gpuensemble.data.text.numbers import is_scale

# float32 holds every integer up to here.
EXACT_IN_SINGLE = 2**24
NOT_NUMBERS = "must hold numbers, or be among categorical_features."


def learn_features(
    X: TableLike, categorical_features: ArrayLike, undecided: dict[int, Counts] | None = None
) -> tuple[Matrix, Encoding]:
    """Return the matrix for a first fit, and an encoding whose categories have no codes yet.

    One batch cannot say what a column of text holds. Its values are counted into `undecided`, if
    that is given, and are missing in the matrix.
    """
    if is_records(X):
        raise ValueError("fit takes no dicts. Make a frame of them, as pandas.DataFrame(X) does.")
    X, names = _open(X, "X", fitting=True)
    declared = _read_categorical_features(categorical_features, names, X.shape[1])
    if is_sparse(X) and declared:
        raise ValueError("categorical_features cannot be used with a sparse X.")
    if not declared and not _has_typed_columns(X):
        return _as_plain(X, "X", fitting=True), PLAIN
    categories, datetimes, formats, parts, identifiers = {}, {}, {}, [], frozenset[int]()
    series = frames.series_of(X) if frames.is_frame(X) else None
    with _home(X).active():
        read = _columns(X, names, "X", range(X.shape[1]), series)
        for feature, (column, label) in enumerate(read):
            counts, given = None, feature in declared
            if given:
                kind = CATEGORIES
            elif not inference.has_text(column) or column.is_declared:
                kind = columns.kind_of(column, label) or NUMBERS
            elif undecided is not None:
                undecided[feature] = inference.count_values(column)
                kind, column = NUMBERS, np.full(X.shape[0], np.nan, np.float32)
            else:
                counts = inference.count_values(column)
                kind, its_format = inference.infer_kind(counts, label)
                if kind != CATEGORIES:
                    formats[feature] = its_format
                    column = _parsed(column, kind, its_format, label)
            if kind == NUMBERS:
                parts.append(_as_numbers(column, label, fitting=True))
            elif kind != CATEGORIES:
                datetimes[feature] = DatetimeEncoding(kind, columns.choose_origin(column))
                parts.append(columns.as_seconds(column, datetimes[feature].origin))
            elif given or frames.is_frame(X):
                coded = columns.as_categories(column, label)
                order = None if given else series and frames.category_order(series[feature])
                categories[feature] = _learn_categories(coded, order, counts, label)
                if counts and inference.drops_texts(counts, categories[feature].names):
                    identifiers |= {feature}
                parts.append(coded.spread(_places(coded, categories[feature], label)))
            else:
                raise ValueError(f"{label} {NOT_NUMBERS}")
        return _assemble(parts), Encoding(categories, datetimes, formats, identifiers)


def plain_columns(frame: frames.Frame) -> list[np.ndarray]:
    """A frame's columns for a first fit, if all are arrays of numbers as they are; else none."""
    series = frames.series_of(frame)
    if not all(map(frames.is_plain, series)):
        return []
    read = list(_columns(frame, frames.column_names(frame), "X", (), series))
    if not all(isinstance(one, np.ndarray) and one.dtype.kind in "biuf" for one, _ in read):
        return []
    return [_as_numbers(column, label, fitting=True) for column, label in read]


def count_columns(X: TableLike, features: Container[int]) -> dict[int, Counts]:
    """Count the values of some columns of any type, as if they were Python objects."""
    X, names = _open(X, "X", fitting=True)
    return {
        feature: inference.count_values(columns.as_objects(column, label))
        for feature, (column, label) in enumerate(_columns(X, names, "X", features))
        if feature in features
    }


def read_features(X: TableLike, name: str, encoding: Encoding, *, fitting: bool = False) -> Matrix:
    """Return the matrix that fitted trees take, or with `fitting` the one to grow more on."""
    if encoding.is_plain and type(X) is np.ndarray and X.dtype.kind == "f":
        return arrays.as_matrix(X, name, fitting=fitting)
    if encoding.conventions is not None:
        return _read_for_imported(X, name, encoding, encoding.conventions, fitting)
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
                parts.append(_read_categories(column, label, encoding.categories[feature], fitting))
                continue
            datetime = encoding.datetimes.get(feature)
            if isinstance(column, DictionaryColumn) or (by_column and names is not None):
                known = formats.get(feature, TextFormat())
                column = _parsed(column, datetime.kind if datetime else NUMBERS, known, label)
            parts.append(_read_quantity(column, label, datetime, fitting))
        return _assemble(parts)


def check_all_seen(X: TableLike, name: str, categories: Mapping[int, CategoryEncoding]) -> None:
    """Refuse a value that is neither missing nor among its column's categories."""
    X, names = _open(X, name, fitting=False)
    with (home := _home(X)).active():
        for feature, (column, label) in enumerate(_columns(X, names, name, categories)):
            if (known := categories.get(feature)) is None:
                continue
            coded = columns.as_categories(column, label)
            # Among numbers, a text such as "?" is missing.
            has_texts = any(issubclass(one, str) for one in known.types)
            is_unseen = _places(coded, known, label) < 0
            for i in np.flatnonzero(is_unseen[:-1]).tolist():
                value = coded.values[i]
                is_mark = isinstance(value, str) and not has_texts and inference.is_na(value)
                is_unseen[i] = not (is_mark or columns.is_missing(value))
            is_unseen[-1] = False
            if len(rows := np.flatnonzero(home.to_host(coded.spread(is_unseen)))):
                raise ValueError(
                    f"{label} has the category {coded.values[int(coded.codes[int(rows[0])])]!r} in "
                    f"row {rows[0]}, which fit did not see. With handle_unknown='missing', it "
                    "would count as missing."
                )


def _read_for_imported(
    X: TableLike, name: str, encoding: Encoding, conventions: Conventions, fitting: bool
) -> Matrix:
    from gpuensemble.data.conventions import as_codes, read_codes, read_sparse, with_missing

    is_frame, known = frames.is_frame(X) or isinstance(X, Records), encoding.categories
    X, names = _open(X, name, fitting, not known)
    if is_sparse(X):
        X = read_sparse(conventions, encoding, as_sparse(X, name, fitting), not is_frame, fitting)
        if isinstance(X, Sparse):
            return X
    if not known and not _has_typed_columns(X):
        return with_missing(conventions, _as_plain(X, name, fitting))
    parts = []
    with _home(X).active():
        read = as_codes(conventions, encoding, X, is_frame, _columns(X, names, name, known))
        for feature, (column, label, are_codes) in enumerate(read):
            if are_codes:
                parts.append(
                    read_codes(conventions, known[feature], feature, column, label, fitting)
                )
            elif feature in known:
                parts.append(_read_categories(column, label, known[feature], fitting))
            else:
                if isinstance(column, DictionaryColumn):
                    column = _parsed(column, NUMBERS, TextFormat(), label)
                numbers = _read_quantity(column, label, None, fitting)
                parts.append(with_missing(conventions, numbers, feature))
        return _assemble(parts)


def _open(
    X: TableLike, name: str, fitting: bool, is_plain: bool = False, by_column: bool = False
) -> tuple[TableLike, list[Cell] | None]:
    """Return X as a frame, a sparse matrix or an array, and its columns' names.

    Where the encoding `is_plain`, there is no use for the names of what becomes an array. A frame
    that must be read `by_column` never does.
    """
    names: list[Cell] | None = None
    if isinstance(X, Records):
        X, names = X.as_objects(), X.names
    elif frames.is_frame(X):
        block = None if by_column else frames.as_one_block(X)
        names = None if is_plain and block is not None else frames.column_names(X)
        X = X if block is None else block
    elif not is_sparse(X):
        X = arrays.as_array(X, name)
    arrays.check_shape(tuple(X.shape), name, fitting)
    return X, names


def _has_typed_columns(X: TableLike) -> bool:
    return frames.is_frame(X) or (isinstance(X, np.ndarray) and X.dtype.kind in "OUSTMm")


def _as_plain(X: TableLike, name: str, fitting: bool) -> Matrix:
    if is_sparse(X):
        return as_sparse(X, name, fitting)
    return arrays.as_matrix(X, name, fitting=fitting)


def _home(X: TableLike) -> Backend:
    return backend_of(np.empty(0) if frames.is_frame(X) else X, 1)


def _columns(
    X: TableLike,
    names: list[Cell] | None,
    name: str,
    exact: Container[int],
    series: list[frames.Series] | None = None,
) -> Iterator[tuple[Column, str]]:
    """Yield each column with its label for messages. Integers in `exact` are not rounded."""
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
    # What cannot be a category gets the message of a failed conversion, which scikit-learn expects.
    is_hopeless = not all(issubclass(one, Hashable) for one in types)
    if is_hopeless or types <= ({float} if exact else {float, int}):
        return arrays.to_numbers(values, label)
    return columns.code_objects(values, label)


def _read_categorical_features(
    given: ArrayLike, names: list[Cell] | None, n_features: int
) -> set[int]:
    if given is None or (isinstance(given, str) and given == "from_dtype"):
        return set()
    is_list = np.iterable(given) and not isinstance(given, str | bytes | dict)
    items: list[Cell] = list(given) if is_list else [None]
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
            f"got {given!r}."
        )
    if unknown := [str(item) for item in items if item not in (names or [])]:
        raise ValueError(f"categorical_features names {unknown}, but X has no such columns.")
    return {feature for feature, own_name in enumerate(names or []) if own_name in items}


def _learn_categories(
    column: DictionaryColumn, order: list[Cell] | None, counts: Counts | None, label: str
) -> CategoryEncoding:
    if counts is not None:
        return CategoryEncoding(inference.categories_of(counts, label))
    values = column.values if order is None else map(columns.as_category, order)
    names = list(dict.fromkeys(v for v in values if type(v) is str or not columns.is_missing(v)))
    return CategoryEncoding(names, is_ordered=order is not None)


def _read_categories(column: Column, label: str, known: CategoryEncoding, fitting: bool) -> Array:
    coded = columns.as_categories(column, label)
    places = _places(coded, known, label)
    return coded.spread(places if fitting else np.asarray(known.numbers)[places])


def _places(column: DictionaryColumn, known: CategoryEncoding, label: str) -> np.ndarray:
    """`CategoryEncoding.places`, where a number and the text that spells it are one category."""
    places = known.places(column.values)
    unseen = np.flatnonzero(places[:-1] < 0).tolist()
    if not unseen or not known.names:
        return places
    name_kinds = {issubclass(one, str) for one in known.types}
    for is_text in name_kinds:
        others = [i for i in unseen if isinstance(column.values[i], str) != is_text]
        if others := [i for i in others if not columns.is_missing(column.values[i])]:
            given = [column.values[i] for i in others]
            found = inference.match_spellings(given, known.names, label)
            if found is not None:
                places[others] = found
            elif len(name_kinds) == 1 and places.max() < 0 and not columns.is_empty(column):
                raise ValueError(
                    f"{label} has values like {given[-1]!r}, but was fitted on {known.names[0]!r}."
                )
    return places


def _parsed(column: Column, kind: str, known: TextFormat, label: str) -> Column:
    """Parse the text in a column of numbers or times."""
    if is_scale(known.unit) and not columns.is_empty(column):
        is_coded = isinstance(column, DictionaryColumn)
        if not is_coded or not all(isinstance(v, str) for v in inference.count_values(column)):
            raise ValueError(
                f"{label} has bare numbers where fit had text in {known.unit!r}, so their scale "
                "is not clear. Write all its values alike, as text or as numbers."
            )
    return inference.parse(column, kind, known, label) if inference.has_text(column) else column


def _read_quantity(
    column: Column, label: str, datetime: DatetimeEncoding | None, fitting: bool
) -> Array:
    is_coded = isinstance(column, DictionaryColumn)
    kind = columns.kind_of(column._replace(is_declared=False) if is_coded else column, label)
    expected = NUMBERS if datetime is None else datetime.kind
    if kind == expected:
        if datetime is None:
            return _as_numbers(column, label, fitting)
        return columns.as_seconds(column, datetime.origin)
    if not columns.is_empty(column):
        raise ValueError(f"{label} must hold {expected}, as it did in fit; it holds {kind}.")
    rows = column.codes if is_coded else column
    xp = backend_of(rows).xp
    return xp.full_like(rows, xp.nan, dtype=xp.float32)


def _as_numbers(column: Column, label: str, fitting: bool) -> Array:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        return column
    if isinstance(column, DictionaryColumn):
        if fitting:
            arrays.check_objects_told_apart(column.values, label)
        return columns.as_numbers(column)
    xp = np if isinstance(column, np.ndarray) else backend_of(column).xp
    arrays.check_real(xp, column.dtype, label)
    if fitting:
        arrays.check_told_apart(xp, column, label)
    return column


def _assemble(parts: list[Array]) -> Array:
    """Stack the columns, each contiguous: in float32 if that changes no value."""
    home = backend_of(parts[0], 1)
    xp = home.xp
    dtype = common_dtype(xp, parts)
    matrix = xp.empty((len(parts), parts[0].shape[0]), dtype=dtype, device=home.device)
    for feature, part in enumerate(parts):
        matrix[feature, :] = part if xp is np else xp.astype(part, dtype)
    return matrix.T


def common_dtype(xp: Namespace, parts: list[Array]) -> DType:
    return xp.float32 if all(_is_exact_in_single(xp, part) for part in parts) else xp.float64


def _is_exact_in_single(xp: Namespace, x: Array) -> bool:
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":  # `isdtype` would slow a single row
        return x.itemsize <= 4
    if x.dtype == xp.float32 or arrays.fits_float32(xp, x.dtype):
        return True
    return xp.isdtype(x.dtype, "integral") and arrays.largest_size(xp, x) <= EXACT_IN_SINGLE
