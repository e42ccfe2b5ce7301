"""Dicts, empty batches and unseen categories at prediction."""

import collections
import datetime as dt
import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import gpuensemble as ge
from gpuensemble.data import records
from gpuensemble.data.features import read_features

RNG = np.random.default_rng(0)
N = 120
X = pd.DataFrame(
    {
        "size": np.where(RNG.random(N) < 0.1, np.nan, RNG.normal(size=N)),
        "count": RNG.integers(5, size=N),
        "flag": RNG.random(N) < 0.5,
        "city": RNG.choice(np.array(["Oslo", "Lima", "Pune", None]), N),
        "shop": pd.Categorical(RNG.choice([10, 20, 30], N)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(10**7, size=N), "s"),
        "id": [f"user-{i}" for i in range(N)],
    }
)
Y = X["count"] + 3 * (X["city"] == "Oslo") + (X["shop"] == 20) + X["day"].dt.month
LABELS = np.array(["low", "mid", "high"])[np.digitize(Y, [4, 7])]
ROWS = json.loads(X[:12].to_json(orient="records", date_format="iso", double_precision=15))
METHODS = ["predict", "predict_proba", "predict_log_proba", "decision_function", "score_samples"]
METHODS += ["predict_quantiles", "apply", "transform", "staged_predict", "decision_path"]

_booster = ge.GradientBoostingRegressor(n_estimators=3)
_encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city"]))
_logistic = make_pipeline(_encoder, LogisticRegression())
MODELS = [
    _booster,
    ge.GradientBoostingClassifier(n_estimators=3),
    ge.DecisionTreeClassifier(),
    ge.RandomForestClassifier(3),
    ge.ExtraTreesRegressor(3),
    ge.IsolationForest(n_estimators=3),
    ge.AdaBoostClassifier(n_estimators=3),
    ge.AdaBoostRegressor(n_estimators=3),
    ge.BaggingRegressor(_booster, 3, max_features=6),
    ge.StackingRegressor([("boost", _booster)], cv=2, refit=False),
    ge.StackingClassifier([("tree", ge.DecisionTreeClassifier()), ("linear", _logistic)], cv=2),
]


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: type(model).__name__)
def model(request):
    model = clone(request.param)
    model.set_params(**{name: 0 for name in model.get_params() if name.endswith("random_state")})
    return model.fit(X, LABELS if is_classifier(model) else Y)


@pytest.fixture(scope="module")
def booster():
    return clone(_booster).fit(X, Y)


def answers(model, rows):
    for name in filter(lambda name: hasattr(model, name), METHODS):
        answer = getattr(model, name)(rows)
        answer = list(answer)[-1] if name.startswith("staged") else answer
        answer = answer[0] if isinstance(answer, tuple) else answer
        yield answer.toarray() if sparse.issparse(answer) else answer


def assert_answers(model, rows, expected, part):
    for answer, whole in zip(answers(model, rows), expected, strict=True):
        assert (answer.dtype, answer.shape) == (whole.dtype, whole[part].shape)
        if answer.dtype.kind == "f":  # scikit-learn's linear models round by the batch
            np.testing.assert_allclose(answer, whole[part], rtol=1e-12, atol=1e-12)
        else:
            assert_array_equal(answer, whole[part])


def test_dicts_and_empty_batches_give_the_answer_of_a_frame(model):
    expected = list(answers(model, X[:12]))
    assert_answers(model, ROWS, expected, slice(None))
    assert_answers(model, {"extra": [1], **dict(reversed(ROWS[1].items()))}, expected, slice(1, 2))
    assert_answers(model, X[:12].to_dict("list"), expected, slice(None))
    assert_answers(model, X[2:4], expected, slice(2, 4))
    for empty in ([], X[:0], pd.DataFrame([]), pl.from_pandas(X[:0]), dict(X[:0].items())):
        assert_answers(model, empty, expected, slice(0))
    with pytest.raises(ValueError, match="now missing:\n- city\nRow 1 of X lacks"):
        model.predict([ROWS[0], {k: v for k, v in ROWS[1].items() if k != "city"}])
    with pytest.raises(ValueError, match="now missing:\n- size"):
        model.predict(X.iloc[:0, 1:])
    if hasattr(model, "score"):
        with pytest.raises(ValueError, match="0 sample"):
            model.score(X[:0], Y[:0])


def test_an_unseen_category_can_be_an_error(model):
    new = ROWS[0] | {"city": "Rome", "id": "user-new"}
    assert_array_equal(model.predict(new), model.predict(new | {"city": None}))
    ge.save(model, file := io.BytesIO())
    strict = ge.load(io.BytesIO(file.getvalue())).set_params(handle_unknown="error")
    assert_array_equal(strict.predict(X), model.predict(X))
    strict.predict([new | {"city": None, "shop": "?"}, new | {"city": None, "shop": "20"}])
    strict.predict(X.assign(shop=X["shop"].cat.add_categories([99])))
    for rows in (new, [ROWS[1], new], pd.DataFrame([new]), X.assign(city="Rome")):
        with pytest.raises(ValueError, match="Column 'city' of X has the category 'Rome'"):
            strict.predict(rows)
    with pytest.raises(ValueError, match="Column 'shop' of X has the category 40"):
        strict.predict(ROWS[0] | {"shop": 40})
    with pytest.raises(ValueError, match="handle_unknown must be"):
        strict.set_params(handle_unknown="raise").predict(ROWS[0])


