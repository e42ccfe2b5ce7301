"""Exported models, run by onnxruntime, Treelite's GTIL and XGBoost."""

import json
import sys
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import gpuensemble as ge
from gpuensemble import export
from gpuensemble.export import level_lists, onnx_trees
from gpuensemble.export.float32 import first_above
from gpuensemble.inspection import shap_values
from gpuensemble.inspection.models import trees_of
from tests.support import small, table

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
treelite = pytest.importorskip("treelite")
xgboost = pytest.importorskip("xgboost")

EXPORTERS = [export.to_onnx, export.to_treelite, export.to_xgboost]
XGBOOST_SORTS = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 3)
N_ROWS = 900


def run_onnx(model, X, inputs=None, **options):
    proto = export.to_onnx(model, **options)
    onnx.checker.check_model(proto, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    inputs = inputs or export.onnx_inputs(model, X, dtype=options.get("dtype", np.float64))
    return dict(zip([x.name for x in proto.graph.output], session.run(None, inputs), strict=True))


def run_treelite(model, X, **options):
    reloaded = treelite.Model.deserialize_bytes(
        export.to_treelite(model, **options).serialize_bytes()
    )
    return treelite.gtil.predict(reloaded, export.as_matrix(model, X), nthread=1)


def reloaded_booster(model, X, **options):
    saved = export.to_xgboost(model, X, **options).save_raw("json")
    return xgboost.Booster({"nthread": 1}, model_file=saved)


def run_xgboost(model, X, **options):
    return reloaded_booster(model, X, **options).inplace_predict(export.as_matrix(model, X))


def answers(model, X):
    """What Treelite and XGBoost should predict, with a column a score."""
    if isinstance(model, ge.IsolationForest):
        return -model.score_samples(X)[:, None]
    if not hasattr(model, "classes_"):
        return model.predict(X).reshape(X.shape[0], -1)
    chances = model.predict_proba(X)
    if isinstance(chances, list):
        are_binary = all(part.shape[1] == 2 for part in chances)
        return np.hstack([part[:, are_binary + 0 :] for part in chances])
    is_binary = not isinstance(model.classes_, list) and len(model.classes_) == 2
    return chances[:, is_binary + 0 :]


def assert_close(got, expected, tolerance):
    scale = np.abs(expected).max()
    assert_allclose(got.reshape(expected.shape), expected, rtol=0, atol=tolerance * scale)


def check_onnx(model, X, **options):
    got = run_onnx(model, X, **options)
    expected = {"label" if hasattr(model, "classes_") else "prediction": model.predict(X)}
    if isinstance(model, ge.IsolationForest):
        expected = {
            "label": model.predict(X),
            "score_samples": model.score_samples(X),
            "decision_function": model.decision_function(X),
        }
    elif hasattr(model, "classes_"):
        chances = model.predict_proba(X)
        if isinstance(chances, list):
            expected |= {f"probabilities_{i}": part for i, part in enumerate(chances)}
        else:
            expected["probabilities"] = chances
    assert list(got) == list(expected)
    for name, values in expected.items():
        assert got[name].shape == values.shape
        if name == "label":
            assert got[name].tolist() == values.tolist()
        else:
            assert_close(got[name], values, 1e-12)


def check_treelite(model, X):
    got, expected = run_treelite(model, X), answers(model, X)
    if got[0].size > expected.shape[1]:  # outputs of fewer classes are padded
        got = np.hstack([got[:, i, : len(labels)] for i, labels in enumerate(model.classes_)])
    # GTIL's softmax is in float32.
    is_softmax = got.shape[-1] > 2 and hasattr(model, "decision_function")
    assert_close(got, expected, 1e-6 if is_softmax else 1e-12)


def check_xgboost(model, X):
    assert_close(run_xgboost(model, X), answers(model, X), 2e-6)


def check_all(model, X):
    for check in (check_onnx, check_treelite, check_xgboost):
        check(model, X)


@cache
def mixed(seed=0):
    """A frame with every kind of column, and a target that depends on them all."""
    rng = np.random.default_rng(seed)
    X, y = table(N_ROWS, 3, missing=0.1, seed=seed)
    X[rng.random(X.shape) < 0.02] = np.inf
    X[rng.random(X.shape) < 0.02] = -np.inf
    # Other seeds have levels that the first has not.
    few, many, number = (rng.integers(n + seed, size=N_ROWS) for n in (5, 400, 7))
    frame = pd.DataFrame(X.astype(np.float32), columns=["a b", "$k$", "安全特征0"]).assign(
        few=np.array(["b", "安全", "", "a", "é", "new"], dtype=object)[few],
        many=[f"id{level}" for level in many],
        number=pd.Categorical(10 * number - 20),
        own=pd.Categorical(3 * (number + few) % 11),
    )
    for name in ("few", "many", "number"):
        frame[name] = frame[name].mask(rng.random(N_ROWS) < 0.1)
    return frame, y + few % 2 + np.sin(many) + (number % 3 == 0) + 2 * np.isnan(X[:, 0])


class Squared(ge.CustomLoss):
    def value(self, xp, y, raw):
        return (raw - y) ** 2 / 2

    def gradient(self, xp, y, raw):
        return raw - y


class Linked(Squared):
    def inverse_link(self, xp, raw):
        return raw**3


def classes(y, n):
    return y.argsort().argsort() * n // len(y)


TARGETS = {
    "values": lambda y: y,
    "positive": lambda y: np.exp(y / 2),
    "targets": lambda y: np.column_stack([y, np.abs(y), y > 1]),
    "one class": lambda y: np.full(len(y), 7),
    "two": lambda y: classes(y, 2),
    "four": lambda y: np.array(["c", "a", "安全", "b"])[classes(y, 4)],
    "labels": lambda y: np.column_stack([classes(y, 2), classes(y, 4) % 2]),
    "outputs": lambda y: np.column_stack([classes(y, 2), 5 * classes(y, 3)]),
}
Classifier, Regressor = ge.GradientBoostingClassifier, ge.GradientBoostingRegressor
CASES = [
    (Regressor, "values", {}),
    (Regressor, "values", {"loss": "absolute_error"}),
    (Regressor, "values", {"loss": "huber"}),
    (Regressor, "values", {"loss": "quantile", "quantile": [0.3]}),
    (Regressor, "values", {"loss": Squared()}),
    (Regressor, "values", {"n_estimators": 50, "learning_rate": 1.5, "early_stopping_rounds": 2}),
    (Regressor, "values", {"n_estimators": "auto", "learning_rate": 0.5}),
    (Regressor, "values", {"gamma": 1e9}),
    (Regressor, "positive", {"loss": "poisson"}),
    (Regressor, "positive", {"loss": "gamma"}),
    (Regressor, "targets", {}),
    (Regressor, "positive", {"loss": "tweedie"}),
    (Classifier, "two", {}),
    (Classifier, "two", {"loss": "exponential"}),
    (Classifier, "four", {}),
    (Classifier, "four", {"loss": Squared()}),
    (Classifier, "labels", {}),
    (ge.DecisionTreeRegressor, "values", {"max_depth": None}),
    (ge.DecisionTreeClassifier, "four", {"max_depth": None}),
    (ge.DecisionTreeClassifier, "four", {"min_samples_split": 2 * N_ROWS}),
    (ge.RandomForestRegressor, "targets", {}),
    (ge.RandomForestClassifier, "one class", {}),
    (ge.RandomForestClassifier, "two", {"n_estimators": 6, "max_depth": None}),
    (ge.RandomForestClassifier, "four", {}),
    (ge.RandomForestClassifier, "four", {"n_estimators": 4, "voting": "hard"}),
    (ge.RandomForestClassifier, "labels", {}),
    (ge.ExtraTreesClassifier, "outputs", {}),
    (ge.ExtraTreesRegressor, "values", {"max_depth": None}),
    (ge.BaggingRegressor, "values", {"max_features": 0.6, "bootstrap_features": True}),
    (ge.BaggingClassifier, "four", {}),
    (ge.AdaBoostClassifier, "one class", {}),
    (ge.AdaBoostClassifier, "two", {"n_estimators": 8}),
    (ge.AdaBoostClassifier, "four", {"n_estimators": 8}),
    (ge.AdaBoostClassifier, "four", {"algorithm": "M2"}),
    (ge.AdaBoostRegressor, "values", {"n_estimators": 1}),
    (ge.IsolationForest, "values", {"n_estimators": 10}),
    (ge.IsolationForest, "values", {"max_samples": 1}),
]


def fitted(kind, target, **parameters):
    X, y = mixed()
    return small(kind, **parameters).fit(X, TARGETS[target](y))


def both_frames():
    return pd.concat([mixed()[0], mixed(1)[0]], ignore_index=True)


@pytest.mark.parametrize(("kind", "target", "parameters"), CASES)
def test_runtimes_answer_as_the_model(kind, target, parameters):
    check_all(fitted(kind, target, **parameters), both_frames())


@pytest.mark.parametrize("kind", [Classifier, ge.RandomForestClassifier])
def test_warm_start(kind):
    model, (X, y) = fitted(kind, "four", warm_start=True), mixed(1)
    check_all(model.set_params(n_estimators=5).fit(X, TARGETS["four"](y)), both_frames())


def test_a_member_of_an_ensemble():
    X, y = table(missing=0.1)
    X = X.astype(np.float32)
    bag = small(ge.BaggingRegressor, max_features=3).fit(X, y)
    check_all(bag.estimators_[1], X[:, bag.estimators_features_[1]])


@pytest.mark.parametrize(
    ("kind", "target", "parameters", "method"),
    [
        (Classifier, "two", {"loss": "exponential"}, "decision_function"),
        (Classifier, "four", {}, "decision_function"),
        (ge.AdaBoostClassifier, "four", {}, "decision_function"),
        (Regressor, "values", {"loss": Linked()}, "predict"),
    ],
)
def test_raw_scores(kind, target, parameters, method):
    model, X = fitted(kind, target, **parameters), mixed(1)[0]
    expected = getattr(model, method)(X)
    expected = np.cbrt(expected) if kind is Regressor else expected
    assert_close(run_onnx(model, X, raw=True)["raw"], expected, 1e-12)
    assert_close(run_treelite(model, X, raw=True), expected, 1e-12)
    assert_close(run_xgboost(model, X, raw=True), expected, 2e-6)


def test_quantiles_are_sorted():
    settings = {"loss": "quantile", "quantile": [0.45, 0.5, 0.55], "learning_rate": 1.0}
    model, X = fitted(Regressor, "values", **settings), both_frames()
    unsorted = run_treelite(model, X, raw=True)[:, :, 0]
    assert (np.diff(unsorted) < 0).any()
    assert_close(np.sort(unsorted), model.predict(X), 1e-12)
    check_onnx(model, X)
    with pytest.raises(ValueError, match=r"Treelite cannot sort.*to_onnx"):
        export.to_treelite(model)
    if XGBOOST_SORTS:
        check_xgboost(model, X)
    else:
        with pytest.raises(ValueError, match="Upgrade it"):
            export.to_xgboost(model)


def test_only_onnx_has_the_median():
    model, X = fitted(ge.AdaBoostRegressor, "values", n_estimators=8), both_frames()
    assert_array_equal(run_onnx(model, X)["prediction"], model.predict(X))
    model.estimator_weights_ = np.ones(8)  # every row is a tie
    assert_array_equal(run_onnx(model, X)["prediction"], model.predict(X))
    for exporter in EXPORTERS[1:]:
        with pytest.raises(ValueError, match=r"weighted median.*to_onnx"):
            exporter(model)
    with pytest.raises(ValueError, match="no raw scores"):
        export.to_onnx(model, raw=True)


def test_a_row_that_scores_the_offset_is_no_anomaly():
    X = table(101)[0]
    for contamination in (0.03, 0.1, 0.2, 0.25, 0.4, 0.5):
        model = small(ge.IsolationForest, contamination=contamination).fit(X)
        assert (model.decision_function(X) == 0.0).any()
        check_onnx(model, X)


def test_tied_votes_go_to_the_first_class():
    X, y = table(n_classes=2)
    # 49 * (1 / 98) is not 0.5.
    model = small(ge.ExtraTreesClassifier, n_estimators=98, voting="hard").fit(X, y)
    X = table(1000, seed=1)[0]
    assert (model.predict_proba(X) == 0.5).any()
    assert_array_equal(run_onnx(model, X)["probabilities"], model.predict_proba(X))
    assert_array_equal(run_treelite(model, X)[:, 0, 0], model.predict_proba(X)[:, 1])


def around_thresholds(model, X, dtype):
    """Copies of rows, with one value on a threshold of its column or a step to either side."""
    nodes = trees_of(model).nodes
    splits = np.flatnonzero(nodes.feature >= 0)
    on = nodes.threshold[splits].astype(dtype)
    values = np.stack([np.nextafter(on, -np.inf), on, np.nextafter(on, np.inf)], axis=1)
    rows = np.tile(X[:20].astype(dtype), (len(splits), 3, 1, 1))
    rows[np.arange(len(splits)), :, :, nodes.feature[splits]] = values[:, :, None]
    return rows.reshape(-1, X.shape[1])


@pytest.mark.parametrize("kind", [Regressor, ge.RandomForestRegressor, ge.IsolationForest])
def test_values_on_and_beside_thresholds(kind):
    X, y = table(missing=0.05)
    model = small(kind).fit(X, y)
    single, double = (around_thresholds(model, X, dtype) for dtype in (np.float32, np.float64))
    check_all(model, single)
    check_onnx(model, single, dtype=np.float32)
    check_onnx(model, double)
    check_treelite(model, double)
    # XGBoost gives the model's answer for the rounded row, and that is not kept quiet.
    with pytest.warns(UserWarning, match="on or next to a threshold"):
        booster = export.to_xgboost(model)
    with np.errstate(over="ignore"):
        rounded = double.astype(np.float32)
    assert_close(booster.inplace_predict(double), answers(model, rounded), 2e-6)
    with pytest.raises(ValueError, match=r"of the [\d,]+ rows of X down another branch"):
        export.to_xgboost(model, double)
    export.to_xgboost(model, X)


def test_first_above_parts_the_float32_values_as_the_threshold_does():
    limits = np.finfo(np.float32)
    special = [0.0, 1e-50, float(limits.smallest_subnormal), 0.1, 0.5, float(limits.max), 1e300]
    thresholds = np.array([*special, *(-x for x in special), -np.inf])
    cuts = first_above(thresholds)
    assert (cuts > thresholds).all()
    with np.errstate(over="ignore"):
        assert (np.nextafter(cuts, np.float32(-np.inf)) <= thresholds).all()


@pytest.mark.parametrize("kind", [Regressor, ge.DecisionTreeRegressor])
@pytest.mark.parametrize("y", [[0, 0, 0, 0, 1], [0, 1, 1, 1, 1], [0, 0, 0, 1, 0], [3, 1, 4, 2, 5]])
def test_infinity_is_a_value(kind, y):
    X = np.array([-np.inf, 0, 1, np.inf, np.nan])[:, None]
    model = small(kind).fit(X, y)
    check_all(model, np.vstack([X, [[-3.4e38], [3.4e38]]]))
    export.to_xgboost(model)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (1_700_000_000 + np.arange(4), "skips whole numbers"),
        (pd.date_range("2024-03-01", periods=4, freq="s"), "on dates"),
        (1 + 1e-12 * np.arange(4), "no float32 between them"),
        (1e-60 * np.arange(4), "too near 0"),
        (pd.to_datetime(1_700_000_000 * 10**9 + np.array([1, 2, 10**9, 10**9 + 1])), "on dates"),
    ],
)
def test_values_that_only_float64_tells_apart(values, cause):
    X = pd.DataFrame({"fine": values, "other": 0})
    model = ge.DecisionTreeRegressor().fit(X, [3, 1, 4, 2])
    assert model.predict(X).tolist() == [3, 1, 4, 2]
    check_onnx(model, X)
    check_treelite(model, X)
    with pytest.raises(ValueError, match=rf"\['fine'\] have thresholds.*{cause}.*to_onnx"):
        export.to_xgboost(model)
    with pytest.raises(ValueError, match=r"in columns \['fine'\]"):
        export.to_xgboost(model, X)


