"""python -m tests.platforms.probe record FOLDER, and then, on another platform, check FOLDER"""

import os
import platform
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal

import gpuensemble as ge
from gpuensemble.inspection import shap_values


def make_table():
    """With missing values, and categories in the last column. It is stored, not drawn again."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 7))
    X[:, 6] = rng.integers(12, size=len(X))
    y = X[:, 0] * X[:, 1] + np.sin(X[:, 6]) + rng.normal(0, 0.3, len(X))
    X[rng.random(len(X)) < 0.1, 2] = np.nan
    return X, y


def fit_models(X, y):
    """Yield each model with its name."""
    common = {"n_estimators": 10, "categorical_features": [6], "random_state": 0}
    booster = ge.GradientBoostingRegressor(subsample=0.8, **common)
    forest = ge.RandomForestRegressor(**common)
    stack = ge.StackingRegressor([("b", booster), ("f", forest)], ge.SuperLearnerRegressor())
    yield "classifier", ge.GradientBoostingClassifier(**common).fit(X, np.digitize(y, [-1, 1]))
    yield "booster", booster.fit(X, y)
    yield "forest", forest.fit(X, y)
    yield "stack", stack.fit(X, y)


def answers(name, model, X):
    found = {"predictions": getattr(model, "predict_proba", model.predict)(X)}
    if name != "stack":
        found["shap"] = shap_values(model, X[:40]).values
    return found


def record(folder):
    X, y = make_table()
    np.savez(folder / "table", X=X, y=y)
    for name, model in fit_models(X, y):
        ge.save(model, folder / f"{name}.gem")
        np.savez(folder / name, **answers(name, model, X))


def check(folder):
    X, y = np.load(folder / "table.npz").values()
    for name, fitted in fit_models(X, y):
        expected = np.load(folder / f"{name}.npz")
        for origin, model in {"fitted": fitted, "loaded": ge.load(folder / f"{name}.gem")}.items():
            for kind, found in answers(name, model, X).items():
                assert_array_equal(found, expected[kind], f"{name}, {origin} here: {kind}")
        print(f"{name}: the same bits on {platform.system()} {platform.machine()}", flush=True)
    if os.name == "nt":
        check_saving_over_an_open_file(fitted, folder / "booster.gem")


def check_saving_over_an_open_file(model, path):
    before, files, message = path.read_bytes(), set(path.parent.iterdir()), ""
    with path.open("rb"):
        try:
            ge.save(model, path)
        except PermissionError as error:
            message = str(error)
    assert "may be open" in message
    assert path.read_bytes() == before
    assert set(path.parent.iterdir()) == files
    print("saving over an open file: refused, and nothing is lost")


if __name__ == "__main__":
    {"record": record, "check": check}[sys.argv[1]](Path(sys.argv[2]))
