import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

from gpuensemble import import_model, inspection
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

lgb = pytest.importorskip("lightgbm")
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

SMALL = {"n_estimators": 5, "min_child_samples": 5, "n_jobs": 1, "verbose": -1}
FOREST = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}
CASES = [
    ("real", {}),
    ("real", {"zero_as_missing": True}),
    ("real", {"use_missing": False}),
    ("real", {"reg_sqrt": True}),
    ("real", {"objective": "quantile", "alpha": 0.2}),
    ("real", {"objective": "huber", "boosting_type": "dart"}),
    ("real", {"min_split_gain": 1e9}),
    ("real", FOREST),
    ("positive", {"objective": "poisson"}),
    ("positive", {"objective": "tweedie"}),
    ("fraction", {"objective": "cross_entropy"}),
    ("fraction", {"objective": "cross_entropy_lambda"}),
    ("binary", {}),
    ("binary", {"sigmoid": 0.3}),
    ("classes", {}),
    ("classes", {"objective": "multiclassova", "sigmoid": 2.0}),
    ("classes", FOREST),
]


def assert_same_shap_values(model, original, X):
    ours = inspection.shap_values(model, X)
    theirs = original.predict(X, pred_contrib=True).reshape(*ours.base_values.shape, -1)
    assert_close(np.moveaxis(ours.values, 1, -1), theirs[..., :-1])
    assert_close(ours.base_values, theirs[..., -1])


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
def test_a_model_predicts_and_explains_as_the_original(kind, options, tmp_path):
    X, y = table()
    y = target(y, kind)
    if kind in ("binary", "classes"):
        original = lgb.LGBMClassifier(**SMALL, **options).fit(X, np.array(["a", "b", "c"])[y])
    else:
        original = lgb.LGBMRegressor(**SMALL, **options).fit(X, y)
    model = import_model(original)
    rows = hard_rows(model, X)
    for given in (rows, rows.astype(np.float32), csr_matrix(X)):
        assert_same_predictions(model, original, given)
    assert_survives_storage(model, rows)
    assert_same_shap_values(model, original, X[:40])
    gains = original.booster_.feature_importance("gain")
    assert_close(model.feature_importances_, gains / (gains.sum() or 1.0))
    original.booster_.save_model(tmp_path / "model.txt")
    for source in (tmp_path / "model.txt", original.booster_.model_to_string(), original.booster_):
        twin = import_model(source)
        predict = getattr(twin, "predict_proba", twin.predict)
        assert_close(
            predict(X)[:, 1] if kind == "binary" else predict(X), original.booster_.predict(X)
        )


def test_early_stopping_keeps_the_best_round():
    (X, y), (X_val, y_val) = table(), table(seed=1)
    booster = lgb.train(
        {"learning_rate": 1.0, "verbose": -1, "num_threads": 1, "early_stopping_round": 3},
        lgb.Dataset(X, y),
        valid_sets=[lgb.Dataset(X_val, y_val)],
        keep_training_booster=True,
    )
    assert_close(import_model(booster).predict(X), booster.predict(X))
    assert import_model(booster, rounds="all").n_estimators_ == booster.best_iteration + 3


@pytest.mark.parametrize("n_categories", [7, 700])
def test_categories_by_name_and_by_code(n_categories):
    X, y = frame(n_categories, 6000)
    options = SMALL | {"n_estimators": 12, "cat_smooth": 1, "min_data_per_group": 5}
    original = lgb.LGBMRegressor(**options).fit(X, y)
    model, codes = import_model(original), codes_of(X)
    assert model.categories_[2] == [0, 1, 900]
    assert (model.tree_ensemble_.trees.nodes.sets.shape[1] > 4) == (n_categories > 256)
    later = X.assign(town=X.town.cat.set_categories(["new", *X.town.cat.categories[::-1]]))
    later.loc[:50, "town"] = "new"
    codes[:100, 1] = np.resize([5000, -1, -0.5, 2.5, np.nan], 100)
    for rows in (X, later, codes, csr_matrix(codes)):
        assert_same_predictions(model, original, rows)
    assert_same_shap_values(model, original, X[:40])
    assert_survives_storage(model, later)
    assert_close(model.predict(later[48:53].to_dict("records")), original.predict(later[48:53]))

    codes = codes_of(X) * [1, 101, 1]
    unnamed = lgb.LGBMRegressor(**options).fit(codes, y, categorical_feature=[1, 2])
    codes[:50, 1] += 1
    assert_same_predictions(import_model(unnamed), unnamed, codes)


@pytest.mark.parametrize("declared", ["auto", ["count"], ["town", "count"]])
def test_categorical_columns_that_are_not_the_categorical_features(declared):
    X, y = frame()
    X["count"], X["size"] = np.arange(len(X)) % 3, X["size"].cat.as_ordered()
    X = X if declared == "auto" else X.drop(columns="town" if len(declared) == 1 else "a b")
    original = lgb.LGBMRegressor(**SMALL).fit(X, y + X["count"] % 2, categorical_feature=declared)
    model = import_model(original)
    later = X.assign(size=pd.Categorical(X["size"].tolist(), [900, 0, 1]))
    assert_close(model.predict(later), original.predict(X))
    assert_array_equal(model.predict(codes_of(X)), model.predict(X))
    assert_survives_storage(model, later)
