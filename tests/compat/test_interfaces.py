"""What needs no original library: files, refusals, callbacks and scikit-learn's tools."""

import pickle
import subprocess
import sys
import threading

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import gpuensemble.lightgbm as lgb
import gpuensemble.xgboost as xgb

rng = np.random.default_rng(0)
X = pd.DataFrame({"a": rng.normal(size=300), "b": rng.integers(4, size=300)})
X["$kind$"] = pd.Categorical(rng.choice(["p", "q", "r"], 300))
y = ((X["a"] + (X["$kind$"] == "q") + rng.normal(size=300)) > 0).astype(int)


def squared_error(y, raw):
    return raw - y, np.ones_like(raw)


def test_neither_library_is_needed(tmp_path):
    program = """
import sys
sys.modules.update(xgboost=None, lightgbm=None, matplotlib=None)
import gpuensemble.lightgbm as lgb, gpuensemble.xgboost as xgb
X, y = [[x] for x in range(60)], [0] * 30 + [1] * 30
xgb.XGBClassifier(n_estimators=2).fit(X, y).save_model(sys.argv[1])
assert xgb.Booster(model_file=sys.argv[1]).inplace_predict([[59]]) > 0.5
assert lgb.LGBMClassifier(n_estimators=2).fit(X, y).score(X, y) == 1
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.json"], check=True)


@pytest.mark.parametrize("objective", ["binary:logistic", "binary:hinge", squared_error])
def test_xgboost_models_survive_files_and_pickles(objective, tmp_path):
    labels = np.array(["no", "yes"])[y]
    model = xgb.XGBClassifier(objective=objective, early_stopping_rounds=3)
    model.fit(X[:200], labels[:200], eval_set=[(X[200:], labels[200:])], verbose=False)
    model.save_model(tmp_path / "model.ubj")
    loaded = xgb.XGBClassifier()
    loaded.load_model(tmp_path / "model.ubj")
    for other in loaded, pickle.loads(pickle.dumps(model)):
        assert other.best_iteration == model.get_booster().num_boosted_rounds() - 4
        assert other.get_booster().get_score("", "gain") == model.get_booster().get_score(
            "", "gain"
        )
        assert_array_equal(other.predict_proba(X), model.predict_proba(X))
        assert_array_equal(other.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="it is XGBoost's"):
        lgb.Booster(model_file=tmp_path / "model.ubj")
    with pytest.raises(ValueError, match="cannot read the model"):
        xgb.Booster(model_file=model.get_booster().save_raw()[:-50])


@pytest.mark.parametrize("objective", ["binary", "poisson", "huber", squared_error])
def test_lightgbm_models_survive_files_and_pickles(objective, tmp_path):
    model = lgb.LGBMRegressor(objective=objective, n_estimators=5).fit(X, y)
    model.booster_.save_model(tmp_path / "model.txt", num_iteration=3)
    loaded = lgb.Booster(model_file=tmp_path / "model.txt")
    assert loaded.feature_name() == list(X)
    assert_array_equal(loaded.predict(X), model.predict(X, num_iteration=3))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (xgb.XGBClassifier(booster="dart"), "does not support XGBoost's booster='dart'"),
        (xgb.XGBClassifier(booster="gblinear"), "gblinear"),
        (xgb.XGBClassifier(rate_drop=0.1), "rate_drop"),
        (xgb.XGBClassifier(num_parallel_tree=4), "num_parallel_tree"),
        (xgb.XGBRegressor(objective="reg:other"), "objective 'reg:other'"),
        (xgb.XGBRegressor(early_stopping_rounds=2), "validation set"),
        (lgb.LGBMClassifier(boosting_type="dart"), "does not support LightGBM's boosting_type"),
        (lgb.LGBMClassifier(boosting="goss"), "goss"),
        (lgb.LGBMClassifier(extra_tree="true"), "extra_tree"),
        (lgb.LGBMClassifier(feature_contri=[1, 1, 0.5]), "feature_contri"),
        (lgb.LGBMClassifier(interaction_constraints=[[0, 1]]), "leave out"),
        (lgb.LGBMClassifier(is_unbalance=True, scale_pos_weight=2), "not both"),
    ],
)
def test_what_cannot_be_done_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [(y[1:], None, "labels of shape"), (y.where(y > 0), None, "NaN"), (y, 0 * y, "not all zero")],
)
def test_bad_labels_and_weights_are_named(labels, weights, message):
    with pytest.raises(ValueError, match=message):
        lgb.LGBMRegressor().fit(X, labels, weights)


def test_only_parameters_that_cannot_matter_pass_in_silence():
    xgb.XGBRegressor(n_estimators=1, verbosity=0, tree_method="hist", nthread=1).fit(X, y)
    lgb.LGBMRegressor(n_estimators=1, force_col_wise=True, extra_trees="false").fit(X, y)
    with pytest.warns(UserWarning, match="cat_smooth=3 has no effect"):
        lgb.LGBMRegressor(n_estimators=1, cat_smooth=3).fit(X, y)
    with pytest.warns(UserWarning, match=r"no parameters \['num_leaves'\]"):
        xgb.XGBRegressor(n_estimators=1, num_leaves=3).fit(X, y)


@pytest.mark.parametrize("kind", [xgb.XGBClassifier, lgb.LGBMClassifier])
def test_keywords_are_parameters_to_scikit_learn(kind):
    model = clone(kind(n_estimators=5, seed=3))
    assert model.get_params()["seed"] == 3
    grid = {f"{kind.__name__.lower()}__lambda": [1e9, 1]}
    search = GridSearchCV(make_pipeline(model), grid, cv=2, scoring="neg_log_loss").fit(X, y)
    assert search.best_index_ == 1
    assert search.best_estimator_.feature_names_in_.tolist() == list(X)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_missing_marks_a_value_in_frames(frame):
    marked = frame({"a": X["a"].tolist(), "b": X["b"].tolist(), "c": X["$kind$"].tolist()})
    with_nan = X.assign(b=X["b"].where(X["b"] != 2))
    ours = xgb.XGBRegressor(n_estimators=3, missing=2).fit(marked, y + (X["b"] == 2))
    plain = xgb.XGBRegressor(n_estimators=3).fit(with_nan, y + (X["b"] == 2))
    assert_allclose(ours.predict(marked), plain.predict(with_nan))


def test_logs_have_the_form_of_the_originals(capsys):
    xgb.XGBRegressor(n_estimators=4).fit(X, y, eval_set=[(X, y)], verbose=2)
    lgb.LGBMRegressor(n_estimators=4).fit(
        X, y, eval_X=X, eval_y=y, callbacks=[lgb.log_evaluation(4)]
    )
    starts = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert starts == [f"[{k}]\tvalidation_0-rmse" for k in (0, 2, 3)] + ["[4]\ttraining's l2"]


@pytest.mark.parametrize("where", ["callback", "fold"])
def test_an_error_ends_all_folds(where):
    calls = []

    def fail_later(*arguments):
        calls.append(arguments)
        if len(calls) == 5:
            raise KeyError("mine")
        return "zero", 0.0, False

    options = {"callbacks": [fail_later]} if where == "callback" else {"feval": fail_later}
    n_threads = threading.active_count()
    with pytest.raises(KeyError, match="mine"):
        lgb.cv({}, lgb.Dataset(X, y), nfold=3, **options)
    assert threading.active_count() == n_threads


def test_plots_show_the_importances_and_metrics():
    matplotlib.use("agg")
    ours = lgb.LGBMRegressor(n_estimators=3).fit(X, y, eval_set=[(X, y)])
    theirs = xgb.XGBRegressor(n_estimators=3).fit(X, y)
    ax = lgb.plot_importance(ours, max_num_features=2, figsize=(3, 3), title="T", color="red")
    assert [bar.get_width() for bar in ax.patches] == sorted(ours.feature_importances_)[-2:]
    assert {text.get_text() for text in xgb.plot_importance(theirs).get_yticklabels()} == set(X)
    curve = lgb.plot_metric(ours).lines[0].get_ydata()
    assert list(curve) == ours.evals_result_["training"]["l2"]
    assert xgb.plot_tree(theirs, tree_idx=1).texts
    assert lgb.plot_tree(ours).texts
    pyplot.close("all")
