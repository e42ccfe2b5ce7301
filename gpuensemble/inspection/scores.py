"""Scoring a model on raw scores that it did not compute itself."""

from collections.abc import Callable

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import check_scoring

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import prediction
from gpuensemble.base.metrics import accuracy, root_mean_square
from gpuensemble.boosting import GradientBoostingRanker
from gpuensemble.data.arrays import as_array
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.labels import positions_among
from gpuensemble.data.matrix import take_rows
from gpuensemble.inspection.results import on_host
from gpuensemble.objectives.metrics import best_classes
from gpuensemble.objectives.ranking_metrics import ranking_score

# Takes a booster's raw scores or the members' mean scores: (n_outputs, n_rows).
Measure = Callable[[Array], float]
Scoring = str | Callable[..., float] | None


def choose_measure(
    backend: Backend,
    model: EstimatorLike,
    scores: Array,
    y: ArrayLike,
    weights: ArrayLike,
    scoring: Scoring,
    groups: ArrayLike = None,
) -> Measure:
    """`scoring` as a function of scores. The given ones serve to check y and the weights."""
    if isinstance(model, GradientBoostingRanker) and (groups is not None or not callable(scoring)):
        return ranking_score(backend, model.state_.loss, scoring, scores, y, weights, groups)
    if groups is not None:
        raise ValueError(f"groups is for a ranker; got a {type(model).__name__}.")
    if scoring is not None:
        return _by_scorer(backend, model, y, weights, scoring)
    if not hasattr(model, "score"):
        raise ValueError(f"{type(model).__name__} has no score of its own, so pass scoring.")

    def own_score(scores: Array) -> float:
        return prediction.with_scores(model, backend, scores).score(scores.T, y, weights)

    own_score(scores)
    if model.tree_ensemble_.keeps_axis or not (is_classifier(model) or is_regressor(model)):
        return own_score
    # The same, but reading y only once.
    data = read_dataset(
        backend, scores.T, y, weights, labelled=is_classifier(model), multi_output=True
    )
    measure = (_accuracy if data.classes else _r_squared)(backend, model, data)
    return lambda scores: measure(take_rows(backend, scores.T, data.kept).T)


def _by_scorer(
    backend: Backend, model: EstimatorLike, y: ArrayLike, weights: ArrayLike, scoring: Scoring
) -> Measure:
    """scikit-learn's scorers work on the host."""
    if not isinstance(scoring, str) and not callable(scoring):
        raise ValueError(f"scoring must be None, a scorer or the name of one; got {scoring!r}.")
    scorer, host = check_scoring(model, scoring), backend_of(np.empty(0), 1)
    y = None if y is None else on_host(as_array(y, "y"))
    extra = (
        {} if weights is None else {"sample_weight": on_host(as_array(weights, "sample_weight"))}
    )

    def measure(scores: Array) -> float:
        scores = np.ascontiguousarray(backend.to_host(scores))
        return float(scorer(prediction.with_scores(model, host, scores), scores.T, y, **extra))

    return measure


def _accuracy(backend: Backend, model: EstimatorLike, data: Dataset) -> Measure:
    xp, trees, columns = backend.xp, model.tree_ensemble_.trees, []
    for output, classes in enumerate(model.columns_.classes):
        positions = backend.from_host(positions_among(data.classes[output], classes))
        columns.append(xp.take(positions, to_int(data.y[:, output])))
    truth = xp.stack(columns, axis=1)

    def measure(scores: Array) -> float:
        if trees.is_boosted:
            best = best_classes(backend, model.state_.loss, scores).T
        else:
            best = trees.outputs.best(scores)
        return accuracy(xp.reshape(best, truth.shape), truth, data.weights)

    return measure


def _r_squared(backend: Backend, model: EstimatorLike, data: Dataset) -> Measure:
    targets, weights = backend.xp.unstack(data.y, axis=1), data.weights
    link = model.tree_ensemble_.link
    spreads = [root_mean_square(target - weights.mean(target), weights) for target in targets]

    def measure(scores: Array) -> float:
        scores, total = link(backend, scores), 0.0
        for output, (target, spread) in enumerate(zip(targets, spreads, strict=True)):
            errors = (scores[output, :] - target) / (spread or 1.0)
            unexplained = weights.mean(errors * errors)
            total += 1.0 - unexplained if spread else float(unexplained == 0.0)
        return total / len(targets)

    return measure
