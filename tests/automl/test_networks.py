"""The linear models and networks of the portfolio, and their inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, Ridge

from gpuensemble.automl import mlp
from gpuensemble.automl.inputs import MEAN, fit_inputs
from gpuensemble.automl.linear import LinearSettings, train_linear
from gpuensemble.automl.member import MemberClassifier, MemberRegressor
from gpuensemble.automl.network import forward, mean_loss, softmax
from gpuensemble.automl.table import Rows
from tests.support import table


def batch(n_classes):
    X, y = table(60, 4, n_classes)
    weights = np.linspace(0.5, 1.5, 60)
    return mlp.Batch(np.float32(X), y if n_classes else y - np.average(y, None, weights), weights)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("n_classes", [0, 3])
def test_gradients_are_the_slopes_of_the_loss(activation, n_classes):
    (X, y, weights), sizes = batch(n_classes), [4, 6, 5, n_classes or 1]
    values, gradients = mlp.Parameters(sizes), mlp.Parameters(sizes)
    values.flat[:] = np.random.default_rng(0).normal(size=len(values.flat)) / 2
    target = np.float32(np.eye(3)[y] if n_classes else y[:, None])
    rows = mlp.Batch(X, target, np.float32(weights[:, None] / 60))
    mlp._backpropagate(values, gradients, rows, n_classes > 0, activation, None)

    def loss(place, change):
        before, values.flat[place] = values.flat[place], values.flat[place] + change
        scores = forward(np.float64(X), values.folded(), activation)
        values.flat[place] = before
        return mean_loss(scores, y, weights) / (1 if n_classes else 2)

    slopes = [(loss(i, 1e-4) - loss(i, -1e-4)) / 2e-4 for i in range(len(values.flat))]
    assert_allclose(gradients.flat, slopes, atol=2e-3)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_a_linear_model_is_scikit_learns(n_classes):
    rows, settings = batch(n_classes), LinearSettings(penalty=1.0)
    layers = train_linear(rows, None, n_classes, settings, np.ones(4), lambda: 0.0, 0).layers
    scores = forward(rows.inputs, layers, "relu")
    if n_classes:
        expected = LogisticRegression(tol=1e-8).fit(*rows).predict_proba(rows.inputs)
        assert_allclose(softmax(scores), expected, atol=0.01)
    else:
        assert_allclose(scores[:, 0], Ridge(1.0).fit(*rows).predict(rows.inputs), atol=1e-4)


def test_inputs_are_bounded_and_the_same_for_fit_and_prediction():
    X, y = table(500, missing=0.1)
    X[:, 1], X[:, 3], X[:3, 0] = X[:, 1] % 3, 1.7e9 + X[:, 3], (np.inf, -1e308, 1e20)
    inputs, values = fit_inputs(Rows(X, y, None), list(range(5)), [1], 4, 0)
    assert_allclose(inputs.compute(X), values, atol=1e-5)
    assert_allclose(values.mean(axis=0), 0.0, atol=1e-5)
    assert np.abs(inputs.compute(np.array([[1e300] * 5, [np.nan] * 5, [-np.inf] * 5]))).max() < 25
    assert (
        np.corrcoef(values[:, inputs.sources == 3][:, 0], np.nan_to_num(X[:, 3] - 1.7e9))[0, 1]
        > 0.99
    )


def test_mean_targets_do_not_show_a_row_its_own_target():
    rng = np.random.default_rng(0)
    X, y = np.column_stack([np.arange(3_000) % 1_000, rng.random(3_000)]), rng.normal(size=3_000)
    inputs, values = fit_inputs(Rows(X, y, None), [0], [0], 0, 0)
    (column,) = np.flatnonzero(inputs.kinds == MEAN)
    assert abs(np.corrcoef(values[:, column], y)[0, 1]) < 0.08
    assert np.corrcoef(inputs.compute(X)[:, column], y)[0, 1] > 0.5


@pytest.mark.parametrize(("kind", "settings"), [("mlp", {}), ("linear", {"n_components": 200})])
@pytest.mark.parametrize("n_classes", [0, 2])
def test_they_learn_a_curved_target_and_its_columns(kind, settings, n_classes):
    X = np.random.default_rng(0).normal(size=(1_500, 4))
    y = X[:, 0] ** 2 + X[:, 2] ** 2
    y = (y > 1.4).astype(np.int64) if n_classes else 1e6 * y
    member = (MemberClassifier if n_classes else MemberRegressor)(kind, settings)
    member.fit(X[:900], y[:900], held_out=Rows(X[900:1_200], y[900:1_200], None))
    if n_classes:
        assert (member.predict_proba(X[1_200:]).argmax(axis=1) == y[1_200:]).mean() > 0.9
    else:
        assert np.std(member.predict(X[1_200:]) - y[1_200:]) < 0.35 * np.std(y)
    assert member.state_.importances[[0, 2]].sum() > 0.9


def test_a_network_with_no_time_left_takes_one_step():
    calls = []
    mlp.train_mlp(batch(0), None, 0, mlp.MlpSettings(), lambda: calls.append(1) or 1.0, 0)
    assert len(calls) == 1
