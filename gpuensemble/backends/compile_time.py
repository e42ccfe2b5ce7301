"""The time that this process has waited for compilers, which is no part of a fit's own."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

# When each wait began and ended. Appending needs no lock.
_waits: list[tuple[float, float]] = []


@contextmanager
def counted() -> Iterator[None]:
    """Around compiling or loading a kernel. It is also a decorator."""
    began = time.perf_counter()
    try:
        yield
    finally:
        add(time.perf_counter() - began)


def add(seconds: float) -> None:
    """Count a wait that has just ended."""
    if seconds > 0.0:
        ended = time.perf_counter()
        _waits.append((ended - seconds, ended))


class Stopwatch:
    """For the waits that end after it is made."""

    def __init__(self) -> None:
        self._first = len(_waits)

    @property
    def seconds(self) -> float:
        """Waits of several threads at once count once."""
        total, covered = 0.0, -math.inf
        for began, ended in sorted(_waits[self._first :]):
            total += max(ended - max(began, covered), 0.0)
            covered = max(covered, ended)
        return total
