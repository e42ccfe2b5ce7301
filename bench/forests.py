"""Forests, bagging and AdaBoost beside their peers: python -m bench.forests [cases]"""

import argparse
import importlib
import importlib.util
import pickle
import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.metrics import brier_score_loss, root_mean_squared_error
from sklearn.model_selection import GridSearchCV

from bench import measure, tables
from bench.measure import OURS, report

SKLEARN, ONEDAL = "scikit-learn", "oneDAL"
MODULES = {OURS: "gpuensemble", SKLEARN: "sklearn.ensemble", ONEDAL: "sklearnex.ensemble"}
# A call that takes longer than this is timed once.
LONG_SECONDS = 2.0
# Smaller tables get more splits, as their errors vary more.
SPLIT_ROWS, MOST_SPLITS = 40_000, 10
MOST_ROWS = 50_000
FINE_ROWS = 20_000


class Case(NamedTuple):
    estimator: str
    table: tuple  # arguments of `tables.synthetic`
    n_estimators: int
    targets: dict  # by (peer, measure), the least ratio; by (OURS, measure), the most seconds
    parameters: tuple = ()


FOREST = {
    (SKLEARN, "fit"): 12,
    (ONEDAL, "fit"): 3,
    (SKLEARN, "predict"): 4,
    (ONEDAL, "predict"): 1.5,
    (SKLEARN, "one row"): 20,
    (SKLEARN, "pickle"): 3,
}
FIVE_TIMES = {(SKLEARN, "fit"): 5}
SIZE = {(SKLEARN, "pickle"): 3}
LEAVES_OF_5 = (("min_samples_leaf", 5),)
CPU_CASES = {
    "forest": Case("RandomForestClassifier", (200_000, 28), 20, FOREST),
    "forest-regression": Case("RandomForestRegressor", (100_000, 28, 0), 10, FOREST),
    "adaboost": Case("AdaBoostClassifier", (50_000, 28), 50, {(SKLEARN, "fit"): 50}),
    "bagging": Case("BaggingClassifier", (50_000, 28), 10, FIVE_TIMES),
    "extra-trees": Case("ExtraTreesClassifier", (100_000, 28), 40, FIVE_TIMES),
    "isolation": Case(
        "IsolationForest", (100_000, 28), 100, FIVE_TIMES | {(SKLEARN, "predict"): 5}
    ),
    "many-classes": Case("RandomForestClassifier", (20_000, 28, 100), 10, SIZE),
    "many-columns": Case("RandomForestClassifier", (4_000, 5_000), 20, SIZE),
    "mixed-leaves": Case("RandomForestRegressor", (20_000, 10, 0), 20, SIZE, LEAVES_OF_5),
}
CUDA_CASES = {
    "forest": Case("RandomForestClassifier", (1_000_000, 28), 100, {(OURS, "fit"): 0.5}),
    "forest-regression": Case("RandomForestRegressor", (1_000_000, 28, 0), 100, {}),
    "adaboost": Case("AdaBoostClassifier", (1_000_000, 28), 50, {}),
}


def libraries_with(estimator, device):
    installed = [
        name for name, module in MODULES.items() if importlib.util.find_spec(module.split(".")[0])
    ]
    return [
        name
        for name in (installed if device == "cpu" else [OURS])
        if name != ONEDAL or estimator.startswith(("RandomForest", "ExtraTrees"))
    ]


def make(library, estimator, device="cpu", **parameters):
    """An estimator that uses all cores."""
    model = getattr(importlib.import_module(MODULES[library]), estimator)(**parameters)
    settings = {"random_state": 0, "n_jobs": -1, "device": device}
    return model.set_params(**{k: v for k, v in settings.items() if k in model.get_params()})


def seconds(call, device="cpu", budget=1.0):
    start = time.perf_counter()
    call()
    first = time.perf_counter() - start
    return first if first > LONG_SECONDS else measure.best_time(call, device, budget)


def measure_case(case, library, device):
    n_rows, *shape = case.table
    X, y = tables.synthetic(n_rows + 20_000, *shape)
    if device != "cpu":
        import cupy

        X, y = cupy.asarray(X), cupy.asarray(y)
    X, y, X_test, y_test = X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]
    warnings.simplefilter("ignore")
    model = make(library, case.estimator, device, **dict(case.parameters))
    model.set_params(n_estimators=2).fit(X[:2000], y[:2000]).predict(X[:2000])
    model.set_params(n_estimators=case.n_estimators)
    return {
        "fit": seconds(partial(model.fit, X, y), device),
        "predict": seconds(partial(model.predict, X), device, 0.5),
        "one row": seconds(partial(model.predict, X[:1]), device, 0.2),
        "pickle": len(pickle.dumps(model)),
        "score": model.score(X_test, y_test) if hasattr(model, "score") else np.nan,
    }


