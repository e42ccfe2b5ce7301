"""The time that a search has left, and what each of its fits may take of that."""

import math
import time
from itertools import pairwise

from gpuensemble.backends.compile_time import Stopwatch

# Loading compiled kernels counts against the limit, up to this fraction of it. A longer wait is
# for the compiler, on a new installation, and does not.
MOST_LOADING = 0.25
WRAP_UP = 0.02  # the fraction of the limit that is kept for weighing the members


class Deadline:
    def __init__(self, limit: float | None) -> None:
        self.limit = math.inf if limit is None else float(limit)
        self.compiling, self.is_cancelled = Stopwatch(), False
        self._began = time.perf_counter()

    def seconds_left(self) -> float:
        if self.is_cancelled or self.limit == math.inf:
            return 0.0 if self.is_cancelled else math.inf
        excused = max(self.compiling.seconds - MOST_LOADING * self.limit, 0.0)
        return self.limit * (1.0 - WRAP_UP) - (time.perf_counter() - self._began - excused)

    def has_passed(self) -> bool:
        """Whether the time for wrapping up is gone too."""
        return self.seconds_left() < -WRAP_UP * self.limit


class Allowance:
    """The seconds of one fit, which asks for them at every step."""

    def __init__(self, deadline: Deadline, seconds: float, margin: float) -> None:
        """It ends after those seconds, or that `margin` before the deadline."""
        self._deadline, self._seconds, self._margin = deadline, seconds, margin
        self._moments = [self._now()]
        self.has_run_out = False

    def _now(self) -> float:
        return time.perf_counter() - self._deadline.compiling.seconds

    def seconds_left(self) -> float:
        self._moments.append(self._now())
        left = min(self._seconds - self.used, self._deadline.seconds_left() - self._margin)
        self.has_run_out |= left <= 0.0
        return left

    def close(self) -> None:
        self._moments.append(self._now())

    @property
    def used(self) -> float:
        return max(self._moments[-1] - self._moments[0], 0.0)

    @property
    def longest_step(self) -> float:
        """For so long, the fit could not have been stopped."""
        return max(end - begin for begin, end in pairwise(self._moments))
