"""Long fits: a progress bar, callbacks, a time limit, and steps short enough for Ctrl-C."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends import compile_time
from gpuensemble.base import parameters as valid

# Python notices Ctrl-C between steps, so a step should not take much longer than this.
STEP_SECONDS = 0.25
# Trees are numbered in 32 bits.
MOST_STEPS = 2**31 - 1

VALID = {
    "verbose": valid.BOOLEAN | valid.integer(0),
    "callbacks": valid.NONE
    | valid.Valid(
        "a list of callables", lambda x: isinstance(x, list | tuple) and all(map(callable, x))
    ),
    "time_limit": valid.POSITIVE | valid.NONE,
}


class Report(NamedTuple):
    """The state of a fit, as its `callbacks` receive it.

    Attributes
    ----------
    stage : {"fit", "search"}
        "search" while a booster looks for its number of rounds.
    done : int
        The rounds or members of this stage so far.
    total : int or None
        How many are planned; None if that is still open.
    seconds : float
        The time since the fit began.
    metrics : dict of str to float
        The current metrics, by name.

    Examples
    --------
    >>> from gpuensemble import AdaBoostClassifier
    >>> reports = []
    >>> model = AdaBoostClassifier(callbacks=[reports.append]).fit([[0], [1]], [0, 1])
    >>> reports[0].done, reports[0].metrics
    (1, {'error': 0.0})
    """

    stage: str
    done: int
    total: int | None
    seconds: float
    metrics: dict[str, float]


Callbacks = Sequence[Callable[[Report], object]] | None


class Progress:
    """Tracks one fit of an estimator that has the parameters of `VALID`. A context manager."""

    def __init__(self, estimator: EstimatorLike) -> None:
        valid.check_parameters(estimator, VALID)
        self._verbose, self._time_limit = estimator.verbose, estimator.time_limit
        self._callbacks = estimator.callbacks or ()
        can_end = (
            self._time_limit or self._callbacks or getattr(estimator, "early_stopping_rounds", None)
        )
        n_steps = getattr(estimator, "n_estimators", 0)
        if valid.is_integer(n_steps) and n_steps > MOST_STEPS and not can_end:
            raise ValueError(
                f"n_estimators must be at most {MOST_STEPS:,}, unless something else can end the "
                f"fit, such as time_limit; got {n_steps:,}."
            )
        self._began = time.perf_counter()
        if self._time_limit is not None:
            self._compiling = compile_time.Stopwatch()
        self._bar: Any = None
        self.is_cancelled = False  # whether a callback has ended the fit
        self.is_over = False  # whether that or the time limit has

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    @property
    def is_watched(self) -> bool:
        """Whether a progress bar or a callback reads the metrics."""
        return bool(self._verbose or self._callbacks)

    @property
    def is_late(self) -> bool:
        """Whether the time limit has passed."""
        if self._time_limit is None:
            return False
        over = time.perf_counter() - self._began - self._time_limit
        return over >= 0.0 and over >= self._compiling.seconds

    def start(self, total: int | None, unit: str, stage: str = "fit") -> None:
        """Begin a stage of the fit."""
        self.__exit__()
        self._stage, self._done, self._total = stage, 0, total
        if self._verbose:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, unit=unit, desc=stage)

    def advance(self, count: int = 1, measure: Callable[[], dict[str, float]] = dict) -> bool:
        """Count finished work; True means stop. `measure` is called only if `is_watched`."""
        self._done += count
        seconds = time.perf_counter() - self._began
        if self.is_watched:
            report = Report(self._stage, self._done, self._total, seconds, measure())
            if self._bar is not None:
                self._bar.set_postfix(report.metrics, refresh=False)
                self._bar.update(count)
            for callback in self._callbacks:
                self.is_cancelled |= bool(callback(report))
        self.is_over = self.is_cancelled or self.is_late
        return self.is_over

    def batches(self, members: range, least: int = 1) -> Iterator[range]:
        """Independent members in batches of about STEP_SECONDS, each a multiple of `least`.

        The caller calls `advance` after each. They end early when that says to stop.
        """
        begin, size = members.start, least
        while begin < members.stop and not self.is_over:
            batch, began = range(begin, min(begin + size, members.stop)), time.perf_counter()
            yield batch
            fitting = size * STEP_SECONDS / max(time.perf_counter() - began, 1e-6)
            begin, size = batch.stop, max(int(fitting) // least, 1) * least
