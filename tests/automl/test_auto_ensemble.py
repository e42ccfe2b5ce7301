"""AutoEnsembleClassifier and AutoEnsembleRegressor, as users call them."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import metrics
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.exceptions import UndefinedMetricWarning
from sklearn.model_selection import GroupKFold, TimeSeriesSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuensemble as ge
from gpuensemble.automl import portfolio, task
from gpuensemble.automl.member import MemberRegressor
from tests.support import answers, pl, table


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    for entry in portfolio.PORTFOLIO.values():
        if entry.kind == "mlp":
            monkeypatch.setitem(entry.settings, "most_steps", 60)


def auto(n_classes=0, **parameters):
    kind = ge.AutoEnsembleClassifier if n_classes else ge.AutoEnsembleRegressor
    return kind(**{"n_members": 5, "cv": 2, "random_state": 0} | parameters)


def raw_frame(n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(size=n_rows)),
            "city": rng.choice(["Oslo", "Lima", "Pune", None], n_rows),
            "shop": rng.choice([f"s{i}" for i in range(30)], n_rows),
            "day": pd.to_datetime(rng.integers(19_000, 20_000, n_rows), unit="D"),
            "grade": pd.Categorical(rng.choice(list("abc"), n_rows), list("cba"), ordered=True),
            "price": [f"{x:.2f}" for x in rng.random(n_rows)],
            "noise": rng.normal(size=n_rows),
        }
    )
    signal = X["size"].fillna(1) + 2 * (X.city == "Lima") + 3 * (X.day.dt.day_of_week > 4)
    return X, (signal + 0.2 * rng.normal(size=n_rows)).to_numpy()


def test_it_learns_a_raw_frame_and_explains_it_in_the_users_columns():
    (X, y), (X_new, y_new) = raw_frame(), raw_frame(seed=1)
    model = auto(cv=None).fit(X, y)
    assert model.score(X_new, y_new) > 0.96
    assert ge.GradientBoostingRegressor(random_state=0).fit(X, y).score(X_new, y_new) < 0.6
    importances = pd.Series(model.feature_importances_, model.feature_names_in_)
    assert_allclose(importances.sum(), 1.0)
    assert set(importances.nlargest(3).index) == {"day", "size", "city"}
    expected = model.predict(X_new)
    assert_allclose(model.predict(X_new[X.columns[::-1]].assign(more=1)), expected)
    assert_allclose(model.predict(pl.from_pandas(X_new)), expected)
    assert_allclose(model.predict(X_new.iloc[0].to_dict()), expected[:1])
    assert model.predict(X_new[:0]).shape == (0,)
    unseen = X_new.assign(city="Bern")
    assert_array_equal(model.predict(unseen), model.predict(X_new.assign(city=None)))
    with pytest.raises(ValueError, match="Bern"):
        model.set_params(handle_unknown="error").predict(unseen)


def test_it_beats_the_default_booster_on_a_smooth_target():
    X, y = make_friedman1(2_500, noise=0.3, random_state=0)
    errors = [
        metrics.root_mean_squared_error(y[500:], model.fit(X[:500], y[:500]).predict(X[500:]))
        for model in (auto(cv=None, n_members=3), ge.GradientBoostingRegressor(random_state=0))
    ]
    assert errors[0] < 0.85 * errors[1]


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_every_member_is_saved_and_pickled(n_classes, monkeypatch):
    monkeypatch.setattr(task.Selector, "weights", lambda _, x, *a, **k: np.ones(len(x)) / len(x))
    X, y = raw_frame(150)
    y = np.array(["x", "y", "z"])[y.argsort().argsort() * n_classes // 150] if n_classes else y
    model = auto(n_classes, n_members=len(portfolio.PORTFOLIO)).fit(X, y)
    assert list(model.stack_.named_estimators_) == list(portfolio.PORTFOLIO)
    assert model.score(X, y) > 0.8
    ge.save(model, file := io.BytesIO())
    for copy in ge.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model)):
        assert_array_equal(answers(copy, X), answers(model, X))
        assert_array_equal(copy.predict(X), model.predict(X), strict=True)
        assert_array_equal(copy.feature_importances_, model.feature_importances_)
        assert (copy.leaderboard_, copy.best_score_) == (model.leaderboard_, model.best_score_)


def test_a_number_of_members_gives_the_same_model_on_any_threads_and_form():
    X, y = table(700, n_classes=3)
    expected = auto(3, n_jobs=1).fit(X, y).predict_proba(X)
    assert_array_equal(auto(3, n_jobs=2).fit(X, y).predict_proba(X), expected)
    assert_allclose(
        auto(3).fit(sparse.csc_array(X), y).predict_proba(sparse.csr_array(X)), expected
    )
    assert not np.allclose(auto(3, random_state=1).fit(X, y).predict_proba(X), expected)


def test_answers_come_on_the_device_of_x(place):
    X, y = table(40, 2, n_classes=2)
    model = auto(2, n_members=1, cv=[(np.arange(30), np.arange(30, 40))])
    expected = clone(model).fit(X, y)
    model.fit(place.put(X), place.put(y))
    for method in "predict", "predict_proba", "predict_log_proba":
        answer = place.get(getattr(model, method)(place.put(X)))
        assert_array_equal(answer, getattr(expected, method)(X))
    assert model.score(place.put(X), place.put(y)) == expected.score(X, y)


def test_a_large_sparse_matrix_goes_to_the_boosters_as_it_is(monkeypatch):
    monkeypatch.setattr(task, "MOST_DENSE_CELLS", 0)
    X, y = table(n_classes=2)
    model = auto(2, n_members=3).fit(sparse.csr_array(X), y)
    assert set(model.leaderboard_["member"]) == {"booster", "booster_shallow", "booster_leafwise"}
    assert_array_equal(model.predict_proba(sparse.csr_array(X)), model.predict_proba(X))
    assert model.score(X, y) > 0.8


def test_the_leaderboard_has_the_out_of_fold_metrics():
    X, y = table(n_classes=2)
    labels, f1 = np.array(["no", "yes"])[y], metrics.make_scorer(metrics.f1_score, pos_label="yes")
    model = auto(2, eval_metric={"f1": f1, "loss": "log_loss", "auc": "roc_auc"}).fit(X, labels)
    board = pd.DataFrame(model.leaderboard_).set_index("member")
    assert list(board.columns) == ["f1", "loss", "auc", "weight", "fit_time", "status"]
    assert board.auc.is_monotonic_decreasing
    held_out = pd.DataFrame(model.stack_.oof_table("predictions")).dropna()
    y = y[held_out.index]
    for name, proba in held_out.items():
        expected = metrics.f1_score(y, proba > 0.5), metrics.log_loss(y, proba)
        assert_allclose(board.loc[name, ["f1", "loss"]].astype(float), expected, rtol=1e-6)
    mean = held_out @ board.weight[held_out.columns]
    assert_allclose([board.weight.sum(), model.best_score_], [1, metrics.roc_auc_score(y, mean)])


def test_a_metric_that_is_undefined_on_the_held_out_rows_does_not_cost_the_fit():
    X, y = table(200, n_classes=2)
    model = auto(2, n_members=2, eval_metric="auc")
    model.set_params(cv=[(np.append(np.flatnonzero(y), y.argmin()), np.flatnonzero(y == 0)[1:])])
    with pytest.warns(UndefinedMetricWarning, match="'auc' is NaN.*at least two classes"):
        model.fit(X, y)
    assert np.isnan(model.best_score_)
    assert sum(model.leaderboard_["weight"]) == pytest.approx(1)


def test_the_first_fold_holds_out_a_rare_class(monkeypatch):
    once = iter([True])
    monkeypatch.setattr(task.Task, "_is_usable", lambda *_: next(once, False))
    X, y = table(200)[0], np.isin(np.arange(200), [7, 150])
    assert 0 <= auto(2, n_members=1, cv=10, eval_metric="auc").fit(X, y).best_score_ <= 1


def test_the_absolute_error_gets_medians():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1_500, 2))
    y = X[:, 0] + 30.0 * (rng.random(1_500) < 0.2)
    model = auto(n_members=2, eval_metric="mae").fit(X, y)
    assert np.median(np.abs(model.predict(X) - X[:, 0])) < 0.5


def test_rows_of_weight_0_are_dropped_and_the_others_weighed():
    X, y = table()
    weights = np.arange(200) % 3
    model, kept = auto().fit(X, np.where(weights, y, 1e9), weights), weights > 0
    assert_allclose(model.predict(X), auto().fit(X[kept], y[kept], weights[kept]).predict(X))
    assert np.isnan(model.stack_.oof_predictions_[~kept]).all()
    coin = np.arange(200) % 2
    for kind in "mlp", "linear":
        fitted = MemberRegressor(kind).fit(np.ones((200, 1)), coin * 1.0, 1.0 + 8 * coin)
        assert_allclose(fitted.predict(np.ones((1, 1))), 0.9, atol=0.03)


@pytest.mark.parametrize("cv", [None, 3, GroupKFold(3)], ids=str)
@pytest.mark.parametrize("are_copies", [False, True])
def test_groups_and_copies_stay_on_one_side(cv, are_copies):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    X, y = rng.normal(size=(60, 3))[groups], rng.normal(size=60)[groups]
    if not are_copies:
        X, y = X + rng.normal(size=X.shape) / 1e3, y + rng.normal(size=300) / 1e3
    is_told = not are_copies or isinstance(cv, GroupKFold)
    model = auto(cv=cv, n_members=2).fit(X, y, groups=groups if is_told else None)
    assert model.best_score_ > 0.8 * y.std()
    assert are_copies or auto(n_members=2).fit(X, y).best_score_ < 0.6 * y.std()


def test_folds_in_time_order_may_lack_a_class():
    X, y = table(n_classes=2)
    y[-30:] = np.where(X[-30:, 0] > 0, 2, y[-30:])
    model = auto(3, cv=TimeSeriesSplit(3)).fit(X, y)
    assert np.isnan(model.stack_.oof_predictions_[:50]).all()
    assert model.predict_proba(X)[y == 2, 2].mean() > 0.2
    y[:50] = 0
    assert np.isnan(model.fit(X, y).stack_.oof_predictions_[:100]).all()


@pytest.mark.parametrize("n_classes", [0, 2])
@pytest.mark.parametrize(
    "case", ["one row", "three rows", "one target", "no signal", "wild", "float32"]
)
def test_odd_tables(case, n_classes, monkeypatch):
    monkeypatch.setattr(task.Selector, "weights", lambda _, x, *a, **k: np.ones(len(x)) / len(x))
    X, y = table(60, n_classes=n_classes)
    wild = X * [1e300, 1e-300, 1, 1, np.nan]
    wild[:2, 2] = np.inf, -np.inf
    X, y = {
        "one row": (X[:1], y[:1]),
        "three rows": (X[:3], np.array([0, 1, 1], y.dtype)),
        "one target": (X, np.ones_like(y)),
        "no signal": (np.ones_like(X), y),
        "float32": (X.astype(np.float32), y),
        "wild": (wild, y if n_classes else y * 1e200),
    }[case]
    model = auto(n_classes, cv=None if "row" in case else 2)
    if n_classes and np.ptp(y) == 0:
        with pytest.raises(ValueError, match=r"only one class, \d; it needs at least two.$"):
            model.fit(X, y)
        return
    model.fit(X, y)
    assert np.isfinite(answers(model, X)).all()
    assert np.isfinite(model.feature_importances_).all()
    if case in ("one row", "one target"):
        assert_allclose(model.predict(X), y)


def test_the_bar_and_the_callbacks_follow_the_members(capsys):
    X, y = table()
    reports = []
    model = auto(verbose=1, callbacks=[reports.append]).fit(X, y)
    assert [(report.done, report.total) for report in reports] == [(i, 5) for i in range(1, 6)]
    assert reports[-1].metrics == {"rmse": model.best_score_}
    assert "5/5" in capsys.readouterr().err
    stopped = auto(callbacks=[lambda report: True], n_jobs=1).fit(X, y)
    assert stopped.leaderboard_["status"] == ["fitted", *["not tried"] * 4]


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"time_limit": 0}, {}, "time_limit must be"),
        ({"n_members": 99}, {}, "n_members must be None or an integer from 1 to 14"),
        ({"cv": "prefit"}, {}, "cv must be"),
        ({"eval_metric": "auc"}, {}, "eval_metric must be"),
        ({"device": "gpu"}, {}, "device must be"),
        ({}, {"groups": np.zeros(200)}, "single group"),
        ({}, {"sample_weight": -np.ones(200)}, "sample_weight"),
    ],
)
def test_refusals(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        auto(**parameters).fit(*table(), **arguments)


@parametrize_with_checks(
    [auto(n_members=1), auto(2, n_members=1)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{form}_data": "rows are sampled and held out"
        for form in ("dense", "sparse")
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)
