"""Input validation for arrays, in whatever form users hold them."""

import warnings
from collections.abc import Iterable

import numpy as np
from array_api_compat import is_array_api_obj
from scipy.sparse import issparse
from sklearn.exceptions import DataConversionWarning

from gpuensemble.aliases import Array, ArrayLike, DType, Namespace, TableLike
from gpuensemble.backends import backend_of, is_device_dtype, move
from gpuensemble.backends.dlpack import adopt, is_cupy_sparse, is_tensor
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data import frames
from gpuensemble.data.columns import FLOATS, Cell

# Rows are numbered in 32 bits, and so are the up to 2 * n_rows nodes of a tree.
MAX_ROWS = 2**30
# Columns are numbered in 32 bits.
MAX_COLUMNS = 2**31 - 1
# float64 holds every integer up to here.
EXACT_INTEGERS = 2**53


class Columns(list[np.ndarray]):
    """A target of several outputs, each with a dtype of its own."""

    def __init__(self, columns: Iterable[np.ndarray] = (), names: list[str] | None = None) -> None:
        super().__init__(columns)
        self.names = names


def as_array(x: ArrayLike, name: str) -> Array:
    """Return x as a plain NumPy array, unless it is an array of another Array API library."""
    if isinstance(x, np.ma.MaskedArray):
        if not np.ma.is_masked(x):
            return np.asarray(x)
        return np.where(x.mask, np.nan, x.data if x.dtype.kind == "f" else x.data.astype(object))
    if not isinstance(x, np.ndarray):
        if issparse(x) or is_cupy_sparse(x):
            raise TypeError(f"{name} is sparse, which only X may be. Pass {name}.toarray().")
        if is_tensor(x):
            return adopt(x, name)
        if frames.is_series(x):
            return frames.series_as_array(x)
        frames.check_is_eager(x, name)
        if is_array_api_obj(x) and not isinstance(x, np.generic):
            return x
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if array.dtype.kind == "U" and isinstance(x, list | tuple):
        # NumPy spells out whatever stands among strings, NaN included.
        as_given = np.array(x, dtype=object)
        return array if all(isinstance(item, str) for item in as_given.flat) else as_given
    return array


def as_matrix(X: Array, name: str = "X", *, fitting: bool = False) -> Array:
    """Return numbers as a float32 or float64 matrix, copied only if they have another dtype."""
    check_shape(tuple(X.shape), name, fitting)
    if isinstance(X, np.ndarray) and X.dtype in FLOATS and X.flags.aligned:
        return X
    home = backend_of(X)
    xp = home.xp
    with home.active():
        check_real(xp, X.dtype, name)
        if X.dtype in (xp.float32, xp.float64) and not isinstance(X, np.ndarray):
            return X
        for i in range(X.shape[1]) if fitting and _is_beyond_float(xp, X) else ():
            check_told_apart(xp, X[:, i], f"Column {i} of {name}")
        return xp.astype(X, xp.float32 if fits_float32(xp, X.dtype) else xp.float64)


def as_host_table(X: TableLike) -> TableLike:
    """Return X for another library's estimator, which validates it: a frame stays a frame."""
    if issparse(X):
        X = X.tocsr()
    elif is_cupy_sparse(X):
        X = X.get().tocsr()
    elif not frames.is_frame(X):
        X = on_host(as_array(X, "X"))
    check_shape(X.shape, "X", fitting=False)
    return X


def target_columns(y: ArrayLike) -> list[Array]:
    """Split a target that may have several outputs into vectors."""
    if isinstance(y, Columns):
        return list(y)
    if not isinstance(y, np.ndarray) and frames.is_frame(y) and y.shape[1] > 0:
        return list(map(frames.series_as_array, frames.series_of(y)))
    y = as_array(y, "y")
    return [y[:, i] for i in range(y.shape[1])] if y.ndim == 2 and y.shape[1] > 0 else [y]


def target_names(y: ArrayLike) -> list[str] | None:
    """Those of a frame of several targets, unless they are only pandas' positions."""
    if isinstance(y, Columns):
        return y.names
    names = frames.column_names(y) if y is not None and frames.is_frame(y) else []
    return list(map(str, names)) if names[1:] and names != list(range(len(names))) else None


def is_column(value: Cell) -> bool:
    return isinstance(value, list) or len(getattr(value, "shape", ())) == 1


def has_no_rows(X: TableLike) -> bool:
    if type(X) in (list, tuple):
        return not X
    if type(X) is dict:  # a row, unless it has columns
        return bool(X) and all(is_column(value) and len(value) == 0 for value in X.values())
    return not frames.is_dask(X) and getattr(X, "shape", ())[:1] == (0,)


def on_host(x: Array) -> np.ndarray:
    if isinstance(x, np.ndarray):
        return x
    with (backend := backend_of(x)).active():
        return backend.to_host(x)


