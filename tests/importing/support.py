"""Small tables, and rows that lie on and beside a model's thresholds."""

import io
import pickle

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal

import gpuensemble

N_ROWS = 400


def table(n_rows=N_ROWS, missing=True, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 5))
    X[:, 3] = rng.integers(-2, 3, n_rows)
    X[:, 4] *= rng.random(n_rows) < 0.5
    y = X[:, 0] + X[:, 1] * X[:, 2] + (X[:, 3] == 0) + 2 * (X[:, 4] == 0)
    if missing:
        X[rng.random(n_rows) < 0.2, 1] = np.nan
    return X, y + 0.1 * rng.normal(size=n_rows)


def target(y, kind):
    ranks = y.argsort().argsort() / len(y)
    return {
        "real": y,
        "positive": np.exp(y / 3),
        "fraction": ranks,
        "binary": (ranks > 0.7) * 1,
        "classes": (ranks**2 * 3).astype(int),
        "targets": np.column_stack([y, 5 - y * y]),
        "labels": np.column_stack([ranks > 0.7, ranks < 0.5]) * 1,
    }[kind]


def frame(n_categories=7, n_rows=N_ROWS):
    """A number, text and whole numbers as categories, with missing values; and the target."""
    rng = np.random.default_rng(1)
    town, size = rng.integers(n_categories, size=n_rows), rng.integers(3, size=n_rows)
    x = rng.normal(size=n_rows)
    y = x + 2 * rng.normal(size=n_categories)[town] + size % 2
    towns = pd.Categorical(np.where(rng.random(n_rows) < 0.1, None, [f"é{k}" for k in town]))
    sizes = pd.Categorical(np.array([900, 1, 0])[size])
    return pd.DataFrame({"a b": x, "town": towns, "size": sizes}), y


def codes_of(X):
    columns = (
        c.cat.codes.replace(-1, np.nan) if c.dtype == "category" else c for _, c in X.items()
    )
    return np.column_stack(list(columns)).astype(float)


def hard_rows(model, X, missing=True):
    """X, and its rows with a value on or next to a threshold, in float64 or float32."""
    nodes, rng = model.tree_ensemble_.trees.nodes, np.random.default_rng(0)
    splits = np.flatnonzero(~nodes.is_leaf & (abs(nodes.threshold) < 1e30))[:150]
    near = nodes.threshold[splits]
    near = [near, near.astype(np.float32)]
    near += [np.nextafter(x, x.dtype.type(side)) for x in near for side in (-np.inf, np.inf)]
    near += [np.full(len(splits), x) for x in (0.0, -1e-36, -1e30, *[np.nan] * missing)]
    rows = X[rng.integers(len(X), size=len(near) * len(splits))]
    rows[np.arange(len(rows)), np.tile(nodes.feature[splits], len(near))] = np.concatenate(near)
    return np.vstack([X, rows])


def assert_close(ours, theirs):
    assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5)


def assert_same_predictions(model, original, X):
    for method in ("predict", "predict_proba", "decision_function", "score_samples"):
        if hasattr(original, method):
            ours, theirs = getattr(model, method)(X), getattr(original, method)(X)
            if method == "predict" and hasattr(model, "classes_"):
                assert_array_equal(ours, theirs)
            else:
                for own, other in (
                    zip(ours, theirs, strict=True) if type(ours) is list else [(ours, theirs)]
                ):
                    assert_close(own, other)


def assert_survives_storage(model, X):
    gpuensemble.save(model, file := io.BytesIO())
    for twin in (gpuensemble.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))):
        assert_array_equal(twin.predict(X), model.predict(X))
