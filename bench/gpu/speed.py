"""Times: the GPU beside XGBoost's, each kernel's share, and the CPU's threads."""

import json
import os
from functools import partial

from sklearn.metrics import log_loss

import gpuensemble as ge
from bench import boosters, measure, tables
from bench.gpu.support import kernel_times, timed

DEPTH = 8
SHAPES = [(1_000_000, 28), (10_000_000, 28), (400_000, 2_000)]
# Times as fast as XGBoost, for the whole fit from host data.
GOAL = 3


def libraries(report):
    """gpuensemble, and XGBoost if it is here."""
    try:
        import xgboost
    except Exception as error:  # also a library that it cannot load
        report.lack(f"XGBoost ({error}), so there is nothing to compare with")
        return ["gpuensemble"]
    print(f"XGBoost {xgboost.__version__}")
    return ["gpuensemble", "xgboost"]


def beside_xgboost(report):
    """Fits from host data, prediction of host and device rows, and the time of each kernel."""
    names = libraries(report)
    all_rounds = report.size([100, 500], [1, 2])
    for n_rows, n_columns in report.size(SHAPES, [(400, 28), (200, 70)]):
        n_test = n_rows // 20
        X, y = tables.synthetic(n_rows + n_test, n_columns)
        X, y, X_test, y_test = X[n_test:], y[n_test:], X[:n_test], y[:n_test]
        for rounds in all_rounds:
            with report.case(f"{n_rows:,} x {n_columns:,}, {rounds} rounds of depth {DEPTH}"):
                seconds = [time_booster(report, n, rounds, X, y, X_test, y_test) for n in names]
                if len(seconds) == 2:
                    measure.report("fit, beside XGBoost", seconds[1] / seconds[0], at_least=GOAL)
        with report.case(f"Kernels of a fit of {all_rounds[0]} rounds, and of its prediction"):
            profile(boosters.make("gpuensemble", 2, all_rounds[0], DEPTH, "cuda"), X, y)
    with report.case("Kernels of a forest's fit, and of its prediction"):
        X, y = tables.synthetic(*report.size(SHAPES[0], (400, 28)))
        profile(ge.RandomForestClassifier(report.size(100, 2), max_depth=16, device="cuda"), X, y)


def time_booster(report, library, rounds, X, y, X_test, y_test):
    """Prints a line, and returns the seconds of the faster of two fits."""
    import cupy

    # XGBoost brings its own CUDA runtime, which the simulator does not reach.
    device = "cpu" if library == "xgboost" and report.is_rehearsal else "cuda"
    model = boosters.make(library, 2, rounds, DEPTH, device)
    fits = [timed(model.fit, X, y)[1] for _ in range(2)]
    if library == "xgboost":  # which turns to the CPU with only a warning
        used = json.loads(model.get_booster().save_config())["learner"]["generic_param"]["device"]
        report.check(used.startswith(device), f"XGBoost ran on {used}")
    loss = log_loss(y_test, model.predict_proba(X_test), labels=[0, 1])
    forms = X, cupy.asarray(X) if device == "cuda" else X
    from_host, from_device = (best_time(model.predict_proba, rows) for rows in forms)
    print(
        f"  {library:12} fit {min(fits):.3f} s (at first {fits[0]:.3f}), log loss {loss:.4f}, "
        f"predict {from_host:.3f} s from the host and {from_device:.4f} s from the device"
    )
    del forms
    cupy.get_default_memory_pool().free_all_blocks()  # for the other library
    return min(fits)


def best_time(call, *arguments):
    return measure.best_time(partial(call, *arguments), "cuda", budget=0)


def profile(model, X, y):
    import cupy

    model.fit(X, y)  # compiles
    for stage, arguments in [(model.fit, (X, y)), (model.predict_proba, (cupy.asarray(X),))]:
        seconds = timed(stage, *arguments)[1]
        with kernel_times() as (launches, times):
            stage(*arguments)
        print(
            f"  {stage.__name__}: {1000 * seconds:.1f} ms, of which {times.total():.1f} in kernels"
        )
        for name, milliseconds in times.most_common():
            print(f"    {name:24}{milliseconds:10.2f} ms in {launches[name]:6,} launches")


def threads(report):
    """How a fit on the CPU scales from 1 to 16 threads."""
    n_rows, n_trees = report.size((1_000_000, 48), (2000, 2))
    X, y = tables.synthetic(n_rows, 28)
    models = {name: boosters.make(name, 2, n_trees, DEPTH, "cpu") for name in libraries(report)}
    models["forest"] = ge.RandomForestClassifier(max(n_trees // 3, 2), device="cpu")
    counts = [n for n in (1, 2, 4, 8, 16) if n <= os.cpu_count()]
    if counts[-1] < 16 and not report.is_rehearsal:
        report.lack(f"16 CPUs; there are {os.cpu_count()}")
    for name, model in models.items():
        with report.case(f"{name}, {n_rows:,} x 28, {model.n_estimators} trees"):
            model.set_params(n_jobs=counts[-1]).fit(X, y)  # compiles
            seconds = {}
            for n_jobs in counts:
                fit = partial(model.set_params(n_jobs=n_jobs).fit, X, y)
                seconds[n_jobs] = measure.best_time(fit, "cpu", budget=1, most=3, least=1)
                speed_up = seconds[1] / seconds[n_jobs]
                print(f"  {n_jobs:2} threads {seconds[n_jobs]:8.3f} s {speed_up:6.1f}x")
