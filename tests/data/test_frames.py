"""Data frames of pandas, Polars and PyArrow, with columns of every type."""

import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import gpuensemble as ge
from gpuensemble.data.features import learn_features
from tests.support import FAMILIES, answers, pl, small

LIBRARIES = {
    "pandas": lambda table: table.to_pandas(),
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas-nullable": lambda table: table.to_pandas().convert_dtypes(),
    "pandas-object": lambda table: pd.DataFrame(table.to_pydict(), dtype=object),
    "polars": pl.from_arrow,
    "pyarrow": lambda table: pa.concat_tables([table[:2], table[2:]]),
    "pyarrow-batch": lambda table: table.combine_chunks().to_batches()[0],
}
libraries = pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
families = pytest.mark.parametrize("kind", FAMILIES)

NOON = dt.datetime(2024, 3, 1, 12)
DATETIMES = [NOON + dt.timedelta(seconds=s) for s in (0, 1, 86400)]
SECONDS = [1709294400, 1709294401, 1709380800]
TYPED = {
    "int": (pa.array([1700000000, 1700000001, -3]), [1700000000, 1700000001, -3]),
    "uint8": (pa.array([0, 255, 3], pa.uint8()), [0, 255, 3]),
    "float": (pa.array([0.1, np.inf, -2.0]), [0.1, np.inf, -2.0]),
    "bool": (pa.array([True, False, True]), [1, 0, 1]),
    "decimal": (pa.array([Decimal("1.25"), Decimal("-7.50"), Decimal("0.00")]), [1.25, -7.5, 0]),
    "date": (pa.array([dt.date(1970, 1, d) for d in (1, 2, 11)]), [0, 86400, 864000]),
    "time": (pa.array([dt.time(0, 0, 1), dt.time(1), dt.time(0, 1)]), [1, 3600, 60]),
    "duration": (pa.array([dt.timedelta(seconds=s) for s in (1.5, -0.25, 9)]), [1.5, -0.25, 9]),
    "seconds": (pa.array(DATETIMES, pa.timestamp("s")), SECONDS),
    "nanoseconds": (pa.array(DATETIMES, pa.timestamp("ns")), SECONDS),
    "zoned": (pa.array(DATETIMES, pa.timestamp("ms", "Asia/Kolkata")), SECONDS),
}


def mixed(n_rows=300, seed=0):
    rng = np.random.default_rng(seed)
    few, many, x = rng.integers(5, size=n_rows), rng.integers(60, size=n_rows), rng.random(n_rows)
    absent = rng.random(n_rows) < 0.1
    table = pa.table(
        {
            "few": pa.array([f"f{i}" for i in few], mask=absent).dictionary_encode(),
            "x": x,
            "many": pa.array([f"m{i}" for i in many], mask=np.roll(absent, 1)),
            "when": pa.array(rng.integers(10**9, size=n_rows), pa.timestamp("s", "UTC")),
        }
    )
    return table, (few % 2 + (many % 3 == 0) + x > 1.4).astype(int)


@libraries
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast::pandas.*")
@pytest.mark.parametrize("has_null", [False, True])
def test_every_type_becomes_its_numbers(library, has_null):
    rows = [0, 1, 2, None] if has_null else [0, 1, 2]
    table = pa.table({name: column for name, (column, _) in TYPED.items()}).take(rows)
    expected = np.array([[*values, np.nan][: len(rows)] for _, values in TYPED.values()]).T
    matrix, encoding = learn_features(library(table), None)
    assert_array_equal(matrix, expected)
    assert not encoding.categories


@families
def test_all_libraries_give_one_model(kind):
    table, y = mixed()
    expected = answers(small(kind).fit(table, y), table)
    assert len(np.unique(expected)) > 1
    for library in LIBRARIES.values():
        model = pickle.loads(pickle.dumps(small(kind).fit(library(table), y)))
        assert model.feature_names_in_.tolist() == table.column_names
        assert_array_equal(answers(model, table), expected)
        assert_array_equal(answers(model, library(table.slice(7, 1))), expected[7:8])


@libraries
def test_levels_are_matched_by_value(library):
    def frame(*levels):
        return library(pa.table({"c": pa.array(levels, pa.string()).dictionary_encode()}))

    model = ge.DecisionTreeRegressor().fit(frame("a", "b", "c", None), [1, 2, 3, 4])
    assert model.categories_ == {0: ["a", "b", "c"]}
    assert_array_equal(model.predict(frame("c")), [3])
    assert_array_equal(model.predict(frame("c", "new", "a", None, "b")), [3, 4, 1, 4, 2])
    assert_array_equal(model.predict(frame(None, None)), [4, 4])
    assert_array_equal(model.predict(library(pa.table({"c": [None]}))), [4])


@pytest.mark.parametrize("dtype", [object, "string[python]"])
def test_long_columns_of_shared_and_unshared_objects(dtype):
    names = ["ab", None, "cd", "".join("ab"), np.nan] * 1000
    for column in (names, [name[:1] + name[1:] if type(name) is str else name for name in names]):
        frame = pd.DataFrame({"c": pd.Series(column, dtype=dtype)})
        matrix, encoding = learn_features(frame, None)
        assert encoding.categories[0].names == ["ab", "cd"]
        assert matrix[:, 0].tolist() == [0, -1, 1, 0, -1] * 1000


