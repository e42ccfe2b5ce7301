"""Which folds of which members are fitted, in what order, and for how long.

Each member is first tried on one fold. Unless it is weak there, it goes on to the others. The fits
run on threads, but members are judged in the portfolio's order, so that the threads do not matter.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from sklearn.base import clone

from gpuensemble.automl.deadline import Allowance, Deadline
from gpuensemble.automl.selection import Selector, blend
from gpuensemble.automl.table import Rows, host_backend
from gpuensemble.backends.rules.sampling import draw
from gpuensemble.data.folds import Fold
from gpuensemble.stacking.members import FitData, FittedModel
from gpuensemble.stacking.out_of_fold import Coverage, MemberSpec, fit_fold

WAITING, RUNNING, FITTED, DROPPED, LATE = "not tried", "running", "fitted", "dropped", "out of time"
MOST_WORKERS = 6  # beyond these, threads would mostly wait for Python's lock
# A rough cost of the first booster. If that is over a third of the limit, or the table has over
# MOST_CELLS, one fit at a time takes all the threads.
SECONDS_PER_CELL, MOST_CELLS = 1e-6, 20_000_000
# A fold of the first six members takes about this many times that of the first, and more by row.
BOOSTER_FITS, SECONDS_PER_ROW, MOST_ROWS = 4.0, 1e-4, 25_000
# The most of the remaining time that a member may take: the first, and any other.
FIRST_SHARE, SHARE = 0.9, 0.5
# A member with no weight is dropped if its loss is this far above that of those before it.
WEAK, LEAST_ROWS_TO_DROP = 1.03, 300
REFIT_COST, REFIT_SHARE = 1.8, 0.25  # in fits of a fold; the most of the limit kept for them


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
        candidates: list[Candidate],
        rows: Rows,
        data: FitData,
        folds: list[Fold],
        may_skip_folds: bool,
        selector: Callable[[np.ndarray], Selector],
        deadline: Deadline,
        n_threads: int,
    ) -> None:
        self.candidates, self.folds, self._may_skip_folds = candidates, folds, may_skip_folds
        self._rows, self._data, self._selector, self._deadline = rows, data, selector, deadline
        cost = rows.X.size * max(rows.n_classes / 2, 1) * SECONDS_PER_CELL
        is_large = rows.X.size > MOST_CELLS or cost > deadline.limit / 3
        self._n_workers = 1 if is_large else min(n_threads, MOST_WORKERS)
        self._n_jobs = n_threads // self._n_workers
        self._row_seconds = min(len(rows.y), MOST_ROWS) * SECONDS_PER_ROW
        self._longest_step, self._reserve = self._row_seconds / 8, 0.0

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
        queue = []
        for candidate in chosen:
            by_fold = [model.estimator for model in candidate.models]
            template = clone(candidate.spec.template)
            template.settings = template.settings_for_all_rows(by_fold, len(self._rows.y))
            if template.settings is not None:
                candidate.spec = candidate.spec._replace(template=template)
                queue.append(candidate)

        def next_job() -> Job | None:
            while queue:
                candidate, left = queue.pop(0), self._deadline.seconds_left()
                if left > candidate.fits[0].time.used + 2 * self._longest_step:
                    return Job(candidate, None, math.inf)
            return None

        for _ in self._run(next_job):
            pass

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
                        running[pool.submit(self.fit, job)] = job
                    if not running:
                        return
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        candidate, fold, _ = running.pop(future)
                        candidate.fits[fold] = fit = future.result()
                        self._longest_step = max(self._longest_step, fit.time.longest_step)
                        yield candidate
            except BaseException:
                self._deadline.is_cancelled = True  # the fits that are under way end at once
                raise

    def fit(self, job: Job) -> FoldFit:
        spec, fold = job.candidate.spec, None if job.fold is None else self.folds[job.fold]
        time = Allowance(self._deadline, job.seconds, self._longest_step / 4)
        template, arguments = (
            clone(spec.template),
            spec.arguments | {"seconds_left": time.seconds_left},
        )
        if fold is not None:
            template.random_state = int(draw(template.random_state, job.fold))
            arguments["held_out"] = self._rows.take(fold.test)
        template.n_jobs = self._n_jobs
        model, scores = fit_fold(
            MemberSpec(spec.reader, template, arguments), self._data, fold, False
        )
        assert model is not None
        time.close()
        return FoldFit(model, scores, time)

    def _next_fold(self) -> Job | None:
        left, n_folds = self._deadline.seconds_left() - self._reserve, len(self.folds)
        for candidate in self.candidates:
            is_first, n_started = candidate is self.candidates[0], candidate.n_started
            if is_first and n_started == 0:
                share = FIRST_SHARE if self._n_workers == 1 else SHARE
                seconds = left * (share if self._may_skip_folds else share / self._n_waves(n_folds))
            elif left <= self._longest_step * (1 if n_started else 2.5):
                continue
            elif n_started == 0:
                seconds = left * (SHARE if n_folds > 1 else FIRST_SHARE) / self._n_waves(n_folds)
            elif candidate.is_accepted and n_started < n_folds:
                seconds = min(left / self._n_waves(n_folds - n_started), self._patience(candidate))
            else:
                continue
            candidate.status, candidate.n_started = RUNNING, n_started + 1
            return Job(candidate, n_started, seconds)
        return None

    def _n_waves(self, n_fits: int) -> int:
        return math.ceil(n_fits / self._n_workers)

    def _patience(self, candidate: Candidate) -> float:
        """A member whose trial was cut short gets no longer for the other folds."""
        trial = candidate.fits[0].time
        return trial.used if trial.has_run_out else math.inf

    def _judge_trials(self) -> None:
        for place, candidate in enumerate(self.candidates):
            if 0 not in candidate.fits:
                return
            if candidate.is_accepted or candidate.status == DROPPED:
                continue
            if place == 0 and self._may_skip_folds:
                each = BOOSTER_FITS * candidate.seconds + self._row_seconds
                affordable = (
                    self._deadline.seconds_left() * self._n_workers * (1 - REFIT_SHARE) / each
                )
                self.folds = self.folds[: int(min(max(affordable, 1), len(self.folds)))]
            rivals = [*(other for other in self.candidates if other.is_accepted), candidate]
            selector, trials = self._selector(self.folds[0].test), list(map(_trial, rivals))
            # Another metric of classes is too noisy to tell from one fold.
            weights = selector.weights(trials, by_metric=not self._rows.n_classes)
            is_weak = selector.loss(trials[-1]) > WEAK * selector.loss(blend(trials, weights))
            is_clear = len(self.folds) > 1 and len(self.folds[0].test) >= LEAST_ROWS_TO_DROP
            if is_weak and is_clear and not weights[-1]:
                candidate.status = DROPPED
                continue
            candidate.is_accepted = True
            self._complete(candidate)
            self._reserve_time([own for own, weight in zip(rivals, weights, strict=True) if weight])

    def _reserve_time(self, likely: list[Candidate]) -> None:
        refitted = [own.fits[0].time.used for own in likely if own.spec.template.kind != "mlp"]
        seconds = REFIT_COST * max(sum(refitted) / self._n_workers, *refitted, 0.0)
        most = REFIT_SHARE * self._deadline.limit
        self._reserve = min(seconds, most) if seconds < 2 * most else 0.0

    def _complete(self, candidate: Candidate) -> None:
        if candidate.is_accepted and candidate.status == RUNNING:
            if all(fold in candidate.fits for fold in range(len(self.folds))):
                by_fold = [candidate.fits[fold].scores for fold in range(len(self.folds))]
                mean = self.coverage.mean(host_backend(), by_fold)
                candidate.prediction = candidate.spec.reader.finish(host_backend(), mean)
                candidate.status = FITTED


def _trial(candidate: Candidate) -> np.ndarray:
    return candidate.spec.reader.finish(host_backend(), candidate.fits[0].scores)
