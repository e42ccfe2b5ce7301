"""The time that a service waits for one row of 20 mixed columns: `python -m bench.serving`."""

import json
import time
import timeit

import numpy as np
import pandas as pd

import gpuensemble as ge

N_ROWS, N_REQUESTS = 5_000, 200


def table():
    """Ten columns of floats, three of integers, a boolean, five of text and a date."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(N_ROWS, 10))).add_prefix("float")
    X = X.mask(rng.random(X.shape) < 0.05)
    for n in (5, 50, 500):
        X[f"integer{n}"] = rng.integers(n, size=N_ROWS)
    X["boolean"] = rng.random(N_ROWS) < 0.5
    for n in (2, 5, 12, 40, 300):
        X[f"text{n}"] = rng.choice([f"name {i}" for i in range(n)], N_ROWS)
    X["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(365, size=N_ROWS), "D")
    y = X["float0"].fillna(0) + (X["text5"] == "name 1") + rng.normal(size=N_ROWS)
    return X, y


def microseconds(method, requests):
    """The mean over different rows, in the quickest of five passes."""
    serve = timeit.Timer(lambda: list(map(method, requests)), timer=time.process_time)
    return min(serve.repeat(5, 1)) / len(requests) * 1e6


def main():
    X, y = table()
    dicts = json.loads(X[:N_REQUESTS].to_json(orient="records", date_format="iso"))
    frames = [X[row : row + 1] for row in range(N_REQUESTS)]
    print(f"{'100 trees, microseconds a row':<45}{'dict':>8}{'frame':>8}")
    for kind in ("GradientBoosting", "RandomForest"):
        for task, target in (("Regressor", y), ("Classifier", y > 0)):
            model = getattr(ge, kind + task)(n_estimators=100, random_state=0).fit(X, target)
            for name in ("predict", "predict_proba")[: 1 + (task == "Classifier")]:
                times = (microseconds(getattr(model, name), rows) for rows in (dicts, frames))
                print(f"{f'{kind}{task}.{name}':<45}" + "".join(f"{t:8.1f}" for t in times))


if __name__ == "__main__":
    main()
