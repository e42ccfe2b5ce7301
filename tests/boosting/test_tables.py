"""Boosting on frames with levels, and on sparse matrices."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble import GradientBoostingClassifier, GradientBoostingRegressor
from tests.support import assert_same_trees, booster, exact_stump, table


def levels(n_levels, n_rows=600, seed=0):
    """A numeric and a categorical column, and a target that needs both."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=n_rows), rng.integers(n_levels, size=n_rows)]
    return X, X[:, 0] + np.sin(X[:, 1] * 2) + rng.normal(0, 0.1, n_rows)


def test_one_split_takes_any_set_of_levels():
    frame, y = pd.DataFrame({"city": list("abcd")}), [0, 1, 1, 0]
    assert_allclose(exact_stump().fit(frame, y).predict(frame), y, atol=1e-6)


def test_the_defaults_tell_the_levels_of_a_tiny_table_apart():
    frame, y = pd.DataFrame({"city": list("abc") * 3}), ["x", "y", "z"] * 3
    assert_array_equal(GradientBoostingClassifier(random_state=0).fit(frame, y).predict(frame), y)


@pytest.mark.parametrize("n_levels", [9, 90])
def test_levels_go_through_validation_and_a_warm_start_on_every_backend(place, n_levels):
    X, y = levels(n_levels)
    marked = {"categorical_features": [1], "subsample": 0.8}
    whole = booster(n_estimators=4, **marked).fit(X, y)
    model = booster(n_estimators=2, warm_start=True, **marked).fit(place.put(X), y)
    model.set_params(n_estimators=4).fit(place.put(X), y, X_val=place.put(X[:99]), y_val=y[:99])
    assert_same_trees(model, whole)
    error = np.sqrt(np.mean((whole.predict(X[:99]) - y[:99]) ** 2))
    assert model.evals_result_["validation"]["rmse"][-1] == pytest.approx(error)


@pytest.mark.parametrize("n_levels", [12, 200, 3000])
def test_meaningless_levels_cost_the_defaults_little(n_levels):
    X, y = table(4000)
    X = np.c_[X, np.random.default_rng(1).integers(n_levels, size=4000)]
    plain, marked = (
        GradientBoostingRegressor(categorical_features=marks, random_state=0)
        .fit(X[:3000], y[:3000])
        .score(X[3000:], y[3000:])
        for marks in (None, [5])
    )
    assert marked > plain - 0.03


@pytest.mark.parametrize("n_levels", [9, 90])
def test_levels_have_no_direction(n_levels):
    with pytest.raises(ValueError, match=r"monotonic_cst .* categorical"):
        booster(categorical_features=[1], monotonic_cst=[0, 1]).fit(*levels(n_levels))


@pytest.mark.parametrize(
    "parameters", [{}, {"loss": "huber", "n_estimators": 9, "early_stopping_rounds": 2}]
)
def test_a_sparse_matrix_gives_the_model_of_its_dense_form(parameters):
    X, y = table()
    X[abs(X) < 0.7] = 0
    sparse = scipy.sparse.csc_array(X)
    expected, actual = (
        GradientBoostingRegressor(random_state=0, **parameters).fit(x, y) for x in (X, sparse)
    )
    assert_same_trees(expected, actual)
    assert_array_equal(actual.predict(sparse), expected.predict(X))
