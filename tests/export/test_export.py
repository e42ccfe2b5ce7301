"""Every family of models answers alike in each runtime, or is refused."""

import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import gpuensemble as ge
from gpuensemble import export
from gpuensemble.export import category_lists, onnx_trees
from gpuensemble.inspection import shap_values
from tests.export_cases import (
    EXPORTERS,
    IS_RECENT_XGBOOST,
    N_ROWS,
    TARGETS,
    Classifier,
    Linked,
    Regressor,
    Squared,
    assert_close,
    both_frames,
    check_all,
    check_onnx,
    check_xgboost,
    fitted,
    mixed,
    reloaded_booster,
    run_onnx,
    run_treelite,
    run_xgboost,
    to_treelite,
    xgboost,
)
from tests.support import small, table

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
        to_treelite(model)
    if IS_RECENT_XGBOOST:
        check_xgboost(model, X)


def test_what_xgboost_lacks_before_3_4(monkeypatch):
    monkeypatch.setattr(xgboost, "__version__", "3.3.0")
    X, y = pd.DataFrame({"city": ["Oslo", "Bogotá"]}), [1.0, 2.0]
    with pytest.raises(ValueError, match=r"XGBoost 3\.3\.0 cannot sort"):
        export.to_xgboost(small(Regressor, loss="quantile", quantile=[0.1, 0.9]).fit(X, y))
    with pytest.warns(UserWarning, match="not ASCII"):
        export.to_xgboost(small(Regressor).fit(X, y))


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


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_code_that_changes_the_predictions_is_refused_wherever_it_is(exporter):
    class Doubling:
        def predict(self, X):
            return 2 * super().predict(X)

    X, y = table()
    loss, patched = Squared(), small(Regressor).fit(X, y)
    loss.inverse_link = lambda xp, raw: xp.exp(raw)
    patched.predict = np.exp
    with pytest.raises(ValueError, match=r"Squared\.inverse_link.*raw=True"):
        exporter(small(Regressor, loss=loss).fit(X, y))
    with pytest.raises(ValueError, match="takes no inverse_link"):
        small(Classifier, loss=loss).fit(X, y > 0)
    for model in (patched, type("Own", (Doubling, Regressor), {})(n_estimators=2).fit(X, y)):
        with pytest.raises(ValueError, match=r"a predict of its own.*raw=True"):
            exporter(model)


@pytest.mark.parametrize("target", ["two", "four"])
@pytest.mark.parametrize(
    "kind",
    [Classifier, ge.RandomForestClassifier, ge.DecisionTreeClassifier, ge.AdaBoostClassifier],
)
def test_xgbclassifier_predicts_the_index_of_the_class(kind, target):
    model, X = fitted(kind, target), mixed()[0]
    wrapper, matrix = xgboost.XGBClassifier(n_jobs=1), export.as_matrix(model, X)
    wrapper.load_model(reloaded_booster(model, X).save_raw())
    assert_close(wrapper.predict_proba(matrix), model.predict_proba(X), 2e-6)
    assert_array_equal(model.classes_[wrapper.predict(matrix)], model.predict(X))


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
    monkeypatch.setattr(category_lists, "MOST_CODES", 3000)
    with pytest.raises(ValueError, match=r"'many'.*to_onnx"):
        to_treelite(model)


@pytest.mark.parametrize("name", ["onnx", "treelite", "xgboost"])
def test_a_missing_package_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "gpuensemble.export.onnx_graph", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f'"{name}" extra'):
        getattr(export, f"to_{name}")(Regressor())
