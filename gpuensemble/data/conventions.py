"""Reading X as XGBoost or LightGBM does, for a model that was imported from one of them."""

from collections.abc import Iterable, Iterator

import numpy as np
from narwhals.dependencies import is_pandas_dataframe

from gpuensemble.aliases import Array, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.matrices import Matrix, Sparse
from gpuensemble.data import columns, frames
from gpuensemble.data.columns import MISSING, NUMBERS, Column, DictionaryColumn
from gpuensemble.data.encoding import CategoryEncoding, Conventions, Encoding


def with_missing(conventions: Conventions, X: Matrix, feature: int | None = None) -> Matrix:
    """NaN for the values that count as missing, in a matrix or in that feature's column."""
    marked = conventions.marked
    if conventions.missing is None or not (marked is None or feature in (None, *marked)):
        return X
    values, (low, high) = X.data if isinstance(X, Sparse) else X, conventions.missing
    with (backend := backend_of(values)).active():
        xp = backend.xp
        exact = xp.astype(values, xp.float64, copy=False)
        is_missing = (exact >= low) & (exact <= high)
        if marked is not None and feature is None:
            is_marked = backend.from_host(np.isin(np.arange(X.shape[1]), marked))
            is_missing &= xp.take(is_marked, X.indices) if isinstance(X, Sparse) else is_marked
        values = xp.where(is_missing, xp.nan, values if values.dtype == xp.float32 else exact)
    return X._replace(data=values) if isinstance(X, Sparse) else values


def read_sparse(
    conventions: Conventions, encoding: Encoding, X: Sparse, is_own: bool, fitting: bool
) -> Matrix:
    """X with what its unstored entries stand for, and dense if the kernels cannot take it so.

    `is_own` is false for the matrix of a frame's sparse columns, whose gaps hold zeros.
    """
    if conventions.library == "XGBoost" and is_own:
        X = X._replace(unstored=np.nan)
    elif conventions.missing and conventions.missing[0] <= 0.0 <= conventions.missing[1]:
        # Under zero_as_missing, NaN and 0 go together at the unmarked features too.
        X = X if encoding.categories else X._replace(unstored=np.nan)
    if not encoding.categories and not (fitting and X.unstored != 0.0):
        return with_missing(conventions, X)
    with (backend := backend_of(X.data)).active():
        xp = backend.xp
        dense = xp.full(X.shape, X.unstored, dtype=X.dtype, device=backend.device)
        entries = xp.arange(X.data.shape[0], device=backend.device)
        dense[xp.searchsorted(X.indptr[1:], entries, side="right"), X.indices] = X.data
    return dense


def as_codes(
    conventions: Conventions,
    encoding: Encoding,
    X: TableLike,
    is_frame: bool,
    read: Iterable[tuple[Column, str]],
) -> Iterator[tuple[Column, str, bool]]:
    """Each column and its label, and whether its numbers are codes rather than categories' names.

    An array holds codes. So does a frame, where the model knows no names.
    """
    read = list(read)
    typed = [
        feature
        for feature, (column, _) in enumerate(read)
        if isinstance(column, DictionaryColumn) and column.is_declared
    ]
    lists, unnamed = conventions.frame_categories, set(conventions.unnamed)
    by_feature = {}
    named = encoding.categories.keys() - unnamed
    if is_frame and lists is not None and (len(named) != len(lists) or not named >= set(typed)):
        if len(typed) != len(lists):
            raise ValueError(
                f"The model was fitted on a frame with {len(lists)} categorical column(s), which "
                f"LightGBM knows only by their order; X has {len(typed)}."
            )
        by_feature, is_frame = dict(zip(typed, lists, strict=True)), False
    for feature, (column, label) in enumerate(read):
        order = by_feature.get(feature)
        if order is None and feature in unnamed and feature in typed:
            series = frames.series_of(X)[feature]
            order = column.values if is_pandas_dataframe(X) else frames.category_order(series)
            if order is None:
                raise ValueError(
                    f"{label} must hold codes, or be a pandas category or a Polars enum in the "
                    "order of the fit: the model does not have the names of its categories."
                )
        if order is not None:
            places = CategoryEncoding(order).places(column.values)
            column = column.spread(np.where(places == MISSING, np.nan, places))
        is_code = feature in encoding.categories and (feature in unnamed or not is_frame)
        yield column, label, is_code and columns.kind_of(column, label) == NUMBERS


def read_codes(
    conventions: Conventions,
    known: CategoryEncoding,
    feature: int,
    column: Column,
    label: str,
    fitting: bool,
) -> Array:
    """The categories' numbers, or if `fitting` their places."""
    coded = columns.as_categories(column, label)
    given = [np.nan if columns.is_missing(value) else value for value in coded.values]
    codes = with_missing(conventions, np.array([*given, np.nan], dtype=np.float64), feature)
    if conventions.library == "XGBoost":
        with np.errstate(over="ignore", under="ignore"):
            codes = np.floor(codes.astype(np.float32))
    codes = np.trunc(codes)
    if feature in conventions.unnamed:
        places = known.places(codes[:-1].tolist())
    else:
        places = np.where((codes >= 0) & (codes < len(known.names)), codes, MISSING).astype(np.intp)
    numbers = np.asarray(known.numbers)[places]
    numbers[(places == MISSING) & ~np.isnan(codes)] = known.unseen
    return coded.spread(places if fitting else numbers)
