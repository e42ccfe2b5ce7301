"""The inputs of an ONNX model, and how they become the matrix that its trees read."""

from itertools import count
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from gpuensemble.aliases import EstimatorLike, TableLike
from gpuensemble.backends.rules.splits import N_BINS
from gpuensemble.data.columns import DATETIMES
from gpuensemble.data.encoding import CategoryEncoding, Conventions
from gpuensemble.export.codes import are_whole, codes_of, read_dense
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.model.ensemble import Columns

if TYPE_CHECKING:
    from gpuensemble.export.onnx_graph import Graph

MATRIX = "X"


def input_names(columns: Columns) -> list[str]:
    """One matrix if all the columns hold numbers, and otherwise each column."""
    if _is_matrix(columns):
        return [MATRIX]
    names = columns.feature_names
    if refused := [name for name in names if not name or "\0" in name]:
        raise ValueError(
            f"ONNX inputs cannot have the names {refused}. Rename the columns, or use to_treelite."
        )
    return names


def _is_matrix(columns: Columns) -> bool:
    return not columns.encoding.categories and not columns.encoding.datetimes


def set_members(categories: CategoryEncoding) -> np.ndarray:
    """What stands in the trees' lists for each category, and last for a missing one.

    onnxruntime folds tests for members up to 64 into bit masks, and takes leaves of equal weight
    for the same leaf there, even if their targets differ. These members are too large for that.
    """
    return _members(np.asarray(categories.numbers, dtype=np.float64))


def _members(numbers: np.ndarray) -> np.ndarray:
    return N_BINS + np.nan_to_num(numbers + 1.0).astype(np.int64)


def _keys(categories: CategoryEncoding) -> np.ndarray:
    """The categories in a type that ONNX has, or if there is none their codes."""
    names = categories.names
    if names and all(isinstance(name, str) and "\0" not in name for name in names):
        return np.array(list(map(str, names)), dtype=object)
    if are_whole(names, -(2**63), 2**63):
        is_exact = are_whole(names, -(2**53), 2**53)
        return np.array(list(map(int, names)), dtype=np.float64 if is_exact else np.int64)
    if all(isinstance(name, Real) and float(name) == name for name in names):
        return np.array(names, dtype=np.float64)
    return codes_of(categories).astype(np.float64)


def add_inputs(graph: "Graph", columns: Columns, dtype: np.dtype) -> str:
    """Declare the inputs, and give the float64 matrix."""
    encoding, parts = columns.encoding, []
    conventions = encoding.conventions or Conventions("")
    if _is_matrix(columns):
        matrix = graph.cast(graph.input(MATRIX, dtype, columns.n_features), np.float64)
        return _with_nan(graph, conventions, matrix)
    for feature, name in enumerate(input_names(columns)):
        if feature in encoding.categories:
            column = _encode(graph, name, encoding.categories[feature], conventions, feature)
        elif datetime := encoding.datetimes.get(feature):
            origin = (
                f"{np.datetime64(datetime.origin, 's')}Z" if datetime.kind == DATETIMES else None
            )
            column = graph.input(name, np.float64, doc=f"Seconds after {origin or datetime.origin}")
        else:
            column = _with_nan(graph, conventions, graph.cast(graph.input(name, dtype), np.float64))
        parts.append(graph.apply("Unsqueeze", column, [1]))
    return graph.apply("Concat", *parts, axis=1)


def _with_nan(graph: "Graph", conventions: Conventions, x: str) -> str:
    """LightGBM's unmarked features send NaN with 0, so all numeric ones are treated alike."""
    if conventions.missing is None:
        return x
    low, high = conventions.missing
    sides = graph.apply("GreaterOrEqual", x, low), graph.apply("LessOrEqual", x, high)
    return graph.apply("Where", graph.apply("And", *sides), np.nan, x)


def _encode(
    graph: "Graph", name: str, categories: CategoryEncoding, conventions: Conventions, feature: int
) -> str:
    keys = _keys(categories)
    numbers = np.asarray(
        set_members(categories) if categories.is_native else categories.numbers, np.float64
    )
    column = graph.input(name, keys.dtype)
    if not len(keys):
        return column  # no tree splits on a column that had no value
    tables = {"keys_tensor": keys, "values_tensor": numbers[:-1]}
    if feature not in conventions.unnamed or np.isnan(categories.unseen):
        return graph.apply("LabelEncoder", column, **tables, default_tensor=numbers[-1:])
    unseen = _members(np.array([categories.unseen])).astype(np.float64)
    members = graph.apply("LabelEncoder", column, **tables, default_tensor=unseen)
    is_missing = graph.apply("IsNaN", _with_nan(graph, conventions, column))
    return graph.apply("Where", is_missing, numbers[-1:], members)


def check_dtype(dtype: DTypeLike) -> np.dtype:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64; got {dtype!r}.")
    return np.dtype(dtype)


def onnx_inputs(
    model: EstimatorLike, X: TableLike, *, dtype: DTypeLike = np.float64
) -> dict[str, np.ndarray]:
    """Convert rows to the inputs of `to_onnx(model, dtype=dtype)`.

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
        Whatever `model.predict` takes.
    dtype : float32 or float64, default=float64
        The type of the inputs that hold plain numbers.

    Returns
    -------
    inputs : dict of ndarrays
        By the inputs' names, as `InferenceSession.run` takes them.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, export
    >>> X = [["Oslo"], ["Lima"], ["Oslo"]]
    >>> model = DecisionTreeRegressor(categorical_features=[0]).fit(X, [1, 2, 1])
    >>> export.onnx_inputs(model, X)['x0'].tolist()
    ['Oslo', 'Lima', 'Oslo']
    """
    columns = ensemble_of(model).columns
    encoding, dtype = columns.encoding, check_dtype(dtype)
    indices = {feature: np.arange(len(one.names)) for feature, one in encoding.categories.items()}
    matrix = read_dense(model, X, indices)
    if _is_matrix(columns):
        return {MATRIX: matrix.astype(dtype, copy=False)}
    inputs = {}
    for feature, (name, column) in enumerate(zip(input_names(columns), matrix.T, strict=True)):
        if feature in indices:
            keys = _with_missing(_keys(encoding.categories[feature]))
            inputs[name] = keys[np.nan_to_num(column, nan=-1).astype(np.intp)]
        else:
            inputs[name] = column.astype(np.float64 if feature in encoding.datetimes else dtype)
    return inputs


def _with_missing(keys: np.ndarray) -> np.ndarray:
    """Text and integers have no NaN, but a value that is no category counts as missing too."""
    if keys.dtype == np.float64:
        return np.append(keys, np.nan)
    taken = set(keys.tolist())
    values = (" " * n if keys.dtype == object else -n for n in count())
    return np.append(keys, np.array([next(v for v in values if v not in taken)], dtype=keys.dtype))
