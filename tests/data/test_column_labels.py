"""Columns are matched by label and rows by position; Arrow's less common column types."""

import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge

import gpuensemble as ge
from tests.support import booster, pl, table

LABELS = {
    "text": ["a", "b", "c"],
    "years": [2021, 2022, 2023],
    "positions": [0, 1, 2],
    "mixed": ["a", 2022, 0.5],
    "two levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    "months": pd.period_range("2024-01", periods=3, freq="M"),
}
MODELS = {
    "booster": booster,
    "bagged ridge": lambda: ge.BaggingRegressor(Ridge(), 2, random_state=0),
    "stack": lambda: ge.StackingRegressor([("b", booster())], booster(), cv=2, passthrough=True),
}


@pytest.mark.parametrize(
    ("labels", "model"),
    [(a, b) for a in LABELS for b in MODELS if (a, b) != ("mixed", "bagged ridge")],
)
def test_reordered_and_added_columns(labels, model, tmp_path):
    values, y = table(60, 3)
    X = pd.DataFrame(values, columns=LABELS[labels])
    fitted = MODELS[model]().fit(X, y)
    later = X.iloc[:, ::-1].copy()
    later.insert(1, ("new", 0) if labels == "two levels" else "new", "text")
    copies = [pickle.loads(pickle.dumps(fitted))]
    if model == "booster":
        ge.save(fitted, tmp_path / "model")
        copies.append(ge.load(tmp_path / "model"))
    for copy in copies:
        assert_array_equal(copy.predict(later), fitted.predict(X))
        with pytest.raises(ValueError, match=r"now missing:\n- \W*(a|2021|0|2024-01)"):
            copy.predict(later.iloc[:, :-1])


def test_labels_of_other_types_and_no_labels():
    values, y = table(60, 3)
    model = booster().fit(pd.DataFrame(values, columns=LABELS["years"]), y)
    from_a_file = pl.DataFrame(values[:, ::-1], ["2023", "2022", "2021"])
    assert_array_equal(model.predict(from_a_file), model.predict(values))
    with pytest.raises(ValueError, match="several have the label '2021'"):
        model.predict(pd.DataFrame(values[:, [0, 0, 1, 2]], columns=[2021, 2021, 2022, 2023]))
    expected = model.fit(pd.DataFrame(values, columns=LABELS["text"]), y).predict
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(expected(pd.DataFrame(values)), expected(values))


def test_batches_and_validation_rows_in_another_order_of_columns():
    values, y = table(60, 3)
    X = pd.DataFrame(values, columns=LABELS["years"])
    whole = booster().fit(X, y, X_val=X, y_val=y)
    batches = [(X[:30], y[:30]), (X.iloc[30:, ::-1], y[30:])]
    streamed = booster().fit_batches(lambda: batches, X_val=X.iloc[:, ::-1], y_val=y)
    assert_array_equal(streamed.predict(X), whole.predict(X))


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_misaligned_indexes_are_paired_by_position_with_a_warning(make):
    values, target = table(60, 3)
    X, y = pd.DataFrame(values), pd.Series(target, index=np.arange(60)[::-1])
    expected = make().fit(X, y.set_axis(range(100, 160))).score(X, target)
    with pytest.warns(UserWarning, match="X and y have the same index.*by position") as warned:
        assert make().fit(X, y).score(X, y) == expected
    assert len(warned) == 2


def test_misaligned_batches_and_weights():
    values, y = table(60, 3)
    X, weights = pd.DataFrame(values), pd.Series(1.0, index=np.arange(60)[::-1])
    with pytest.warns(UserWarning, match="X and sample_weight have"):
        booster().fit_batches(lambda: [(X, y, weights)])
    with pytest.warns(UserWarning, match="X_val and y_val have"):
        booster().fit(X, y, X_val=X, y_val=weights)


@pytest.mark.parametrize("wrap", [pa.table, lambda t: t.to_pandas(types_mapper=pd.ArrowDtype)])
def test_narrow_decimals_run_ends_and_views(wrap):
    cents = [Decimal(i) / 4 for i in range(20)]
    plain = pa.table({"d": cents, "n": [1, 1, None, 4] * 5, "s": ["a", "a", "b", None] * 5})
    packed = pa.table(
        {
            "d": plain["d"].cast(pa.decimal32(5, 2)),
            "n": pc.run_end_encode(plain["n"]),
            "s": plain["s"].cast(pa.string_view()),
        }
    )
    y = pc.run_end_encode(pa.chunked_array([np.arange(20) // 3]))
    stack = ge.StackingRegressor([("tree", ge.DecisionTreeRegressor(random_state=0))], cv=2)
    expected = stack.fit(plain, np.arange(20) // 3).predict(plain)
    assert_array_equal(stack.fit(wrap(packed), y).predict(wrap(packed)), expected)
