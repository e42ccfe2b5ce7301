"""Everything that needs a GPU, in one run: python -m bench.gpu [steps]

`--emulated` rehearses it on the emulator with a few rows. Its times then mean nothing.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import traceback
from functools import partial

import gpuensemble as ge
from bench import boosters, measure, tables
from gpuensemble import backends
from gpuensemble.backends import cuda
from gpuensemble.inspection import shap_values

N_COLUMNS = 28
# Under a sanitizer kernels are up to a hundred times slower, so it gets their own small tests.
SANITIZED = "test_cuda or primitives or identity or test_shap or test_sparse"
MODELS = [
    (ge.GradientBoostingClassifier(max_depth=8), 2),
    (ge.GradientBoostingClassifier(max_leaf_nodes=63, subsample=0.7, colsample_bynode=0.5), 5),
    (ge.GradientBoostingRegressor(max_depth=12, loss="huber"), 0),
    (ge.RandomForestClassifier(), 5),
    (ge.ExtraTreesRegressor(min_samples_leaf=5), 0),
    (ge.BaggingRegressor(max_features=0.5), 0),
    (ge.AdaBoostClassifier(), 2),
    (ge.IsolationForest(), 0),
]


def gpu_context(emulated):
    if not emulated:
        return contextlib.nullcontext()
    from tests.emulator import emulated_cuda

    return emulated_cuda()


def run(*command):
    subprocess.run(command, check=True)


def suite(emulated, *before, only=""):
    backend, only = ("emulated", "test_devices") if emulated else ("cupy", only)
    run(*before, sys.executable, "-m", "pytest", "-q", "--backend", backend, "-k", only)


def sanitize(tool, emulated):
    if emulated:
        return "needs hardware"
    if shutil.which("compute-sanitizer") is None:
        raise RuntimeError("compute-sanitizer is not on the PATH. It comes with the CUDA toolkit.")
    options = "--tool", tool, "--error-exitcode", "1", "--target-processes", "all"
    # CuPy's pool would hide an overrun that stays within one of its blocks.
    unpooled = "env", "GPUENSEMBLE_TEST_UNPOOLED=1"
    suite(False, *unpooled, "compute-sanitizer", *options, only=f"({SANITIZED}) and not hardware")
    return None


def answers(model, X):
    """A model's finest predictions, and SHAP values of a few rows if its trees are boosted."""
    method = next(m for m in ("score_samples", "predict_proba", "predict") if hasattr(model, m))
    found = [getattr(model, method)(X)]
    if hasattr(model, "train_score_"):
        found.append(shap_values(model, X[: X.shape[0] // 500 + 1, :]).values)
    return [backends.backend_of(part).to_host(part).tobytes() for part in found]


def identity(emulated):
    """The CPU and the GPU fit a model each, and both predict on both."""
    n_rows, n_trees = (300, 2) if emulated else (1_000_000, 20)
    different = []
    for model, n_classes in MODELS:
        X, y = tables.synthetic(n_rows, N_COLUMNS, n_classes, "skewed")
        on_gpu = cuda.backend(None).from_host(X)
        found = []
        for rows, device in [(X, "cpu"), (on_gpu, "cuda")]:
            model.set_params(n_estimators=n_trees, random_state=0, device=device).fit(rows, y)
            found += [answers(model, X), answers(model, on_gpu)]
        is_same = all(other == found[0] for other in found)
        print(f"  {type(model).__name__}, {n_rows:,} rows: {'same' if is_same else 'DIFFERENT'}")
        different += [] if is_same else [type(model).__name__]
    if different:
        raise AssertionError(f"The devices disagree on {different}.")


def inputs(emulated):
    """What the way over the bus costs."""
    sizes, rounds = ([300], 2) if emulated else ([1_000_000, 10_000_000], 100)
    backend = cuda.backend(None)
    waits_for = "cpu" if emulated else "cuda"
    timed = partial(measure.best_time, device=waits_for, most=3)
    for n_rows in sizes:
        X, y = tables.synthetic(n_rows, N_COLUMNS)
        forms = {"host": (X, y), "device": (backend.from_host(X), backend.from_host(y))}
        for library in ["gpuensemble"] if emulated else boosters.installed("cuda"):
            for form, (rows, target) in forms.items():
                model = boosters.make(library, 2, rounds, 8, "cuda")
                fit = timed(partial(model.fit, rows, target))
                predict = timed(partial(model.predict_proba, rows))
                print(
                    f"  {library:12}{n_rows:12,} {form:7} fit {fit:.3f} s, predict {predict:.3f} s"
                )


def peers(emulated):
    if emulated:
        return "needs hardware"
    for name in ("boosting", "forests", "inspection"):
        run(sys.executable, "-m", f"bench.{name}", "--device", "cuda")
    return None


STEPS = {
    "suite": suite,
    "memcheck": partial(sanitize, "memcheck"),
    "racecheck": partial(sanitize, "racecheck"),
    "identity": identity,
    "inputs": inputs,
    "peers": peers,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"by default, all of {', '.join(STEPS)}")
    parser.add_argument("--emulated", action="store_true")
    chosen = parser.parse_args(arguments)
    if unknown := set(chosen.steps) - set(STEPS):
        parser.error(f"unknown steps {sorted(unknown)}; choose from {list(STEPS)}")
    outcomes = {}
    with gpu_context(chosen.emulated):
        cuda.backend(None)  # without a GPU the tests would skip, and seem to pass
        for name in chosen.steps or STEPS:
            print(f"\n== {name}", flush=True)
            try:
                outcomes[name] = STEPS[name](chosen.emulated) or "passed"
            except Exception:  # time on a GPU is scarce, so the other steps still run
                traceback.print_exc()
                outcomes[name] = "FAILED"
    print("", *(f"{name:12}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int("FAILED" in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
