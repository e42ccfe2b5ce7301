"""Hold-outs, metrics of a user's own, warm starts and the automatic number of rounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.datasets import load_diabetes, load_wine
from sklearn.model_selection import cross_val_score

from gpuensemble import GradientBoostingClassifier, GradientBoostingRegressor, inspection
from gpuensemble.boosting import CustomMetric
from tests.support import assert_same_trees, booster, table


def spy(seen):
    return CustomMetric(lambda y, _: seen.append(y) or 0.0, greater_is_better=False, name="spy")


def test_holding_out_the_last_rows_is_passing_them_as_validation(place):
    X, y = table()
    stopping = {"n_estimators": 50, "learning_rate": 1, "early_stopping_rounds": 2}
    model = booster(validation_split="last", validation_fraction=0.2, **stopping)
    expected = booster(**stopping).fit(X[:160], y[:160], X_val=X[160:], y_val=y[160:])
    model.fit(place.put(X), place.put(y))
    # The bins come from all rows, so that thresholds may differ.
    assert_array_equal(model.apply(X[:160]), expected.apply(X[:160]))
    assert model.n_estimators_ < 50


def test_the_hold_out_is_stratified_and_spares_a_lone_row(place):
    X, y = table()[0], np.repeat([0, 1, 2, 3], [149, 40, 10, 1])
    for seed in range(4):
        seen = []
        model = booster(2, n_estimators=1, early_stopping_rounds=1, eval_metric=spy(seen))
        model.set_params(validation_fraction=0.5, random_state=seed).fit(place.put(X), y)
        counts = np.bincount(place.get(seen[0]), minlength=4)
        assert_allclose(counts[:3], [74.5, 20, 5], atol=1)
        assert counts[3] == 0


def test_held_out_rows_are_not_trained_on():
    X, y, seen = np.arange(100.0)[:, None], np.random.default_rng(0).random(100), []
    exact = {"n_estimators": 1, "max_depth": None, "learning_rate": 1, "reg_lambda": 0}
    model = booster(early_stopping_rounds=1, eval_metric=spy(seen), **exact).fit(X, y)
    assert_array_equal(y[abs(model.predict(X) - y) > 1e-6], seen[0])


def test_too_few_rows_to_hold_out_are_refused():
    with pytest.raises(ValueError, match="needs rows to hold out"):
        booster(2, early_stopping_rounds=1).fit([[0], [1]], [0, 1])


def test_a_custom_metric_is_measured_and_obeyed():
    X, y = table(n_classes=2)
    own = CustomMetric(metrics.roc_auc_score, greater_is_better=True)
    model = booster(2, n_estimators=99, learning_rate=1, early_stopping_rounds=3)
    model.set_params(eval_metric=["auc", own]).fit(X, y, np.linspace(1, 2, 200))
    history = model.evals_result_["validation"]
    assert_allclose(history["roc_auc_score"], history["auc"])
    assert model.best_iteration_ == np.argmax(history["roc_auc_score"])
    broken = CustomMetric(lambda y, p: np.nan, greater_is_better=True, name="odd")
    with pytest.raises(ValueError, match="'odd' is NaN"):
        model.set_params(eval_metric=broken).fit(X, y)


def test_a_warm_start_keeps_its_model_unless_new_rounds_beat_it():
    X, y = table()
    stopping = {"learning_rate": 1, "early_stopping_rounds": 5, "warm_start": True}
    model = booster(n_estimators=99, **stopping).fit(X, y)
    best = model.n_estimators_
    assert model.set_params(n_estimators=200).fit(X, y).n_estimators_ == best < 99


def test_a_warm_start_refuses_what_does_not_continue_the_model():
    X, y = table(n_classes=2)
    for change, rows, message in [
        ({"n_estimators": 2}, (X, y), "at least the 3 rounds"),
        ({"n_estimators": "auto"}, (X, y), "whole number"),
        ({"loss": "exponential"}, (X, y), "the loss"),
        ({}, (X, y + 1), "the classes"),
        ({}, (X[:, :3], y), "3 features"),
    ]:
        model = booster(2, warm_start=True).fit(X, y).set_params(**{"n_estimators": 5, **change})
        with pytest.raises(ValueError, match=message):
            model.fit(*rows)
    with pytest.warns(UserWarning, match="adds no round"):
        model.set_params(n_estimators=3).fit(X, y)


def test_auto_gives_the_same_bits_on_every_backend(place):
    X, y = table(60, 3, 2, missing=0.1)
    quick = {"n_estimators": "auto", "learning_rate": 0.8, "max_depth": "auto"}
    quick |= {"validation_fraction": 0.5, "colsample_bytree": 0.7, "early_stopping_rounds": 5}
    expected, actual = (booster(2, **quick).fit(put(X), y) for put in (np.asarray, place.put))
    assert_same_trees(expected, actual)
    assert expected.evals_result_ == actual.evals_result_


def test_auto_tells_what_it_chose_and_can_be_continued():
    X, y = table(2000)
    model = GradientBoostingRegressor(max_depth=4, random_state=0).fit(X, y)
    longer = {"n_estimators": model.n_estimators_ + 5, "max_depth": 4, "random_state": 0}
    expected = GradientBoostingRegressor(**model.auto_parameters_, **longer).fit(X, y)
    assert_same_trees(model.set_params(warm_start=True, **longer).fit(X, y), expected)


def test_auto_deepens_its_trees_and_staggers_their_thresholds(place):
    X = np.arange(300.0)[:, None]
    y = np.sin(X[:, 0] / 9)
    model = GradientBoostingRegressor(learning_rate=0.5, subsample=1.0, random_state=0)
    model.set_params(callbacks=[lambda report: report.done == 12])
    nodes = model.fit(place.put(X), y, X_val=X, y_val=y)._trees.nodes
    assert np.diff(nodes.start).max() == 15
    assert len(set(nodes.threshold)) > 20
    fine = model.set_params(max_bins=256).fit(place.put(X), y, X_val=X, y_val=y)
    assert [inspection.tree_table(fine, i).depth.max() for i in (4, 5)] == [3, 4]
    assert_array_equal(
        fine.evals_result_["validation"]["rmse"],
        fine.fit(X, y, X_val=X, y_val=y).evals_result_["validation"]["rmse"],
    )


def test_auto_stops_on_validation_rows_where_there_are_any():
    X, y = table()
    X_val, y_val = table(seed=1)
    noise = np.random.default_rng(0).normal(size=200)
    model = GradientBoostingRegressor(random_state=0).fit(
        X, y + 2 * noise, X_val=X_val, y_val=y_val
    )
    history = model.evals_result_["validation"]["rmse"]
    assert model.best_iteration_ == np.argmin(history) < len(history) - 1


def test_auto_learns_signal_and_leaves_noise_alone():
    X, y = table(1000)
    signal = GradientBoostingRegressor(random_state=0).fit(X, y)
    noise = GradientBoostingRegressor(random_state=0).fit(
        X, np.random.default_rng(1).permutation(y)
    )
    assert signal.score(*table(1000, seed=1)) > 0.75
    assert noise.predict(table(1000, seed=1)[0]).std() < 0.15 * y.std()


@pytest.mark.parametrize("n_rows", [2, 3, 6, 20])
def test_auto_fits_the_tiniest_tables(n_rows):
    X = np.arange(n_rows * 1.0)[:, None]
    y = X[:, 0] >= n_rows // 2
    assert GradientBoostingClassifier(random_state=0).fit(X, y).score(X, y) == 1


def test_auto_beats_plain_settings_on_small_real_tables():
    for kind, load, scoring in [
        (GradientBoostingRegressor, load_diabetes, "neg_root_mean_squared_error"),
        (GradientBoostingClassifier, load_wine, "neg_log_loss"),
    ]:
        auto, plain = (
            cross_val_score(model, *load(return_X_y=True), cv=3, scoring=scoring).mean()
            for model in (kind(random_state=0), kind(n_estimators=100))
        )
        assert auto > 0.95 * plain
