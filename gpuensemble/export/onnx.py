"""Export to ONNX: the inputs' encoding, the trees, and the operators that finish the answers."""

from bisect import bisect_left
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.backends import backend_of
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.export.codes import describe
from gpuensemble.export.formula import Formula, classes_of, formula_of
from gpuensemble.export.onnx_inputs import add_inputs, check_dtype, input_names
from gpuensemble.export.onnx_trees import tree_attributes
from gpuensemble.extras import needs_extra
from gpuensemble.forest import IsolationForest

if TYPE_CHECKING:
    from gpuensemble.export.onnx_graph import Graph

# Room for the operators and labels that follow the trees.
TAIL_BYTES = 2**22
# An isolation forest's path lengths are whole multiples of this, so their sums are exact.
PATH_UNIT = 2.0**-30


def to_onnx(model: Any, *, raw: bool = False, dtype: Any = np.float64) -> Any:
    """The model as an `onnx.ModelProto` that computes in float64.

    If all columns hold numbers, the input is one matrix, "X". Otherwise each column is an input
    under its own name, and levels are given as they are. `onnx_inputs` makes either.

    The outputs are a regressor's "prediction", a classifier's "label" and "probabilities", or an
    isolation forest's "label", "score_samples" and "decision_function".

    Parameters
    ----------
    model : fitted estimator
    raw : bool, default=False
        Whether the only output is "raw", the scores before the link.
    dtype : float32 or float64, default=float64
        Of the inputs that hold plain numbers.
    """
    with needs_extra("onnx", "to_onnx"):
        from gpuensemble.export.onnx_graph import Graph

    formula, dtype = formula_of(model, raw), check_dtype(dtype)
    graph = Graph(input_names(model))
    graph.model.metadata_props.add(key="gpuensemble", value=describe(model))
    matrix = add_inputs(graph, model, dtype)
    trees = tree_attributes(model, formula, graph.model.ByteSize() + TAIL_BYTES)
    sums = graph.apply("TreeEnsemble", matrix, **trees)
    if formula.link == "median":
        _add_values(graph, "prediction", _median(graph, model, sums), 1)
        return graph.model

    mean = graph.apply("Div", sums, formula.total)
    # onnxruntime drops an `Add` of a number that is 0 in float32, but not a `Sum`.
    scores = graph.apply("Sum", graph.apply("Mul", mean, formula.slope), formula.baseline)
    answer = _link(graph, formula, scores)
    if raw:
        _add_values(graph, "raw", answer, formula.width)
    elif isinstance(model, IsolationForest):
        _add_anomalies(graph, model, formula, sums, answer)
    elif not classes_of(model):
        has_axis = getattr(model, "_has_level_axis", False)
        _add_values(graph, "prediction", answer, formula.width, has_axis)
    elif isinstance(model, GradientBoosting):
        _add_labels(graph, model, formula.width, scores, 0.0)
        # Several labels have a column each, as in `predict_proba`.
        chances = answer if formula.width > 1 else _both_classes(graph, answer)
        graph.output("probabilities", chances, np.float64, max(formula.width, 2))
    else:
        _add_labels(graph, model, formula.width, mean, 0.5)
        _add_shares(graph, model, formula.width, answer)
    return graph.model


def _link(graph: "Graph", formula: Formula, scores: str) -> str:
    match formula.link:
        case "sigmoid":
            # onnxruntime's `Sigmoid` loses the digits of a small probability.
            odds_against = graph.apply("Exp", graph.apply("Neg", scores))
            return graph.apply("Div", 1.0, graph.apply("Add", odds_against, 1.0))
        case "softmax":
            return graph.apply("Softmax", scores, axis=1)
        case "exp":
            return graph.apply("Exp", scores)
        case "sort":
            return _sorted(graph, scores, formula.width)[0]
    return scores


def _sorted(graph: "Graph", rows: str, width: int) -> list[str]:
    """Each row in ascending order, and where its values came from."""
    return graph.apply_for(2, "TopK", rows, [width], axis=1, largest=0)