def test_categories_of_any_type():
    y = [1, 2, 3]
    for levels in ([30, 10, 20], pd.to_datetime(DATETIMES), pd.cut([1, 5, 9], 3), ["a", 1, 2.5]):
        plain = pd.DataFrame({"c": list(levels)})
        model = ge.DecisionTreeRegressor().fit(plain.astype("category"), y)
        assert len(model.categories_[0]) == 3
        assert_array_equal(model.predict(plain[::-1]), y[::-1])
    enum = pl.DataFrame({"c": pl.Series(["z", "x", "y"], dtype=pl.Enum(["x", "unused", "y", "z"]))})
    assert ge.DecisionTreeRegressor().fit(enum, y).categories_ == {0: ["x", "unused", "y", "z"]}


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_neighbouring_times_are_told_apart(unit):
    ticks = np.arange(6).astype(f"m8[{unit}]")
    frame = pd.DataFrame({"t": np.datetime64("2024-03-01") + ticks})
    model = ge.DecisionTreeRegressor().fit(frame, np.arange(6))
    other = frame["t"].dt.as_unit("ns").dt.tz_localize("UTC").dt.tz_convert("America/Lima")
    assert_array_equal(model.predict(other.to_frame()), np.arange(6))
    assert_array_equal(model.predict(other.astype(object).to_frame()), np.arange(6))
    array = ticks[:, None]
    assert_array_equal(model.fit(array, np.arange(6)).predict(array.astype("m8[ns]")), np.arange(6))


@libraries
def test_a_column_that_cannot_be_used_is_named(library):
    with pytest.raises(TypeError, match="Column 'bad' of X"):
        ge.DecisionTreeRegressor().fit(library(pa.table({"x": [1, 2], "bad": [[1], [2]]})), [0, 1])
    with pytest.raises(ValueError, match=r"Column 'id' of X has integers beyond 2\*\*53"):
        ge.DecisionTreeRegressor().fit(library(pa.table({"id": [2**60, 2**60 + 1]})), [0, 1])
    good = {"x": [1.0, 2.0], "c": ["a", "b"], "t": DATETIMES[:2]}
    model = ge.DecisionTreeRegressor().fit(library(pa.table(good)), [0, 1])
    for name, other in ("xc", "xt", "cx", "tx", "tc"):
        with pytest.raises(ValueError, match=f"Column '{name}' of X"):
            model.predict(library(pa.table(good | {name: good[other]})))
    assert model.predict(library(pa.table(good).select(["c", "x", "t"]))).tolist() == [0, 1]
    with pytest.raises(ValueError, match="missing:\n- t"):
        model.predict(library(pa.table(good).select(["x", "c"])))


def test_a_lazy_frame_is_refused():
    with pytest.raises(TypeError, match="Collect it"):
        ge.DecisionTreeRegressor().fit(pl.LazyFrame({"x": [1, 2]}), [0, 1])


@libraries
def test_series_and_frames_as_targets_and_weights(library):
    X, labels = np.arange(4.0)[:, None], ["b", "a", "b", "c"]
    columns = {"y": labels, "d": pa.array(labels).dictionary_encode(), "w": [1, 2, 1, 0]}
    frame = library(pa.table(columns | {"gap": [1, None, 2, 3]}))
    for name in "yd":
        model = ge.DecisionTreeClassifier().fit(X, frame[name], frame["w"])
        assert model.predict(X).tolist() == ["b", "a", "b", "b"]
        assert model.score(X, frame[name], frame["w"]) == 1.0
    for model in (ge.DecisionTreeClassifier(), ge.DecisionTreeRegressor()):
        with pytest.raises((ValueError, TypeError), match=r"^y "):
            model.fit(X, frame["gap"])
    both = library(pa.table({"u": [1, 2, 3, 4], "v": [0.5, 0, 0, 1]}))
    assert ge.DecisionTreeRegressor().fit(X, both).predict(X[:1]).tolist() == [[1, 0.5]]


def test_float32_only_where_it_is_exact_and_no_needless_copy():
    def matrix(**columns):
        return learn_features(pd.DataFrame(columns), None)[0]

    assert matrix(a=[1, 2**24], b=["x", "y"], c=[True, False]).dtype == np.float32
    assert matrix(a=[1, 2**24 + 1], b=["x", "y"]).dtype == np.float64
    array = np.zeros((5, 3))
    assert np.shares_memory(learn_features(pd.DataFrame(array, copy=False), None)[0], array)


@pytest.mark.parametrize("library", [LIBRARIES["polars"], LIBRARIES["pyarrow"]])
@pytest.mark.parametrize("member", [LinearRegression(), KNeighborsRegressor(2)])
def test_foreign_members_get_the_frame(library, member):
    rng = np.random.default_rng(0)
    table, y = pa.table({name: rng.random(30) for name in "abc"}), rng.random(30)
    weights = np.arange(30) % 5
    bag = ge.BaggingRegressor(member, 3, max_features=2, random_state=0)
    expected = bag.fit(table.to_pandas(), y, weights).predict(table.to_pandas())
    np.testing.assert_allclose(
        bag.fit(library(table), y, weights).predict(library(table)), expected
    )
    assert len(bag.estimators_[0].feature_names_in_) == 2


def test_a_member_reads_the_frame_as_its_forest_does():
    table, y = mixed()
    forest = ge.RandomForestRegressor(1, random_state=0).fit(table, y)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert_array_equal(forest.estimators_[0].predict(table), forest.predict(table))
