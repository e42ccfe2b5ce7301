"""Frames, sparse data, losses and constraints beside the peers: python -m bench.features [cases]"""

import argparse
import time
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse

from bench import boosters, measure, public_tables, tables
from bench.measure import OURS, report

ROUNDS = 100
DEPTH = 6
N_COLUMNS = 28


def flights():
    return public_tables.load("flights")


def sparse():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array(
        (200_000, 20_000), density=0.002, format="csr", dtype=np.float32, rng=rng
    )
    effects = rng.normal(size=20_000) * (rng.random(20_000) < 0.05)
    return scipy.sparse.csr_matrix(X), (X @ effects + rng.normal(0, 0.3, 200_000) > 0) * 1


def categories(sizes, n_numeric, n_rows=200_000):
    import pandas as pd

    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.normal(size=n_rows) for i in range(n_numeric)}
    signal = rng.normal(size=n_rows) + sum(np.sin(2 * x) for x in columns.values())
    for i, size in enumerate(sizes):
        codes = rng.integers(size, size=n_rows)
        signal += rng.normal(0, 0.6, size)[codes]
        columns[f"c{i}"] = pd.Categorical.from_codes(codes, [f"v{k}" for k in range(size)])
    return pd.DataFrame(columns), (signal > 0) * 1


def dummies(dtype):
    import pandas as pd

    X, y = categories([5, 10, 15, 20, 30, 40, 80, 100], 4)
    return pd.get_dummies(X, dtype=dtype), y


