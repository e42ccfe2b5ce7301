"""A few rows take a shorter way than many, which must not show in the answers or the errors."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from gpuensemble import (
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
)
from gpuensemble.backends.protocol.backend import FEW_ROWS
from tests.support import pl

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 5)).astype(np.float32).astype(np.float64)
SIGNAL = X[:, 0] + X[:, 1] * X[:, 2]
X[rng.random(X.shape) < 0.2] = np.nan
X[rng.random(X.shape) < 0.2] = 0.0
X[1, :3] = np.inf, -np.inf, np.inf
CLASSES = np.digitize(SIGNAL, [-0.5, 0.5])
# More trees than walk side by side, and of unequal depths.
SETTINGS = {"n_estimators": 270, "max_depth": 7, "min_samples_leaf": 20}
MODELS = {
    "two classes": (GradientBoostingClassifier(**SETTINGS), SIGNAL > 0),
    "three classes": (GradientBoostingClassifier(n_estimators=5), CLASSES),
    "labels": (GradientBoostingClassifier(n_estimators=5), np.c_[SIGNAL > 0, SIGNAL > 1]),
    "exponential": (GradientBoostingClassifier(n_estimators=5, loss="exponential"), SIGNAL > 0),
    "poisson": (GradientBoostingRegressor(n_estimators=5, loss="poisson"), CLASSES),
    "no splits": (GradientBoostingRegressor(n_estimators=2, gamma=1e9), SIGNAL),
    "forest": (RandomForestClassifier(3, random_state=0), CLASSES),
}
FORMS = [
    np.asarray,
    np.asfortranarray,
    lambda rows: rows.astype(np.float32),
    lambda rows: rows[::-1, ::-1].copy()[::-1, ::-1],
    sparse.csr_array,
]


@pytest.mark.parametrize("name", MODELS)
def test_few_rows_get_the_answers_of_many(name):
    model, y = MODELS[name]
    model.fit(X, y)
    size = len(pickle.dumps(model))
    for method in {"predict", "predict_proba", "decision_function"} & set(dir(model)):
        expected = getattr(model, method)(X)
        for form in FORMS:
            for n_rows in (1, 2, FEW_ROWS, FEW_ROWS + 1):
                answer = getattr(model, method)(form(X[:n_rows]))
                assert_array_equal(answer, expected[:n_rows], strict=True)
    assert len(pickle.dumps(model)) == size


def test_one_row_of_a_polars_frame_with_a_null():
    frame = pl.DataFrame(X, schema=list("abcde")).fill_nan(None).cast({"b": pl.Float32})
    model = GradientBoostingRegressor(n_estimators=5).fit(frame, SIGNAL)
    assert_array_equal(
        [model.predict(frame[i : i + 1])[0] for i in range(9)], model.predict(frame)[:9]
    )


def test_few_rows_are_checked():
    model = GradientBoostingClassifier(n_estimators=2).fit(X, CLASSES)
    outside = sparse.csr_array(np.ones((1, 5)))
    outside.indices[-1] = 5
    for rows, message in [
        (X[:1, :4], "expecting 5 features"),
        (X[0], "2D array"),
        (X[:0, :4], "expecting 5 features"),
        (outside, "outside its 5 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict_proba(rows)
