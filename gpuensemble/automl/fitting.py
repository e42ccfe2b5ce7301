"""From a search to a fitted stack and its leaderboard."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import UndefinedMetricWarning

from gpuensemble.automl.member import Member
from gpuensemble.automl.portfolio import Entry
from gpuensemble.automl.search import Candidate, Search
from gpuensemble.automl.selection import blend
from gpuensemble.automl.task import Task
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.base.progress import Progress
from gpuensemble.data.encoding import PLAIN
from gpuensemble.model.ensemble import Columns
from gpuensemble.stacking import (
    StackingClassifier,
    StackingRegressor,
    SuperLearnerClassifier,
    SuperLearnerRegressor,
)
from gpuensemble.stacking.members import StackMember, row_arguments
from gpuensemble.stacking.out_of_fold import MemberSpec
from gpuensemble.stacking.stack import Stack, StackState

Leaderboard = dict[str, list[Any]]


class Fitted(NamedTuple):
    stack: Stack
    leaderboard: Leaderboard
    score: float  # of the ensemble, by the last metric


def make_candidates(task: Task, entries: dict[str, Entry], shared: Member) -> list[Candidate]:
    """`shared` has the parameters that all members have in common."""
    stack, candidates = _blank_stack(task), []
    for number, (name, entry) in enumerate(entries.items()):
        seed = int(draw(shared.random_state, number))
        member = clone(shared).set_params(random_state=seed, **entry._asdict())
        arguments = row_arguments(name, member, task.rows.weights, task.groups)
        spec = MemberSpec(stack._reader(f"member {name!r}", member), member, arguments)
        candidates.append(Candidate(name, spec))
    return candidates


def fit_stack(task: Task, search: Search, progress: Progress) -> Fitted:
    if not search.folds:
        only = {search.fit_first_alone(): 1.0}
        return Fitted(_assemble(task, only), _leaderboard(task, search, only, {}), math.nan)

    def weigh(by_metric: bool) -> tuple[np.ndarray, dict[str, float]]:
        selector = task.selector(search.coverage.rows)
        predictions = [candidate.prediction for candidate in search.fitted]
        weights = selector.weights(predictions, by_metric, search.deadline.has_passed)
        weights = selector.shrink_to_first(predictions, weights)
        return weights, selector.scores(blend(predictions, weights))

    def report() -> None:
        if progress.advance(1, lambda: weigh(False)[1] if search.fitted else {}):
            search.deadline.is_cancelled = True

    progress.start(len(search.candidates), "member")
    search.cross_validate(report)
    weights, ensemble_scores = weigh(task.has_own_metric)
    chosen = {own: w for own, w in zip(search.fitted, weights.tolist(), strict=True) if w}
    selector = task.selector(covered := search.coverage.rows)
    scores = {own: selector.scores(own.prediction) for own in search.fitted}
    for name, reason in selector.failures.items():
        message = f"{name!r} is NaN for some members, and did not weigh those: {reason}"
        warnings.warn(message, UndefinedMetricWarning, stacklevel=4)
    search.refit(sorted(chosen, key=chosen.__getitem__, reverse=True))
    stack, predictions = _assemble(task, chosen), [own.prediction for own in chosen]
    stack._record_out_of_fold(
        predictions, task.fit_data, task.rows.weights, covered, task.data.n_given
    )
    leaderboard = _leaderboard(task, search, chosen, scores)
    return Fitted(stack, leaderboard, [*ensemble_scores.values()][-1])


def _columns(n_features: int, n_classes: int) -> Columns:
    classes = [np.arange(n_classes)] if n_classes else []
    return Columns(n_features, None, None, None, PLAIN, classes, None)


def _blank_stack(task: Task) -> Stack:
    stack: Stack = StackingRegressor([], SuperLearnerRegressor(), refit=False)
    if task.rows.n_classes:
        stack = StackingClassifier([], SuperLearnerClassifier(), refit=False)
    stack.columns_ = _columns(task.rows.X.shape[1], task.rows.n_classes)
    return stack


def _assemble(task: Task, weights: dict[Candidate, float]) -> Stack:
    """The Super Learner is a weighted mean, and here takes the weights of the selection."""
    stack, n_classes = _blank_stack(task), task.rows.n_classes
    widths = [n_classes if n_classes > 2 else 1] * len(weights)
    stack.estimators = [(own.name, own.spec.template) for own in weights]
    members = {own.name: StackMember(own.spec.reader, own.models) for own in weights}
    stack.state_ = StackState(members, widths, [], list(members), False, True)
    stack.final_estimator_ = final = clone(stack.final_estimator)
    final.columns_ = _columns(sum(widths), n_classes)
    final.n_members, final.weights_ = len(weights), np.array(list(weights.values()))
    return stack


def _leaderboard(
    task: Task,
    search: Search,
    weights: dict[Candidate, float],
    scores: dict[Candidate, dict[str, float]],
) -> Leaderboard:
    name, metric = list(task.metrics.items())[-1]
    order = sorted(
        scores, key=lambda own: np.nan_to_num(scores[own][name] * metric.sign, nan=np.inf)
    )
    order += [candidate for candidate in search.candidates if candidate not in scores]
    return {
        "member": [own.name for own in order],
        **{one: [scores.get(own, {}).get(one, math.nan) for own in order] for one in task.metrics},
        "weight": [weights.get(own, 0.0) for own in order],
        "fit_time": [own.seconds for own in order],
        "status": [own.status for own in order],
    }