def _median(graph: "Graph", model: Any, predictions: str) -> str:
    says = model.estimator_weights_[: len(model._members)]
    # The estimator's own integers, so that a tie falls on the same side.
    weights = (says / says.max() * 2.0 ** (61 - len(says).bit_length())).astype(np.int64)
    ascending, order = _sorted(graph, predictions, len(weights))
    running = graph.apply("CumSum", graph.apply("Gather", weights, order), 1)
    is_short = graph.apply("Less", running, (int(weights.sum()) + 1) // 2)
    place = graph.apply("ReduceSum", graph.cast(is_short, np.int64), [1])
    return graph.apply("GatherElements", ascending, place, axis=1)


def _add_values(
    graph: "Graph", name: str, values: str, width: int, has_axis: bool = False, dtype: Any = float
) -> None:
    """An output of the shape that `predict` gives: a single column loses its axis."""
    if width > 1 or has_axis:
        graph.output(name, values, dtype, width)
    else:
        graph.output(name, graph.apply("Squeeze", values, [1]), dtype)


def _by_output(graph: "Graph", model: Any, width: int, scores: str) -> list[str]:
    """Each output's scores: one for every class, or the second class's alone."""
    n_classes = [len(classes) for classes in classes_of(model)]
    widths = n_classes if sum(n_classes) == width else [1] * width
    return graph.apply_for(len(widths), "Split", scores, widths, axis=1)


def _both_classes(graph: "Graph", second: str) -> str:
    return graph.apply("Concat", graph.apply("Sub", 1.0, second), second, axis=1)


def _add_labels(graph: "Graph", model: Any, width: int, scores: str, even: float) -> None:
    """`even` is the score at which two classes are equally likely."""
    classes = classes_of(model)
    labels = np.concatenate(classes)
    if len(labels) == width:
        parts = _by_output(graph, model, width, scores)
        best = graph.apply("Concat", *(graph.apply("ArgMax", x, axis=1) for x in parts), axis=1)
    else:
        best = graph.cast(graph.apply("Greater", scores, even), np.int64)
    are_text = all(isinstance(label, str) for label in labels.tolist())
    if labels.dtype.kind in "OUT":
        labels = np.array(labels.tolist(), dtype=object if are_text else None)
    if not are_text and (labels.dtype.kind not in "biuf" or labels.dtype.itemsize > 8):
        _add_values(graph, "class_index", best, len(classes), dtype=np.int64)
        return
    firsts = np.cumsum([0, *map(len, classes[:-1])])
    chosen = graph.apply("Gather", labels, graph.apply("Add", best, firsts))
    _add_values(graph, "label", chosen, len(classes), dtype=labels.dtype)


def _add_shares(graph: "Graph", model: Any, width: int, shares: str) -> None:
    classes = classes_of(model)
    for output, part in enumerate(_by_output(graph, model, width, shares)):
        name = f"probabilities_{output}" if len(classes) > 1 else "probabilities"
        chances = _both_classes(graph, part) if model._outputs.is_binary else part
        graph.output(name, chances, np.float64, len(classes[output]))


def _add_anomalies(
    graph: "Graph", model: IsolationForest, formula: Formula, sums: str, anomaly: str
) -> None:
    # Under `contamination` a row can score exactly `offset_`, and the last bit of the runtime's
    # exponential must not decide its label. The shortest path that is ordinary does.
    backend = backend_of(np.empty(0), 1)

    def is_ordinary(n_units: int) -> bool:
        mean = np.array([[n_units * PATH_UNIT / formula.total]])
        return bool(model._margin(backend, mean)[0] >= 0.0)

    with backend.active():
        shortest = bisect_left(range(2**53), True, key=is_ordinary) * PATH_UNIT
    label = graph.apply("Where", graph.apply("Less", sums, shortest), -1, 1)
    _add_values(graph, "label", label, 1, dtype=np.int64)
    normality = graph.apply("Neg", anomaly)
    _add_values(graph, "score_samples", normality, 1)
    _add_values(graph, "decision_function", graph.apply("Sub", normality, model.offset_), 1)
