"""Groups, and copies of a row, stay on one side of every internal split."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    PredefinedSplit,
    TimeSeriesSplit,
    cross_validate,
)
from sklearn.neighbors import KNeighborsRegressor

import gpuensemble as ge
from gpuensemble.data.copies import find_copies
from gpuensemble.data.sparse import as_sparse
from tests.support import assert_same_trees, booster, table

N_ROWS = 600


def noisy_labels(X, rng):
    return (X[:, 0] - X[:, 0].mean() + rng.logistic(size=len(X)) > 0) * 1.0


def held_out(X, y, put=np.asarray, groups=None, **settings):
    """The targets that a booster's metric sees."""
    seen = []
    spy = ge.CustomMetric(lambda y, _: seen.append(y) or 0.0, greater_is_better=False)
    model = booster(**{"n_estimators": 1, "early_stopping_rounds": 1, **settings}, eval_metric=spy)
    model.fit(put(X), y, groups=groups)
    return seen[0]


@pytest.mark.parametrize("how", ["twice", "resampled", "oversampled"])
def test_copies_are_found_in_any_form(how, place):
    rng = np.random.default_rng(0)
    X = table(N_ROWS, 12, missing=0.1)[0]
    y, every = (rng.random(N_ROWS) < 0.1) * 1.0, np.arange(N_ROWS)
    rows = {
        "twice": np.tile(every, 2),
        "resampled": rng.choice(every, N_ROWS),
        "oversampled": np.append(every, rng.choice(every[y == 1], N_ROWS)),
    }[how]
    X, y = X[rows], y[rows, None]
    X[::2] = np.where(X[::2] == 0.0, -0.0, np.where(np.isnan(X[::2]), -np.nan, X[::2]))
    for form in place.put(X), as_sparse(sparse.csr_array(X), "X", fitting=True):
        ids, n_distinct = find_copies(form, y, has_classes=True)
        assert (
            n_distinct == len(set(rows)) == len(set(ids)) == len(set(zip(rows, ids, strict=True)))
        )


@pytest.mark.parametrize("target", ["noisy", "exact", "continuous"])
@pytest.mark.parametrize("columns", ["bits", "dummies", "levels"])
def test_the_equal_rows_of_a_coarse_table_are_no_copies(columns, target):
    rng = np.random.default_rng(0)
    X = {
        "bits": rng.integers(2, size=(N_ROWS, 7)),
        "dummies": np.hstack([np.eye(k)[rng.integers(k, size=N_ROWS)] for k in (5, 9)]),
        "levels": rng.integers(100, size=(N_ROWS, 1)),
    }[columns] * 1.0
    y = {
        "noisy": noisy_labels(X, rng),
        "exact": X[:, :3].sum(axis=1) % 2,
        "continuous": X[:, 0] + rng.normal(size=N_ROWS),
    }[target][:, None]
    assert find_copies(X, y, target != "continuous") is None
    assert find_copies(np.tile(X, (3, 1)), np.tile(y, (3, 1)), target != "continuous")[1] == N_ROWS


def test_a_table_of_products_and_their_prices_has_no_copies():
    rng = np.random.default_rng(0)
    product, (price, appeal) = rng.integers(400, size=8000), rng.normal(size=(2, 400))
    sold = appeal[product] + rng.normal(0, 0.3, 8000) > 0
    assert (
        find_copies(np.column_stack([product, price[product]]), sold[:, None] * 1.0, True) is None
    )


def test_copies_do_not_fool_the_search():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 4))
    y, model = noisy_labels(X, rng), ge.GradientBoostingClassifier(random_state=0)
    once, thrice = (
        log_loss(y[500:], model.fit(X[rows], y[rows]).predict_proba(X[500:]))
        for rows in (np.arange(500), np.arange(1500) % 500)
    )
    assert thrice < 1.02 * once
    batches = [(X[:500], y[:500])] * 3
    assert_same_trees(
        model, ge.GradientBoostingClassifier(random_state=0).fit_batches(lambda: batches)
    )


@pytest.mark.parametrize("how", ["stratified", "last", KFold(3), GroupKFold(3)], ids=str)
@pytest.mark.parametrize("n_groups", [3, 40])
def test_no_group_is_on_both_sides(place, n_groups, how):
    X, groups = table(120)[0], np.arange(120) % n_groups
    names = np.array([f"g{group}" for group in groups], dtype=object)
    seen = place.get(held_out(X, groups * 1.0, place.put, names, validation_split=how))
    assert set(np.unique(seen, return_counts=True)[1]) == {120 // n_groups}
    assert 0.15 < len(seen) / 120 < 0.4


def test_groups_that_share_copies_of_a_row_stay_together():
    X, y = table(100)
    seen = held_out(np.tile(X, (2, 1)), np.tile(y, 2), groups=np.arange(200) // 2)
    assert set(np.unique(seen, return_counts=True)[1]) == {2}


def test_a_splitter_chooses_the_rows():
    X, y = table(120)
    assert_array_equal(held_out(X, y, validation_split=TimeSeriesSplit(3)), y[90:])
    searched = held_out(X, y, validation_split=TimeSeriesSplit(3), n_estimators="auto")
    assert_array_equal(np.sort(searched), np.sort(y[30:]))
    chosen = PredefinedSplit(np.where(np.arange(120) % 4, -1, 0))
    assert_array_equal(held_out(X, y, validation_split=chosen), y[::4])


def test_groups_are_routed_without_being_requested():
    X, groups = table(120)[0], np.arange(120) % 12
    model = booster(early_stopping_rounds=1)
    with config_context(enable_metadata_routing=True):
        routed = {"params": {"groups": groups}, "return_estimator": True, "return_indices": True}
        found = cross_validate(model, X, groups, cv=GroupKFold(2), **routed)
    rows = found["indices"]["train"][0]
    model.fit(X[rows], groups[rows], groups=groups[rows])
    assert model.evals_result_ == found["estimator"][0].evals_result_


@pytest.mark.parametrize(
    ("settings", "groups", "message"),
    [
        ({}, np.zeros(20), "single group"),
        ({}, [None, "a"] * 10, "missing values"),
        ({}, [1, 2], "2 entries"),
        ({"validation_split": KFold(), "validation_fraction": 0.5}, None, "no effect"),
    ],
)
def test_what_cannot_be_held_out_is_refused(settings, groups, message):
    with pytest.raises(ValueError, match=message):
        ge.GradientBoostingRegressor(**settings).fit(*table(20), groups=groups)


@pytest.mark.parametrize("cv", [None, KFold(3, shuffle=True, random_state=0)], ids=str)
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_a_stack_does_not_reward_memorising_copies(cv, form):
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(200, 3)), (2, 1)), np.tile(rng.normal(size=200), 2)
    members = [("memory", KNeighborsRegressor(1)), ("mean", DummyRegressor())]
    stack = ge.StackingRegressor(members, LinearRegression(), cv=cv).fit(form(X), y)
    assert abs(stack.final_estimator_.coef_[0]) < 0.2