def run_case(name, case, args):
    n_rows, n_columns = case.table[:2]
    print(f"\n{name}: {case.estimator}, {case.n_estimators} members, {n_rows:,} x {n_columns:,}")
    print(f"  {'':18}{'fit s':>9}{'predict ms':>12}{'1 row us':>10}{'pickle MB':>11}{'score':>8}")
    results = {}
    for library in measure.with_avx2(libraries_with(case.estimator, args.device), args):
        r = results[library] = measure.in_own_process(
            measure_case, case, measure.plain_name(library), args.device, library=library
        )
        print(
            f"  {library:18}{r['fit']:9.3f}{r['predict'] * 1e3:12.1f}{r['one row'] * 1e6:10.0f}"
            f"{r['pickle'] / 1e6:11.2f}{r['score']:8.4f}",
            flush=True,
        )
    for ours, peers in measure.ours_and_peers(results):
        for (library, what), target in case.targets.items():
            if library == OURS:
                report(what, ours[what], at_most=target, unit=" s")
            elif library in peers:
                report(f"{what} against {library}", peers[library][what] / ours[what], target)


def run_grid_search():
    print("\ngrid-search: 4 forests of 100 trees x 3 folds, 1,500 x 20")
    X, y = tables.synthetic(1500, 20)
    grid, times = {"max_depth": [8, None], "max_features": ["sqrt", 0.5]}, {}
    for library in libraries_with("RandomForestClassifier", "cpu"):
        model = make(library, "RandomForestClassifier").fit(X, y)
        search = GridSearchCV(model, grid, cv=3)
        times[library] = seconds(partial(search.fit, X, y))
        print(f"  {library:14}{times[library]:9.3f} s, best score {search.best_score_:.4f}")
    report(f"against {SKLEARN}", times[SKLEARN] / times[OURS], 10)


class Outcome(NamedTuple):
    error: float
    seconds: float  # of the fit


def forest_error(library, X, y, X_test, y_test, seed, family="RandomForest"):
    """RMSE, or for classes the Brier score, which varies far less than the share of errors."""
    is_numeric = y.dtype.kind == "f"
    model = make(library, family + ("Regressor" if is_numeric else "Classifier"))
    start = time.perf_counter()
    model.set_params(random_state=seed).fit(X, y)
    taken = time.perf_counter() - start
    if is_numeric:
        return Outcome(root_mean_squared_error(y_test, model.predict(X_test)), taken)
    error = brier_score_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
    return Outcome(error, taken)


def on_a_timestamp(rng, n_rows, period=7, n_others=1):
    day = rng.uniform(0, 365, n_rows)
    X = np.column_stack([1.7e9 + day * 86_400, rng.normal(size=(n_rows, n_others))])
    X[:, 0] = X[:, 0].astype(np.float32)  # as scikit-learn reads it
    return X, np.sin(2 * np.pi * day / period) + rng.normal(0, 0.1, n_rows)


def on_busy_hours(rng, n_rows):
    X, y = on_a_timestamp(rng, n_rows, period=3, n_others=4)
    return X, (y > 0).astype(np.int64)


def on_coordinates(rng, n_rows):
    town, offset = rng.integers(60, size=n_rows), rng.normal(0, 0.2, (n_rows, 2))
    X = np.column_stack([rng.uniform(-50, 50, (60, 2))[town] + offset, rng.random((n_rows, 3))])
    price = rng.normal(size=60)[town] + np.exp(-8 * (offset**2).sum(axis=1))
    return X, price + rng.normal(0, 0.1, n_rows)


def on_a_heavy_tail(rng, n_rows):
    X = rng.random((n_rows, 5))
    X[:, 0] = 1 / (1.001 - X[:, 0])
    return X, X[:, 0] * rng.normal(1, 0.05, n_rows)


def on_sharp_rules(rng, n_rows):
    X = rng.random((n_rows, 8))
    y = 10.0 * (X[:, 0] > 0.3137) + 5 * ((X[:, 1] > 0.61) & (X[:, 2] < 0.473))
    return X, y + rng.normal(0, 0.3, n_rows)


def on_little_noise(rng, n_rows):
    X = rng.random((n_rows, 6))
    return X, np.sin(10 * X[:, 0]) * np.sin(10 * X[:, 1]) + rng.normal(0, 0.01, n_rows)


FINE_TABLES = {
    "timestamp": on_a_timestamp,
    "daily cycle": partial(on_a_timestamp, period=1, n_others=3),
    "busy hours": on_busy_hours,
    "coordinates": on_coordinates,
    "heavy tail": on_a_heavy_tail,
    "sharp rules": on_sharp_rules,
    "little noise": on_little_noise,
}


def run_thresholds():
    print(f"\nthresholds: columns that need more than 256, on {FINE_ROWS:,} rows")
    for name, make_table in FINE_TABLES.items():
        X, y = make_table(np.random.default_rng(0), 4 * FINE_ROWS)
        split = X[:FINE_ROWS], y[:FINE_ROWS], X[FINE_ROWS:], y[FINE_ROWS:]
        for family in ("RandomForest", "ExtraTrees"):
            forest_error(OURS, *split, 0, family)  # compiles
            ours, theirs = (forest_error(library, *split, 0, family) for library in (OURS, SKLEARN))
            what = f"{name}, {family}, {ours.error:.4g} against {theirs.error:.4g}"
            report(what, 100 * (ours.error / theirs.error - 1), at_most=3, unit="%")
            report(f"  fit against {SKLEARN}", theirs.seconds / ours.seconds, 10)


