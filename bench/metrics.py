"""What each validation metric adds to a round of boosting.

python -m bench.metrics [--rows N ...] [--n-jobs N] [--clock process_time]

A round is the median time between two callbacks of a fit with validation rows, less its metrics.
Those are timed inside the same rounds, and so on the caches as a round leaves them.
"""

import argparse
import time
from collections import defaultdict
from unittest import mock

import numpy as np

import gpuensemble as ge
from bench.measure import report
from gpuensemble.objectives.metrics import METRICS

TASKS = {"binary": 2, "multiclass": 5, "regression": 0}


def table(n_rows, n_classes):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 28), dtype=np.float32)
    y = X[:, :8].sum(axis=1) + X[:, 8] * X[:, 9] + 2 * np.sin(X[:, 10]) + rng.normal(0, 2, n_rows)
    if not n_classes:
        return X, np.exp(y / 8)
    return X, np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)


def timed(metric, turn, n_turns, seconds, clock):
    """The metric, measured only in every `n_turns`-th round, so that it has a round to itself."""

    def prepare(*arguments):
        measure, rounds = metric.prepare(*arguments), iter(range(10**9))

        def in_its_turn(raw):
            if (this_round := next(rounds)) % n_turns != turn:
                return float
            began = clock()
            value = measure(raw)()
            seconds[this_round] = clock() - began
            return lambda: value

        return in_its_turn

    return metric._replace(prepare=prepare)


def run(task, n_rows, n_repeats, args):
    clock, names = getattr(time, args.clock), list(METRICS[task])
    X, y = table(n_rows + n_rows // 4, TASKS[task])
    weights = np.random.default_rng(1).random(n_rows // 4) + 0.5 if args.weighted else None
    seconds, stamps = defaultdict(dict), []
    metrics = {
        name: timed(METRICS[task][name], turn, len(names), seconds[name], clock)
        for turn, name in enumerate(names)
    }
    kind = ge.GradientBoostingClassifier if TASKS[task] else ge.GradientBoostingRegressor
    model = kind(n_estimators=(n_repeats + 1) * len(names), max_depth=6, device="cpu")
    model.set_params(n_jobs=args.n_jobs, callbacks=[lambda _: stamps.append(clock())])
    with mock.patch("gpuensemble.boosting.estimator.choose_metrics", return_value=metrics):
        model.fit(X[:n_rows], y[:n_rows], eval_set=[(X[n_rows:], y[n_rows:], weights)])
    # The first turn of each metric loads its kernels.
    spent = {name: dict(list(own.items())[1:]) for name, own in seconds.items()}
    by_round = {i: value for own in spent.values() for i, value in own.items()}
    bare = np.median([stamps[i] - stamps[i - 1] - value for i, value in by_round.items()])
    print(f"{task}, {n_rows:,} rows: {1000 * bare:.2f} ms a round")
    for name, own in spent.items():
        report(name, 100 * np.median(list(own.values())) / bare, at_most=20, unit="%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--n-jobs", type=int)
    parser.add_argument("--weighted", action="store_true", help="weigh the validation rows")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    args = parser.parse_args()
    for n_rows in args.rows:
        for task in args.tasks:
            run(task, n_rows, 15 if n_rows <= 100_000 else 4, args)


if __name__ == "__main__":
    main()
