"""The automatic ensemble beside AutoGluon and CatBoost: python -m bench.auto_ensemble [tables]

AutoGluon pins its own versions of scikit-learn and pandas. Run it first, in an environment of its
own, with `--models autogluon --results FILE`, and then the others with the same file.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from bench import defaults, public_tables
from bench.measure import best_time, report


def ours(time_limit, X, X_test, y, y_test, seed, n_jobs):
    from gpuensemble import AutoEnsembleClassifier, AutoEnsembleRegressor

    kind = AutoEnsembleRegressor if y.dtype.kind == "f" else AutoEnsembleClassifier
    model = kind(time_limit=time_limit, random_state=seed, n_jobs=n_jobs, device="cpu")
    loss, seconds = defaults.measure(model, X, X_test, y, y_test)
    predict = model.predict if y.dtype.kind == "f" else model.predict_proba
    return loss, seconds, best_time(lambda: predict(X_test), "cpu", budget=0)


def autogluon(X, X_test, y, y_test, seed, n_jobs):
    """Its models are kept in memory for prediction, which is its fastest way."""
    from autogluon.tabular import TabularPredictor

    has_classes = y.dtype.kind != "f"
    task = "regression" if not has_classes else "binary" if y.max() == 1 else "multiclass"
    with tempfile.TemporaryDirectory() as folder:
        metric = "log_loss" if has_classes else "rmse"
        model = TabularPredictor("_target", task, metric, path=folder, verbosity=0)
        began = time.perf_counter()
        model.fit(
            X.assign(_target=y),
            presets="best_quality",
            time_limit=60,
            num_cpus=n_jobs if n_jobs > 0 else "auto",
        )
        seconds = time.perf_counter() - began
        model.persist()
        predict, answers = model.predict_proba if has_classes else model.predict, []
        predicting = best_time(lambda: answers.append(predict(X_test)), "cpu", budget=0)
        return defaults.loss_of(y_test, answers[0].to_numpy()), seconds, predicting


MODELS = {
    "catboost": defaults.catboost,
    "autogluon": autogluon,
    "booster": defaults.ours,
    "10s": partial(ours, 10),
    "60s": partial(ours, 60),
}


def summarise(results):
    """`results` has, by table and model, the loss, the fit's seconds and perhaps prediction's."""
    models = [name for name in MODELS if all(name in own for own in results.values())]
    timed = [name for name in ("10s", "60s") if name in models]
    for name in timed:
        longest = max(own[name][1] for own in results.values()) / int(name[:-1])
        report(f"{name}: longest fit over its limit", longest, at_most=1.1)
        if "booster" in models:
            worst = max(own[name][0] / own["booster"][0] for own in results.values())
            report(f"{name}: worst loss over the default booster's", worst, at_most=1.02)
    if "catboost" not in models:
        return
    print(f"{'loss / CatBoost':18}" + "".join(f"{name:>11}" for name in models[1:]))
    ratios = np.array(
        [[own[x][0] / own["catboost"][0] for x in models[1:]] for own in results.values()]
    )
    means = np.exp(np.log(ratios).mean(axis=0))
    summary = {"geometric mean": means, "median": np.median(ratios, 0), "worst": ratios.max(0)}
    for name, row in (dict(zip(results, ratios, strict=True)) | summary).items():
        print(f"  {name:16}" + "".join(f"{ratio:11.3f}" for ratio in row))
    means = dict(zip(models[1:], means, strict=True))
    if "60s" in models:
        report("60s: loss over CatBoost's", means["60s"], at_most=0.94)
    if "autogluon" not in models:
        return
    for name in timed:
        report(f"{name}: loss over AutoGluon's", means[name] / means["autogluon"], at_most=1.0)
        speeds = [own["autogluon"][2] / own[name][2] for own in results.values()]
        report(f"{name}: prediction's speed", np.exp(np.log(speeds).mean()), at_least=10)
        report(f"{name}: the least of those", min(speeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    public_tables.add_arguments(parser, ["kept out"])
    others = [name for name in MODELS if name != "autogluon"]
    parser.add_argument("--models", nargs="*", choices=MODELS, default=others)
    parser.add_argument("--results", type=Path, help="a JSON file of runs, to read and to add to")
    args = parser.parse_args()
    known = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    if {"10s", "60s", "booster"} & set(args.models):
        for name in defaults.WARM_UP:
            ours(3, *public_tables.split(*public_tables.load(name), 0, 500), 0, args.n_jobs)
    for title, names in public_tables.chosen(parser, args).items():
        for name in names:
            data = public_tables.split(*public_tables.load(name), 0, args.rows)
            for model in args.models:
                known.setdefault(name, {})[model] = found = MODELS[model](*data, 0, args.n_jobs)
                print(f"{name:18}{model:10}", *(f"{x:10.4g}" for x in found), flush=True)
                if args.results:
                    args.results.write_text(json.dumps(known))
        print(f"\n{title}")
        summarise({name: known[name] for name in names})


if __name__ == "__main__":
    main()
