"""Predictions of each row by the members that did not see it."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.base.averaging import Members, zero_scores
from gpuensemble.base.metrics import accuracy, r_squared
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.weights import Weights
from gpuensemble.model.outputs import Outputs


class OutOfBag(NamedTuple):
    predictions: np.ndarray  # probabilities or values for each given row; NaN if it has none
    score: float
    curve: np.ndarray  # accuracy or R² after each member


def score_out_of_bag(
    backend: Backend,
    data: Dataset,
    outputs: Outputs,
    members: Members,
    counts: Iterable[Array],
    metric: Callable[[np.ndarray, np.ndarray], float] | None,
) -> OutOfBag:
    """`counts` has, for each member, how often it drew each row."""
    xp, n_rows = backend.xp, data.n_rows
    target = to_int(data.y) if outputs.n_classes else data.y
    measure = accuracy if outputs.n_classes else r_squared
    total, n_predictions = (zero_scores(backend, width, n_rows) for width in (outputs.width, 1))
    curve, has_every_class = [], False
    masks, every = (count == 0 for count in counts), range(len(members))
    scored = data.features.masked_scores(backend, members.add, outputs.width, every, masks)
    for is_out, scores in scored:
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
    else:
        _warn_if_some_are_missed(n_rows - truth.shape[0])
    if metric is not None and truth.shape[0] > 0 and has_every_class:
        pair = (backend.to_host(x[:, 0] if x.shape[1] == 1 else x) for x in (truth, predicted))
        score = metric(*pair)
    predictions = _by_row(outputs, backend.to_host(mean))
    predictions[~backend.to_host(is_predicted)] = np.nan
    return OutOfBag(data.among_given(predictions, np.nan), score, np.array(curve))


def _warn_if_some_are_missed(n_missed: int) -> None:
    if n_missed:
        warnings.warn(
            f"Some inputs do not have OOB scores: {n_missed:,} rows were never out of bag. They "
            "are NaN, and oob_score_ leaves them out. More members would reach them.",
            stacklevel=3,
        )


def _missed_classes(backend: Backend, data: Dataset, labels: Array, scored: Array) -> list[object]:
    """The classes that occur among all the labels, but not among the scored ones."""
    xp, missed = backend.xp, []
    for output, classes in enumerate(data.classes):
        every, seen = (backend.to_host(xp.unique_values(x[:, output])) for x in (labels, scored))
        missed += classes[np.setdiff1d(every, seen)].tolist()
    return missed


def _by_row(outputs: Outputs, mean: np.ndarray) -> np.ndarray:
    """(n_rows, n_classes, n_outputs), less the axes that do not apply."""
    predictions = np.zeros((mean.shape[1], max(outputs.n_classes, default=1), outputs.n_outputs))
    for output, part in enumerate(outputs.by_output(mean)):
        predictions[:, : len(part), output] = part.T
    predictions = predictions if outputs.n_classes else predictions[:, 0]
    return predictions if outputs.n_outputs > 1 else predictions[..., 0]
