"""The user's X, sliced by rows and joined to predictions without changing its type."""

from collections.abc import Sequence

import narwhals.stable.v2 as nw
import numpy as np
from array_api_compat import is_array_api_obj
from scipy import sparse

from gpuensemble.aliases import Array, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Sparse
from gpuensemble.data.arrays import as_array, check_size
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.features import learn_features, read_features
from gpuensemble.data.frames import decoded_frame, frame_columns, is_frame
from gpuensemble.data.matrix import host_rows
from gpuensemble.data.sparse import is_sparse

Passthrough = bool | Sequence[int | str]


def as_table(X: TableLike, fitting: bool = False) -> TableLike:
    """X in a form that can be sliced by rows. The members validate its contents."""
    if not is_sparse(X) and not is_frame(X):
        X = as_array(X, "X")
    if len(X.shape) == 0:
        raise ValueError("X should have a row for each sample; got a scalar.")
    if X.shape[0] == 0:
        raise ValueError(f"X has 0 sample(s) (shape={X.shape}) while a minimum of 1 is required.")
    check_size(tuple(X.shape), "X", fitting)
    return X.tocsr() if is_sparse(X) else decoded_frame(X) if fitting else X


def table_backend(X: TableLike) -> Backend:
    """The backend on which a table lives."""
    if isinstance(X, np.ndarray):
        return backend_of(X)
    values = X.data if is_sparse(X) else X
    return backend_of(values if is_array_api_obj(values) else np.empty(0))


def on_host(X: TableLike) -> TableLike:
    if isinstance(X, np.ndarray):
        return X
    if is_sparse(X):
        return X if sparse.issparse(X) else X.get()
    return table_backend(X).to_host(X) if is_array_api_obj(X) else X


def take(X: TableLike, rows: np.ndarray | None) -> TableLike:
    """Some rows of a table or vector; all of them for None."""
    if X is None or rows is None:
        return X
    if isinstance(X, np.ndarray) or sparse.issparse(X) or is_frame(X):
        return host_rows(X, rows)
    with (backend := table_backend(X)).active():
        index = backend.from_host(rows)
        return X[index] if is_sparse(X) else backend.xp.take(X, index, axis=0)


def find_columns(passthrough: Passthrough, names: list[str], n_columns: int) -> list[int]:
    """The positions of the columns to pass through."""
    if isinstance(passthrough, bool | np.bool_):
        return list(range(n_columns)) if passthrough else []
    position: dict[int | str, int] = {i: i for i in range(n_columns)}
    position |= {name: i for i, name in enumerate(names)}
    if unknown := [column for column in passthrough if column not in position]:
        raise ValueError(f"passthrough has columns that X lacks: {unknown}.")
    return list(dict.fromkeys(position[column] for column in passthrough))


def number_formats(X: TableLike, columns: list[int]) -> Encoding:
    """How those columns of a frame write numbers as text."""
    _, own = learn_features(frame_columns(X, np.array(columns)), None)
    return Encoding(formats={columns[i]: one for i, one in own.formats.items()})


def join(
    predictions: Array,
    X: TableLike,
    columns: list[int],
    names: list[str],
    dense: bool,
    as_numbers: Encoding | None,
) -> TableLike:
    """The predictions, then some columns of X. `names` are those of the result's columns.

    With `as_numbers`, a frame's text is parsed by its formats.
    """
    if is_sparse(X):
        chosen = X[:, columns]
        if not dense:
            both = [sparse.csr_array(on_host(predictions)), on_host(chosen)]
            return type(both[1])(sparse.hstack(both, format="csr"))
        X = chosen.toarray()
    elif is_frame(X):
        frame = nw.from_native(frame_columns(X, np.array(columns)), eager_only=True)
        if as_numbers is not None:
            X = read_features(frame.to_native(), "X", as_numbers.of_columns(columns))
        elif all(dtype.is_numeric() or dtype == nw.Boolean for dtype in frame.schema.values()):
            X, _ = learn_features(frame.to_native(), None)
        else:
            return _join_frame(predictions, frame, names)
        X = frame.to_numpy() if isinstance(X, Sparse) else X
    elif isinstance(X, np.ndarray):
        X = X[:, columns] if X.dtype.kind in "biuf" else X[:, columns].astype(object)
        return np.hstack([predictions, X])
    else:
        X = take(X.T, np.array(columns)).T
    with (backend := table_backend(X)).active():
        return backend.xp.concat([predictions, backend.xp.astype(X, backend.xp.float64)], axis=1)


def _join_frame(
    predictions: np.ndarray, frame: nw.DataFrame[TableLike], names: list[str]
) -> TableLike:
    width = predictions.shape[1]
    frame = frame.rename(dict(zip(frame.columns, names[width:], strict=True)))
    own = dict(zip(names[:width], predictions.T, strict=True))
    return frame.with_columns(**own).select(names).to_native()
