"""Exported columns: categories, codes and names."""

import json
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import gpuensemble as ge
from gpuensemble import export
from gpuensemble.export import category_lists
from tests.export_cases import (
    Regressor,
    assert_close,
    check_all,
    fitted,
    mixed,
    reloaded_booster,
    run_onnx,
    to_treelite,
    treelite,
)
from tests.support import pl, small, table


def test_a_sparse_matrix_has_zeros_where_nothing_is_stored():
    X, y = table()
    X = csr_array(np.maximum(X, 0).astype(np.float32))
    check_all(small(Regressor).fit(X, y), X)


@pytest.mark.parametrize(
    "categories",
    [
        ["b", "", " ", "nan"],
        ["C:\\users", "\\\\u", "\\\n"],
        [b"b", b"\xff", b"a"],
        [3, 0, 65_535],
        [3, -1, 10**6],
        [2**60 + 1, 2**60, 0, -1],
        [2**64, 2**64 + 1, 5],
        [0.5, 0.0, -np.inf],
        [True, False],
        ["a", 1, 2.5],
        ["a\0b", "a", "a\0"],
        [Decimal("0.1"), Decimal(2)],
        list(pd.date_range("2024-03-01", periods=3)),
        [None],
    ],
    ids=str,
)
def test_categories_of_any_type(categories):
    column = pd.Series([*categories, None], dtype=object)
    X = pd.DataFrame({"category": column, "other": 0.0})
    y = np.arange(len(X)) * 7 % 5
    check_all(ge.DecisionTreeRegressor(categorical_features=[0]).fit(X, y), X)


@pytest.mark.parametrize("n_categories", [31, 32, 33, 64, 65, 255, 256, 5000])
def test_any_number_of_categories(n_categories):
    rng = np.random.default_rng(0)
    X = np.tile(rng.permutation(n_categories), 2)[:, None].astype(np.float64)
    y = rng.integers(3, size=n_categories)[X[:, 0].astype(int)]
    model = ge.DecisionTreeClassifier(categorical_features=[0]).fit(X, y)
    X = np.vstack([X, [[np.nan], [-1], [n_categories], [-0.0]]])
    check_all(model, X)
    # Small whole numbers are their own codes, so the runtimes take the array as it is.
    expected = model.predict_proba(X)
    assert_array_equal(run_onnx(model, X, {"x0": X[:, 0]})["probabilities"], expected)
    assert_array_equal(treelite.gtil.predict(export.to_treelite(model), X)[:, 0], expected)
    assert_array_equal(export.to_xgboost(model).inplace_predict(X), expected)


@pytest.mark.parametrize("odd", [-1, 0.5, 100_000, np.inf, Decimal("0.1")])
def test_numeric_categories_that_are_not_their_own_codes_are_refused(odd):
    X = pd.DataFrame({"floor": [odd, 1, 2]})
    model = ge.DecisionTreeRegressor(categorical_features=[0]).fit(X, [1, 2, 3])
    for exporter in (export.to_treelite, export.to_xgboost):
        with pytest.raises(
            ValueError, match=f"'floor' has categories such as {odd}.*use_codes=True"
        ):
            exporter(model)
    check_all(model, X)


@pytest.mark.parametrize("kind", [Regressor, ge.RandomForestRegressor])
def test_many_categories_that_share_their_codes(kind, tmp_path):
    rng = np.random.default_rng(0)
    group = rng.integers(8, size=2000)
    X = pd.DataFrame({"id": [f"id{category}" for category in group]}).mask(
        rng.random((2000, 1)) < 0.1
    )
    model = small(kind).fit(X, rng.normal(size=8)[group])
    categories = model._encoding.categories[0]
    assert categories.is_native
    twins = rng.integers(9, size=5000)  # the last stands for the missing values
    names = [f"other{i}" for i in range(len(twins))]
    expected = model.predict(pd.DataFrame({"id": np.array([*categories.names, "new"])[twins]}))
    shared = replace(categories, names=names, numbers=categories.numbers[[*twins, -1]])
    model._encoding = replace(model._encoding, categories={0: shared})
    X = pd.DataFrame({"id": [*names, "new", None]})
    assert_array_equal(model.predict(X)[:-2], expected)
    check_all(model, X)
    ge.save(model, tmp_path / "model")
    assert_array_equal(ge.load(tmp_path / "model").predict(X), model.predict(X))
    tree, leaves = ge.inspection.tree_table(model), model.apply(X)[:-2, 0]
    below_left = {1}
    for node in range(1, len(tree.left)):
        below_left |= {tree.left[node], tree.right[node]} if node in below_left else set()
    assert tree.levels[0] == np.array(names)[np.isin(leaves, list(below_left))].tolist()
    assert f"and {len(tree.levels[0]) - 12} more" in ge.inspection.tree_text(model)


