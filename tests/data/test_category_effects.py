"""Whatever a category does to the target, the defaults learn it, at any number of categories."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance

import gpuensemble as ge
from gpuensemble.data.categories.kd_tree import cluster
from gpuensemble.data.categories.random_effects import N_FOLDS, RandomEffect
from tests.support import answers, assert_same_trees, booster, small

N_TEST = 5_000


def regressor(**parameters):
    return ge.GradientBoostingRegressor(random_state=0, **parameters)


def classifier(**parameters):
    return ge.GradientBoostingClassifier(random_state=0, **parameters)


def stores(n_stores, n_rows, n_effects=1):
    """A frame of `n_rows` and N_TEST more, each row's effects of its store, and a generator."""
    rng, n = np.random.default_rng(n_stores), n_rows + N_TEST
    store = rng.integers(n_stores, size=n)
    X = pd.DataFrame({"store": pd.Categorical(store), "x": rng.normal(size=n), "z": rng.random(n)})
    return X, rng.normal(size=(n_effects, n_stores))[:, store], rng


def predicted(model, X, y, method="predict", **by_row):
    """For the last N_TEST rows, by a fit to the others."""
    model.fit(X[:-N_TEST], y[:-N_TEST], **{k: v[:-N_TEST] for k, v in by_row.items()})
    return getattr(model, method)(X[-N_TEST:])


def mean_square(x):
    return np.mean(np.square(x))


@pytest.mark.parametrize("n_stores", [16, 17, 255, 256, 600])
@pytest.mark.parametrize("model", [regressor(), ge.RandomForestRegressor(30, random_state=0)])
def test_slopes(model, n_stores):
    X, (mean, slope), rng = stores(n_stores, max(25 * n_stores, 2_000), 2)
    truth = (mean + slope * X["x"]).to_numpy()
    error = predicted(model, X, truth + rng.normal(0, 0.5, len(X))) - truth[-N_TEST:]
    assert mean_square(error) < 0.15 * truth.var()  # the means alone leave half


@pytest.mark.parametrize("n_stores", [40, 400])
def test_spreads(n_stores):
    X, (effect,), rng = stores(n_stores, 30 * n_stores)
    y = np.exp(0.7 * effect) * rng.normal(size=len(X))
    got, best = (
        mean_pinball_loss(y[-N_TEST:], quantile, alpha=0.9)
        for quantile in (
            predicted(regressor(loss="quantile", quantile=0.9), X, y),
            1.2816 * np.exp(0.7 * effect[-N_TEST:]),
        )
    )
    assert got < 1.12 * best  # one quantile for all has 1.3 times


@pytest.mark.parametrize(("n_stores", "n_classes"), [(60, 12), (400, 6), (300, 25)])
def test_classes(n_stores, n_classes):
    X, _, rng = stores(n_stores, 15 * n_stores)
    favourite = X["store"].to_numpy(int) % n_classes
    y = np.where(rng.random(len(X)) < 0.6, favourite, rng.integers(n_classes, size=len(X)))
    model = classifier(n_estimators=15, max_depth=3)
    assert np.mean(predicted(model, X, y) == favourite[-N_TEST:]) > 0.9


@pytest.mark.parametrize("n_stores", [100, 700])
def test_an_exposure_as_offset_or_as_weight(n_stores):
    X, (size, risk), rng = stores(n_stores, 6_000, 2)
    years = np.exp(size) * rng.uniform(0.5, 1.5, len(X))
    y, model = rng.poisson(np.exp(risk / 2) * years), regressor(loss="poisson")
    by_offset, by_weight = (
        mean_poisson_deviance(y[-N_TEST:], rate * years[-N_TEST:])
        for rate in (
            predicted(model, X, y, offset=np.log(years)),
            predicted(model, X, y / years, sample_weight=years),
        )
    )
    assert by_offset == pytest.approx(by_weight, rel=0.03)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_wild_targets_under_a_robust_loss(loss):
    X, (effect,), rng = stores(500, 4_000)
    y = 3 * effect + rng.normal(0, 0.3, len(X))
    y[:2_000:50] = 1e9
    assert np.median(abs(predicted(regressor(loss=loss), X, y) - 3 * effect[-N_TEST:])) < 0.3


@pytest.mark.parametrize("n_stores", [12, 33, 200, 1_000])
@pytest.mark.parametrize("weight", [1, 1_000])
def test_noise_does_no_harm_and_the_search_knows_the_loss(n_stores, weight):
    X, _, rng = stores(n_stores, 2_000)
    y = X["x"].to_numpy() + rng.logistic(size=len(X)) > 0
    weights, model = np.full(len(X), weight), classifier()
    without, got = (
        log_loss(y[-N_TEST:], predicted(model, F, y, "predict_proba", sample_weight=weights))
        for F in (X[["x", "z"]], X)
    )
    assert got < 1.015 * without
    assert min(model.evals_result_["search"]["log_loss"]) == pytest.approx(got, rel=0.05)


