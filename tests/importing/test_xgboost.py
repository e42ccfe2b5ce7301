import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

from gpuensemble import export, import_model, inspection
from tests.importing.support import (
    assert_close,
    assert_same_predictions,
    assert_survives_storage,
    codes_of,
    frame,
    hard_rows,
    table,
    target,
)

xgb = pytest.importorskip("xgboost")
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

SMALL = {"n_estimators": 5, "max_depth": 4, "n_jobs": 1}
VECTORS = {"multi_strategy": "multi_output_tree"}
CASES = [
    ("real", {}),
    ("real", {"objective": "reg:absoluteerror"}),
    ("real", {"objective": "reg:pseudohubererror"}),
    ("real", {"objective": "reg:quantileerror", "quantile_alpha": 0.9}),
    ("real", {"objective": "reg:quantileerror", "quantile_alpha": np.array([0.45, 0.5, 0.55])}),
    ("real", {"booster": "dart", "rate_drop": 0.5}),
    ("real", {"gamma": 20, "tree_method": "exact"}),
    ("real", {"gamma": 1e9}),
    ("targets", {}),
    ("targets", VECTORS),
    ("positive", {"objective": "count:poisson"}),
    ("positive", {"objective": "reg:gamma"}),
    ("positive", {"objective": "reg:tweedie", "tweedie_variance_power": 1.2}),
    ("positive", {"objective": "survival:cox"}),
    ("fraction", {"objective": "reg:logistic"}),
    ("binary", {}),
    ("binary", {"objective": "binary:logitraw"}),
    ("binary", {"objective": "binary:hinge"}),
    ("labels", {}),
    ("classes", {"num_parallel_tree": 2, "subsample": 0.7}),
    ("classes", {"objective": "multi:softmax"}),
    ("classes", VECTORS),
]


def assert_same_shap_values(model, booster, X, **options):
    theirs = booster.predict(xgb.DMatrix(X, enable_categorical=True, **options), pred_contribs=True)
    ours = inspection.shap_values(model, X)
    assert_close(np.moveaxis(ours.values, 1, -1), theirs[..., :-1])
    assert_close(ours.base_values, theirs[..., -1])


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_a_model_predicts_and_explains_as_the_original(kind, options):
    X, y = table()
    has_classes = kind in ("binary", "labels", "classes")
    original = (xgb.XGBClassifier if has_classes else xgb.XGBRegressor)(**SMALL, **options)
    model = import_model(original.fit(X, target(y, kind)))
    rows, booster = hard_rows(model, X), original.get_booster()
    assert_same_predictions(model, original, rows)
    assert_same_predictions(model, original, rows.astype(np.float32))
    assert_survives_storage(model, rows)
    for file_format in ("json", "ubj"):
        twin = import_model(booster.save_raw(file_format))
        if type(twin) is type(model):
            assert_array_equal(twin.predict(rows), model.predict(rows))
    if "multi_strategy" not in options and model.tree_ensemble_.link.name != "sort":
        assert_same_shap_values(model, booster, X[:40])
        gains = booster.get_score(importance_type="total_gain")
        gains = np.array([gains.get(f"f{k}", 0.0) for k in range(5)])
        assert_close(model.feature_importances_, gains / (gains.sum() or 1.0))


