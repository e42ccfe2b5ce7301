"""Which folds of which members are fitted, in what order, and for how long.

Each member is first tried on one fold. Unless it is weak there, it goes on to the others. The fits
run on threads, but members are judged in the portfolio's order, so that the threads do not matter.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np
from sklearn.base import clone

from gpuensemble.automl.deadline import Allowance, Deadline
from gpuensemble.automl.selection import blend
from gpuensemble.automl.table import host_backend
from gpuensemble.automl.task import Task
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.data.folds import Fold
from gpuensemble.stacking.members import FittedModel
from gpuensemble.stacking.out_of_fold import Coverage, MemberSpec, fit_fold

WAITING, RUNNING, FITTED, DROPPED, LATE = "not tried", "running", "fitted", "dropped", "out of time"
MOST_WORKERS = 4  # beyond these, threads would mostly wait for Python's lock
# A rough cost of the first booster. If that is over a third of the limit, or the table has over
# MOST_CELLS, one fit at a time takes all the threads.
SECONDS_PER_CELL, MOST_CELLS = 1e-6, 20_000_000
# A fold of the first few members takes about this many times that of the first, and more by row.
BOOSTER_FITS, SECONDS_PER_ROW, MOST_ROWS = 3.0, 1e-4, 25_000
LEAST_HELD_OUT = 600  # below so many rows, a further fold is worth more than a further member
# The most of the remaining time that a member may take: the first, and any other.
FIRST_SHARE, SHARE = 0.9, 0.6
# A member with no weight is dropped if its loss is this far above that of those before it.
WEAK, LEAST_ROWS_TO_DROP = 1.03, 300
REFIT_COST, REFIT_SHARE = 1.3, 0.3  # in fits of a fold; the most of the limit kept for refits
FEW_HELD_OUT = 0.05  # a model that has seen all but this fraction of the rows needs no refit
METRIC_SHARE = 0.05  # of the limit, for choosing weights by the user's metric


class FoldFit(NamedTuple):
    model: FittedModel
    scores: np.ndarray | None  # of the held-out rows
    time: Allowance


@dataclass(eq=False)
class Candidate:
    name: str
    spec: MemberSpec
    status: str = WAITING
    n_started: int = 0
    is_accepted: bool = False
    fits: dict[int | None, FoldFit] = field(default_factory=dict)  # under None, that of all rows
    prediction: np.ndarray = field(init=False)  # out of fold, once it is FITTED

    @property
    def seconds(self) -> float:
        return sum(fit.time.used for fit in self.fits.values())

    @property
    def models(self) -> list[FittedModel]:
        whole = self.fits.get(None)
        if whole is not None and not whole.time.has_run_out:
            return [whole.model]
        return [self.fits[fold].model for fold in sorted(f for f in self.fits if f is not None)]


class Job(NamedTuple):
    candidate: Candidate
    fold: int | None
    seconds: float


class Search:
    """`may_skip_folds` lets it use only the first few, where that leaves time for more members."""

    def __init__(
        self,
        task: Task,
        candidates: list[Candidate],
        folds: list[Fold],
        may_skip_folds: bool,
        deadline: Deadline,
        n_threads: int,
    ) -> None:
        self.candidates, self.folds, self.deadline = candidates, folds, deadline
        self._task, self._rows, self._may_skip_folds = task, task.rows, may_skip_folds
        cost = task.rows.X.size * max(task.rows.n_classes / 2, 1) * SECONDS_PER_CELL
        is_large = task.rows.X.size > MOST_CELLS or cost > deadline.limit / 3
        self._n_workers = 1 if is_large else min(n_threads, MOST_WORKERS)
        self._n_jobs = n_threads // self._n_workers
        self._row_seconds = min(len(task.rows.y), MOST_ROWS) * SECONDS_PER_ROW
        self._longest_step = self._row_seconds / 8
        self._reserve = 0.0  # the seconds that are kept for after the folds

    @property
    def fitted(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.status == FITTED]

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.folds, len(self._rows.y))

    def cross_validate(self, on_settled: Callable[[], None]) -> None:
        """`on_settled` is called whenever a member is complete or given up."""
        for candidate in self._run(self._next_fold):
            n_settled = self._n_settled
            self._judge_trials()
            self._complete(candidate)
            for _ in range(self._n_settled - n_settled):
                on_settled()
        if not self.fitted:  # the first member makes do with the folds that it has
            self.folds = self.folds[: len(self.candidates[0].fits)]
        for candidate in self.candidates:
            self._complete(candidate)
            candidate.status = LATE if candidate.status == RUNNING else candidate.status

    def refit(self, chosen: list[Candidate]) -> None:
        """Fit members to all rows, as far as there is time. One model predicts faster than many."""
        queue = list(filter(self._wants_refit, chosen))

        def next_job() -> Job | None:
            while queue:
                candidate = queue.pop(0)
                left = self.deadline.seconds_left() - 2 * self._longest_step
                if left < candidate.fits[0].time.used:
                    continue
                is_leisurely = left > 2 * self._refit_seconds([candidate, *queue])
                by_fold = [model.estimator for model in candidate.models]
                template = clone(candidate.spec.template)
                template.learn_settings(by_fold, self._rows, is_leisurely)
                candidate.spec = candidate.spec._replace(template=template)
                return Job(candidate, None, math.inf)
            return None

        for _ in self._run(next_job):
            pass

    def fit_first_alone(self) -> Candidate:
        first = self.candidates[0]
        first.fits[None], first.status = self._fit(Job(first, None, math.inf)), FITTED
        return first

    def _wants_refit(self, candidate: Candidate) -> bool:
        """Networks gain more by the mean of their folds."""
        is_nearly_all = len(self.folds[0].train) >= (1 - FEW_HELD_OUT) * len(self._rows.y)
        return candidate.spec.template.kind != "mlp" and not (is_nearly_all and not self.folds[1:])

    def _refit_seconds(self, candidates: list[Candidate]) -> float:
        seconds = [own.fits[0].time.used for own in filter(self._wants_refit, candidates)]
        return REFIT_COST * max([sum(seconds) / self._n_workers, *seconds])

    @property
    def _n_settled(self) -> int:
        return sum(candidate.status not in (WAITING, RUNNING) for candidate in self.candidates)

    def _run(self, next_job: Callable[[], Job | None]) -> Iterator[Candidate]:
        """Keep the workers busy, and yield the member of each fit that ends."""
        running: dict[Future[FoldFit], Job] = {}
        with ThreadPoolExecutor(self._n_workers) as pool:
            try:
                while True:
                    while len(running) < self._n_workers and (job := next_job()):
                        running[pool.submit(self._fit, job)] = job
                    if not running:
                        return
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        candidate, fold, _ = running.pop(future)
                        candidate.fits[fold] = fit = future.result()
                        self._longest_step = max(self._longest_step, fit.time.longest_step)
                        yield candidate
            except BaseException:
                self.deadline.is_cancelled = True  # the fits that are under way end at once
                raise

    def _fit(self, job: Job) -> FoldFit:
        reader, template, arguments = job.candidate.spec
        time = Allowance(self.deadline, job.seconds, self._longest_step / 4)
        member, fold = clone(template).set_params(n_jobs=self._n_jobs), None
        arguments = arguments | {"seconds_left": time.seconds_left}
        if job.fold is not None:
            member.random_state = int(draw(member.random_state, job.fold))
            arguments["held_out"] = self._rows.take((fold := self.folds[job.fold]).test)
        spec = MemberSpec(reader, member, arguments)
        model, scores = fit_fold(spec, self._task.fit_data, fold, refit=False)
        assert model is not None
        model.estimator.use_threads(template.n_jobs)
        time.close()
        return FoldFit(model, scores, time)

    def _next_fold(self) -> Job | None:
        left, first = self.deadline.seconds_left() - self._reserve, self.candidates[0]
        # The first member's trial decides how many folds there is time for.
        n_folds = 1 if self._may_skip_folds and not first.is_accepted else len(self.folds)
        for candidate in self.candidates:
            n_started = candidate.n_started
            if candidate is first and n_started == 0:
                seconds = left * FIRST_SHARE / self._n_waves(n_folds)
            elif left <= self._longest_step * (1.0 if n_started else 2.5):
                continue
            elif n_started == 0:
                seconds = left * (SHARE if n_folds > 1 else FIRST_SHARE) / self._n_waves(n_folds)
            elif candidate.is_accepted and n_started < n_folds:
                trial = candidate.fits[0].time  # if it was cut short, the others get no longer
                seconds = left / self._n_waves(n_folds - n_started)
                seconds = min(seconds, trial.used) if trial.has_run_out else seconds
            else:
                continue
            candidate.status, candidate.n_started = RUNNING, n_started + 1
            return Job(candidate, n_started, seconds)
        return None

    def _n_waves(self, n_fits: int) -> int:
        return math.ceil(n_fits / self._n_workers)

    def _judge_trials(self) -> None:
        for candidate in self.candidates:
            if 0 not in candidate.fits:
                return
            if candidate.is_accepted or candidate.status == DROPPED:
                continue
            if candidate is self.candidates[0] and self._may_skip_folds:
                self.folds = self.folds[: self._n_affordable_folds(candidate.seconds)]
            self._judge(candidate)

    def _n_affordable_folds(self, first_seconds: float) -> int:
        """As many as several members have time for; two members, if few rows are held out."""
        seconds = self.deadline.seconds_left() * self._n_workers * (1 - REFIT_SHARE)
        for_several = seconds / (BOOSTER_FITS * first_seconds + self._row_seconds)
        for_two = seconds / (2 * first_seconds + self._row_seconds)
        wanted = math.ceil(LEAST_HELD_OUT / len(self.folds[0].test))
        return int(min(max(for_several, min(wanted, for_two), 1), len(self.folds)))

    def _judge(self, candidate: Candidate) -> None:
        task, held_out = self._task, self.folds[0].test
        rivals = [*(other for other in self.candidates if other.is_accepted), candidate]
        selector, trials = task.selector(held_out), list(map(_trial, rivals))
        weights = selector.weights(trials, by_metric=False)
        is_weak = selector.loss(trials[-1]) > WEAK * selector.loss(blend(trials, weights))
        # The squared error says little of another metric, such as the absolute error.
        is_telling = bool(task.rows.n_classes) or not task.has_own_metric
        is_clear = is_telling and len(self.folds) > 1 and len(held_out) >= LEAST_ROWS_TO_DROP
        if is_weak and is_clear and not weights[-1]:
            candidate.status = DROPPED
            return
        candidate.is_accepted = True
        self._complete(candidate)
        if (limit := self.deadline.limit) < math.inf:
            chosen = list(compress(rivals, selector.shrink_to_first(trials, weights)))
            refits = self._refit_seconds(chosen) + 2 * self._longest_step
            self._reserve = min(refits, REFIT_SHARE * limit) if refits < limit / 2 else 0.0
            self._reserve += METRIC_SHARE * limit * task.has_own_metric

    def _complete(self, candidate: Candidate) -> None:
        folds, is_open = range(len(self.folds)), candidate.status == RUNNING
        if is_open and candidate.is_accepted and all(fold in candidate.fits for fold in folds):
            mean = self.coverage.mean(host_backend(), [candidate.fits[i].scores for i in folds])
            candidate.prediction = candidate.spec.reader.finish(host_backend(), mean)
            candidate.status = FITTED


def _trial(candidate: Candidate) -> np.ndarray:
    return candidate.spec.reader.finish(host_backend(), candidate.fits[0].scores)
