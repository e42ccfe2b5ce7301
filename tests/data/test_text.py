"""Numbers and times that arrive as text; free text and identifiers."""

import io
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import gpuensemble as ge
from gpuensemble.data.features import learn_features, read_features
from gpuensemble.data.streams import schema
from tests.support import FAMILIES, answers, pl, small

NAN = np.nan
DAY = 86_400
MARCH_14 = 1_710_374_400
MANY = [f"{i / 4}" for i in range(100)]


def frame(*values):
    return pd.DataFrame({"c": list(values)})


def learned(*values):
    matrix, encoding = learn_features(frame(*values), None)
    return matrix[:, 0], encoding


@pytest.mark.parametrize(
    "cells",
    [
        {"1.5": 1.5, " -2e3 ": -2000, "+.5": 0.5, "inf": np.inf, "\N{MINUS SIGN}4": -4, "'7": 7},
        {"1": 1} | dict.fromkeys(["?", "", " ", "-", "n/a", "NULL", "#DIV/0!", "#WERT!"], NAN),
        {"1,234.5": 1234.5, "12,345": 12345, "1,23,456": 123456, "9": 9},
        {"1.234,5": 1234.5, "12.345": 12345, "0,25": 0.25, "1,5E+03": 1500},
        {"1 234": 1234, "1\N{NO-BREAK SPACE}000": 1000, "2'500": 2500},
        {"\uff11\uff0e\uff15": 1.5, "2": 2},
        {"0,125": 0.125, "1,500": 1.5},
        {"1.234": 1.234, "5.678": 5.678},
        {"$1,200": 1200, "($40)": -40, "-$5": -5, "$ (3)": -3},
        {"12,50 €": 12.5, "€3": 3, "7,25-": -7.25},
        {"12 kg": 12, "3.5KG": 3.5, "4": 4},
        {"1 day": 1, "20 days": 20},
        {"80 m2": 80, "9 m2": 9},
        {"12.5%": 12.5, "7 %": 7},
        {"2024-03-14": MARCH_14, "2024-03-14T02:00:01.5+02:00": MARCH_14 + 1.5, "?": NAN},
        {"3/14/2024 1:05 PM": MARCH_14 + 47_100, "3/4/2024 12:00 AM": MARCH_14 - 10 * DAY},
        {"14.03.24": MARCH_14, "04.03.24": MARCH_14 - 10 * DAY},
        dict.fromkeys(["14-Mar-24", "Thursday, March 14th, 2024", "2024/3/14"], MARCH_14),
        {"2024-03": MARCH_14 - 13 * DAY, "2024-03-14 00:00:00 UTC": MARCH_14},
        dict.fromkeys(["1970 Q2", "Q2-1970", "1970 Apr"], 90 * DAY),
        dict.fromkeys(["Thu Mar 14 00:00:00 2024", "2024年3月14日", "2024-03-14T00"], MARCH_14),
        {"13:05": 47_100, "1:05 pm": 47_100, "36:00:01": 129_601, "1 days 00:00:00": DAY},
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_text_becomes_its_values_and_each_row_alone_reads_the_same(cells):
    values, encoding = learned(*cells)
    assert not encoding.categories
    assert_array_equal(values, list(cells.values()))
    for text, value in cells.items():
        assert_array_equal(read_features(pl.DataFrame({"c": [text]}), "X", encoding), [[value]])


@pytest.mark.parametrize(
    "values",
    [
        ["01234", "75001", "10115"],
        ["4111111111111111", "4111111111111112"],
        ["1", "2", "3", "4+"],
        ["2", "4", "more"],
        ["1", "2", "1OT"],
        [*map(str, range(100)), "36a"],
        ["store 1", "store 2"],
        ["2020_01", "2020_02"],
        ["1.2.10", "1.3.11"],
        [f"{row}{seat}" for row in range(1, 30) for seat in "ABC"],
        [*MANY, "V57", "V58", "E909"],
    ],
    ids=lambda values: values[-1],
)
def test_codes_stay_categories(values):
    assert learned(*values, *values)[1].categories[0].names == values


@pytest.mark.parametrize(
    ("values", "culprit"),
    [
        (["1,234", "950"], "1,234"),
        (["950", *(f"{i}.250" for i in range(1, 20))], "1.250"),
        (["03/04/2024", "05/06/2024"], "03/04/2024"),
        (["24/03/15", "24/03/16"], "24/03/15"),
        ([*MANY, "<0.5"], "<0.5"),
        ([f"about {x}" for x in MANY], "about 0.0"),
        ([f"2024-03-14 10:{minute:02} EST" for minute in range(60)], "2024-03-14 10:00 EST"),
        ([*MANY, "1,5"], "1,5"),
        ([*MANY, "45%"], "45%"),
        ([*(f"{x} kg" for x in MANY), "300 g"], "300 g"),
    ],
)
def test_ambiguous_text_is_refused_unless_it_is_declared_categorical(values, culprit):
    with pytest.raises(ValueError, match=f"Column 'c' of X.*'{culprit}'.*categorical_features"):
        learned(*values)
    assert learn_features(frame(*values), ["c"])[1].categories[0].names == values
    assert len(learn_features(frame(*values).astype("category"), None)[1].categories[0].names) > 1


@pytest.mark.parametrize(
    ("fitted", "later", "message"),
    [
        (["1 kg", "2 kg"], ["3 lb"], "in 'kg'.*'3 lb'"),
        (["5%", "7%"], [0.05], "scale"),
        ([0.05, 0.07], ["5%"], "'5%'"),
        ([1.5, 2.5], ["1,234"], "thousands or decimals"),
        (["14/03/2024"], ["03/15/2024"], "'03/15/2024'"),
        (["01", "001"], [1], "Read the column as text"),
    ],
)
def test_later_rows_that_cannot_be_read_alike_are_refused(fitted, later, message):
    model = ge.DecisionTreeRegressor().fit(frame(*fitted), range(len(fitted)))
    with pytest.raises(ValueError, match=f"Column 'c' of X.*{message}"):
        model.predict(frame(*later))


def test_a_number_and_its_text_are_one_category():
    tree = ge.DecisionTreeRegressor().fit(frame("01234", "75001", None), [1, 2, 3])
    assert tree.predict(frame(75001, 1234, 99999)).tolist() == [2, 1, 3]
    tree.set_params(categorical_features=["c"]).fit(frame(1234, 75001, None), [1, 2, 3])
    assert tree.predict(frame("75001", "01234", "?")).tolist() == [2, 1, 3]


def test_an_odd_value_among_few_whole_numbers_is_like_an_unseen_category():
    """The folds of a stack may lack the one value that makes the column categorical."""
    tree = ge.DecisionTreeRegressor().fit(frame("1", "2", None), [1, 2, 3])
    assert tree.predict(frame("4+", "2")).tolist() == [3, 2]


def clean_and_written(n_rows=300):
    rng = np.random.default_rng(0)
    price = rng.integers(300_000, size=n_rows) / 100
    day = pd.Series(
        pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=n_rows), "D")
    )
    clean = pd.DataFrame({"price": price, "day": day, "x": np.round(rng.normal(size=n_rows), 3)})
    written = pd.DataFrame(
        {
            "price": [f"{p:,.2f} €".translate(str.maketrans(",.", ".,")) for p in price],
            "day": day.dt.strftime("%d/%m/%Y"),
            "x": clean["x"].astype(str),
        }
    )
    clean.loc[[7, 200], "x"], written.loc[[7, 200], "x"] = NAN, ["?", "refused"]
    return clean, written, (price / 1500 + day.dt.day / 15 + rng.random(n_rows) > 2.5) * 1