def test_times_that_lie_far_apart_pass_when_they_are_shown():
    X = pd.DataFrame(
        {"day": pd.date_range("2024-03-01", periods=4), "stay": pd.to_timedelta([1, 2, 2, 1], "h")}
    )
    check_all(ge.DecisionTreeRegressor().fit(X, [3, 1, 4, 2]), X)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_targets_beyond_float32(scale):
    X, y = table()
    model = small(Regressor).fit(X, y * scale)
    check_onnx(model, X)
    check_treelite(model, X)
    with pytest.raises(ValueError, match="too large or too small"):
        export.to_xgboost(model, X)


def test_a_deep_tree():
    X = np.arange(1200.0)[:, None]
    model = ge.DecisionTreeClassifier().fit(X, np.arange(1200) % 2)
    assert model.get_depth() > 1000
    check_all(model, X)


def test_a_sparse_matrix_has_zeros_where_nothing_is_stored():
    X, y = table()
    X = csr_array(np.maximum(X, 0).astype(np.float32))
    check_all(small(Regressor).fit(X, y), X)


@pytest.mark.parametrize(
    "levels",
    [
        ["b", "", " ", "nan"],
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
def test_levels_of_any_type(levels):
    column = pd.Series([*levels, None], dtype=object)
    X = pd.DataFrame({"level": column, "other": 0.0})
    y = np.arange(len(X)) * 7 % 5
    check_all(ge.DecisionTreeRegressor(categorical_features=[0]).fit(X, y), X)


@pytest.mark.parametrize("n_levels", [31, 32, 33, 64, 65, 255, 256, 5000])
def test_any_number_of_levels(n_levels):
    rng = np.random.default_rng(0)
    X = np.tile(rng.permutation(n_levels), 2)[:, None].astype(np.float64)
    y = rng.integers(3, size=n_levels)[X[:, 0].astype(int)]
    model = ge.DecisionTreeClassifier(categorical_features=[0]).fit(X, y)
    X = np.vstack([X, [[np.nan], [-1], [n_levels], [-0.0]]])
    check_all(model, X)
    # Small whole numbers are their own codes, so the runtimes take the array as it is.
    expected = model.predict_proba(X)
    assert_array_equal(run_onnx(model, X, {"x0": X[:, 0]})["probabilities"], expected)
    assert_array_equal(treelite.gtil.predict(export.to_treelite(model), X)[:, 0], expected)
    assert_array_equal(export.to_xgboost(model).inplace_predict(X), expected)


def test_a_split_that_sends_every_level_one_way():
    X, y = mixed()
    X = X[["many"]]
    model = small(ge.RandomForestRegressor, max_depth=2).fit(X, y)
    # Thresholds come from cross-fitted means, which can lie beyond all those of the whole data.
    nodes = trees_of(model).nodes
    nodes.threshold[1:3], nodes.missing_left[1:3] = (-9.0, 9.0), (False, True)
    check_all(model, X)


def test_codes():
    X = pd.DataFrame({"x": 0.5, "city": ["Oslo", "Lima", None], "floor": pd.Categorical([4, 0, 2])})
    model = ge.DecisionTreeRegressor().fit(X, [1, 2, 3])
    assert export.category_codes(model) == {1: {"Oslo": 0, "Lima": 1}, 2: {4: 4, 0: 0, 2: 2}}
    other = pl.DataFrame({"x": [1.0, None], "city": ["Lima", "Pune"], "floor": [3, 4]})
    assert_array_equal(export.as_matrix(model, other), [[1, 1, np.nan], [np.nan, np.nan, 4]])
    with pytest.raises(ValueError, match="Out of place"):
        export.as_matrix(model, X[["city", "x", "floor"]])


def test_onnx_takes_columns_as_they_are():
    model, X = fitted(ge.RandomForestRegressor, "values", max_depth=None), mixed(1)[0]
    text = X[["few", "many"]].fillna("no level")
    inputs = {
        name: text[name].to_numpy(object) if name in text else X[name].to_numpy(np.float64)
        for name in X
    }
    assert_close(run_onnx(model, X, inputs)["prediction"], model.predict(X), 1e-12)


def test_xgboost_recodes_a_frame():
    model, X = fitted(ge.RandomForestRegressor, "values", max_depth=None), mixed()[0][300:]
    X = X.astype({"few": "category", "many": "category"})
    assert_close(reloaded_booster(model, X).inplace_predict(X), model.predict(X), 2e-6)


@pytest.mark.parametrize(
    ("kind", "target"), [(Regressor, "values"), (ge.RandomForestClassifier, "four")]
)
def test_xgboost_explains_as_the_model(kind, target):
    model = fitted(kind, target)
    X = (
        mixed()[0][:50]
        .replace([np.inf, -np.inf], 0)
        .astype({"few": "category", "many": "category"})
    )
    booster = reloaded_booster(model, X)
    contributions = booster.predict(xgboost.DMatrix(X, enable_categorical=True), pred_contribs=True)
    assert_close(np.moveaxis(contributions[..., :-1], -1, 1), shap_values(model, X).values, 1e-4)
    trees = [ge.inspection.tree_table(model, index) for index in range(3)]
    gains = pd.concat(pd.Series(t.gain, t.feature) for t in trees).groupby(level=0).sum()
    assert booster.get_score(importance_type="total_gain") == pytest.approx(dict(gains), rel=1e-5)


def test_base_margin_is_the_offset():
    X, y = table()
    model, offset = small(Regressor, loss="poisson").fit(X, np.exp(y)), np.linspace(-1, 1, len(y))
    got = export.to_xgboost(model, X).inplace_predict(X, base_margin=offset)
    assert_allclose(got, model.predict(X, offset=offset), rtol=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False]),
        np.array([-3, 0, 4], dtype=np.int8),
        np.array([2**63 + 1, 2], dtype=np.uint64),
        np.array([1.0, 2.0], dtype=np.float32),
        np.array([5, 6], dtype=object),
        np.array(["b", "安全", ""], dtype=object),
        np.array(["b", "a"], dtype="T"),
    ],
    ids=str,
)
def test_onnx_labels_keep_their_type(labels):
    X, y = table(n_classes=len(labels))
    model = small(Classifier).fit(X, labels[y])
    check_onnx(model, X)
    if labels.dtype.kind in "biuf":
        assert run_onnx(model, X)["label"].dtype == labels.dtype


