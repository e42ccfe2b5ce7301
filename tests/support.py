"""Small tables and comparisons that several test files use."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import make_classification

import gpuensemble as ge
from gpuensemble import GradientBoostingClassifier, GradientBoostingRegressor

FAMILIES = [
    ge.GradientBoostingClassifier,
    ge.GradientBoostingRegressor,
    ge.DecisionTreeClassifier,
    ge.RandomForestClassifier,
    ge.ExtraTreesRegressor,
    ge.BaggingRegressor,
    ge.AdaBoostClassifier,
    ge.AdaBoostRegressor,
    ge.IsolationForest,
]


class _Polars:
    """Polars, on first use. A GPU machine that lacks it skips only the tests that use it."""

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest asks every object of a module for such names
            raise AttributeError(name)
        return getattr(pytest.importorskip("polars"), name)


pl = _Polars()


class Squared(ge.CustomLoss):
    def value(self, xp, y, raw):
        return (raw - y) ** 2 / 2

    def gradient(self, xp, y, raw):
        return raw - y


def small(kind, **parameters):
    """A seeded estimator of any class that fits quickly."""
    model = kind(random_state=0)
    sizes = {"n_estimators": 3, "max_depth": 4}
    return model.set_params(**{k: v for k, v in sizes.items() if hasattr(model, k)} | parameters)


def table(n_rows=200, n_columns=5, n_classes=0, missing=0.0, seed=0):
    """Columns of several kinds, and a target that depends on the first ones."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns))
    y = X[:, 0] * X[:, -1] + np.sin(2 * X[:, n_columns // 2]) + 0.3 * rng.normal(size=n_rows)
    X[:, 1::3] = np.round(2 * X[:, 1::3])
    X[:, 2::4] = np.maximum(X[:, 2::4], 0)
    X[rng.random(X.shape) < missing] = np.nan
    if n_classes:
        y = y.argsort().argsort() * n_classes // n_rows
    return X, y


def booster(n_classes=0, **parameters):
    kind = GradientBoostingClassifier if n_classes else GradientBoostingRegressor
    return kind(**{"n_estimators": 3, "max_depth": 3, "random_state": 0, **parameters})


def exact_stump(**parameters):
    """One split that predicts the mean of each side."""
    settings = {"n_estimators": 1, "max_depth": 1, "learning_rate": 1.0, "reg_lambda": 0.0}
    return booster(**{**settings, **parameters})


def raw_scores(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def assert_same_trees(one, other):
    for name, part in one._trees.nodes._asdict().items():
        assert part.tobytes() == getattr(other._trees.nodes, name).tobytes(), name
    assert_array_equal(one.feature_importances_, other.feature_importances_)


def answers(model, X):
    """The finest output that a model has."""
    for method in ("score_samples", "predict_proba", "predict"):
        if hasattr(model, method):
            return getattr(model, method)(X)
    raise TypeError(model)


def assert_same_model(one, other):
    """For the estimators that grow trees by impurity."""
    tables = [getattr(model._members, "table", model._members) for model in (one, other)]
    ours, theirs = ((*t.nodes, *t.leaves, t.cover, t.gain, t.n_rows, t.units) for t in tables)
    for part, expected in zip(ours, theirs, strict=True):
        assert_array_equal(part, expected, strict=True)
        assert part.tobytes() == expected.tobytes()


def reference_table():
    return make_classification(1000, 16, n_informative=5, n_redundant=2, flip_y=0.1, random_state=0)