def test_the_softmax_of_two_classes_ranking_and_survival():
    X, y = table()
    options = {"nthread": 1, "max_depth": 3}
    rows = xgb.DMatrix(X, target(y, "binary"), qid=np.arange(len(y)) // 20)
    ranker = xgb.train(options | {"objective": "rank:ndcg"}, rows, 3)
    assert_close((model := import_model(ranker)).predict(X), ranker.predict(rows))
    assert model.score(X, target(y, "binary"), groups=np.arange(len(y)) // 20) > 0.8
    assert_survives_storage(model, X)
    rows = xgb.DMatrix(X, target(y, "binary"))
    softmax = xgb.train(options | {"objective": "multi:softprob", "num_class": 2}, rows, 3)
    assert_close(import_model(softmax).predict_proba(X), softmax.predict(rows))
    times = target(y, "positive")
    rows = xgb.DMatrix(X, label_lower_bound=times, label_upper_bound=times)
    survival = xgb.train(options | {"objective": "survival:aft"}, rows, 3)
    assert_close((model := import_model(survival)).predict(X), survival.predict(rows))
    assert_close(model.predict_survival_function(X[:1], model.predict(X[:1])), [[0.5]])
    assert_survives_storage(model, X)


def test_a_label_that_never_varies():
    X, y = table()
    original = xgb.XGBClassifier(**SMALL).fit(X, np.column_stack([y > 0, y > 99, y > -99]) * 1)
    margins = original.predict(X, output_margin=True)
    assert_close(import_model(original).decision_function(X), margins)


def test_early_stopping_counts_as_in_the_original(tmp_path):
    (X, y), (X_val, y_val) = table(), table(seed=1)
    original = xgb.XGBRegressor(learning_rate=1.0, early_stopping_rounds=3, n_jobs=1)
    original.fit(X, y, eval_set=[(X_val, y_val)], verbose=False).save_model(tmp_path / "a.json")
    booster, best = original.get_booster(), original.predict(X)
    for source in (original, tmp_path / "a.json", str(tmp_path / "a.json")):
        assert_close(import_model(source).predict(X), best)
    assert_close(import_model(booster, rounds="best").predict(X), best)
    for model in (import_model(booster), import_model(original, rounds="all")):
        assert_close(model.predict(X), booster.inplace_predict(X))
        assert model.best_iteration_ == original.best_iteration == model.n_estimators_ - 4


@pytest.mark.parametrize("missing", [np.nan, 0.0, -1.1])
def test_missing_values_and_unstored_entries(missing):
    X, y = table()
    X[::7, 0] = -1.1
    sparse = csr_matrix(X)
    sparse.data[::11] = 0.0
    original = xgb.XGBRegressor(**SMALL, missing=missing).fit(sparse, y)
    model = import_model(original)
    X[::14, 0] = np.float32(-1.1)
    for rows in (X, X[:2], X.astype(np.float32), sparse, sparse[:2]):
        assert_same_predictions(model, original, rows)
    assert_same_shap_values(model, original.get_booster(), sparse[:40], missing=missing)
    assert_survives_storage(model, sparse)
    assert_close(original.predict(export.as_matrix(model, sparse)), original.predict(sparse))
    from_file = import_model(original.get_booster().save_raw(), missing=missing)
    assert_array_equal(from_file.predict(X), model.predict(X))


@pytest.mark.parametrize("n_categories", [7, 700])
def test_categories_by_name_and_by_code(n_categories):
    X, y = frame(n_categories, 3000)
    X["town"] = X.town.cat.rename_categories(lambda name: name[1:] + "th")
    options = {"n_estimators": 12, "n_jobs": 1, "enable_categorical": True}
    original = xgb.XGBRegressor(**options).fit(X, y)
    model, codes = import_model(original), codes_of(X)
    assert model.feature_names_in_.tolist() == list(X)
    assert (model.tree_ensemble_.trees.nodes.sets.shape[1] > 4) == (n_categories > 256)
    reordered = X.assign(town=X.town.cat.reorder_categories(X.town.cat.categories[::-1]))
    for rows in (X, reordered[list(X)[::-1]], X.astype({"town": object, "size": int})):
        assert_close(model.predict(rows), original.predict(X))
    assert_same_shap_values(model, original.get_booster(), X[:40])
    assert_survives_storage(model, X)
    assert_close(model.predict(X[:5].to_dict("records")), original.predict(X[:5]))
    unseen = X.assign(town=X.town.cat.rename_categories({"1th": "new"}))
    for either in (original, model):
        with pytest.raises(ValueError, match="category"):
            either.predict(unseen)

    codes[:100, 1] = np.resize([5000, -1, -0.5, 2.5, np.nan], 100)
    assert_same_predictions(model, original, codes)
    unnamed = xgb.XGBRegressor(**options, feature_types=["q", "c", "c"]).fit(codes_of(X), y)
    model = import_model(unnamed)
    assert_same_predictions(model, unnamed, codes)
    assert_survives_storage(model, codes)
    with pytest.warns(UserWarning, match="has feature names"):
        assert_close(model.predict(X), unnamed.predict(codes_of(X)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int8])
def test_the_largest_integers_as_names(dtype):
    pytest.importorskip("xgboost", "3.4", "older releases cannot read their own such models")
    y = np.arange(90) % 3
    names = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
    X = frame(n_rows=90)[0][["a b"]].assign(code=names[y]).astype({"code": "category"})
    original = xgb.XGBRegressor(**SMALL, enable_categorical=True).fit(X, y)
    assert_same_predictions(import_model(original), original, X)


def test_a_fit_goes_on_from_an_imported_model():
    X, y = frame()
    X["town"] = X.town.cat.rename_categories(lambda name: name[1:] + "th")
    original = xgb.XGBRegressor(**SMALL, enable_categorical=True).fit(X, y)
    model = import_model(original).set_params(warm_start=True, n_estimators=15).fit(X, y)
    assert_close(list(model.staged_predict(X))[4], original.predict(X))
    assert model.score(X, y) > original.score(X, y) + 0.02


@pytest.mark.parametrize("missing", [np.nan, -1.0])
def test_exports_predict_the_same(missing):
    runtime = pytest.importorskip("onnxruntime")
    X, y = frame(700, 3000)
    X = np.nan_to_num(codes_of(X), nan=missing)
    options = {"feature_types": ["q", "c", "c"], "enable_categorical": True, "missing": missing}
    original = xgb.XGBRegressor(n_estimators=12, n_jobs=1, **options).fit(X, y)
    model = import_model(original)
    X[:50, 1], X[50:100, 0] = 5000, missing
    session = runtime.InferenceSession(export.to_onnx(model).SerializeToString())
    for inputs in (export.onnx_inputs(model, X), {f"x{k}": X[:, k].copy() for k in range(3)}):
        assert_close(session.run(None, inputs)[0], original.predict(X))
    with pytest.raises(ValueError, match="use_codes"):
        export.to_xgboost(model)
    booster = export.to_xgboost(model, use_codes=True)
    assert_close(booster.inplace_predict(export.as_matrix(model, X)), original.predict(X))