def test_a_split_that_sends_every_level_one_way():
    X, y = mixed()
    X = X[["many"]]
    model = small(ge.RandomForestRegressor, max_depth=2).fit(X, y)
    # Thresholds come from cross-fitted means, which can lie beyond all those of the whole data.
    nodes = model.tree_ensemble_.trees.nodes
    nodes.threshold[1:3], nodes.missing_left[1:3] = (-9.0, 9.0), (False, True)
    check_all(model, X)


def test_codes():
    X = pd.DataFrame({"x": 0.5, "city": ["Oslo", "Lima", None], "floor": pd.Categorical([4, 0, 2])})
    model = ge.DecisionTreeRegressor().fit(X, [1, 2, 3])
    assert export.category_codes(model) == {1: {"Oslo": 0, "Lima": 1}, 2: {4: 4, 0: 0, 2: 2}}
    other = pl.DataFrame({"x": [1.0, None], "city": ["Lima", "Pune"], "floor": [3, 4]})
    assert_array_equal(export.as_matrix(model, other), [[1, 1, np.nan], [np.nan, np.nan, 4]])
    reordered = X[["city", "x", "floor"]]
    assert_array_equal(export.as_matrix(model, reordered), export.as_matrix(model, X))


def test_onnx_takes_columns_as_they_are():
    model, X = fitted(ge.RandomForestRegressor, "values", max_depth=None), mixed(1)[0]
    text = X[["few", "many"]].fillna("no category")
    inputs = {
        name: text[name].to_numpy(object) if name in text else X[name].to_numpy(np.float64)
        for name in X
    }
    assert_close(run_onnx(model, X, inputs)["prediction"], model.predict(X), 1e-12)


def test_xgboost_recodes_a_frame():
    model, X = fitted(ge.RandomForestRegressor, "values", max_depth=None), mixed()[0][300:]
    X = X.astype({"few": "category", "many": "category"})
    assert_close(reloaded_booster(model, X).inplace_predict(X), model.predict(X), 2e-6)


def test_column_names():
    names = ["a b", "a_b", "x[0]", "<b>", "安全特征0", "prediction", "constant_0"]
    X, y = table(n_columns=len(names))
    X = pd.DataFrame(X, columns=names).assign(a_b="text")
    model = small(Regressor).fit(X, y)
    proto = export.to_onnx(model)
    assert [x.name for x in proto.graph.input] == names
    assert_close(run_onnx(model, X)["prediction_"], model.predict(X), 1e-12)
    assert json.loads(proto.metadata_props[0].value)["feature_names"] == names
    assert export.to_treelite(model).attributes["feature_names"] == names
    with pytest.raises(ValueError, match=r"got \['x\[0\]', '<b>'\]"):
        export.to_xgboost(model, X)
    allowed = [*names[:2], "x0", "b", *names[4:]]
    assert reloaded_booster(model, X, feature_names=allowed).feature_names == allowed
    with pytest.raises(ValueError, match="7 distinct strings"):
        export.to_xgboost(model, X, feature_names=["a"] * 7)
    with pytest.raises(ValueError, match=r"names \[''\]"):
        export.to_onnx(small(Regressor).fit(X.rename(columns={"a b": ""}), y))


def test_lists_are_the_same_in_small_batches(monkeypatch):
    model = fitted(ge.RandomForestRegressor, "values", max_depth=6)
    whole = to_treelite(model).serialize_bytes()
    monkeypatch.setattr(category_lists, "BATCH_SIZE", 1000)
    assert to_treelite(model).serialize_bytes() == whole


def test_rows_on_any_device(place):
    X, y = table(missing=0.1)
    model = small(Regressor, categorical_features=[1]).fit(X, y)
    assert_array_equal(export.as_matrix(model, place.put(X)), export.as_matrix(model, X))
