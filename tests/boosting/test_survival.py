"""`GradientBoostingSurvival` as users meet it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuensemble as ge
from gpuensemble import GradientBoostingSurvival, export, inspection
from tests.support import assert_same_trees
from tests.survival_cases import LOSSES, censored, intervals, survival

both = pytest.mark.parametrize("loss", ["cox", "normal"])
X, Y = censored()
EVENT, TIME = Y[:, 0] == 1, Y[:, 1]


def assert_same(one, other, X=X):
    assert_same_trees(one, other)
    assert_array_equal(one.predict(X), other.predict(X))
    assert_allclose(
        one.predict_survival_function(X), other.predict_survival_function(X), atol=1e-12
    )


@both
def test_every_backend_gives_the_same_bits(place, loss):
    weights, rows, y = np.linspace(0.5, 2, 50), X[:50], Y[:50]
    model, on_cpu = survival(loss, n_estimators=2, max_depth=2, eval_metric="concordance"), []
    for put, get in (np.asarray, np.asarray), (place.put, place.get):
        model.fit(put(rows), put(y), put(weights), X_val=put(X[50:70]), y_val=Y[50:70])
        curves = get(model.predict_survival_function(put(rows), [5, 30]))
        on_cpu.append((curves.tolist(), model.train_score_.tolist(), model.evals_result_))
    assert on_cpu[0] == on_cpu[1]


@both
def test_the_defaults_recover_the_true_curves(loss):
    (X, y), (X_new, y_new), times = censored(2000), censored(1000, seed=1), np.array([5, 20, 50])
    model = GradientBoostingSurvival(**LOSSES[loss], random_state=0).fit(X, y)
    truth = stats.norm.sf((np.log(times) - 3 - X_new[:, :1]) / 0.5)
    assert abs(model.predict_survival_function(X_new, times) - truth).mean() < 0.04
    assert model.score(X_new, y_new) > ge.concordance_index(y_new, -X_new[:, 0]) - 0.01
    assert (np.corrcoef(np.log(model.predict(X_new)), X_new[:, 0])[0, 1] > 0) == (loss != "cox")
    again = GradientBoostingSurvival(n_estimators=model.n_estimators_, **model.auto_parameters_)
    assert_same(model, again.set_params(**LOSSES[loss], random_state=0).fit(X, y))


def test_the_scale_is_estimated_from_intervals_and_survives_overfitting():
    X, y = censored(1000)
    model = survival("normal", n_estimators=60, max_depth=8, learning_rate=0.5)
    assert model.fit(X, intervals(y)).aft_scale_ == pytest.approx(0.5, rel=0.1)
    weights = np.random.default_rng(0).lognormal(size=1000)
    assert model.fit(X, y, weights).aft_scale_ == pytest.approx(0.5, rel=0.15)


def test_without_splits_the_curve_is_nelson_aalens_and_stays_compact():
    time = np.random.default_rng(0).exponential(size=30_000)
    model = survival(n_estimators=1).fit(np.zeros((30_000, 1)), np.c_[np.ones(30_000), time])
    expected = np.exp(-np.cumsum(1 / np.arange(30_000, 0, -1)))
    assert_allclose(model.predict_survival_function([[0]], np.sort(time))[0], expected, atol=1e-3)
    assert len(model.event_times_) < 4000
    assert model.predict_survival_function([[0]], 0).tolist() == [[1.0]]


@both
def test_every_form_of_the_data_gives_one_model(loss):
    model, days = survival(loss).fit(X, Y), pd.to_timedelta(TIME, "D")
    forms = [np.rec.fromarrays([EVENT, TIME], names="dead,days"), Y[:, ::-1], Y.tolist()]
    forms += [pd.DataFrame({"t": days, "e": EVENT.astype(int)})]
    forms += [np.c_[TIME, np.where(EVENT, TIME, np.inf)]] * (loss != "cox")
    for y in forms:
        assert_same(model, survival(loss).fit(X, y))
    curve = model.predict_survival_function(X, pd.Timedelta(weeks=1))
    assert_array_equal(curve, model.predict_survival_function(X, 7))
    assert_same(model, survival(loss).fit(sparse.csr_array(X), Y))
    parts = slice(70), slice(70, None)
    assert_same(model, survival(loss).fit_batches(lambda: [(X[s], forms[0][s]) for s in parts]))


@pytest.mark.parametrize("loss", LOSSES)
def test_weights_are_repeats_and_the_unit_is_free(loss):
    counts = np.arange(150) % 4
    model = survival(loss).fit(X, Y, counts)
    rows, y = X.repeat(counts, axis=0), Y.repeat(counts, axis=0)
    assert_same(model, survival(loss).fit(rows, y))
    assert model.score(X, Y, counts) == model.score(rows, y)
    seconds = survival(loss).fit(X, Y * [1, 86400], counts)
    assert_allclose(seconds.predict_survival_function(X), model.predict_survival_function(X))
    assert_allclose(seconds.train_score_, model.train_score_)


@both
def test_warm_starts_offsets_and_constraints(loss):
    model = survival(loss, n_estimators=2, warm_start=True).fit(X, Y)
    assert_same(model.set_params(n_estimators=4).fit(X, Y), survival(loss).fit(X, Y))
    shifted = survival(loss).fit(X, Y, offset=np.full(150, 5.0))
    curves = shifted.predict_survival_function(X, offset=np.full(150, 5.0))
    assert_allclose(curves, model.predict_survival_function(X), atol=1e-6)
    line = np.c_[np.zeros(50), np.linspace(-3, 3, 50), np.zeros(50)]
    model = survival(loss, n_estimators=20, monotonic_cst=[0, 1, 0]).fit(X, Y)
    assert (np.diff(model.predict(line)) >= 0).all()


@both
def test_categories_are_coded_by_the_censored_times(loss):
    X, y = censored(3000)
    names = np.random.default_rng(0).permutation(300)[X[:, 0].argsort().argsort() // 10]
    frame = pd.DataFrame({"ward": pd.Categorical(names), "noise": X[:, 1]})
    model = survival(loss, n_estimators=60, early_stopping_rounds=5).fit(frame[:2000], y[:2000])
    assert model.score(frame[2000:], y[2000:]) > 0.8


@both
def test_hold_outs_keep_events_on_both_sides(loss):
    y = np.c_[np.isin(np.arange(150), [3, 40]), TIME]
    model = GradientBoostingSurvival(**LOSSES[loss], random_state=0).fit(X, y)
    assert np.ptp(model.evals_result_["search"]["loss"]) > 0
    with pytest.raises(ValueError, match=r"2 event.*both sides"):
        model.set_params(validation_split="last").fit(X, y)


@both
def test_saving_inspection_and_export(loss, tmp_path):
    model = survival(loss).fit(X := censored()[0].astype(np.float32), Y)
    ge.save(model, tmp_path / "model.gem")
    for copy in ge.load(tmp_path / "model.gem"), pickle.loads(pickle.dumps(model)):
        assert_same(model, copy)
    shap = inspection.shap_values(model, X)
    assert_allclose(np.exp(shap.values.sum(axis=1) + shap.base_values), model.predict(X))
    falls = inspection.permutation_importance(model, X, Y, n_repeats=1, random_state=0)
    assert falls.ranking()[0][0] == "x0"
    pytest.importorskip("xgboost")
    assert_allclose(export.to_xgboost(model, X).inplace_predict(X), model.predict(X), rtol=1e-5)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), survival())
    search = GridSearchCV(pipeline, {"gradientboostingsurvival__loss": ["cox", "aft"]}, cv=2)
    search.fit(X, np.rec.fromarrays([EVENT, TIME]))
    assert (search.cv_results_["mean_test_score"] > 0.75).all()


def with_first(event, time):
    return np.r_[[[event, time]], Y[1:]]


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        ("cox", with_first(1, -2), "negative time"),
        ("cox", with_first(1, np.nan), "missing"),
        ("cox", with_first(0, np.inf), "infinite time"),
        ("cox", with_first(2, 5), "events that are 0 or 1"),
        ("cox", Y * [0, 1], "no event at all"),
        ("cox", pd.DataFrame({"e": pd.array([None, *EVENT[1:]], "boolean"), "t": TIME}), "missing"),
        ("cox", pd.DataFrame({"e": np.where(EVENT, "dead", "alive"), "t": TIME}), "has text"),
        ("cox", TIME, "two columns"),
        ("cox", Y[:9], "9 entries"),
        ("cox", intervals(Y), "loss='aft'"),
        ("cox", np.c_[EVENT, ~EVENT], "y_format"),
        ("normal", with_first(0, 0), "time of 0"),
        ("normal", np.c_[EVENT + 1, TIME + 2], "recode"),
        ("normal", np.c_[EVENT, EVENT + 1], "y_format"),
        ("normal", np.c_[TIME + 1, TIME], "above its upper"),
    ],
)
def test_bad_targets_name_their_fault(loss, y, message):
    with pytest.raises(ValueError, match=message):
        survival(loss).fit(X, y)


def test_other_refusals():
    with pytest.raises(ValueError, match="aft_scale is for loss='aft'"):
        survival(aft_scale=1.0).fit(X, Y)
    with pytest.raises(ValueError, match="slice"):
        survival().fit(X, Y).slice_rounds(0, 2).predict_survival_function(X)
    with pytest.raises(TypeError, match="no Dask"):
        survival().fit(pytest.importorskip("dask.array").from_array(X), Y)
