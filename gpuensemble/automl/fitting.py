"""From the rows of a fit to a fitted stack: the folds, the search, and the members' weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.automl.deadline import Deadline
from gpuensemble.automl.member import Member, MemberClassifier, MemberRegressor
from gpuensemble.automl.portfolio import Entry
from gpuensemble.automl.search import FITTED, Candidate, Job, Search
from gpuensemble.automl.selection import Selector, blend
from gpuensemble.automl.table import Rows, Schema, host_backend, rows_of
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.base import parameters as valid
from gpuensemble.base.progress import Progress
from gpuensemble.boosting.hold_out import HoldOut, split_by, stratified_masks
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import PLAIN
from gpuensemble.data.folds import Fold, read_folds, with_whole_groups
from gpuensemble.model.ensemble import Columns
from gpuensemble.objectives.base import BaseLoss
from gpuensemble.objectives.metrics import Metric
from gpuensemble.stacking import (
    StackingClassifier,
    StackingRegressor,
    SuperLearnerClassifier,
    SuperLearnerRegressor,
)
from gpuensemble.stacking.folds import CrossValidation
from gpuensemble.stacking.members import FitData, HostCache, StackMember, row_arguments
from gpuensemble.stacking.out_of_fold import MemberSpec
from gpuensemble.stacking.stack import Stack, StackState

N_FOLDS = 5
# From this many rows a fold holds out a tenth, and never more than MOST_HELD_OUT.
MANY_ROWS, MOST_HELD_OUT = 25_000, 25_000
# A sparse matrix of no more cells is made dense, so that every member can take it.
MOST_DENSE_CELLS = 1 << 24

Leaderboard = dict[str, list[Any]]


class Task(NamedTuple):
    """What is to be learned."""

    data: Dataset
    groups: np.ndarray | None  # the ids of the user's
    schema: Schema
    loss: BaseLoss
    metrics: dict[str, Metric]  # the last decides

    def selector(self, rows: np.ndarray) -> Selector:
        return Selector(
            self.data.without_features().take(host_backend(), rows), self.loss, self.metrics
        )


class Fitted(NamedTuple):
    stack: Stack
    leaderboard: Leaderboard
    score: float  # of the ensemble, by the last metric


def make_folds(
    task: Task, cv: CrossValidation, X: TableLike, y: ArrayLike, seed: int
) -> list[Fold]:
    """X and y are as given. There are no folds if no row can be spared."""
    data, host = task.data, host_backend()
    if cv is None or valid.is_integer(cv):
        fraction = min(0.1, MOST_HELD_OUT / data.n_rows) if data.n_rows >= MANY_ROWS else 0.2
        strata = data.target[0].astype(np.float32 if data.classes else np.float64)
        masks = stratified_masks(
            host, data, strata, 1 / cv if cv else fraction, cv or N_FOLDS, seed
        )
        folds = [Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]
        if task.groups is not None and not task.groups.any():
            raise ValueError("groups has a single group, so no rows can be held out.")
        return [fold for fold in folds if len(fold.train) and len(fold.test)]
    if hasattr(cv, "split"):
        folds = split_by(host, cv, data, X, y, task.groups, "cv")
    else:
        folds = read_folds(cv, "cv", data.n_given, data.kept_on_host())
        folds = folds if data.groups is None else with_whole_groups(folds, data.groups, "cv")
    return HoldOut.of_splitter(folds, data.n_rows).chosen or []


def member_rows(data: Dataset) -> Rows:
    rows = rows_of(data)
    is_small = issparse(rows.X) and math.prod(rows.X.shape) <= MOST_DENSE_CELLS
    return rows._replace(X=rows.X.toarray()) if is_small else rows  # type: ignore[attr-defined]


def fit_stack(
    task: Task,
    rows: Rows,
    folds: list[Fold],
    entries: dict[str, Entry],
    template: Member,
    make_search: Callable[..., Search],
    deadline: Deadline,
    progress: Progress,
) -> Fitted:
    """`template` has the parameters that all members share."""
    stack = _blank_stack(task.data)
    candidates = []
    for number, (name, entry) in enumerate(entries.items()):
        member = clone(template).set_params(**entry._asdict())
        member.random_state = int(draw(template.random_state, number))
        arguments = row_arguments(name, member, rows.weights, task.groups)
        spec = MemberSpec(stack._reader(f"member {name!r}", member), member, arguments)
        candidates.append(Candidate(name, spec))
    given = task.data.kept_on_host()
    data = FitData(
        HostCache(rows.X), HostCache(rows.y), np.arange(len(rows.y)) if given is None else given
    )
    search = make_search(candidates, rows, data, folds)
    if not folds:
        first = candidates[0]
        first.fits[None], first.status = search.fit(Job(first, None, math.inf)), FITTED
        _assemble(stack, [first], np.ones(1), template.n_jobs)
        stack.oof_scores_ = {first.name: math.nan}
        return Fitted(stack, _leaderboard(task, candidates, {first: 1.0}, {}), math.nan)

    def weigh(by_metric: bool) -> tuple[Selector, np.ndarray, dict[str, float]]:
        selector, predictions = (
            task.selector(search.coverage.rows),
            [x.prediction for x in search.fitted],
        )
        weights = selector.weights(predictions, by_metric, lambda: deadline.seconds_left() <= 0.0)
        return selector, weights, selector.scores(blend(predictions, weights))

    def report() -> None:
        if progress.advance(1, lambda: weigh(False)[2] if search.fitted else {}):
            deadline.is_cancelled = True

    progress.start(len(candidates), "member")
    search.cross_validate(report)
    selector, weights, scores = weigh(True)
    chosen = {x: w for x, w in zip(search.fitted, weights.tolist(), strict=True) if w}
    search.refit(sorted(chosen, key=chosen.__getitem__, reverse=True))
    _assemble(stack, list(chosen), weights[weights > 0.0], template.n_jobs)
    predictions, covered = [candidate.prediction for candidate in chosen], search.coverage.rows
    stack._record_out_of_fold(predictions, data, rows.weights, covered, task.data.n_given)
    own_scores = {candidate: selector.scores(candidate.prediction) for candidate in search.fitted}
    return Fitted(stack, _leaderboard(task, candidates, chosen, own_scores), [*scores.values()][-1])


def member_template(task: Task, seed: int, n_jobs: int | None, device: str) -> Member:
    kind = MemberClassifier if task.data.classes else MemberRegressor
    dates = [list(pair) for pair in task.schema.dates.items()]
    make = partial(kind, categorical=task.schema.categorical, dates=dates)
    return make(random_state=seed, n_jobs=n_jobs, device=device)


def _columns(n_features: int, n_classes: int) -> Columns:
    return Columns(
        n_features, None, None, None, PLAIN, [np.arange(n_classes)][: n_classes > 0], None
    )


def _blank_stack(data: Dataset) -> Stack:
    n_classes = len(data.classes[0]) if data.classes else 0
    stack: Stack = StackingRegressor([], SuperLearnerRegressor(), refit=False)
    if n_classes:
        stack = StackingClassifier([], SuperLearnerClassifier(), refit=False)
    stack.columns_ = _columns(data.features.shape[1], n_classes)
    return stack


def _assemble(
    stack: Stack, chosen: list[Candidate], weights: np.ndarray, n_jobs: int | None
) -> None:
    """The Super Learner is a weighted mean, and here takes the weights of the selection."""
    n_classes = len(getattr(stack, "classes_", ()))
    width, final = n_classes if n_classes > 2 else 1, clone(stack.final_estimator)
    final.columns_ = _columns(len(chosen) * width, n_classes)
    final.n_members, final.weights_ = len(chosen), weights
    stack.estimators = [(candidate.name, candidate.spec.template) for candidate in chosen]
    members = {own.name: StackMember(own.spec.reader, own.models) for own in chosen}
    for model in (model for member in members.values() for model in member.models):
        model.estimator.use_threads(n_jobs)
    stack.state_ = StackState(members, [width] * len(chosen), [], list(members), False, True)
    stack.final_estimator_ = final


def _leaderboard(
    task: Task,
    candidates: list[Candidate],
    weights: dict[Candidate, float],
    scores: dict[Candidate, dict[str, float]],
) -> Leaderboard:
    name, metric = list(task.metrics.items())[-1]
    order = sorted(scores, key=lambda own: scores[own][name] * metric.sign)
    order += [candidate for candidate in candidates if candidate not in scores]
    return {
        "member": [own.name for own in order],
        **{one: [scores.get(own, {}).get(one, math.nan) for own in order] for one in task.metrics},
        "weight": [weights.get(own, 0.0) for own in order],
        "fit_time": [own.seconds for own in order],
        "status": [own.status for own in order],
    }
