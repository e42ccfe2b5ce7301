"""What is particular to each loss. test_registry.py has what holds for all."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from gpuensemble.boosting import CustomLoss
from tests.support import booster, exact_stump, raw_scores, table


class Squares(CustomLoss):
    def value(self, xp, y, raw):
        return (raw - y) ** 2 / 2

    def gradient(self, xp, y, raw):
        return raw - y


class Counts(CustomLoss):
    def value(self, xp, y, raw):
        return xp.exp(raw) - y * raw

    def gradient(self, xp, y, raw):
        return xp.exp(raw) - y

    def hessian(self, xp, y, raw):
        return xp.exp(raw)

    def inverse_link(self, xp, raw):
        return xp.exp(raw)


class Logistic(CustomLoss):
    def value(self, xp, y, raw):
        return xp.log1p(xp.exp(raw)) - y * raw

    def gradient(self, xp, y, raw):
        return 1 / (1 + xp.exp(-raw)) - y

    def hessian(self, xp, y, raw):
        return 1 / (2 + xp.exp(raw) + xp.exp(-raw))


def exponential_loss(y, p, sample_weight):
    return np.average(np.sqrt(p / (1 - p)) ** (1 - 2 * y), weights=sample_weight)


def pinball_losses(y, predicted, sample_weight):
    loss = partial(metrics.mean_pinball_loss, y, sample_weight=sample_weight)
    return np.mean([loss(predicted[:, k], alpha=a) for k, a in enumerate([0.1, 0.8])])


# name: (classes, parameters, the mean loss of predictions)
LOSSES = {
    "squared_error": (0, {}, metrics.mean_squared_error),
    "absolute_error": (0, {}, metrics.mean_absolute_error),
    "huber": (0, {"huber_quantile": 0.7}, None),
    "quantile": (0, {"quantile": [0.1, 0.8]}, pinball_losses),
    "poisson": (0, {}, metrics.mean_poisson_deviance),
    "gamma": (0, {}, metrics.mean_gamma_deviance),
    "tweedie": (0, {"tweedie_power": 1.3}, partial(metrics.mean_tweedie_deviance, power=1.3)),
    "log_loss": (2, {}, metrics.log_loss),
    "exponential": (2, {}, exponential_loss),
}
REGRESSION = [name for name, (n_classes, *_) in LOSSES.items() if not n_classes]


def case(loss, n_rows=200, **parameters):
    n_classes, own, _ = LOSSES[loss]
    X, y = table(n_rows, 4, n_classes)
    y = y if n_classes else np.exp(y / 2)
    return booster(n_classes, loss=loss, **own | parameters), X, y


def predictions(model, X):
    return model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)


@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "huber"])
def test_train_score_is_scikit_learns_loss(loss):
    model, X, y = case(loss, n_estimators=6)
    w = np.random.default_rng(0).random(len(y)) * 9
    model.fit(X, y, w)
    expected = LOSSES[loss][2](y, predictions(model, X), sample_weight=w)
    assert model.train_score_[-1] == pytest.approx(expected, rel=1e-7)


def test_multiclass_train_score_is_the_log_loss():
    X, y = table(n_classes=3)
    model = booster(3).fit(X, y)
    assert_allclose(
        model.train_score_, [metrics.log_loss(y, p) for p in model.staged_predict_proba(X)]
    )


@pytest.mark.parametrize("factor", [1e-100, 3e7])
@pytest.mark.parametrize("loss", REGRESSION)
def test_rescaling_the_target_rescales_the_model(loss, factor):
    model, X, y = case(loss)
    plain = model.fit(X, y).predict(X)
    assert_allclose(model.fit(X, y * factor).predict(X) / factor, plain, rtol=1e-5)


def test_labels_keep_their_dtype_and_may_be_constant(place):
    X = table()[0]
    Y = np.c_[X[:, 0] > 0, X[:, 3] > 0, np.ones(200, dtype=bool), np.zeros(200, dtype=bool)]
    model = booster(2, learning_rate=1, eval_metric=["error", "auc"], class_weight="balanced")
    model.fit(place.put(X), place.put(Y), X_val=place.put(X), y_val=place.put(Y))
    assert_array_equal(place.get(model.predict(place.put(X))), Y, strict=True)
    assert model.score(X, Y) == 1
    assert model.evals_result_["validation"]["auc"][-1] == pytest.approx(1)


@pytest.mark.parametrize("level", [0.2, 0.5])
def test_leaves_are_the_quantiles_of_their_rows(place, level):
    X, y = table(301)
    model = exact_stump(loss="quantile", quantile=level, max_depth=2).fit(place.put(X), y)
    leaves = model.apply(X)[:, 0]
    best = [
        np.quantile(y[leaves == leaf], level, method="averaged_inverted_cdf") for leaf in leaves
    ]
    assert_allclose(model.predict(X), best)


def test_hubers_leaves_are_friedmans(place):
    X, y = table(301)
    model = exact_stump(loss="huber", huber_quantile=0.6, max_depth=2).fit(place.put(X), y)
    sizes = np.abs(y - np.median(y))
    delta = np.quantile(sizes[sizes > 0], 0.6, method="averaged_inverted_cdf")
    leaves = model.apply(X)[:, 0]
    for leaf in set(leaves):
        own = y[leaves == leaf]
        best = np.median(own) + np.clip(own - np.median(own), -delta, delta).mean()
        assert_allclose(model.predict(X[leaves == leaf]), best, atol=1e-8)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_shrug_off_outliers_and_learn_among_zeros(loss):
    X = np.random.default_rng(0).random((2000, 1))
    clean = (X[:, 0] > 0.95) * 1.0
    y = np.where(np.arange(2000) % 400 == 0, 1e6, clean)
    model = booster(loss=loss, n_estimators=60, min_samples_leaf=20).fit(X, y)
    assert_allclose(model.predict([[0.5], [0.99]]), [0, 1], atol=0.1)


def test_quantiles_never_cross_and_cover_their_share():
    X, y = table(3000)
    X_test, y_test = table(3000, seed=1)
    levels = [0.05, 0.45, 0.5, 0.95]
    model = booster(loss="quantile", quantile=levels, n_estimators=60).fit(X, y)
    assert all((np.diff(stage) >= 0).all() for stage in model.staged_predict(X_test))
    predicted = model.predict(X_test)
    assert_allclose((y_test[:, None] < predicted).mean(axis=0), levels, atol=0.04)
    model.set_params(quantile=[0.3]).fit(X, y)
    expected = metrics.d2_pinball_score(y_test, model.predict(X_test)[:, 0], alpha=0.3)
    assert model.score(X_test, y_test) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "quantile"])
def test_an_offset_is_taken_off_the_target(loss):
    model, X, y = case(loss)
    offset, weights = X[:, 1], np.arange(200) % 3
    shifted = (model.fit(X, y - offset, weights).predict(X).T + offset).T
    model.fit(X, y, weights, offset=offset)
    assert_allclose(model.predict(X, offset=offset), shifted, atol=1e-3)
    assert_array_equal(
        list(model.staged_predict(X, offset=offset))[-1], model.predict(X, offset=offset)
    )


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
def test_an_exposure_leaves_the_rate(place, loss):
    exposure = np.random.default_rng(0).uniform(0.1, 9, 200)
    model, X, _ = case(loss)
    model.fit(place.put(X), 3 * exposure, offset=place.put(np.log(exposure)))
    assert_allclose(model.predict(X), 3, rtol=1e-6)
    assert model.score(X, 3 * exposure, offset=np.log(exposure)) == pytest.approx(1)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier_starts_at_the_best_constant_beside_its_offset(n_classes):
    X, y = table(n_classes=n_classes)
    offset = (3 + X[:, :3])[:, 0 if n_classes == 2 else ...]
    model = booster(n_classes, learning_rate=1e-9).fit(X, y, offset=offset)
    assert_allclose(model.predict_proba(X, offset=offset).mean(axis=0), np.bincount(y) / 200, 1e-3)
    assert_allclose(model.decision_function(X, offset=offset) - model.decision_function(X), offset)


@pytest.mark.parametrize("n_targets", [1, 2])
@pytest.mark.parametrize(("custom", "loss"), [(Squares, "squared_error"), (Logistic, "log_loss")])
def test_a_custom_loss_matches_the_one_built_in(place, custom, loss, n_targets):
    model, X, y = case(loss, reg_alpha=0.1, gamma=0.1)
    y, weights = np.c_[y, y[::-1]][:, :n_targets].squeeze(), np.linspace(0, 3, 200)
    expected = raw_scores(model.fit(X, y, weights), X)
    scores = model.train_score_ / (2 if custom is Squares else 1)
    model.set_params(loss=custom()).fit(place.put(X), y, weights, X_val=X, y_val=y)
    assert_allclose(raw_scores(pickle.loads(pickle.dumps(model)), X), expected, atol=1e-5)
    assert_allclose(model.train_score_, scores, rtol=1e-5)
    assert len(model.evals_result_["validation"]["loss"]) == 3


def test_a_custom_loss_has_its_link_and_finds_its_start(place):
    X = np.arange(100.0)[:, None]
    y = np.where(X[:, 0] < 50, 2e6, 3e6)
    model = exact_stump(loss=Counts(), n_estimators=4).fit(place.put(X), y)
    assert_allclose(place.get(model.predict(place.put(X))), y, rtol=1e-6)


def test_a_custom_loss_of_several_classes_sees_them_one_hot(place):
    X, y = table(n_classes=3)
    model = booster(3, loss=Logistic()).fit(place.put(X), y)
    labels = booster(2).fit(X, np.eye(3)[y]).decision_function(X)
    assert_allclose(model.predict_proba(X), scipy.special.softmax(labels, axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "answer", "message"),
    [
        ("gradient", lambda raw: raw[:5], r"gradient must return an array of shape \(200,\)"),
        ("hessian", lambda raw: raw * np.nan, "hessian returned NaN"),
        ("hessian", lambda raw: raw * 0, "nowhere positive"),
    ],
)
def test_a_broken_custom_loss_is_named(method, answer, message):
    broken = type("Broken", (Squares,), {method: lambda self, xp, y, raw: answer(raw)})
    with pytest.raises(ValueError, match=message):
        booster(loss=broken()).fit(*table())


@pytest.mark.parametrize(
    ("n_classes", "parameters", "y", "message"),
    [
        (0, {"loss": "poisson"}, [1, -1, 2], "y >= 0"),
        (0, {"loss": "tweedie"}, [0, 0, 0], "all zero"),
        (0, {"loss": "gamma"}, [1, 0, 2], "y > 0"),
        (0, {"loss": "quantile", "quantile": [0.1, 0.9]}, np.eye(3), "single target"),
        (0, {"loss": Squares}, [0, 1, 2], "an instance of CustomLoss"),
        (2, {"loss": Counts()}, [0, 1, 1], "inverse_link"),
        (3, {"loss": "exponential"}, [0, 1, 2], "3 classes"),
        (3, {"monotonic_cst": [1, 0, 0]}, [0, 1, 2], "more than two classes"),
        (3, {}, 2 * np.eye(3), "labels of 0 and 1"),
    ],
)
def test_a_loss_refuses_what_it_cannot_fit(n_classes, parameters, y, message):
    with pytest.raises(ValueError, match=message):
        booster(n_classes, **parameters).fit(np.eye(3), y)
