"""Our defaults beside CatBoost's, on raw data frames: python -m bench.defaults [tables]"""

import argparse
import time

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

from bench import public_tables
from bench.measure import report
from bench.public_tables import load, split

WARM_UP = "iris", "house_prices", "mortgages", "wage"  # these tables load the kernels


def loss_of(y, prediction):
    if y.dtype.kind == "f":
        return root_mean_squared_error(y, prediction)
    return log_loss(y, prediction, labels=range(prediction.shape[1]))


def measure(model, X, X_test, y, y_test):
    """The test loss, and the seconds that the fit took."""
    began = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - began
    predict = model.predict if y.dtype.kind == "f" else model.predict_proba
    return loss_of(y_test, predict(X_test)), seconds


def ours(X, X_test, y, y_test, seed, n_jobs):
    from gpuensemble import GradientBoostingClassifier, GradientBoostingRegressor

    kind = GradientBoostingRegressor if y.dtype.kind == "f" else GradientBoostingClassifier
    return measure(kind(random_state=seed, n_jobs=n_jobs, device="cpu"), X, X_test, y, y_test)


def catboost(X, X_test, y, y_test, seed, n_jobs):
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = [name for name, column in X.items() if column.dtype.kind not in "bif"]
    X, X_test = (frame.fillna(dict.fromkeys(text, "")) for frame in (X, X_test))
    model = (CatBoostRegressor if y.dtype.kind == "f" else CatBoostClassifier)(
        cat_features=text,
        random_seed=seed,
        thread_count=n_jobs,
        verbose=False,
        allow_writing_files=False,
    )
    return measure(model, X, X_test, y, y_test)


def run_group(title, names, args):
    print(f"\n{title:18}{'rows':>7}{'loss':>11}{'CatBoost':>11}{'ratio':>7}", end="")
    print(f"{'fit s':>8}{'CatBoost':>10}{'ratio':>7}")
    ratios = []
    for name in names:
        frame, y = load(name)
        # Small tables are the noisy ones, and the cheap ones.
        n_splits = args.splits or (1 if frame.size > 100_000 else 2 if frame.size > 25_000 else 4)
        splits = [split(frame, y, seed, args.rows) for seed in range(n_splits)]
        (loss, seconds), (their_loss, their_seconds) = (
            np.mean([run(*data, seed, args.n_jobs) for seed, data in enumerate(splits)], axis=0)
            for run in (ours, catboost)
        )
        ratios.append((loss / their_loss, seconds / their_seconds))
        print(
            f"  {name:16}{len(splits[0][0]):7}{loss:11.5g}{their_loss:11.5g}{ratios[-1][0]:7.3f}"
            f"{seconds:8.2f}{their_seconds:10.2f}{ratios[-1][1]:7.2f}",
            flush=True,
        )
    loss_ratio, time_ratio = np.exp(np.log(ratios).mean(axis=0))
    report("geometric mean of the loss", loss_ratio, at_most=0.98)
    report("median", np.median(ratios, axis=0)[0])
    report("worst", np.max(ratios, axis=0)[0], at_most=1.08)
    report("geometric mean of the fit time", time_ratio, at_most=0.25)


def run_intervals(names, args):
    """The default 90% interval on the numeric tables, without and with its calibration."""
    from gpuensemble import GradientBoostingRegressor

    print(f"\n{'90% intervals':18}{'uncalibrated':>13}{'covered':>9}{'pinball ratio':>15}")
    levels, found = np.array([0.05, 0.95]), []
    for name in names:
        frame, y = load(name)
        if y.dtype.kind != "f":
            continue
        by_split = []
        for seed in range(args.splits or 4):
            X, X_test, y_train, y_test = split(frame, y, seed, args.rows)
            model = GradientBoostingRegressor(
                loss="quantile", quantile=levels, random_state=seed, n_jobs=args.n_jobs
            )
            errors = y_test[:, None] - model.fit(X, y_train).predict(X_test)
            both = np.stack([errors + model.auto_parameters_["quantile_shift"], errors])
            covered = ((both[..., 0] >= 0) & (both[..., 1] <= 0)).mean(axis=1)
            by_split.append([*covered, *np.maximum(levels * both, (levels - 1) * both).sum((1, 2))])
        before, after, loss_before, loss_after = np.mean(by_split, axis=0)
        found.append((abs(after - 0.9), loss_after / loss_before))
        print(f"  {name:16}{before:13.3f}{after:9.3f}{found[-1][1]:15.3f}", flush=True)
    gaps, ratios = np.transpose(found)
    report("mean distance of the coverage from 0.9", gaps.mean(), at_most=0.03)
    report("geometric mean of the pinball ratio", np.exp(np.log(ratios).mean()), at_most=1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    public_tables.add_arguments(parser, ["tuned on", "kept out"])
    parser.add_argument("--splits", type=int, help="by default 4, or fewer for a large table")
    parser.add_argument("--intervals", action="store_true", help="check quantiles instead")
    args = parser.parse_args()
    groups = public_tables.chosen(parser, args)
    if args.intervals:
        run_intervals([name for names in groups.values() for name in names], args)
        return
    for name in WARM_UP:
        ours(*split(*load(name), 0, args.rows), 0, args.n_jobs)
    for title, names in groups.items():
        run_group(title, names, args)


if __name__ == "__main__":
    main()
