"""The GPU gives the CPU's bits."""

import pandas as pd
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

import gpuensemble as ge
from bench import tables
from bench.gpu import FLIGHTS
from bench.gpu.support import kernel_times, timed
from gpuensemble.inspection import shap_values

# Each with its number of classes.
MODELS = [
    (ge.GradientBoostingClassifier(max_depth=8), 2),
    (ge.RandomForestClassifier(), 5),
    (ge.GradientBoostingClassifier(max_leaf_nodes=63, subsample=0.7, colsample_bynode=0.5), 5),
    (ge.GradientBoostingRegressor(max_depth=12, loss="huber"), 0),
    (ge.ExtraTreesRegressor(min_samples_leaf=5), 0),
    (ge.BaggingRegressor(max_features=0.5), 0),
    (ge.AdaBoostClassifier(), 2),
    (ge.IsolationForest(), 0),
]


def flights(report):
    """The main job: from the raw frame, with its text and missing values, to explanations."""
    frame = pd.read_csv(FLIGHTS) if FLIGHTS.exists() else tables.flights()
    frame = frame.sample(report.size(len(frame), 5200), random_state=0)
    y = frame.pop("is_late")
    n_train = len(frame) * 4 // 5
    X, X_test, y, y_test = frame[:n_train], frame[n_train:], y[:n_train], y[n_train:]
    for kind, size, n_explained in [
        (ge.GradientBoostingClassifier, report.size({}, {"n_estimators": 5}), 10_000),
        (ge.RandomForestClassifier, report.size({}, {"n_estimators": 2, "max_depth": 8}), 256),
    ]:
        with report.case(f"{kind.__name__} on {len(X):,} flights"):
            parts = X, y, X_test, X_test[:n_explained]
            expected, _ = run_job(kind(device="cpu", random_state=0, **size), *parts)
            found, launches = run_job(kind(device="cuda", random_state=0, **size), *parts)
            print(f"  AUC {roc_auc_score(y_test, found['predict'][:, 1]):.4f}")
            for stage, count in launches.items():
                report.check(count > 0, f"{stage} ran on the GPU, in {count:,} launches")
                same = found[stage].tobytes() == expected[stage].tobytes()
                report.check(same, f"{stage} gave the CPU's bits")


def run_job(model, X, y, X_test, X_explained):
    """The result and the number of kernel launches of each stage."""
    stages = {
        "fit": lambda: model.fit(X, y).feature_importances_,
        "predict": lambda: model.predict_proba(X_test),
        "explain": lambda: shap_values(model, X_explained).values,
    }
    results, counts = {}, {}
    for stage, call in stages.items():
        with kernel_times() as (launches, _):
            results[stage], seconds = timed(call)
        counts[stage] = launches.total()
        print(f"  {model.device:5}{stage:8}{seconds:8.2f} s, with any compiling")
    return results, counts


def families(report):
    """The CPU and the GPU fit a model each, and both predict on both."""
    import cupy

    n_rows, n_trees = report.size((1_000_000, 20), (300, 2))
    for model, n_classes in MODELS:
        with report.case(f"{model}, {n_rows:,} rows"):
            X, y = tables.synthetic(n_rows, 28, n_classes, "skewed")
            on_gpu, found = cupy.asarray(X), {}
            for rows, device in [(X, "cpu"), (on_gpu, "cuda")]:
                fitted = clone(model).set_params(
                    n_estimators=n_trees, random_state=0, device=device
                )
                fitted.fit(rows, y)
                found[f"fitted on {device}, host rows"] = answers(fitted, X)
                found[f"fitted on {device}, device rows"] = answers(fitted, on_gpu)
            expected = found.pop("fitted on cpu, host rows")
            for route, bits in found.items():
                report.check(bits == expected, route)


def answers(model, X):
    """A model's finest predictions, and SHAP values of a few rows if its trees are boosted."""
    import cupy

    method = next(m for m in ("score_samples", "predict_proba", "predict") if hasattr(model, m))
    found = [getattr(model, method)(X)]
    if hasattr(model, "train_score_"):
        found.append(shap_values(model, X[: X.shape[0] // 500 + 1, :]).values)
    return [cupy.asnumpy(part).tobytes() for part in found]
