"""Export to ONNX: the inputs' encoding, the trees, and the operators that follow them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends import backend_of
from gpuensemble.base import prediction
from gpuensemble.export.codes import describe
from gpuensemble.export.models import check_link, exported
from gpuensemble.export.onnx_inputs import add_inputs, check_dtype, input_names
from gpuensemble.export.onnx_rules import trace
from gpuensemble.export.onnx_trees import tree_attributes
from gpuensemble.extras import needs_extra
from gpuensemble.forest import IsolationForest
from gpuensemble.model.ensemble import TreeEnsemble

if TYPE_CHECKING:
    import onnx

    from gpuensemble.export.onnx_graph import Graph

Classes = Sequence[np.ndarray]  # of each output

# Bytes for the operators and labels that follow the trees.
TAIL_BYTES = 2**22
# An isolation forest's path lengths are whole multiples of this, so their sums are exact.
PATH_UNIT = 2.0**-30


def to_onnx(
    model: EstimatorLike, *, raw: bool = False, dtype: DTypeLike = np.float64
) -> "onnx.ModelProto":
    """Export a model to ONNX, where it computes in float64.

    If all columns hold numbers, the input is one matrix, "X". Otherwise each column is an input
    under its own name, and categories are given as they are. `onnx_inputs` makes either.

    The outputs are a regressor's "prediction", a classifier's "label" and "probabilities", or an
    isolation forest's "label", "score_samples" and "decision_function".

    Parameters
    ----------
    model : estimator
        A fitted booster, forest or tree, or bagging or AdaBoost over gpuensemble's trees.
    raw : bool, default=False
        Whether the only output is "raw", the scores before the link.
    dtype : float32 or float64, default=float64
        The type of the inputs that hold plain numbers.

    Returns
    -------
    model : onnx.ModelProto
        For `onnx.save`, or an ONNX runtime.

    Examples
    --------
    >>> from gpuensemble import DecisionTreeRegressor, export
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [1, 2])
    >>> [output.name for output in export.to_onnx(model).graph.output]  # doctest: +SKIP
    ['prediction']
    """
    with needs_extra("onnx", "to_onnx"):
        from gpuensemble.export.onnx_graph import Graph

    ensemble, dtype = exported(model, raw), check_dtype(dtype)
    graph = Graph(input_names(ensemble.columns))
    graph.model.metadata_props.add(key="gpuensemble", value=describe(model))
    matrix = add_inputs(graph, ensemble.columns, dtype)
    trees = tree_attributes(ensemble, graph.model.ByteSize() + TAIL_BYTES)
    sums = graph.apply("TreeEnsemble", matrix, **trees)
    if ensemble.is_median:
        _add_values(graph, "prediction", _median(graph, np.asarray(ensemble.tree_weights), sums), 1)
        return graph.model

    mean = graph.apply("Div", sums, ensemble.total_weight)
    # onnxruntime drops an `Add` of a number that is 0 in float32, but not a `Sum`.
    scores = graph.apply("Sum", graph.apply("Mul", mean, ensemble.scale), ensemble.baseline)
    predicted, width, classes = (
        _link(graph, ensemble, scores),
        ensemble.n_outputs,
        ensemble.columns.classes,
    )
    if raw:
        _add_values(graph, "raw", predicted, width)
    elif isinstance(model, IsolationForest):
        _add_anomalies(graph, model, sums, predicted)
    elif not classes:
        _add_values(graph, "prediction", predicted, width, ensemble.keeps_axis)
    elif ensemble.trees.is_boosted:
        is_log_odds = ensemble.link.name in ("sigmoid", "softmax")
        _add_labels(graph, classes, width, *((scores, 0.0) if is_log_odds else (predicted, 0.5)))
        # Several labels have a column each, as in `predict_proba`.
        probabilities = predicted if width > 1 else _both_classes(graph, predicted)
        graph.output("probabilities", probabilities, np.float64, max(width, 2))
    else:
        _add_labels(graph, classes, width, mean, 0.5)
        for output, part in enumerate(_by_output(graph, classes, width, predicted)):
            name = f"probabilities_{output}" if len(classes) > 1 else "probabilities"
            probabilities = _both_classes(graph, part) if ensemble.trees.outputs.is_binary else part
            graph.output(name, probabilities, np.float64, len(classes[output]))
    return graph.model


def _link(graph: "Graph", ensemble: TreeEnsemble, scores: str) -> str:
    link = ensemble.link
    if link.name == "sigmoid":  # onnxruntime's `Sigmoid` loses the digits of a small probability
        odds_against = graph.apply("Exp", graph.apply("Neg", scores))
        return graph.apply("Div", 1.0, graph.apply("Add", odds_against, 1.0))
    if link.inverse is not None:
        return trace(graph, link.inverse, scores)
    check_link(ensemble, "ONNX", ("softmax", "sort"))
    if link.name == "softmax":
        return graph.apply("Softmax", scores, axis=1)
    return _sorted(graph, scores, ensemble.n_outputs)[0]


def _sorted(graph: "Graph", rows: str, width: int) -> list[str]:
    """Each row in ascending order, and where its values came from."""
    return graph.apply_for(2, "TopK", rows, [width], axis=1, largest=0)


def _median(graph: "Graph", alphas: np.ndarray, predictions: str) -> str:
    # The estimator's own integers, so that a tie falls on the same side.
    weights = (alphas / alphas.max() * 2.0 ** (61 - len(alphas).bit_length())).astype(np.int64)
    ascending, order = _sorted(graph, predictions, len(weights))
    running = graph.apply("CumSum", graph.apply("Gather", weights, order), 1)
    is_short = graph.apply("Less", running, (int(weights.sum()) + 1) // 2)
    position = graph.apply("ReduceSum", graph.cast(is_short, np.int64), [1])
    return graph.apply("GatherElements", ascending, position, axis=1)


def _add_values(
    graph: "Graph",
    name: str,
    values: str,
    width: int,
    has_axis: bool = False,
    dtype: DTypeLike = float,
) -> None:
    """An output of the shape that `predict` gives: a single column loses its axis."""
    if width > 1 or has_axis:
        graph.output(name, values, dtype, width)
    else:
        graph.output(name, graph.apply("Squeeze", values, [1]), dtype)


def _by_output(graph: "Graph", classes: Classes, width: int, scores: str) -> list[str]:
    """Each output's scores: one for every class, or the second class's alone."""
    n_classes = list(map(len, classes))
    widths = n_classes if sum(n_classes) == width else [1] * width
    return graph.apply_for(len(widths), "Split", scores, widths, axis=1)


def _both_classes(graph: "Graph", second: str) -> str:
    return graph.apply("Concat", graph.apply("Sub", 1.0, second), second, axis=1)


def _add_labels(graph: "Graph", classes: Classes, width: int, scores: str, even: float) -> None:
    """`even` is the score at which two classes are equally likely."""
    labels = np.concatenate(classes)
    if len(labels) == width:
        parts = _by_output(graph, classes, width, scores)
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


def _add_anomalies(graph: "Graph", model: IsolationForest, sums: str, anomaly: str) -> None:
    # Under `contamination` a row can score exactly `offset_`, and the last bit of the runtime's
    # exponential must not decide its label. The shortest path that is ordinary does.
    backend, n_trees = backend_of(np.empty(0), 1), len(model.estimators_)

    def is_ordinary(n_units: int) -> bool:
        mean = np.array([[n_units * PATH_UNIT / n_trees]])
        return bool(prediction.with_scores(model, backend, mean).predict(mean)[0] > 0)

    with backend.active():
        shortest = bisect_left(range(2**53), True, key=is_ordinary) * PATH_UNIT
    label = graph.apply("Where", graph.apply("Less", sums, shortest), -1, 1)
    _add_values(graph, "label", label, 1, dtype=np.int64)
    normality = graph.apply("Neg", anomaly)
    _add_values(graph, "score_samples", normality, 1)
    _add_values(graph, "decision_function", graph.apply("Sub", normality, model.offset_), 1)
