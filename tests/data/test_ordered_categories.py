"""Categories whose type orders them are split at thresholds, and take monotonic constraints."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpuensemble as ge
from tests.support import pl

SIZES = ["xs", "s", "m", "l", "xl"]


def ordered(values, categories=SIZES):
    return pd.DataFrame({"size": pd.Categorical(values, categories, ordered=True)})


LIBRARIES = {
    "pandas": ordered,
    "pyarrow": lambda values: pa.table(ordered(values)),
    "pandas on pyarrow": lambda v: pa.table(ordered(v)).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda values: pl.DataFrame({"size": values}, {"size": pl.Enum(SIZES)}),
}


@pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)
def test_a_category_without_rows_goes_with_its_neighbours(make):
    X, y = make(["xl", "xs", "m", None, "s"]), [1.0, 1.0, 1.0, 7.0, 3.0]
    tree = ge.DecisionTreeRegressor().fit(X, y)
    assert tree.categories_ == {0: SIZES}
    assert tree.predict(X).tolist() == y
    assert tree.predict(pd.DataFrame({"size": ["l", "unseen"]})).tolist() == [1.0, 7.0]


def test_monotonic_constraints_follow_the_order_also_after_storing(tmp_path):
    rank = np.random.default_rng(0).integers(5, size=400)
    X, y = ordered(np.take(SIZES, rank)), np.take([0.0, 2.0, 1.0, 3.0, 4.0], rank)
    model = ge.GradientBoostingRegressor(n_estimators=30, monotonic_cst={"size": 1}).fit(X, y)
    ge.save(model, tmp_path / "model")
    for copy in (model, ge.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        steps = np.diff(
            copy.set_params(warm_start=True, n_estimators=40).fit(X, y).predict(ordered(SIZES))
        )
        assert steps.min() >= 0.0
        assert steps.sum() > 3.0
    with pytest.raises(ValueError, match=r"'size'.*no order"):
        model.set_params(warm_start=False, categorical_features=["size"]).fit(X, y)


@pytest.mark.parametrize(
    ("later", "expected"), [(SIZES, SIZES), (SIZES[::-1], ["l", "s", "xl", "xs"])]
)
def test_batches_keep_an_order_on_which_they_agree(later, expected):
    batches = [(ordered(["l", "s"], ["s", "l"]), [3, 1]), (ordered(["xl", "xs"], later), [4, 0])]
    forest = ge.RandomForestRegressor(2).fit_batches(lambda: batches)
    assert forest.categories_ == {0: expected}


@pytest.mark.parametrize("kind", [ge.GradientBoostingRegressor, ge.RandomForestRegressor])
def test_an_order_is_dropped_where_neighbours_are_unlike(kind):
    rng = np.random.default_rng(0)
    rank = rng.integers(600, size=4000)
    X, model = ordered(rank, range(600)), kind(n_estimators=30, random_state=0)
    y = rng.normal(size=600)[rank]
    assert model.fit(X[:3000], y[:3000]).score(X[3000:], y[3000:]) > 0.85
    is_seen, y = rank % 2 == 0, np.sin(rank / 50)
    assert model.fit(X[is_seen], y[is_seen]).score(X[~is_seen], y[~is_seen]) > 0.95


def test_a_constraint_keeps_the_order():
    rank = np.arange(400) % 50
    model = ge.GradientBoostingRegressor(n_estimators=10, monotonic_cst=[-1])
    model.fit(ordered(rank, range(50)), rank % 2 - rank / 50)
    assert np.diff(model.predict(ordered(range(50), range(50)))).max() <= 0.0
