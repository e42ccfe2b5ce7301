"""What the steps share."""

import time
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from gpuensemble.backends.cuda.runtime.device import Gpu


@dataclass
class Report:
    """What went wrong in a step, and what it could not do."""

    is_rehearsal: bool
    failures: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def size(self, on_hardware, in_rehearsal):
        return in_rehearsal if self.is_rehearsal else on_hardware

    def check(self, holds, what):
        print(f"  {'ok' if holds else 'FAILED'}: {what}")
        if not holds:
            self.failures.append(what)

    def lack(self, what):
        print(f"MISSING: {what}")
        self.missing.append(what)

    @contextmanager
    def case(self, title):
        """Time on a GPU is scarce, so an error ends only its own case."""
        print(f"\n{title}")
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.failures.append(title)


def timed(call, *arguments):
    """The result of a call, and its seconds, up to the end of the GPU's work."""
    import cupy

    start = time.perf_counter()
    result = call(*arguments)
    cupy.cuda.Device().synchronize()
    return result, time.perf_counter() - start


@contextmanager
def kernel_times():
    """The launches and the milliseconds of the package's kernels, by name, once the block ends."""
    import cupy

    from gpuensemble.backends.cuda.runtime import launch

    load, events, launches, times = Gpu.load, [], Counter(), Counter()

    def load_with_events(gpu, source, name):
        launcher = load(gpu, source, name)

        def between_events(*arguments):
            stream = cupy.cuda.get_current_stream()
            start = stream.record(cupy.cuda.Event())
            launcher(*arguments)
            events.append((name, start, stream.record(cupy.cuda.Event())))

        return between_events

    launch._load.cache_clear()
    try:
        with mock.patch.object(Gpu, "load", load_with_events):
            yield launches, times
    finally:
        launch._load.cache_clear()
    cupy.cuda.Device().synchronize()
    for name, start, end in events:
        launches[name] += 1
        times[name] += cupy.cuda.get_elapsed_time(start, end)
