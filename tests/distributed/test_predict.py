"""Dask collections without a cluster: lazy predictions, scores, and what is refused."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import Ridge

import gpuensemble as ge
from tests.clusters import da, dask, dd
from tests.support import FAMILIES, booster, small, table

X, Y = table(120, 4)
LABELS = np.array(["a", "b", "c"])[np.digitize(Y, [-0.5, 0.5])]
ROWS = da.from_array(X, ((50, 0, 1, 69), (3, 1)))
METHODS = "predict predict_proba predict_log_proba predict_quantiles decision_function apply"


def refuse_to_compute(*arguments, **keywords):
    raise AssertionError("computed too early")


def lazily(method, *arguments, **keywords):
    with dask.config.set(scheduler=refuse_to_compute):
        return method(*arguments, **keywords)


def assert_gives(lazy, expected):
    assert (lazy.dtype, lazy.shape[1:]) == (expected.dtype, expected.shape[1:])
    assert_array_equal(lazy.compute(), expected, strict=True)


@pytest.mark.parametrize(
    "model",
    [
        *map(small, FAMILIES),
        ge.BaggingClassifier(HistGradientBoostingClassifier(max_iter=2), 2, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_answer_is_lazy_and_as_in_memory(model):
    y = LABELS if "Classifier" in type(model).__name__ else Y
    model.fit(X, y)
    for name in [*METHODS.split(), "score_samples"]:
        if hasattr(model, name):
            lazy = lazily(getattr(model, name), ROWS)
            assert lazy.chunks[0] == ROWS.chunks[0]
            assert_gives(lazy, getattr(model, name)(X))
    if hasattr(model, "score"):
        weights = np.arange(len(y)) % 3
        assert model.score(ROWS, da.from_array(y, 33), weights) == model.score(X, y, weights)


def test_frames_with_typed_columns_and_partitions_of_unknown_size():
    frame = pd.DataFrame({"x": X[:, 0], "n": np.arange(120), "flag": Y > 0, "text": LABELS})
    frame["level"] = pd.Categorical(LABELS[::-1])
    frame["time"] = pd.date_range("2020-01-01", periods=120, tz="UTC")
    frame["object"] = pd.Series(X[:, 1], dtype=object)
    model, is_taken = booster(3).fit(frame, pd.Series(LABELS)), frame["n"] >= 45
    with dask.config.set({"dataframe.convert-string": False}):
        rows = dd.from_pandas(frame, npartitions=3)
    rows = rows[rows["n"] >= 45]
    for method in model.predict, model.predict_proba:
        assert_gives(lazily(method, rows), method(frame[is_taken]))
    assert model.score(rows, rows["text"]) == model.score(frame[is_taken], LABELS[is_taken])
    with pytest.raises(ValueError, match="flag"):
        lazily(model.predict, rows.drop(columns="flag"))


def test_a_list_of_outputs():
    model = small(ge.RandomForestClassifier).fit(X, np.c_[Y > 0, np.digitize(Y, [-1, 1])])
    for lazy, expected in zip(model.predict_proba(ROWS), model.predict_proba(X), strict=True):
        assert_gives(lazy, expected)


def test_offsets_are_cut_like_the_rows():
    model = booster(loss="quantile", quantile=[0.2, 0.8]).fit(X, Y)
    for offset in Y, da.from_array(Y, 7):
        assert_gives(lazily(model.predict, ROWS, offset=offset), model.predict(X, offset=Y))
    assert model.score(ROWS, Y, offset=X[:, 0]) == model.score(X, Y, offset=X[:, 0])
    some = ROWS[:, 0] > 0
    lazy = model.predict(ROWS[some], offset=ROWS[some][:, 1])
    assert_gives(lazy, model.predict(X, offset=X[:, 1])[X[:, 0] > 0])
    with pytest.raises(ValueError, match="offset must be a Dask collection with the 4 partition"):
        model.predict(ROWS[some], offset=Y)
    with pytest.raises(ValueError, match="offset has 119 entries"):
        model.predict(ROWS, offset=Y[1:])


def test_the_graph_holds_the_model_once_and_as_it_was():
    model = booster().fit(X, Y)
    expected, lazy = model.predict(X), model.predict(ROWS)
    model.fit(X, -Y)
    assert sum(str(key).startswith("model-") for key in lazy.dask) == 1
    assert_gives(lazy, expected)


@pytest.mark.parametrize(
    "model",
    [ge.DecisionTreeRegressor(), ge.AdaBoostRegressor(), ge.StackingRegressor([("r", Ridge())])],
    ids=lambda model: type(model).__name__,
)
def test_other_estimators_refuse_to_fit_by_name(model):
    for rows in ROWS, dd.from_dask_array(ROWS):
        with pytest.raises(TypeError, match=f"{type(model).__name__} takes no Dask collection"):
            lazily(model.fit, rows, Y)


def test_nothing_else_computes_a_collection():
    model, lazy = booster().fit(X, Y), dd.from_pandas(pd.Series(Y))
    for call in [
        lambda: next(model.staged_predict(ROWS)),
        lambda: ge.inspection.shap_values(model, ROWS),
        lambda: model.score(X, lazy),
        lambda: booster().fit(X, Y, lazy),
        lambda: booster().fit(X, Y, X_val=ROWS, y_val=Y),
        lambda: booster().fit_batches(lambda: [(ROWS, Y)]),
        lambda: ge.StackingRegressor([("r", Ridge())]).fit(X, Y).predict(ROWS),
    ]:
        with pytest.raises(TypeError, match="Dask collection"):
            lazily(call)


def test_a_fit_says_that_it_needs_a_client():
    with pytest.raises(RuntimeError, match=r"Start one: Client\(\)"):
        booster().fit(ROWS, Y)


def test_dask_is_not_imported_without_a_collection():
    program = (
        "import sys, gpuensemble as ge;"
        "ge.GradientBoostingRegressor(n_estimators=1).fit([[0.0], [1.0]], [0, 1]).predict([[0.0]]);"
        "assert not {'dask', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", FAMILIES)
def test_dask_tells_apart_models_that_differ_only_in_their_fit(kind):
    one, other = small(kind).fit(X, Y > 0), small(kind).fit(-X, Y > 0)
    assert dask.base.tokenize(one) != dask.base.tokenize(other)
    passed_on, _ = dask.compute(one, dask.delayed(0))
    assert_array_equal(passed_on.predict(X), one.predict(X))