@pytest.mark.parametrize("kind", FAMILIES)
def test_text_gives_the_model_of_clean_data(kind, tmp_path):
    clean, written, y = clean_and_written()
    reference = small(kind).fit(clean, y)
    expected = answers(reference, clean)
    assert_array_equal(answers(reference, written), expected)
    model = small(kind).fit(pa.table(written), y)
    ge.save(model, tmp_path / "model")
    for copy in (ge.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy._encoding.formats == model._encoding.formats
        assert_array_equal(answers(copy, clean), expected)
        assert_array_equal(answers(copy, written[200:201]), expected[200:201])


def test_a_stack_passes_text_through_as_numbers():
    clean, written, y = clean_and_written()
    members = [("tree", small(ge.DecisionTreeRegressor))]
    stack = ge.StackingRegressor(members, cv=2, passthrough=["price"])
    expected = stack.fit(clean, y).predict(clean)
    assert_array_equal(stack.predict(written), expected)
    assert_array_equal(stack.fit(written, y).predict(written), expected)


@pytest.mark.parametrize("most_texts", [20, schema.MOST_TEXTS])
def test_chunks_of_a_file_give_the_model_of_the_whole(monkeypatch, most_texts):
    """The reader finds numbers in some chunks of a column, and text in others."""
    monkeypatch.setattr(schema, "MOST_TEXTS", most_texts)
    _, written, y = clean_and_written()
    written["doors"] = ["2", "4"] * 140 + ["2", "5+"] * 10
    written["id"] = [f"row {i}" for i in range(300)]
    csv = written.assign(y=y).to_csv(index=False)

    def batches():
        return ((chunk, chunk.pop("y")) for chunk in pd.read_csv(io.StringIO(csv), chunksize=40))

    streamed = small(ge.RandomForestRegressor).fit_batches(batches)
    whole = small(ge.RandomForestRegressor).fit(written, y)
    assert streamed.categories_ == {3: ["2", 4, "5+"], 4: []}
    assert_array_equal(streamed.predict(written), whole.predict(written))


def test_free_text_and_identifiers_stay_out_of_the_model(tmp_path):
    X = pd.DataFrame(
        {
            "mail": [f"secret{i % 290}@example.org" for i in range(300)],
            "note": [
                f"a secret that was written down at some length, {i // 2}" for i in range(300)
            ],
            "remark": ["ok" if i % 2 else f"secret {i}" for i in range(300)],
        }
    )
    model = small(ge.GradientBoostingRegressor).fit(X, np.arange(300) % 2)
    assert model.categories_ == {0: [], 1: [], 2: ["ok"]}
    ge.save(model, tmp_path / "model")
    assert b"secret" not in pickle.dumps(model) + (tmp_path / "model").read_bytes()


def test_many_categories_that_repeat_are_all_kept():
    rng = np.random.default_rng(0)
    for codes in (rng.integers(1000, size=4000), rng.zipf(1.3, 4000)):
        assert len(learned(*(f"k{code}" for code in codes))[1].categories[0].names) == len(
            set(codes)
        )
