"""Imported models against XGBoost, which fitted them: python -m bench.importing [--avx2]."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import measure

N_FEATURES, TRAINING_ROWS, PREDICTED_ROWS, EXPLAINED_ROWS = 28, 30_000, 100_000, 512
N_ROUNDS, DEPTHS = 100, (6, 8)


def table(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, N_FEATURES)).astype(np.float32)
    signal = np.sin(2 * X) @ rng.normal(size=N_FEATURES) + (X[:, :7] * X[:, 7:14]).sum(axis=1)
    X[rng.random(X.shape) < 0.02] = np.nan
    return X, (signal + rng.normal(size=n_rows) > 0).astype(int)


def fit(path, depth, n_jobs):
    import xgboost

    model = xgboost.XGBClassifier(n_estimators=N_ROUNDS, max_depth=depth, n_jobs=n_jobs)
    model.fit(*table(TRAINING_ROWS)).save_model(path)


def run(library, path, n_jobs):
    """By task, the seconds and the answer. One thread is timed by its use of the processor."""
    X = table(PREDICTED_ROWS)[0]
    if library == "xgboost":
        import xgboost

        model = xgboost.XGBClassifier()
        model.load_model(path)

        def explain():
            rows = xgboost.DMatrix(X[:EXPLAINED_ROWS])
            return model.get_booster().predict(rows, pred_contribs=True)[:, :-1]
    else:
        from gpuensemble import import_model, inspection

        model = import_model(path)

        def explain():
            return inspection.shap_values(model, X[:EXPLAINED_ROWS]).values

    model.set_params(n_jobs=n_jobs)
    tasks = {
        "prediction": lambda: model.predict_proba(X),
        "SHAP values": explain,
        "one row": lambda: model.predict_proba(X[:1]),
    }
    clock, results = time.process_time if n_jobs == 1 else time.perf_counter, {}
    for task, call in tasks.items():
        answer = call()
        results[task] = measure.best_time(call, "cpu", budget=0.4, clock=clock), answer
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-jobs", type=int, default=1)
    measure.add_avx2_option(parser)
    args = parser.parse_args()
    libraries, targets = [measure.OURS, "xgboost"], {"prediction": 4, "SHAP values": 10}
    with tempfile.TemporaryDirectory() as folder:
        paths = {depth: Path(folder, f"{depth}.ubj") for depth in DEPTHS}
        for depth, path in paths.items():
            fit(path, depth, args.n_jobs)
        results = {depth: {} for depth in DEPTHS}
        for library in measure.with_avx2(libraries, args):
            with measure.own_process(library) as process:
                for depth, path in paths.items():
                    job = process.submit(run, measure.plain_name(library), path, args.n_jobs)
                    results[depth][library] = job.result()
    for depth, by_library in results.items():
        print(f"{N_ROUNDS} trees of depth {depth} on {N_FEATURES} features")
        for ours, peers in measure.ours_and_peers(by_library):
            for task, (seconds, answer) in ours.items():
                their_seconds, theirs = peers["xgboost"][task]
                np.testing.assert_allclose(answer, theirs, atol=1e-4)
                what = f"{task}, {1e3 * seconds:.3g} ms against {1e3 * their_seconds:.3g}"
                measure.report(what, their_seconds / seconds, at_least=targets.get(task))


if __name__ == "__main__":
    main()