@pytest.mark.parametrize("labels", [np.array([b"a", b"b"]), np.array([0, 9], dtype="M8[D]")])
def test_labels_that_onnx_has_no_type_for(labels):
    X, y = table(n_classes=2)
    model = small(Classifier).fit(X, labels[y])
    assert_array_equal(model.classes_[run_onnx(model, X)["class_index"]], model.predict(X))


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


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_what_no_format_takes(exporter):
    X, y = table()
    with pytest.raises(NotFittedError):
        exporter(Regressor())
    with pytest.raises(TypeError, match="got sklearn"):
        exporter(Ridge().fit(X, y))
    with pytest.raises(TypeError, match=r"made of sklearn\..*Ridge"):
        exporter(small(ge.BaggingRegressor, estimator=Ridge()).fit(X, y))
    with pytest.raises(ValueError, match=r"Linked\.inverse_link.*raw=True"):
        exporter(small(Regressor, loss=Linked()).fit(X, y))
    with pytest.raises(ValueError, match="raw"):
        exporter(small(Regressor).fit(X, y), raw="no")


def test_onnx_input_dtype_is_checked():
    with pytest.raises(ValueError, match="float32 or float64"):
        export.to_onnx(fitted(Regressor, "values"), dtype=np.int32)


def test_models_that_are_too_large(monkeypatch):
    model = fitted(ge.RandomForestClassifier, "four", max_depth=9)
    size = export.to_onnx(model).ByteSize()
    monkeypatch.setattr("gpuensemble.export.onnx.TAIL_BYTES", 1000)
    monkeypatch.setattr(onnx_trees, "MOST_BYTES", size * 3 // 2)
    export.to_onnx(model)
    monkeypatch.setattr(onnx_trees, "MOST_BYTES", size - 1)
    with pytest.raises(ValueError, match=r"GiB in ONNX.*to_treelite"):
        export.to_onnx(model)
    monkeypatch.setattr(level_lists, "MOST_CODES", 3000)
    with pytest.raises(ValueError, match=r"'many'.*to_onnx"):
        export.to_treelite(model)


def test_lists_are_the_same_in_small_batches(monkeypatch):
    model = fitted(ge.RandomForestRegressor, "values", max_depth=6)
    whole = export.to_treelite(model).serialize_bytes()
    monkeypatch.setattr(level_lists, "BATCH_SIZE", 1000)
    assert export.to_treelite(model).serialize_bytes() == whole


@pytest.mark.parametrize("name", ["onnx", "treelite", "xgboost"])
def test_a_missing_package_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "gpuensemble.export.onnx_graph", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f'"{name}" extra'):
        getattr(export, f"to_{name}")(Regressor())
