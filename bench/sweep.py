"""Every estimator and function beside its fastest peer: python -m bench.sweep [patterns]

A case is a fitted model and a call, such as `boost-tiny/predict:1`. Exits with 1 if a case over a
millisecond is slower than a peer, if one is clearly less accurate, or if the geometric mean of the
ratios is under 4.
"""

import argparse
import json
import os
import pickle
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

from bench import measure, sweep_cases
from bench import sweep_libraries as libraries
from bench.measure import OURS_AVX2, plain_name
from bench.sweep_cases import SETUPS
from bench.sweep_chart import chart
from bench.sweep_libraries import ONEDAL, OURS, UnsupportedError

LEAST_RATIO, LEAST_MEAN = 1, 4
LEAST_SECONDS = 1e-3  # a quicker case may be slower than its peer
MOST_ERROR = 1.05  # ours over the fastest peer's
# Seconds of calls in each of a case's rounds. All libraries run in the first; ours and the peers
# within `CLOSE` of the fastest run in the others, in turns.
BUDGET, ROUNDS, CLOSE = 0.1, 3, 1.25
LONG_SECONDS = 1.5  # a case that takes a peer longer gets two rounds
THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"


class Result(NamedTuple):
    case: str
    seconds: dict  # by library
    errors: dict  # of each library's model on held-out rows
    ours: str = OURS  # or OURS_AVX2

    @property
    def peer(self):
        peers = (name for name in self.seconds if plain_name(name) != OURS)
        return min(peers, key=self.seconds.get, default=None)

    @property
    def ratio(self):
        return self.seconds[self.peer] / self.seconds[self.ours]

    @property
    def error_ratio(self):
        return self.errors[OURS] / self.errors[self.peer]


class Runner:
    """One library's side of the sweep. It has a process to itself, and so its own threads."""

    current = None

    def __init__(self, library, name, path, device, n_threads, clock):
        self.library, self.setup, self.n_threads = library, SETUPS[name], n_threads
        self.device = device if library in libraries.ON_CUDA else "cpu"
        self.time = partial(measure.best_time, device=self.device, most=2000, least=1, clock=clock)
        self.X, self.y, X_test, self.y_test = pickle.loads(path.read_bytes())
        self.data = self.placed(self.X), self.y, self.placed(X_test), self.y_test
        self.calls = {}
        if library == ONEDAL:
            import daal4py

            daal4py.daalinit(n_threads)

    def placed(self, X):
        X = sweep_cases.in_form(X, self.setup.table)
        if self.device == "cpu" or not isinstance(X, np.ndarray):
            return X
        import cupy

        return cupy.asarray(X)

    def fit(self):
        model = libraries.make(self.library, self.setup, self.device, self.n_threads)
        return self.time(
            lambda: setattr(
                self, "model", libraries.fit(self.library, self.setup, model, *self.data)
            ),
            budget=0,
        )

    def error(self):
        predict = libraries.predictor(self.library, self.setup, self.model, self.n_threads)
        answer = predict(self.data[2])
        answer = answer.get() if hasattr(answer, "__cuda_array_interface__") else answer
        return libraries.error(self.setup, np.asarray(answer), self.y_test)

    def seconds(self, call):
        if call == "fit":
            if (self.library, self.setup.family) == (ONEDAL, "boosting"):
                raise UnsupportedError("only predicts")
            times = [self.fit()]
            while sum(times) < BUDGET:
                times.append(self.fit())
            return min(times)
        if call not in self.calls:
            name, _, n_rows = call.partition(":")
            rows = slice(int(n_rows or 1))
            X, background = self.X[rows], self.X[-libraries.BACKGROUND_ROWS :]
            self.calls[call] = libraries.call(
                name,
                self.library,
                self.setup,
                self.model,
                self.placed(X),
                self.y[rows],
                self.placed(background),
                self.n_threads,
            )
        return self.time(self.calls[call], budget=BUDGET)


def _start(*arguments):
    """Fit once, which also loads the library's code. Gives the seconds and the model's error."""
    warnings.simplefilter("ignore")
    Runner.current = None  # frees the last table first
    runner = Runner.current = Runner(*arguments)
    return runner.fit(), runner.error()


def _seconds(call):
    return Runner.current.seconds(call)


def _ask(pools, library, function, *arguments):
    """The answer of a library's process, or None where a peer cannot do the work."""
    try:
        return pools[library].submit(function, *arguments).result()
    except UnsupportedError:
        return None
    except Exception as error:  # each peer has errors of its own
        if plain_name(library) == OURS or isinstance(error, BrokenExecutor):
            raise
        print(f"  {library} fails: {error!r:.90}", flush=True)
        return None


