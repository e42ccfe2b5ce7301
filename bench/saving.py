"""Saving and loading beside the peers' own formats: python -m bench.saving [cases]

Only gpuensemble waits for the disk (fsync), so each save is also compared with that done for the
peer. Files are read from the page cache.
"""

import argparse
import copy
import os
import tempfile
import time
from pathlib import Path

import joblib
import lightgbm
import sklearn.ensemble
import xgboost

import gpuensemble as ge
from bench import tables
from bench.measure import best_time, report

# Rows, trees, their depth (None for a forest), and classes.
CASES = {
    "tiny": (1_000, 1, 3, 2),
    "booster": (20_000, 100, 6, 2),
    "large booster": (20_000, 1_000, 8, 0),
    "forest": (10_000, 50, None, 4),
    "large forest": (50_000, 300, None, 0),
}
N_COLUMNS = 8
# scikit-learn fits only this many trees, and its forest gets copies of them.
FITTED_TREES = 10
TARGET = 2
BUDGET = 1.0  # seconds for the repeats of one measurement


def boosters(X, y, n_trees, depth, task):
    size = {"n_estimators": n_trees, "max_depth": depth}
    ours = getattr(ge, f"GradientBoosting{task}")(**size).fit(X, y)
    xgb = getattr(xgboost, f"XGB{task}")(**size, learning_rate=0.1).fit(X, y).get_booster()
    leaves = {"num_leaves": 2**depth, "min_child_samples": 1, "verbose": -1}
    lgb = getattr(lightgbm, f"LGBM{task}")(**size, **leaves).fit(X, y).booster_
    peers = {
        "XGBoost": (xgb.save_model, lambda path: xgboost.Booster(model_file=path)),
        "LightGBM": (lgb.save_model, lambda path: lightgbm.Booster(model_file=path)),
    }
    return ours, len(ours._trees.cover), peers


def forests(X, y, n_trees, task):
    name, options = f"RandomForest{task}", {"max_features": "sqrt", "n_jobs": -1}
    ours = getattr(ge, name)(n_trees, **options).fit(X, y)
    theirs = getattr(sklearn.ensemble, name)(FITTED_TREES, **options).fit(X, y)
    trees = theirs.estimators_ * (n_trees // FITTED_TREES)
    theirs.estimators_ = list(map(copy.deepcopy, trees))
    peers = {"joblib": (lambda path: joblib.dump(theirs, path), joblib.load)}
    return ours, len(ours._members.table.cover), peers


def measure(save, load, path):
    """Seconds to save, to save and sync, and to load; and the file's bytes."""
    saved, synced = [], []
    while not synced or (sum(synced) < BUDGET and len(synced) < 200):
        path.unlink(missing_ok=True)
        start = time.perf_counter()
        save(path)
        saved.append(time.perf_counter() - start)
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
        synced.append(time.perf_counter() - start)
    loaded = best_time(lambda: load(path), "cpu", BUDGET, least=1)
    return min(saved), min(synced), loaded, path.stat().st_size


def run_case(name, n_rows, n_trees, depth, n_classes, path):
    X, y = tables.synthetic(n_rows, N_COLUMNS, n_classes)
    task = "Classifier" if n_classes else "Regressor"
    model, n_nodes, peers = (
        boosters(X, y, n_trees, depth, task) if depth else forests(X, y, n_trees, task)
    )
    save, _, load, size = measure(lambda path: ge.save(model, path), ge.load, path)
    print(
        f"\n{name}, {n_nodes:,} nodes: save {1e3 * save:.2f} ms, load {1e3 * load:.2f} ms, "
        f"{size / n_nodes:.1f} bytes a node"
    )
    for peer, methods in peers.items():
        their_save, synced, their_load, their_size = measure(*methods, path)
        report(f"save, beside {peer}", their_save / save, at_least=TARGET)
        report(f"save, beside {peer} with fsync", synced / save)
        report(f"load, beside {peer}", their_load / load, at_least=TARGET)
        report(f"smaller than {peer}'s file", their_size / size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all of them")
    parser.add_argument("--folder", help="where to write; by default a temporary folder")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(CASES)}")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name in args.cases or CASES:
            # XGBoost chooses its binary format by the suffix.
            run_case(name, *CASES[name], Path(folder, "model.ubj"))


if __name__ == "__main__":
    main()