def host_columns(y: ArrayLike) -> list[np.ndarray]:
    return Columns(map(on_host, target_columns(y)), target_names(y))


def join_columns(parts: list[list[np.ndarray]]) -> ArrayLike:
    """Concatenate the `host_columns` of consecutive rows. None if they have no column."""
    columns = Columns(map(np.concatenate, zip(*parts, strict=True)))
    columns.names = getattr(parts[0], "names", None) if parts else None
    return columns if len(columns) > 1 else columns[0] if columns else None


def as_vector(x: ArrayLike, name: str, n_rows: int) -> Array:
    """Return x as a one-dimensional array of any dtype, with an entry for each row."""
    x = as_array(x, name)
    if x.ndim == 2 and x.shape[1] == 1:
        warnings.warn(
            f"A column-vector {name} was passed when a 1d array was expected. "
            f"Please change the shape of {name} to (n_samples,).",
            DataConversionWarning,
            stacklevel=2,
        )
        x = x[:, 0]
    if x.ndim != 1:
        raise ValueError(f"{name} should be a 1d array; got shape {tuple(x.shape)}.")
    if x.shape[0] != n_rows:
        raise ValueError(f"{name} has {x.shape[0]} entries, but there are {n_rows} rows.")
    return x


def as_finite(x: ArrayLike, name: str, n_rows: int, backend: Backend) -> Array:
    """Return x as a finite float64 vector on the backend's device."""
    xp = backend.xp
    x = as_vector(x, name, n_rows)
    if isinstance(x, np.ndarray) and not is_device_dtype(x.dtype):
        x = to_numbers(x, name)
    x = move(x, backend)
    check_real(xp, x.dtype, name)
    x = xp.astype(x, xp.float64, copy=False)
    if not xp.all(xp.isfinite(x)):
        raise ValueError(f"{name} contains NaN or infinity.")
    return x


def check_shape(shape: tuple[int, ...], name: str, fitting: bool) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"{name} should be a 2D array; got shape {shape}. Reshape your data with "
            f"{name}.reshape(-1, 1) for one feature or {name}.reshape(1, -1) for one row."
        )
    for size, what in zip(shape, ("sample(s)", "feature(s)"), strict=True):
        if size == 0:
            raise ValueError(
                f"{name} has 0 {what} (shape={shape}) while a minimum of 1 is required."
            )
    check_size(shape, name, fitting)


def check_size(shape: tuple[int, ...], name: str, fitting: bool) -> None:
    if fitting and shape[0] > MAX_ROWS:
        raise ValueError(f"{name} has {shape[0]:,} rows; a fit takes at most {MAX_ROWS:,}.")
    if len(shape) == 2 and shape[1] > MAX_COLUMNS:
        raise ValueError(f"{name} has {shape[1]:,} columns; the limit is {MAX_COLUMNS:,}.")


def check_real(xp: Namespace, dtype: DType, name: str) -> None:
    on_host = isinstance(dtype, np.dtype)
    if dtype.kind == "c" if on_host else xp.isdtype(dtype, "complex floating"):
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    if on_host and dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers; it has dtype {dtype}.")


def fits_float32(xp: Namespace, dtype: DType) -> bool:
    if xp.isdtype(dtype, "integral"):
        return xp.iinfo(dtype).bits <= 16
    return xp.isdtype(dtype, "bool") or xp.finfo(dtype).bits <= 32


def to_numbers(x: np.ndarray, name: str) -> np.ndarray:
    if x.dtype.kind != "O":
        check_real(np, x.dtype, name)
    try:
        return x.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must hold numbers: {error}") from None


def largest_size(xp: Namespace, integers: Array) -> int:
    return max(int(xp.max(integers)), -int(xp.min(integers))) if integers.shape[0] else 0


def _is_beyond_float(xp: Namespace, x: Array) -> bool:
    is_wide = xp.isdtype(x.dtype, "integral") and xp.iinfo(x.dtype).bits == 64
    return is_wide and largest_size(xp, x) > EXACT_INTEGERS


def check_told_apart(xp: Namespace, x: Array, name: str) -> None:
    """Refuse a column in which float64 would merge integers that deserve a bin each."""
    if _is_beyond_float(xp, x):
        distinct = xp.unique_values(x)
        as_float = xp.unique_values(xp.astype(distinct, xp.float64))
        _check_not_merged(distinct.shape[0], as_float.shape[0], name)


def check_objects_told_apart(values: list[Cell], name: str) -> None:
    integers = {value for value in values if type(value) is int}
    _check_not_merged(len(integers), len(set(map(float, integers))), name)


def _check_not_merged(n_distinct: int, n_as_float: int, name: str) -> None:
    if n_as_float < min(n_distinct, LAST_BIN):
        raise ValueError(
            f"{name} has integers beyond 2**53 that float64 cannot tell apart. "
            "Subtract a constant from it."
        )