def word_counts(n_rows=100_000, n_words=20_000, length=60):
    """Words follow Zipf's law, and a twentieth of them bear on the label."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, n_words + 1)
    words = rng.choice(n_words, n_rows * length, p=shares / shares.sum())
    places = np.arange(n_rows).repeat(length), words
    X = scipy.sparse.csr_matrix((np.ones(len(words), np.float32), places), (n_rows, n_words))
    signal = X @ (rng.normal(size=n_words) * (rng.random(n_words) < 0.05))
    return X, (signal + rng.normal(0, 0.5, n_rows) > np.median(signal)) * 1


def dense(target="numeric"):
    X, y = tables.synthetic(200_000, N_COLUMNS, 2 if target == "binary" else 0)
    if target in ("positive", "counts"):
        y = np.exp(y / y.std() / 2)
    return X, np.random.default_rng(0).poisson(y) * 1.0 if target == "counts" else y


class Case(NamedTuple):
    load: object
    parameters: dict  # of each library that has the feature, beyond those of `boosters`
    fit_ratio: float = 2  # the targets: times the fastest peer, and our peak bytes
    predict_ratio: float | None = None
    memory: float | None = None


def loss_case(target, **losses):
    """Each library's name for the loss, or that and the name of its quantile's level."""
    parameters = {}
    for library, loss in losses.items():
        name, *level = loss.split()
        keyword = "loss" if library in (OURS, "scikit_learn") else "objective"
        parameters[library.replace("_", "-")] = {keyword: name, **dict.fromkeys(level, 0.9)}
    return Case(partial(dense, target), parameters)


def bonsai_tree(**settings):
    return {"params": {f"tree.{k}": v for k, v in {"min_data_in_leaf": 1, **settings}.items()}}


DIRECTIONS = [1, -1, 0, 0] * (N_COLUMNS // 4)
GROUPS = [list(range(first, first + 7)) for first in range(0, N_COLUMNS, 7)]
CASES = {
    "flights": Case(
        flights, {OURS: {}, "lightgbm": {}, "xgboost": {"enable_categorical": True}}, 2, 3
    ),
    "sparse": Case(sparse, {OURS: {}, "lightgbm": {}, "xgboost": {}}, 1, memory=1e9),
    "word-counts": Case(word_counts, {OURS: {}, "xgboost": {}}),
    "bool-dummies": Case(partial(dummies, bool), {OURS: {}, "lightgbm": {}}),
    "float-dummies": Case(partial(dummies, float), {OURS: {}, "lightgbm": {}}),
    "deep-categories": Case(
        partial(categories, [5, 12, 30, 60, 120, 250], 2),
        {OURS: {"max_depth": 10}, "lightgbm": {"max_depth": 10, "num_leaves": 1024}},
        2.5,
    ),
    "absolute-error": loss_case(
        "numeric",
        gpuensemble="absolute_error",
        bonsai="mae",
        lightgbm="l1",
        xgboost="reg:absoluteerror",
        scikit_learn="absolute_error",
    ),
    "huber": loss_case(
        "numeric",
        gpuensemble="huber",
        bonsai="huber",
        lightgbm="huber",
        xgboost="reg:pseudohubererror",
    ),
    "quantile": loss_case(
        "numeric",
        gpuensemble="quantile quantile",
        bonsai="quantile quantile_alpha",
        lightgbm="quantile alpha",
        xgboost="reg:quantileerror quantile_alpha",
        scikit_learn="quantile quantile",
    ),
    "poisson": loss_case(
        "counts",
        gpuensemble="poisson",
        bonsai="poisson",
        lightgbm="poisson",
        xgboost="count:poisson",
        scikit_learn="poisson",
    ),
    "gamma": loss_case(
        "positive", gpuensemble="gamma", lightgbm="gamma", xgboost="reg:gamma", scikit_learn="gamma"
    ),
    "tweedie": loss_case(
        "counts", gpuensemble="tweedie", lightgbm="tweedie", xgboost="reg:tweedie"
    ),
    # No histogram booster has the exponential loss, so it runs beside their log loss.
    "exponential": Case(
        partial(dense, "binary"),
        {OURS: {"loss": "exponential"}, "bonsai": {}, "lightgbm": {}, "xgboost": {}},
    ),
    "255-leaves": Case(
        partial(dense, "binary"),
        {
            OURS: {"max_leaf_nodes": 255, "max_depth": None},
            "lightgbm": {"num_leaves": 255, "max_depth": -1},
            "xgboost": {"max_leaves": 255, "max_depth": 0, "grow_policy": "lossguide"},
            "scikit-learn": {"max_leaf_nodes": 255, "max_depth": None},
            "bonsai": {"max_leaves": 255, "max_depth": 30, "grower": "leafwise"},
        },
    ),
    "monotonic": Case(
        partial(dense, "binary"),
        {
            OURS: {"monotonic_cst": DIRECTIONS},
            "bonsai": bonsai_tree(monotone_constraints=DIRECTIONS),
            "lightgbm": {"monotone_constraints": DIRECTIONS},
            "xgboost": {"monotone_constraints": tuple(DIRECTIONS)},
            "scikit-learn": {"monotonic_cst": DIRECTIONS},
        },
    ),
    "interaction": Case(
        partial(dense, "binary"),
        {
            OURS: {"interaction_cst": GROUPS},
            "bonsai": bonsai_tree(interaction_constraints=["+".join(map(str, g)) for g in GROUPS]),
            "lightgbm": {"interaction_constraints": GROUPS},
            "xgboost": {"interaction_constraints": str(GROUPS)},
            "scikit-learn": {"interaction_cst": GROUPS},
        },
    ),
}


def as_taken(library, X):
    """The peers take text only as pandas categories, so that conversion counts in their time."""
    if library == OURS or not hasattr(X, "iloc"):
        return X
    return X.astype({name: "category" for name in X if X[name].dtype.kind not in "bif"})


def run(name, library, rounds):
    """The seconds of a fit and of predicting its rows, and the fit's peak bytes."""
    warnings.simplefilter("ignore")
    X, y = CASES[name].load()
    model = boosters.make(library, 0 if y.dtype.kind == "f" else 2, rounds, DEPTH, "cpu")
    model.set_params(**CASES[name].parameters[library])
    model.fit(as_taken(library, X[:: len(y) // 300]), y[:: len(y) // 300])  # loads the kernels

    def fit():
        began = time.perf_counter()
        model.fit(as_taken(library, X), y)
        times.append(time.perf_counter() - began)

    times = []
    memory = measure.peak_memory(fit)
    while len(times) < 3 and sum(times) < 4:
        fit()
    predict = getattr(model, "predict_proba", model.predict)
    seconds = np.nan
    if CASES[name].predict_ratio:
        seconds = measure.best_time(lambda: predict(as_taken(library, X)), "cpu", budget=1)
    return min(times), seconds, memory


def run_case(name, libraries, rounds):
    case, results = CASES[name], {}
    print(f"\n{name}: {rounds} rounds\n  {'':18}{'fit s':>9}{'predict s':>11}{'peak MB':>9}")
    for library in libraries:
        if (plain := measure.plain_name(library)) in case.parameters:
            results[library] = measure.in_own_process(run, name, plain, rounds, library=library)
            fit, predict, memory = results[library]
            print(f"  {library:18}{fit:9.3f}{predict:11.3f}{memory / 1e6:9.0f}", flush=True)
    for ours, peers in measure.ours_and_peers(results):
        report_targets(case, ours, peers)


def report_targets(case, ours, results):
    for column, (what, target) in enumerate(
        {"fit": case.fit_ratio, "predict": case.predict_ratio}.items()
    ):
        if target and results:
            fastest = min(results, key=lambda library: results[library][column])
            report(f"{what} against {fastest}", results[fastest][column] / ours[column], target)
    if case.memory:
        report("peak memory", ours[2] / 1e9, at_most=case.memory / 1e9, unit=" GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all of them")
    parser.add_argument("--peers", nargs="*", choices=list(boosters.BOOSTERS)[1:])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    measure.add_avx2_option(parser)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(CASES)}")
    libraries = boosters.installed("cpu") if args.peers is None else [OURS, *args.peers]
    for name in args.cases or CASES:
        run_case(name, measure.with_avx2(libraries, args), args.rounds)


if __name__ == "__main__":
    main()
