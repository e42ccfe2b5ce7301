"""Predictions of each row by the members that did not see it."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base.averaging import Members, zero_scores
from gpuensemble.base.metrics import accuracy, r_squared
from gpuensemble.data.examples import Examples, take_rows
from gpuensemble.data.streams.sources import working_bytes
from gpuensemble.data.streams.stream import Stream
from gpuensemble.data.weights import Weights
from gpuensemble.model.outputs import Outputs
from gpuensemble.tree.streamed_scores import streamed_scores

# Of a memory limit, for the scores that one pass over a stream collects.
BUDGET_FRACTION = 1 / 3


class OutOfBag(NamedTuple):
    predictions: np.ndarray  # probabilities or values for each given row; NaN if it has none
    score: float
    curve: np.ndarray  # accuracy or R² after each member


def score_out_of_bag(
    backend: Backend,
    data: Examples,
    outputs: Outputs,
    members: Members,
    counts: Iterable[Array],
    metric: Callable[[np.ndarray, np.ndarray], float] | None,
) -> OutOfBag:
    """`counts` has, for each member, how often it drew each row."""
    xp, n_rows = backend.xp, data.target.shape[0]
    target = to_int(data.target) if outputs.n_classes else data.target
    measure = accuracy if outputs.n_classes else r_squared
    total, n_predictions = (
        zero_scores(backend, outputs.width, n_rows),
        zero_scores(backend, 1, n_rows),
    )
    curve, has_every_class = [], False
    by_member = _streamed_member_scores if isinstance(data.X, Stream) else _member_scores
    for is_out, scores in by_member(backend, data.X, members, outputs.width, counts):
        total += xp.where(is_out, scores, 0.0)
        n_predictions += to_float(is_out)
        mean = total / xp.maximum(n_predictions, 1.0)
        predicted, truth = outputs.best(mean) if outputs.n_classes else mean.T, target
        if not xp.all(is_predicted := n_predictions[0, :] > 0.0):
            predicted, truth = predicted[is_predicted], target[is_predicted]
        has_every_class = has_every_class or not _missed_classes(backend, data, target, truth)
        is_known = has_every_class and truth.shape[0] > 0
        curve.append(measure(predicted, truth, Weights()) if is_known else math.nan)

    score = curve[-1]
    if truth.shape[0] == 0:
        warnings.warn("No row was ever out of bag, so oob_score_ is NaN.", stacklevel=2)
    elif not has_every_class:
        missed = _missed_classes(backend, data, target, truth)
        message = f"No row of the classes {missed} was ever out of bag, so oob_score_ is NaN."
        warnings.warn(f"{message} They need more rows, or the model more members.", stacklevel=2)
    elif metric is not None:
        pair = (backend.to_host(x[:, 0] if x.shape[1] == 1 else x) for x in (truth, predicted))
        score = metric(*pair)
    predictions = _by_row(outputs, backend.to_host(mean))
    predictions[~backend.to_host(is_predicted)] = np.nan
    return OutOfBag(data.among_given(predictions, np.nan), score, np.array(curve))


def _missed_classes(backend: Backend, data: Examples, labels: Array, scored: Array) -> list[object]:
    """The classes that occur among all the labels, but not among the scored ones."""
    xp, missed = backend.xp, []
    for output, classes in enumerate(data.classes):
        every, seen = (backend.to_host(xp.unique_values(x[:, output])) for x in (labels, scored))
        missed += classes[np.setdiff1d(every, seen)].tolist()
    return missed


def _member_scores(
    backend: Backend, X: Array, members: Members, width: int, counts: Iterable[Array]
) -> Iterator[tuple[Array, Array]]:
    """For each member, which rows it did not draw, and scores that are right for those."""
    xp = backend.xp
    for member, count in enumerate(counts):
        is_out = count == 0
        (rows,) = xp.nonzero(is_out)
        scores = zero_scores(backend, width, max(rows.shape[0], 1))
        if rows.shape[0]:
            members.add(backend, take_rows(backend, X, rows), scores, member, member + 1)
        yield is_out, xp.take(scores, xp.maximum(xp.cumulative_sum(to_int(is_out)) - 1, 0), axis=1)


def _streamed_member_scores(
    backend: Backend, X: Stream, members: Any, width: int, counts: Iterable[Array]
) -> Iterator[tuple[Array, Array]]:
    """The same for `TreeMembers`. A pass serves as many of them as the memory budget allows."""
    size = max(working_bytes(X.budget, BUDGET_FRACTION) // (8 * width * X.shape[0]), 1)
    for member, count in enumerate(counts):
        if member % size == 0:
            trees = [range(tree, tree + 1) for tree in range(len(members))[member : member + size]]
            scores = np.zeros((len(trees), width, X.shape[0]))
            scores = streamed_scores(members.scoring, X, trees, scores)
        yield count == 0, backend.from_host(scores[member % size])


def _by_row(outputs: Outputs, mean: np.ndarray) -> np.ndarray:
    """(n_rows, n_classes, n_outputs), less the axes that do not apply."""
    predictions = np.zeros((mean.shape[1], max(outputs.n_classes, default=1), outputs.n_outputs))
    for output, part in enumerate(outputs.by_output(mean)):
        predictions[:, : len(part), output] = part.T
    predictions = predictions if outputs.n_classes else predictions[:, 0]
    return predictions if outputs.n_outputs > 1 else predictions[..., 0]
