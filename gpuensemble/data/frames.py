"""Data frames and their series, from any library that narwhals knows."""

import sys
import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import (
    get_pyarrow,
    is_into_dataframe,
    is_into_series,
    is_pandas_dataframe,
    is_pandas_series,
    is_polars_series,
    is_pyarrow_chunked_array,
    is_pyarrow_table,
)
from scipy.sparse import issparse

from gpuensemble.aliases import ArrayLike, DType, Namespace, TableLike
from gpuensemble.data.columns import (
    FLOATS,
    MISSING,
    Cell,
    Column,
    DictionaryColumn,
    code_objects,
    common_order,
)

Frame: TypeAlias = Any  # pandas', Polars', PyArrow's or narwhals'
Series: TypeAlias = Any

_TEXT = nw.String, nw.Categorical, nw.Enum, nw.Binary
_INTEGERS = {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
# The first rows of a column, which show whether its objects are shared.
ADDRESS_SAMPLE = 4096


def is_frame(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return False
    if _is_polars(x) or is_pandas_dataframe(x):  # the quicker test first
        return True
    # narwhals takes longer to say no than a sparse row takes to predict.
    return not issparse(x) and (is_into_dataframe(x) or _is_batch(x))


def _is_polars(x: object) -> bool:
    """Predicting a row asks this often enough for narwhals' own test to show."""
    return isinstance(x, getattr(sys.modules.get("polars"), "DataFrame", ()))


def _is_batch(x: object) -> bool:
    return (pyarrow := get_pyarrow()) is not None and isinstance(x, pyarrow.RecordBatch)


def is_series(x: object) -> bool:
    return not isinstance(x, np.ndarray) and is_into_series(x)


def is_dask(x: object) -> bool:
    kind = type(x)
    return hasattr(kind, "__dask_graph__") and kind.__module__.startswith("dask")


def check_is_eager(x: TableLike, name: str) -> None:
    if is_dask(x):
        raise TypeError(f"{name} is a Dask collection, which is not taken here. Compute it first.")
    if isinstance(nw.from_native(x, pass_through=True), nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Collect it first.")


def column_names(frame: Frame) -> list[Cell]:
    if _is_polars(frame):
        return frame.columns
    return frame.columns.tolist() if is_pandas_dataframe(frame) else _wrap(frame).columns


def as_one_block(frame: Frame) -> TableLike:
    """A frame of plain floats as an array, a view if it can be; a sparse one as SciPy's."""
    if _is_polars(frame):
        polars, kinds = sys.modules["polars"], set(map(type, frame.dtypes))
        if not kinds or not kinds <= {polars.Float32, polars.Float64}:
            return None
        # Polars hands even a single row to its threads.
        return np.array([frame.row(0)], np.float64) if frame.height == 1 else frame.to_numpy()
    if not is_pandas_dataframe(frame):
        return None
    dtypes = set(frame.dtypes.tolist())
    if dtypes <= FLOATS:
        return frame.to_numpy()
    return frame.sparse.to_coo() if _are_sparse(dtypes) else None


def is_sparse_frame(x: TableLike) -> bool:
    return is_pandas_dataframe(x) and _are_sparse(set(x.dtypes.tolist()))


def _are_sparse(dtypes: set[DType]) -> bool:
    return all(d.kind in "biuf" and getattr(d, "fill_value", None) == 0 for d in dtypes)


def series_of(frame: Frame) -> list[Series]:
    """The frame's columns, as its library's series."""
    if is_pandas_dataframe(frame):
        return [series for _, series in frame.items()]
    if _is_polars(frame):
        return frame.get_columns()
    if is_pyarrow_table(table := unbatched(frame)):
        return table.columns
    return [series.to_native() for series in _wrap(frame).iter_columns()]


def is_plain(native: Series) -> bool:
    """Whether `to_numpy` reads a series rightly. Wrapping it would take longer than that."""
    if is_pandas_series(native):
        return isinstance(native.dtype, np.dtype) and native.dtype.kind != "O"
    if is_pyarrow_chunked_array(native):
        types, dtype = get_pyarrow().types, native.type
        return types.is_floating(dtype) or (types.is_integer(dtype) and not native.null_count)
    if is_polars_series(native):
        name = type(native.dtype).__name__
        return name in ("Float32", "Float64") or (name in _INTEGERS and not native.has_nulls())
    return False


def read_series(native: Series, label: str, exact: bool = False) -> Column:
    """With `exact`, integers that stand among nulls are not rounded to floats."""
    if is_plain(native):
        return native.to_numpy()
    if is_pandas_series(native) and hasattr(array := native.array, "categories"):
        return DictionaryColumn(array.codes, array.categories.tolist(), is_declared=True)
    series = nw.from_native(_decoded(native), series_only=True)
    dtype = series.dtype
    if isinstance(dtype, _TEXT):
        coded = _code(series, label)
        # Plain text may spell numbers or times, unless there is none.
        return coded._replace(is_declared=not (isinstance(dtype, nw.String) and coded.values))
    if dtype.is_nested():
        raise TypeError(f"{label} has the type {dtype}. Give each of its parts a column.")
    if dtype.is_integer() and exact and series.null_count():
        return _code(series, label)
    if isinstance(dtype, nw.Boolean):
        return series.cast(nw.Float32).to_numpy()
    if isinstance(dtype, nw.Decimal | nw.Int128 | nw.UInt128):
        return series.cast(nw.Float64).to_numpy()
    if dtype.is_numeric() or isinstance(dtype, nw.Datetime | nw.Duration | nw.Date):
        values = series.to_numpy()
        if values.dtype.kind != "O":
            return values
    return _code(series, label)


def category_order(native: Series) -> list[Cell] | None:
    """The categories of a series whose type orders them, from the lowest; else None."""
    if is_polars_series(native):
        dtype: DType = native.dtype
        return dtype.categories.to_list() if type(dtype).__name__ == "Enum" else None
    if (arrow := _as_arrow(native)) is None:
        is_ordered = getattr(native.dtype, "ordered", False)
        return native.dtype.categories.tolist() if is_ordered else None
    if getattr(arrow.type, "ordered", False):
        return common_order([chunk.dictionary.to_pylist() for chunk in arrow.chunks])
    return None


def _as_arrow(native: Series) -> Series:
    """A series as PyArrow's chunked array, if it is or wraps one; else None."""
    if is_pyarrow_chunked_array(native):
        return native
    return native.array.__arrow_array__() if hasattr(native.dtype, "pyarrow_dtype") else None


def _decoded(native: Series) -> Series:
    """A series of an Arrow type that PyArrow's functions lack, in one that they have."""
    if (arrow := _as_arrow(native)) is None:
        return native
    pa, dtype = get_pyarrow(), arrow.type
    if pa.types.is_run_end_encoded(dtype):
        return _decoded(import_module("pyarrow.compute").run_end_decode(arrow))
    if isinstance(dtype, pa.BaseExtensionType):
        return _decoded(pa.chunked_array([c.storage for c in arrow.chunks], dtype.storage_type))
    if pa.types.is_decimal(dtype) and dtype.bit_width < 128:
        return arrow.cast(pa.decimal128(dtype.precision, dtype.scale))
    if pa.types.is_string_view(dtype):
        return arrow.cast(pa.large_string())
    return arrow.cast(pa.large_binary()) if pa.types.is_binary_view(dtype) else native


def series_as_array(native: Series) -> np.ndarray:
    """A target or weights. A null is NaN, NaT or None."""
    series = nw.from_native(native := _decoded(native), series_only=True)
    if isinstance(series.dtype, nw.Decimal):
        return series.cast(nw.Float64).to_numpy()
    if series.implementation.is_pyarrow() and isinstance(series.dtype, nw.Categorical):
        return native.cast(native.type.value_type).to_numpy()
    return np.asarray(native) if series.implementation.is_pandas() else series.to_numpy()


def frame_rows(frame: Frame, rows: np.ndarray | slice) -> Frame:
    frame = frame if isinstance(rows, slice) else decoded_frame(unbatched(frame))
    return frame.iloc[rows] if is_pandas_dataframe(frame) else _wrap(frame)[rows].to_native()


def decoded_frame(frame: Frame) -> Frame:
    """A frame whose Arrow columns all have types that PyArrow and pandas can compute on."""
    if is_pyarrow_table(frame):
        return get_pyarrow().table(list(map(_decoded, frame.columns)), frame.column_names)
    for i, dtype in enumerate(frame.dtypes if is_pandas_dataframe(frame) else ()):
        if hasattr(dtype, "pyarrow_dtype"):
            series = frame.iloc[:, i]
            if (arrow := _decoded(series)) is not series:
                frame = frame.copy(deep=False)
                frame.isetitem(i, type(series.array)(arrow))
    return frame


def is_reordered(index: Series, other: Series) -> bool:
    """Whether two pandas indexes have the same labels in different orders."""
    if len(index) != len(other) or index.nlevels != other.nlevels or index.equals(other):
        return False
    return bool(index.isin(other).all() and other.isin(index).all())


def warn_if_misaligned(X: TableLike, vectors: Mapping[str, ArrayLike], name: str = "X") -> None:
    """`vectors` are the arguments, by name, that may have an entry for each row of X."""
    for own_name, vector in vectors.items() if is_pandas_dataframe(X) else ():
        is_indexed = is_pandas_series(vector) or is_pandas_dataframe(vector)
        if is_indexed and is_reordered(X.index, vector.index):
            warnings.warn(
                f"{name} and {own_name} have the same index labels in different orders. Their "
                "rows are paired by position. To pair them by label, pass "
                f"{own_name}.loc[{name}.index].",
                UserWarning,
                stacklevel=3,
            )


def frame_columns(frame: Frame, columns: np.ndarray) -> Frame:
    if is_pandas_dataframe(frame):
        return frame.iloc[:, columns]
    return _wrap(frame)[:, columns.tolist()].to_native()


def unbatched(x: TableLike) -> TableLike:
    """A PyArrow record batch as a table, which narwhals and scikit-learn know; else x itself."""
    return get_pyarrow().table(x) if _is_batch(x) else x


def _wrap(frame: Frame) -> Frame:
    return nw.from_native(unbatched(frame), eager_only=True)


def _code(series: Series, label: str) -> DictionaryColumn:
    """Each library's own hash table does this without making an object for every row."""
    native, library = series.to_native(), series.implementation
    if library.is_pandas():
        try:
            if native.dtype == object or getattr(native.dtype, "storage", None) == "python":
                return _code_by_address(np.asarray(native.array), nw.get_native_namespace(series))
            codes, values = native.array.factorize()
        except TypeError as error:
            raise TypeError(f"{label} cannot be used: {error}.") from None
        return DictionaryColumn(codes, values.tolist())
    if series.null_count() == len(series):
        return DictionaryColumn(np.full(len(series), MISSING), [])
    if library.is_pyarrow():
        coded = native.dictionary_encode().combine_chunks()
        codes = coded.indices.cast("int32").fill_null(MISSING)
        return DictionaryColumn(codes.to_numpy(), coded.dictionary.to_pylist())
    if isinstance(series.dtype, nw.Object):
        return code_objects(series.to_numpy(), label)
    if isinstance(series.dtype, nw.Categorical | nw.Enum):
        series = series.cast(nw.String)
    values = series.drop_nulls().unique().to_list()
    numbers = list(range(len(values)))
    codes = series.replace_strict(values, numbers, default=MISSING, return_dtype=nw.Int32)
    return DictionaryColumn(codes.to_numpy(), values)


def _code_by_address(objects: np.ndarray, pandas: Namespace) -> DictionaryColumn:
    """Readers of files give equal texts one object, and addresses hash faster than texts do."""
    addresses = np.frombuffer(objects.tobytes(), dtype=np.intp)
    sample = addresses[:ADDRESS_SAMPLE]
    if len(sample) < ADDRESS_SAMPLE or len(pandas.unique(sample)) > 0.9 * ADDRESS_SAMPLE:
        codes, values = pandas.factorize(objects)
        return DictionaryColumn(codes, values.tolist())
    by_address, distinct = pandas.factorize(addresses)
    one_row = np.empty(len(distinct), dtype=np.intp)
    one_row[by_address] = np.arange(len(objects))
    codes, values = pandas.factorize(objects[one_row])
    return DictionaryColumn(codes.take(by_address), values.tolist())
