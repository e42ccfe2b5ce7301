"""The transformer that adds derived columns."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuensemble as ge
from tests.support import pl


def frame(n_rows=1_500, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            **{name: rng.uniform(1, 3, n_rows) for name in "abc"},
            "shop": rng.choice(list("pqrstu"), n_rows),
            "item": rng.choice(list("vwxyz"), n_rows),
            "user": pd.Categorical(rng.zipf(1.3, n_rows) % 150),
        }
    )


def fitted(X, y, **parameters):
    return ge.DerivedFeatures(random_state=0, **parameters).fit(X, y)


TARGETS = {
    "a - b": lambda X: np.sin(4 * (X.a - X.b)),
    "a + c": lambda X: np.sin(4 * (X.a + X.c)),
    "b * c": lambda X: np.sin(2 * X.b * X.c),
    "a / b": lambda X: np.where(X.a / X.b > 1.4, "high", np.where(X.a / X.b < 0.7, "low", "mid")),
    "shop & item": lambda X: (X.shop.map(ord) + X.item.map(ord)) % 2,
}


@pytest.mark.parametrize("name", TARGETS)
def test_it_finds_the_column_behind_the_target(name):
    X = frame()
    assert fitted(X, TARGETS[name](X)).derived_names_[0] == name


def test_unlike_scales_get_a_factor_that_the_name_shows():
    X = frame()[["a", "b"]]
    y, X = X.a > X.b, X.assign(b=1_000 * X.b + 9_000)
    derived = fitted(X, y, max_features=1)
    assert derived.derived_names_ == ["a - 0.001 * b"]
    assert_array_equal(derived.transform(X).iloc[:, -1], X.a - 0.001 * X.b)


def test_noise_adds_little_unless_asked():
    X, y = frame(), np.random.default_rng(1).normal(size=1_500)
    assert len(fitted(X, y).derived_names_) <= 1
    assert len(fitted(X, y, min_score=None).derived_names_) == 10


def test_counts_and_pairs_of_unseen_values():
    X = frame()
    derived = fitted(X, TARGETS["shop & item"](X), min_score=None, max_features=40)
    new = derived.transform(X[:3].assign(shop=["p", "new", None], user=[1, 999, 1]))
    assert new["shop & item"].isna().tolist() == [False, True, True]
    assert new["count(user)"].tolist() == [(X.user == 1).sum(), 1, (X.user == 1).sum()]


@pytest.mark.parametrize("form", ["datetime", "text", "zone"])
def test_calendar_parts_are_those_of_pandas(form):
    days = np.random.default_rng(0).integers(-20_000 * 24, 20_000 * 24, 300)
    dates = pd.Series(pd.to_datetime(days, unit="h")).mask(days % 50 == 0)
    given = {"datetime": dates, "text": dates.astype(str), "zone": dates.dt.tz_localize("UTC")}
    X = pd.DataFrame({"when": given[form]})
    new = fitted(X, np.arange(300.0)).transform(X)
    for part in "month", "day", "day_of_year", "weekday", "hour":
        assert_array_equal(
            new[f"{part}(when)"], getattr(dates.dt, {"weekday": "day_of_week"}.get(part, part))
        )


def test_a_frame_keeps_its_type_index_and_columns():
    X = frame().set_axis(np.arange(1_500)[::-1] * 2)
    y = TARGETS["shop & item"](X)
    derived = fitted(X, y, min_score=None)
    new = derived.transform(X[X.columns[::-1]].assign(extra=0))
    pd.testing.assert_frame_equal(new[X.columns], X)
    assert list(new.columns) == list(derived.get_feature_names_out())
    in_order = derived.transform(X.reset_index(drop=True))
    pd.testing.assert_frame_equal(new.reset_index(drop=True), in_order)
    polar = derived.transform(pl.from_pandas(X.astype({"user": int})))
    assert isinstance(polar, pl.DataFrame)
    assert polar["shop & item"].to_list() == new["shop & item"].tolist()
    model = make_pipeline(derived, ge.GradientBoostingClassifier(n_estimators=5, max_depth=1))
    assert model.fit(X, y).score(X, y) == 1.0


def test_arrays_stay_on_their_device_and_suit_any_model(place):
    X = frame()[["a", "b", "c"]].to_numpy() - [0, 2, 0]
    X[0, 1] = 0.0
    y = X[:, 0] * X[:, 1]
    derived = fitted(place.put(X), place.put(y), min_score=None, max_features=20)
    new = place.get(derived.transform(place.put(X)))
    assert_array_equal(new[:, :3], X)
    assert LinearRegression().fit(new, y).score(new, y) > 0.999_999


def test_a_name_that_is_taken_gets_an_underscore():
    X = frame()[["a", "b"]].assign(**{"a - b": 1.0})
    assert fitted(X, TARGETS["a - b"](X)).derived_names_[0] == "a - b_"


def test_it_is_saved_and_pickled():
    X = frame().assign(day=pd.date_range("2020-01-01", periods=1_500))
    derived = fitted(X, TARGETS["shop & item"](X), min_score=None, max_features=40)
    ge.save(derived, file := io.BytesIO())
    for copy in ge.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(derived)):
        pd.testing.assert_frame_equal(copy.transform(X), derived.transform(X))


def test_sparse_input_is_refused():
    with pytest.raises(TypeError, match="no sparse X"):
        fitted(sparse.eye_array(9), np.arange(9.0))


@parametrize_with_checks(
    [ge.DerivedFeatures(random_state=0)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "rows are sampled, and copies are no proof"
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)