def test_empty_arrays_for_other_members_and_outputs():
    numbers, labels = RNG.normal(size=(N, 3)), np.c_[Y > 4, Y > 6]
    for model, y in [
        (ge.BaggingClassifier(LogisticRegression(), 2, bootstrap="stratified"), LABELS),
        (ge.AdaBoostRegressor(Ridge(), n_estimators=2), numbers[:, 0]),
        (ge.GradientBoostingClassifier(n_estimators=2), labels),
        (ge.RandomForestRegressor(2), numbers[:, 0]),
        (ge.SuperLearnerRegressor(), Y),
    ]:
        expected = list(answers(model.fit(numbers, y), numbers))
        for empty in (numbers[:0], np.array([]), sparse.csr_array(numbers[:0])):
            assert_answers(model, empty, expected, slice(0))
        assert_answers(model, dict(zip(["x0", "x1", "x2"], numbers[0], strict=True)), expected, [0])
        with pytest.raises(ValueError, match="fitted without column names"):
            model.predict({"a": 1, "b": 2, "c": 3})


CELLS = [None, np.nan, pd.NA, pd.NaT, "", "?", 3, 20, 20.0, True, np.float32(0.1), np.int8(10)]
CELLS += [
    "20",
    "-2.5e3",
    "1.234",
    "1,5",
    "1_0",
    "inf",
    "Oslo",
    "Rome",
    b"Oslo",
    [1],
    {},
    np.ones(2),
]
CELLS += ["2024-02-03", "2024-02-03T04:05:06.789Z", "2024-02-03 04:05+02:00", "2024-02-30"]
CELLS += [dt.date(2024, 2, 3), pd.Timestamp("2024-02-03 04:05:06.000000007", tz="Asia/Tokyo")]
CELLS += [np.datetime64("2024-02-03"), np.timedelta64(3, "s"), dt.timedelta(3), 1j, 10**400]


@pytest.mark.parametrize("column", ["size", "city", "shop", "day"])
def test_reading_by_cell_agrees_with_reading_by_column(booster, column):
    encoding, n_read = booster.columns_.encoding, 0
    for cell in CELLS:
        row = records.match(ROWS[0] | {column: cell}, list(X), X.shape[1], "X")
        if (matrix := records.read_cells(row.rows, encoding, True)) is not None:
            assert_array_equal(matrix, read_features(row.as_table(), "X", encoding), repr(cell))
            n_read += 1
    assert n_read >= 7


def test_bad_dicts_name_their_fault(booster):
    for change, message in [
        ({"size": "big"}, "Column 'size' of X must hold numbers"),
        ({"size": [1, 2]}, "Column 'size' of X must hold numbers"),
        ({"day": 17}, "Column 'day' of X must hold dates"),
        ({"city": 3}, "Column 'city' of X has values like 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            booster.predict(ROWS[0] | change)
    with pytest.raises(ValueError, match="fit takes no dicts"):
        clone(booster).fit(ROWS, Y[:12])
    with pytest.raises(ValueError, match="lacks 7 of 7"):
        booster.predict(collections.defaultdict(float))
    with pytest.raises(TypeError, match="Row 1 of X is a list"):
        booster.predict([ROWS[0], [1, 2]])


def test_formats_and_labels_of_the_fit_apply_to_dicts():
    table = pd.DataFrame({2021: ["10%", "20%", "30%"], "price": ["1,5 €", "2.000,5 €", "3 €"]})
    tree = ge.DecisionTreeRegressor().fit(table, [1, 2, 3])
    assert tree.predict(json.loads(table.to_json(orient="records"))).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="bare numbers"):
        tree.predict({2021: 0.2, "price": 3})


def test_durations_may_come_as_json_writes_them():
    table = pd.DataFrame({"stay": pd.to_timedelta([0.5, 90, 3600, 90_000], "s")})
    tree = ge.DecisionTreeRegressor().fit(table, [0, 1, 2, 3])
    rows = json.loads(table.to_json(orient="records", date_format="iso"))
    assert tree.predict([*rows, {"stay": "PT1H"}, {"stay": "-P2D"}]).tolist() == [0, 1, 2, 3, 2, 0]


def test_members_that_read_dicts_themselves_get_them():
    rows = X[["count", "flag"]].to_dict("records")
    stack = ge.StackingRegressor([("linear", make_pipeline(DictVectorizer(), Ridge()))], cv=2)
    assert stack.fit(rows, Y).predict(rows[0]) == pytest.approx(stack.predict(rows)[:1])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_only_one_row_of_zeros_stands_for_a_row_without_categories(booster):
    blank = {"size": 0, "count": 0, "flag": 0} | dict.fromkeys(["city", "shop", "day", "id"])
    assert_array_equal(booster.predict(np.zeros((1, 7))), booster.predict(blank))
    for codes in (np.ones((1, 7)), np.zeros((2, 7))):
        with pytest.raises(ValueError, match="was fitted on"):
            booster.predict(codes)


def test_outputs_have_the_names_of_the_targets():
    y = pd.DataFrame({"rent": Y, "price": -Y})
    times = pd.DataFrame({"event": Y > 4, "time": Y})
    streamed = clone(_booster).fit_batches(lambda: [(X[:60], y[:60]), (X[60:], y[60:])])
    for model, names in [
        (streamed, ["rent", "price"]),
        (ge.RandomForestRegressor(2).fit(X, pl.from_pandas(y)), ["rent", "price"]),
        (ge.DecisionTreeClassifier().fit(X, y.abs() > 5), ["rent=True", "price=True"]),
        (clone(_booster).fit(X, y).fit(X, y.to_numpy()), ["y0", "y1"]),
        (ge.GradientBoostingSurvival(n_estimators=2).fit(X, times), None),
    ]:
        ge.save(model, file := io.BytesIO())
        for one in (model, ge.load(io.BytesIO(file.getvalue()))):
            found = ge.inspection.shap_values(one, ROWS[0]).output_names
            assert found == names or (names is None and len(found) == 1)