def run_wild_targets():
    print("\nwild-targets: median absolute error with five targets of 1e20 among 10,000")
    X, y = tables.synthetic(20_000, 8, 0)
    y[:5] = 1e20
    for estimator in ("RandomForestRegressor", "ExtraTreesRegressor", "BaggingRegressor"):
        models = (make(library, estimator) for library in (OURS, SKLEARN))
        predicted = (model.fit(X[:10_000], y[:10_000]).predict(X[10_000:]) for model in models)
        ours, theirs = (np.median(np.abs(own - y[10_000:])) for own in predicted)
        what = f"{estimator}, {ours:.4g} against {theirs:.4g}"
        report(what, 100 * (ours / theirs - 1), at_most=3, unit="%")


def compare(name, estimator, X, y, n_trees, **parameters):
    """The mean absolute error or Brier score on the second half, and the time to fit the first."""
    n, outcomes = len(y) // 2, []
    for library in (OURS, SKLEARN):
        model = make(library, estimator, n_estimators=2, **parameters).fit(X[:n], y[:n])
        taken = seconds(partial(model.set_params(n_estimators=n_trees).fit, X[:n], y[:n]))
        if y.dtype.kind == "f":
            outcomes.append(Outcome(np.abs(model.predict(X[n:]) - y[n:]).mean(), taken))
        else:
            outcomes.append(Outcome(brier_score_loss(y[n:], model.predict_proba(X[n:])), taken))
    ours, theirs = outcomes
    what = f"{name}, {estimator}, {ours.error:.4g} against {theirs.error:.4g}"
    report(what, 100 * (ours.error / theirs.error - 1), at_most=1, unit="%")
    report(f"  fit against {SKLEARN}", theirs.seconds / ours.seconds, 10)


def run_monotonic():
    print("\nmonotonic: 50,000 x 28, constrained where a column's correlation exceeds 0.1")
    X, y = tables.synthetic(100_000, 28, 0)
    correlation = np.corrcoef(X.T, y)[-1, :-1]
    directions = np.where(np.abs(correlation) > 0.1, np.sign(correlation), 0).astype(int)
    for estimator, target in [
        ("RandomForestRegressor", y),
        ("RandomForestClassifier", (y > 0).astype(int)),
        ("ExtraTreesRegressor", y),
    ]:
        compare("synthetic", estimator, X, target, 30, monotonic_cst=directions)


def run_absolute_error():
    print("\nabsolute-error: 20,000 x 12, with leaves of at least 5 rows")
    (X, y), rng = tables.synthetic(40_000, 12, 0), np.random.default_rng(0)
    is_wild = (rng.random(len(y)) < 0.05) & (np.arange(len(y)) < len(y) // 2)
    targets = {
        "normal noise": y,
        "heavy tails": y + 0.5 * rng.standard_t(2, len(y)),
        "skewed": np.exp(y),
        "5% wild in training": y + is_wild * rng.normal(0, 100, len(y)),
    }
    settings = {"criterion": "absolute_error", "min_samples_leaf": 5}
    for name, target in targets.items():
        for estimator in ("RandomForestRegressor", "ExtraTreesRegressor"):
            compare(name, estimator, X, target, 20, **settings)


def run_accuracy():
    print(f"\naccuracy: default forests' test RMSE or Brier score, on up to {MOST_ROWS:,} rows")
    ratios = []
    for name in tables.REAL_TABLES:
        X, y = tables.real(name)
        rows = np.random.default_rng(0).permutation(len(y))[:MOST_ROWS]
        n_splits = min(max(SPLIT_ROWS // len(rows), 2), MOST_SPLITS)
        splits = [(*tables.split(X[rows], y[rows], seed), seed) for seed in range(n_splits)]
        ours, theirs = (
            np.mean([forest_error(library, *split).error for split in splits])
            for library in (OURS, SKLEARN)
        )
        ratios.append(ours / theirs)
        what = f"{name}, {n_splits} splits, {ours:.5g} against {theirs:.5g}"
        report(what, 100 * (ratios[-1] - 1), at_most=3, unit="%")
    report("on average", 100 * (np.mean(ratios) - 1), at_most=1, unit="%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all of them")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    measure.add_avx2_option(parser)
    args = parser.parse_args()
    cases = CPU_CASES if args.device == "cpu" else CUDA_CASES
    runs = {name: partial(run_case, name, case, args) for name, case in cases.items()}
    if args.device == "cpu":
        runs |= {"grid-search": run_grid_search, "accuracy": run_accuracy}
        runs |= {"thresholds": run_thresholds, "wild-targets": run_wild_targets}
        runs |= {"monotonic": run_monotonic, "absolute-error": run_absolute_error}
    if unknown := set(args.cases) - set(runs):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(runs)}")
    warnings.simplefilter("ignore")
    for name in args.cases or runs:
        runs[name]()


if __name__ == "__main__":
    main()
