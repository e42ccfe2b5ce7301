"""The inputs of an ONNX model, and how they become the matrix that its trees read."""

from itertools import count
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.backends.rules.splits import N_BINS, category_bin
from gpuensemble.data.columns import MOMENTS
from gpuensemble.data.encoding import CategoryEncoding
from gpuensemble.export.codes import are_whole, codes_of, read_with_numbers
from gpuensemble.export.formula import check_model
from gpuensemble.inspection.models import feature_names

if TYPE_CHECKING:
    from gpuensemble.export.onnx_graph import Graph

MATRIX = "X"


def input_names(model: Any) -> list[str]:
    """One matrix if all the columns hold numbers, and otherwise each column."""
    if model._encoding.is_plain:
        return [MATRIX]
    names = feature_names(model)
    if refused := [name for name in names if not name or "\0" in name]:
        raise ValueError(
            f"ONNX inputs cannot have the names {refused}. Rename the columns, or use to_treelite."
        )
    return names


def set_members(levels: CategoryEncoding) -> np.ndarray:
    """What stands in the sets of the trees for each level, and last for a missing one.

    onnxruntime folds tests for members up to 64 into bit masks, and takes leaves of equal weight
    for the same leaf there, even if their targets differ. These members are too large for that.
    """
    return N_BINS + category_bin(np.asarray(levels.numbers, dtype=np.float64))


def _keys(levels: CategoryEncoding) -> np.ndarray:
    """The levels in a type that ONNX has, or if there is none their codes."""
    names = levels.names
    if names and all(isinstance(name, str) and "\0" not in name for name in names):
        return np.array(list(map(str, names)), dtype=object)
    if are_whole(names, -(2**63), 2**63):
        is_exact = are_whole(names, -(2**53), 2**53)
        return np.array(list(map(int, names)), dtype=np.float64 if is_exact else np.int64)
    if all(isinstance(name, Real) and float(name) == name for name in names):
        return np.array(names, dtype=np.float64)
    return codes_of(levels).astype(np.float64)


def add_inputs(graph: "Graph", model: Any, dtype: np.dtype) -> str:
    """Declare the inputs, and give the float64 matrix."""
    encoding, columns = model._encoding, []
    if encoding.is_plain:
        return graph.cast(graph.input(MATRIX, dtype, model.n_features_in_), np.float64)
    for feature, name in enumerate(input_names(model)):
        if feature in encoding.categories:
            column = _encode(graph, name, encoding.categories[feature])
        elif clock := encoding.datetimes.get(feature):
            origin = f"{np.datetime64(clock.origin, 's')}Z" if clock.kind == MOMENTS else None
            column = graph.input(name, np.float64, doc=f"Seconds after {origin or clock.origin}")
        else:
            column = graph.cast(graph.input(name, dtype), np.float64)
        columns.append(graph.apply("Unsqueeze", column, [1]))
    return graph.apply("Concat", *columns, axis=1)


def _encode(graph: "Graph", name: str, levels: CategoryEncoding) -> str:
    keys = _keys(levels)
    numbers = np.asarray(set_members(levels) if levels.is_native else levels.numbers, np.float64)
    column = graph.input(name, keys.dtype)
    if not len(keys):
        return column  # no tree splits on a column that had no value
    return graph.apply(
        "LabelEncoder",
        column,
        keys_tensor=keys,
        values_tensor=numbers[:-1],
        default_tensor=numbers[-1:],
    )


def check_dtype(dtype: Any) -> np.dtype:
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64; got {dtype!r}.")
    return np.dtype(dtype)


def onnx_inputs(model: Any, X: Any, *, dtype: Any = np.float64) -> dict[str, np.ndarray]:
    """Whatever `model.predict` takes, as the inputs of `to_onnx(model, dtype=dtype)`, by name."""
    check_model(model)
    encoding, dtype = model._encoding, check_dtype(dtype)
    places = {
        feature: np.arange(len(levels.names)) for feature, levels in encoding.categories.items()
    }
    matrix = read_with_numbers(model, X, places)
    if encoding.is_plain:
        return {MATRIX: matrix.astype(dtype, copy=False)}
    inputs = {}
    for feature, (name, column) in enumerate(zip(input_names(model), matrix.T, strict=True)):
        if feature in places:
            keys = _with_missing(_keys(encoding.categories[feature]))
            inputs[name] = keys[np.nan_to_num(column, nan=-1).astype(np.intp)]
        else:
            inputs[name] = column.astype(np.float64 if feature in encoding.datetimes else dtype)
    return inputs


def _with_missing(keys: np.ndarray) -> np.ndarray:
    """Text and integers have no NaN, but a value that is no level counts as missing too."""
    if keys.dtype == np.float64:
        return np.append(keys, np.nan)
    taken = set(keys.tolist())
    values = (" " * n if keys.dtype == object else -n for n in count())
    return np.append(keys, np.array([next(v for v in values if v not in taken)], dtype=keys.dtype))
