"""What a stack costs beyond its members: python -m bench.stacking [--device cuda] [cases]"""

import argparse
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

import gpuensemble as ge
from bench import tables
from bench.measure import report

# Rows, and whether the target has classes.
CASES = {"small": (2_000, 2), "classes": (100_000, 2), "values": (100_000, 0)}
N_COLUMNS = 28
TARGET_PERCENT = 5
REPEATS = 3


def members(n_classes):
    task = "Classifier" if n_classes else "Regressor"
    forest = {"max_features": "sqrt", "min_samples_leaf": 5, "random_state": 0}
    return [
        ("boosting", getattr(ge, f"GradientBoosting{task}")(n_estimators=100, random_state=0)),
        ("forest", getattr(ge, f"RandomForest{task}")(50, **forest)),
        ("extra trees", getattr(ge, f"ExtraTrees{task}")(50, **forest)),
    ]


@contextmanager
def timing(estimators, methods, clock):
    """Collect the seconds of each call of these methods of the estimators' classes."""
    spent = []

    def timed(method):
        def call(*args, **kwargs):
            start = clock()
            result = method(*args, **kwargs)
            spent.append(clock() - start)
            return result

        return call

    with ExitStack() as patches:
        for kind in map(type, estimators):
            for name in methods:
                patches.enter_context(patch.object(kind, name, timed(getattr(kind, name))))
        yield spent


def run_case(name, n_rows, n_classes, place, clock):
    X, y = map(place, tables.synthetic(n_rows, N_COLUMNS, n_classes))
    pairs = members(n_classes)
    stack = ge.StackingClassifier if n_classes else ge.StackingRegressor
    combiner = ge.SuperLearnerClassifier() if n_classes else ge.SuperLearnerRegressor()
    methods = "fit", "predict_proba" if n_classes else "predict"
    print(f"\n{name}: {n_rows:,} x {N_COLUMNS}, three members, five folds")
    stack(pairs, combiner).fit(X[:500], y[:500])  # loads the kernels
    for label, final in {"Super Learner": combiner, "default combiner": None}.items():
        model = stack(pairs, final)
        for step, arguments in {"fit": (X, y), "predict": (X,)}.items():
            runs = []
            for _ in range(REPEATS):
                with timing([member for _, member in pairs], methods, clock) as spent:
                    start = clock()
                    getattr(model, step)(*arguments)
                    total = clock() - start
                runs.append((total, sum(spent)))
            total, inside = min(runs)
            what = f"{step}, {label}: members {inside:.3f} s, all the rest"
            report(what, 100 * (total / inside - 1), at_most=TARGET_PERCENT, unit="%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all of them")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(CASES)}")
    place, clock = np.asarray, time.perf_counter
    if args.device == "cuda":
        import cupy

        place = cupy.asarray

        def clock():
            cupy.cuda.Device().synchronize()
            return time.perf_counter()

    for name in args.cases or CASES:
        run_case(name, *CASES[name], place, clock)


if __name__ == "__main__":
    main()
