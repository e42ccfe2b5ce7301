"""The share of a fit that only one thread can do: python -m bench.threads [cases]

The work is cut up as for 16 cores, and each task is then timed alone. That shows what a machine
with few cores hides. It leaves out what threads cost each other, in memory traffic and hand-offs.
"""

import argparse
import heapq
import time
from functools import partial
from unittest import mock

import joblib

import gpuensemble as ge
from bench import public_tables, tables
from gpuensemble.backends.cpu.binning import cuts
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool

N_THREADS = 16
BOOSTER = partial(ge.GradientBoostingClassifier, n_estimators=100, max_depth=8)
CASES = {
    "tall": (BOOSTER, partial(tables.synthetic, 1_000_000, 28)),
    "medium": (BOOSTER, partial(tables.synthetic, 100_000, 40)),
    "wide": (partial(BOOSTER, max_depth=6), partial(tables.synthetic, 20_000, 500)),
    "frame": (BOOSTER, partial(public_tables.load, "flights")),
    "default": (ge.GradientBoostingClassifier, partial(tables.synthetic, 100_000, 37)),
    "forest": (partial(ge.RandomForestClassifier, 32), partial(tables.synthetic, 200_000, 28)),
}


class Timeline:
    """Runs tasks one by one, and deals their times out to whichever thread is free first."""

    def __init__(self):
        self.shared_seconds = 0.0  # of all tasks that could run beside others
        self.elapsed_seconds = 0.0  # until the last of them would have finished
        self.skipped_seconds = 0.0  # those tasks and the timing of them

    def run(self, job, n_tasks, n_threads=None):
        busy, entered = [0.0] * (n_threads or N_THREADS), time.perf_counter()
        for task in range(n_tasks):
            began = time.perf_counter()
            job(task)
            heapq.heapreplace(busy, time.perf_counter() - began + busy[0])
        if min(n_tasks, len(busy)) > 1:
            self.shared_seconds += sum(busy)
            self.elapsed_seconds += max(busy)
            self.skipped_seconds += time.perf_counter() - entered

    def chain(self, n_threads, *steps):
        def run_in_turn():
            result = 0
            for job, n_tasks, planned in steps:
                if n_tasks == 1 and not planned:
                    result = job()
                else:
                    self.run(job, n_tasks * (result if planned else 1), n_threads)
            return result

        return run_in_turn

    def executor(self, n_threads):
        """For the sorts, whose threads share a queue: the first to start empties it here."""

        def share(function, arguments):
            began = time.perf_counter()
            function(arguments[0])
            self.shared_seconds += (seconds := time.perf_counter() - began)
            self.elapsed_seconds += seconds / n_threads
            self.skipped_seconds += seconds
            return []

        return mock.MagicMock(**{"__enter__.return_value.map": share})


def run_case(name):
    make, load = CASES[name]
    (X, y), timeline = load(), Timeline()
    fit = make(n_jobs=N_THREADS, random_state=0).fit
    fit(X[:20_000], y[:20_000])  # loads the kernels
    with (
        mock.patch.object(joblib, "cpu_count", return_value=N_THREADS),
        mock.patch.object(ThreadPool, "run", timeline.run),
        mock.patch.object(ThreadPool, "chain", timeline.chain),
        mock.patch.object(cuts, "ThreadPoolExecutor", timeline.executor),
    ):
        began = time.perf_counter()
        fit(X, y)
        serial = time.perf_counter() - began - timeline.skipped_seconds
    total = serial + timeline.shared_seconds
    speed_up = total / (serial + timeline.elapsed_seconds)
    print(f"{name:10}{total:8.2f}{serial / total:9.1%}{speed_up:16.1f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default, all of {', '.join(CASES)}")
    args = parser.parse_args()
    print(f"{'':10}{'seconds':>8}{'serial':>9}{'at most, on 16':>17}")
    for name in args.cases or CASES:
        run_case(name)


if __name__ == "__main__":
    main()