@pytest.mark.parametrize("n_stores", [33, 500])
def test_held_out_targets_do_not_reach_the_codes(n_stores):
    X, (effect,), rng = stores(n_stores, 0)
    y = effect + rng.normal(size=len(X))
    y[-500:] += 5.0 * X["store"].to_numpy(int)[-500:] % 3
    model = regressor(n_estimators=3, early_stopping_rounds=3, validation_split="last")
    model.set_params(validation_fraction=0.1).fit(X, y)
    errors = model.predict(X[-500:]) - y[-500:]
    assert model.evals_result_["validation"]["rmse"][model.best_iteration_] == pytest.approx(
        np.sqrt(mean_square(errors)), rel=1e-9
    )
    means = pd.Series(y[:-500]).groupby(X["store"][:-500].to_numpy()).mean()
    codes = model._encoding.categories[0].numbers[:-1]
    assert pd.Series(codes, model.categories_[0]).corr(means, method="spearman") > 0.95


@pytest.mark.parametrize("n_groups", [2, 17, 700])
def test_categories_that_cross_the_groups(n_groups):
    X, (effect,), rng = stores(120, 2_000)
    groups, y = np.arange(len(X)) % n_groups, effect + rng.normal(0, 0.3, len(X))
    assert mean_square(predicted(regressor(), X, y, groups=groups) - effect[-N_TEST:]) < 0.03


def sloped(n_rows=700, n_stores=70, n_classes=0):
    """An array whose first column sets a mean and a slope, and has rare and missing values."""
    rng = np.random.default_rng(0)
    store, x = (n_stores * rng.random(n_rows) ** 2).astype(int), rng.normal(size=n_rows)
    y = rng.normal(size=n_stores)[store] + 2 * rng.normal(size=n_stores)[store] * x
    y = y.argsort().argsort() * n_classes // n_rows if n_classes else y
    return np.column_stack([np.where(rng.random(n_rows) < 0.02, np.nan, store), x]), y


@pytest.mark.parametrize(
    "model",
    [
        booster(n_estimators=2, early_stopping_rounds=2),
        booster(n_estimators=1, loss="quantile"),
        small(ge.RandomForestRegressor, n_estimators=1),
    ],
    ids=["held out", "ranks", "forest"],
)
def test_slopes_give_one_model_everywhere(place, model):
    X, y = sloped()
    expected = answers(model.set_params(categorical_features=[0]).fit(X, y), X)
    given = place.put(X)
    assert place.get(answers(model.fit(given, place.put(y)), given)).tobytes() == expected.tobytes()


@pytest.mark.parametrize("n_estimators", [5, "auto"])
def test_slopes_from_batches(n_estimators):
    X, y = sloped()
    whole, streamed = (regressor(n_estimators=n_estimators, categorical_features=[0]) for _ in "ab")
    streamed.fit_batches(lambda: [(X[:99], y[:99]), (X[99:], y[99:])])
    assert_same_trees(whole.fit(X, y), streamed)
    assert_array_equal(whole.predict(X), streamed.predict(X))


@pytest.mark.parametrize("n_classes", [0, 3])
def test_the_model_is_the_one_that_was_trained(n_classes):
    """Splits in any effect's order become sets, on which a warm start must find the same scores."""
    X, y = sloped(n_classes=n_classes)
    whole = booster(n_classes, n_estimators=8, categorical_features=[0]).fit(X, y)
    model = booster(n_classes, n_estimators=4, categorical_features=[0], warm_start=True).fit(X, y)
    assert_same_trees(model.set_params(n_estimators=8).fit(X, y), whole)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_whole_weights_are_repeated_rows_for_few_categories(loss):
    X, y = sloped(300, 9)
    repeats = np.arange(len(y)) % 3 + 1
    weighted, repeated = (booster(loss=loss, categorical_features=[0]) for _ in "ab")
    weighted.fit(X, y, repeats)
    assert_array_equal(
        weighted.predict(X), repeated.fit(X.repeat(repeats, 0), y.repeat(repeats)).predict(X)
    )


def test_the_variances_of_a_random_effect():
    rng = np.random.default_rng(0)
    sizes = rng.poisson(2.0, (N_FOLDS, 4_000)) * 1.0
    noise = 3.0 * np.sqrt(sizes) * rng.normal(size=sizes.shape)
    effect = RandomEffect.centred(sizes * (7.0 + 1.5 * rng.normal(size=4_000)) + noise, sizes)
    assert_allclose([effect.variance, effect.smoothing], [1.5**2, 3.0**2 / 1.5**2], rtol=0.08)
    assert abs(RandomEffect.centred(noise, sizes).z_score) < 3.0 < effect.z_score


def test_clusters_follow_the_points_until_the_slack_or_the_limit_stops_them():
    rng = np.random.default_rng(0)
    corner, weights = rng.integers(4, size=400), np.arange(400) % 5 * 1.0
    points = np.stack(np.divmod(corner, 2)) + rng.normal(0, 0.01, (2, 400))
    found = cluster(points, weights, np.full(points.shape, 0.01), 255)
    assert len(set(zip(found, corner, strict=True))) == len(set(found)) == 4
    assert set(cluster(points, weights, np.zeros(points.shape), 37)[weights > 0]) == set(range(37))