def run_setup(name, calls, pools, folder, options):
    setup, path = SETUPS[name], Path(folder, "table")
    path.write_bytes(pickle.dumps(sweep_cases.arrays(setup.table)))
    print(f"{name}: {setup.family}, {', '.join(map(str, setup.table))}", flush=True)
    first_fits, errors = {}, {}
    able = libraries.libraries_with(setup.family)
    for library in (library for library in pools if plain_name(library) in able):
        if answer := _ask(pools, library, _start, plain_name(library), name, path, *options):
            first_fits[library], errors[library] = answer
    for call in calls:
        seconds = {}
        for library, first in first_fits.items():
            is_long_fit = call == "fit" and first > LONG_SECONDS and library != ONEDAL
            if answer := first if is_long_fit else _ask(pools, library, _seconds, call):
                seconds[library] = answer
        best = seconds.get(Result(name, seconds, errors).peer, 0)
        close = [own for own in seconds if plain_name(own) == OURS or seconds[own] <= CLOSE * best]
        for library in close * (1 if best > LONG_SECONDS else ROUNDS - 1):
            again = _ask(pools, library, _seconds, call)
            seconds[library] = min(seconds[library], again or seconds[library])
        times = (
            f"{library} {_shown(seconds[library])}" for library in sorted(seconds, key=seconds.get)
        )
        print(f"  {call}: {', '.join(times)}", flush=True)
        yield Result(f"{name}/{call}", seconds, errors)


def _shown(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def summarise(results):
    """Print the ratios, worst first, and say whether all targets are met."""
    print(f"\n{'case':40}{'ours':>10}{'peer':>10}{'ratio':>8}{'error':>7}  fastest peer")
    all_met = True
    for result in sorted(results, key=lambda result: result.ratio):
        is_long = result.seconds[result.ours] > LEAST_SECONDS
        faults = " SLOWER" * (is_long and result.ratio < LEAST_RATIO)
        faults += " LESS ACCURATE" * (not result.error_ratio <= MOST_ERROR)
        all_met &= not faults
        ours, theirs = (_shown(result.seconds[library]) for library in (result.ours, result.peer))
        print(
            f"{result.case:40}{ours:>10}{theirs:>10}{result.ratio:8.2f}{result.error_ratio:7.3f}"
            f"  {result.peer}{faults}"
        )
    mean = statistics.geometric_mean(result.ratio for result in results)
    measure.report(f"geometric mean of {len(results)} cases", mean, LEAST_MEAN)
    return all_met and mean >= LEAST_MEAN


def run(patterns, names, device, one_thread):
    n_threads = 1 if one_thread else joblib.cpu_count()
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(n_threads)))
    options = device, n_threads, time.process_time if one_thread else time.perf_counter
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pools = {name: stack.enter_context(measure.own_process(name)) for name in names}
        for name, setup in SETUPS.items():
            calls = [
                call
                for call in setup.calls.split()
                if any(fnmatch(f"{name}/{call}", p) or fnmatch(name, p) for p in patterns)
            ]
            if calls:
                yield from run_setup(name, calls, pools, folder, options)


def main():
    peers = list(libraries.LIBRARIES)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'boost-*' or '*/fit'")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument(
        "--one-thread", action="store_true", help="and CPU time, which a busy machine changes less"
    )
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--load", type=Path, help="read such results instead of measuring")
    parser.add_argument(
        "--chart", type=Path, help="an SVG file for the ratios, with AVX2 if that ran"
    )
    measure.add_avx2_option(parser)
    args = parser.parse_args()
    if args.one_thread and args.device == "cuda":
        parser.error("CPU time says nothing about a GPU: leave out --one-thread")
    if args.load:
        results = [Result(**fields) for fields in json.loads(args.load.read_text())]
    else:
        names = measure.with_avx2([OURS, *args.peers], args)
        results = list(run(args.patterns, names, args.device, args.one_thread))
    if args.json:
        args.json.write_text(json.dumps([result._asdict() for result in results], indent=1))
    compared = [result for result in results if result.peer]
    if alone := [result.case for result in results if not result.peer]:
        print(f"\nNo peer has {', '.join(alone)}.")
    if not compared:
        parser.error(f"no case with a peer matches; the models are {', '.join(SETUPS)}")
    all_met = True
    for ours in (name for name in (OURS, OURS_AVX2) if name in compared[0].seconds):
        print(f"\n{ours}:", end="")
        compared = [result._replace(ours=ours) for result in compared]
        all_met &= summarise(compared)
    if args.chart:
        args.chart.write_text(chart(compared))
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
