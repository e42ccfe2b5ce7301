"""The same calls on the original libraries and on ours."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gpuensemble.lightgbm
import gpuensemble.xgboost
from bench import compat

XGB = gpuensemble.xgboost, pytest.importorskip("xgboost")
LGB = gpuensemble.lightgbm, pytest.importorskip("lightgbm")
pytestmark = pytest.mark.filterwarnings(
    "ignore:The argument 'eval_set'", "ignore:Usage of np.ndarray subset"
)

# With few values in a column, all libraries have the same candidates, and so grow the same trees.
N = 1200
rng = np.random.default_rng(0)
X = rng.integers(-4, 8, (N, 5)).astype(float)
signal = (X[:, 0] + np.sin(X[:, 1]) * 3 + X[:, 2] * X[:, 3] / 5) / 5 + rng.normal(size=N) / 2
Y = SimpleNamespace(
    real=signal * 30 + 100,
    positive=np.exp(signal) * 7,
    share=1 / (1 + np.exp(-signal)),
    binary=(signal > 1) * 1,
    classes=np.digitize(signal, [0, 1]),
)
WEIGHTS = rng.uniform(0.05, 0.6, N) * (np.arange(N) % 50 > 0)
PENALTIES = {"max_depth": 3, "reg_lambda": 8, "reg_alpha": 0.5, "min_child_weight": 3}
# LightGBM gives up on a feature below a node that it could not split.
STUMPS = PENALTIES | {"max_depth": 1}


def assert_same(function, libraries, tolerance=2e-4):
    ours, theirs = map(function, libraries)
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert np.shape(ours[name]) == np.shape(value), name
        scale = tolerance * np.abs(value).max()
        assert_allclose(ours[name], value, rtol=0, atol=scale, err_msg=name)


def flat(log):
    return {f"{data} {name}": values for data, own in log.items() for name, values in own.items()}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("objective", "y", "more"),
    [
        ("reg:squarederror", Y.real, {"gamma": 3000, "eval_metric": ["mae", "mape", "rmse"]}),
        ("reg:squarederror", Y.real, {"base_score": 3, "monotone_constraints": "(0,1)"}),
        ("reg:squarederror", Y.real, {"interaction_constraints": "[[2, 3]]"}),
        ("reg:squarederror", Y.real, {"grow_policy": "lossguide", "max_leaves": 5}),
        ("reg:squarederror", np.column_stack([Y.real, Y.positive]), {}),
        ("reg:squaredlogerror", Y.share, {"reg_alpha": 0}),
        ("reg:pseudohubererror", signal, {"huber_slope": 2}),
        ("reg:absoluteerror", Y.real, {}),
        ("reg:quantileerror", Y.real, {"quantile_alpha": [0.2, 0.7]}),
        ("reg:logistic", Y.share, {}),
        ("reg:gamma", Y.positive, {}),
        ("reg:tweedie", Y.positive, {"tweedie_variance_power": 1.3}),
        ("count:poisson", Y.positive, {"gamma": 20}),
        ("binary:logistic", Y.binary, {"eval_metric": ["error", "error@0.7", "auc", "logloss"]}),
        ("binary:logistic", Y.binary, {"scale_pos_weight": 3}),
        ("binary:logistic", Y.binary, {"max_delta_step": 0.5}),
        ("binary:logitraw", Y.binary, {"eval_metric": "auc"}),
        ("multi:softprob", Y.classes, {"num_class": 3, "eval_metric": ["merror", "auc"]}),
        ("multi:softprob", Y.binary, {"num_class": 2}),
        ("multi:softmax", Y.classes + 1, {"num_class": 4}),
    ],
)
def test_xgboost_grows_the_same_trees(objective, y, more, weights):
    clips_steps = objective == "count:poisson" or {"monotone_constraints", "max_delta_step"} & {
        *more
    }
    if clips_steps or objective in ("reg:absoluteerror", "reg:quantileerror"):
        pytest.importorskip("xgboost", "3.4")  # which we follow, and which changed these

    def results(xgb):
        data, log = xgb.DMatrix(X, y, weight=weights), {}
        params = {"objective": objective, "nthread": 1, **PENALTIES, **more}
        model = xgb.train(params, data, 4, evals=[(data, "a")], evals_result=log, verbose_eval=0)
        scores = {
            kind: list(model.get_score(importance_type=kind).values())
            for kind in ["weight", "gain", "total_cover"]
        }
        return flat(log) | {
            "value": model.predict(data),
            "range": model.predict(data, output_margin=True, iteration_range=(1, 3)),
            "contributions": model.predict(data.slice(range(9)), pred_contribs=True),
            **scores,
        }

    assert_same(results, XGB)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("objective", "y", "more"),
    [
        ("regression", Y.real, {"min_split_gain": 3000, "metric": "l1,rmse,mape,l2,r2"}),
        ("mse", Y.real, {"max_depth": 0, "num_leaves": 4, "max_leaves": 9, "mc": [0, 1, 0, 0, 0]}),
        ("huber", signal, {"alpha": 0.5, "boost_from_average": False}),
        ("fair", signal, {}),
        ("poisson", Y.positive, {}),
        ("gamma", Y.positive, {"metric": ["gamma", "gamma_deviance"]}),
        ("tweedie", Y.positive, {"bagging_fraction": 0.5}),
        ("binary", Y.binary, {"is_unbalance": True, "metric": ["auc", "average_precision"]}),
        ("binary", Y.binary, {"scale_pos_weight": 3, "metric": ["binary", "binary_error"]}),
        ("binary", Y.binary * 2 - 1, {"metric": ["binary", "binary_error", "auc"]}),
        ("xentropy", Y.share, {}),
        ("multiclass", Y.classes, {"num_class": 3, "metric": ["multi_error", "multi_logloss"]}),
        ("multiclassova", Y.classes, {"num_class": 3}),
    ],
)
def test_lightgbm_grows_the_same_trees(objective, y, more, weights):
    def results(lgb):
        data, log = lgb.Dataset(X, y, weight=weights), {}
        params = {"objective": objective, "verbose": -1, "n_jobs": 1, "min_data": 1}
        record = [lgb.record_evaluation(log)]
        model = lgb.train(params | STUMPS | more, data, 6, [data], callbacks=record)
        return flat(log) | {
            "value": model.predict(X),
            "range": model.predict(X, raw_score=True, start_iteration=1, num_iteration=2),
            "leaves": model.predict(X, pred_leaf=True).max(axis=0),
            "total": model.predict(X[:9], pred_contrib=True).sum(axis=1),
            "split": model.feature_importance(),
            "gain": model.feature_importance("gain"),
        }

    assert_same(results, LGB)


def logistic(y, raw):
    p = 1 / (1 + np.exp(-raw))
    return p - y, p * (1 - p)


def brier(y, p):
    return np.mean((y - p) ** 2)


def test_xgboost_estimators_stop_continue_and_take_margins_and_functions():
    def results(xgb):
        sets = [(X[:900], Y.binary[:900]), (X[900:], Y.binary[900:])]
        model = xgb.XGBClassifier(learning_rate=1, early_stopping_rounds=2, n_jobs=1, **PENALTIES)
        model.fit(*sets[0], eval_set=sets, verbose=False)
        more = xgb.XGBClassifier(n_estimators=2, n_jobs=1, **PENALTIES)
        more.fit(X, Y.binary, xgb_model=model.get_booster()[:2])
        ones = Y.classes < 2
        partly = xgb.XGBClassifier(n_estimators=2, **PENALTIES).fit(X, Y.classes)
        partly.fit(X[ones], Y.classes[ones], xgb_model=partly.get_booster())
        custom = xgb.XGBClassifier(
            objective=logistic, eval_metric=brier, n_estimators=3, **PENALTIES
        )
        custom.fit(*sets[0], eval_set=sets, verbose=False)
        offset = xgb.XGBRegressor(n_estimators=3, **PENALTIES).fit(X, Y.real, base_margin=X[:, 4])
        rates = [xgb.callback.LearningRateScheduler([0.1, 0.5, 0.2])]
        scheduled = xgb.XGBRegressor(n_estimators=3, callbacks=rates, **PENALTIES).fit(X, Y.real)
        return flat(model.evals_result()) | {
            "best": [model.best_iteration, model.get_booster().num_boosted_rounds()],
            "best score": model.best_score,
            "intercept": model.intercept_,
            "probabilities": model.predict_proba(X),
            "classes": model.predict(X),
            "importances": model.feature_importances_,
            "continued": more.predict(X, output_margin=True),
            "lacking a class": partly.predict_proba(X),
            "custom": custom.predict_proba(X),
            "custom metrics": list(flat(custom.evals_result()).values()),
            "with margin": offset.predict(X, base_margin=X[:, 4]),
            "without": offset.predict(X),
            "scheduled": scheduled.predict(X),
        }

    assert_same(results, XGB)


def test_lightgbm_estimators_stop_continue_and_take_scores_and_functions():
    def results(lgb):
        options = {"verbose": -1, "min_child_samples": 1, "n_jobs": 1, **STUMPS}
        sets = [(X[:900], Y.binary[:900]), (X[900:], Y.binary[900:])]
        model = lgb.LGBMClassifier(learning_rate=1, class_weight={0: 1, 1: 2}, **options)
        model.fit(
            *sets[0],
            eval_set=sets[::-1],
            eval_metric=["error", lambda y, p: ("brier", brier(y, p), False)],
            callbacks=[lgb.early_stopping(2, verbose=False)],
        )
        more = lgb.LGBMClassifier(n_estimators=2, **options).fit(X, Y.binary, init_model=model)
        custom = lgb.LGBMRegressor(objective=logistic, n_estimators=3, **options).fit(X, Y.binary)
        rates = [lgb.reset_parameter(learning_rate=[0.1, 0.5, 0.2], reg_lambda=[8, 8, 0])]
        offset = lgb.LGBMRegressor(n_estimators=3, **options)
        offset.fit(X, Y.real, init_score=X[:, 4], callbacks=rates)
        return flat(model.evals_result_) | {
            "best": [model.best_iteration_, model.n_estimators_, more.n_estimators_],
            "best score": list(flat(model.best_score_).values()),
            "probabilities": model.predict_proba(X),
            "continued": more.predict(X, raw_score=True),
            "custom": custom.predict(X),
            "offset": offset.predict(X),
        }

    assert_same(results, LGB)


@pytest.mark.parametrize("stratified", [False, True])
def test_cv_has_the_same_folds_and_stops_in_the_same_round(stratified):
    def of_xgboost(xgb):
        params = {"objective": "binary:logistic", "eta": 1, "nthread": 1, **PENALTIES}
        options = {"stratified": stratified, "early_stopping_rounds": 2, "as_pandas": False}
        return xgb.cv(params, xgb.DMatrix(X, Y.binary), 50, **options)

    def of_lightgbm(lgb):
        params = {"objective": "binary", "eta": 1, "verbose": -1, "min_data": 1, **STUMPS}
        params |= {"early_stopping_rounds": 2, "n_jobs": 1}
        return lgb.cv(params, lgb.Dataset(X, Y.binary), nfold=3, stratified=stratified)

    assert_same(of_xgboost, XGB, 0.01)
    assert_same(of_lightgbm, LGB, 0.01)


@pytest.mark.parametrize("n_empty", [0, 300], ids=["small", "large"])
def test_what_a_sparse_matrix_does_not_store_is_missing_to_xgboost(n_empty):
    is_stored = np.random.default_rng(1).random(X.shape) < [0.6, 0.5, 1, 1, 0.05]
    values = np.column_stack([X[:, :4], np.zeros(N)])
    stored = sparse.csr_matrix((values[is_stored], is_stored.nonzero()), shape=(N, 5 + n_empty))
    dense = np.pad(np.where(is_stored, values, np.nan), [(0, 0), (0, n_empty)], "constant")
    dense[:, 5:] = np.nan
    y = np.where(is_stored[:, 0], Y.real, 200) + 90 * is_stored[:, 4]

    def results(xgb):
        model = xgb.XGBRegressor(n_estimators=4, **PENALTIES).fit(stored, y)
        marked = xgb.XGBRegressor(n_estimators=4, missing=-9, **PENALTIES)
        marked.fit(np.nan_to_num(dense, nan=-9), y)
        return {
            f"{k} {type(x)}": m.predict(x)
            for k, m in enumerate([model, marked])
            for x in (stored, dense)
        }

    assert_same(results, XGB)


@pytest.mark.parametrize("name", [n for n in compat.SCRIPTS if n.startswith(("xgb", "lgb"))])
def test_a_script_gives_about_the_loss_of_the_original(name):
    data = compat.SCRIPTS[name][1](2000, 0)
    (ours, _), (theirs, _) = (compat.run(name, prefix, data) for prefix in ["gpuensemble.", ""])
    assert 0.8 < ours / theirs < 1.06


@pytest.mark.parametrize("objective", ["rank:ndcg", "rank:map", "rank:pairwise", "lambdarank"])
def test_rankers_learn_and_measure_alike(objective):
    y, group = Y.binary if objective == "rank:map" else Y.classes, [20] * (N // 20)
    untied = np.random.default_rng(2).normal(size=N)

    def of_xgboost(xgb):
        metrics = ["ndcg@5", "ndcg-"] + ["map@3", "map", "pre@2"] * (objective == "rank:map")
        model = xgb.XGBRanker(objective=objective, n_estimators=4, eval_metric=metrics, **STUMPS)
        sets = {"eval_set": [(X, y)], "eval_group": [group], "base_margin_eval_set": [untied]}
        model.fit(
            X,
            y,
            group=group,
            base_margin=untied,
            sample_weight=WEIGHTS[1:61] + 1,
            verbose=False,
            **sets,
        )
        return flat(model.evals_result()) | {"scores": model.predict(X)}

    def of_lightgbm(lgb):
        options = {"label_gain": [0, 2, 3], "min_child_samples": 1, "verbose": -1, "n_jobs": 1}
        model = lgb.LGBMRanker(n_estimators=4, **options, **STUMPS)
        sets = {"eval_set": [(X, y)], "eval_group": [group], "eval_at": [2, 9]}
        model.fit(X, y, group=group, init_score=untied, eval_metric="map", **sets)
        return flat(model.evals_result_) | {"scores": model.predict(X)}

    assert_same(*((of_lightgbm, LGB) if objective == "lambdarank" else (of_xgboost, XGB)), 0.01)


@pytest.mark.parametrize("objective", ["survival:cox", "survival:aft"])
def test_survival_models_learn_and_measure_alike(objective):
    times, is_censored = Y.positive / 10, X[:, 4] > 4

    def results(xgb):
        data, log = xgb.DMatrix(X, np.where(is_censored, -times, times)), {}
        if objective == "survival:aft":
            data.set_float_info("label_lower_bound", times)
            data.set_float_info("label_upper_bound", np.where(is_censored, np.inf, times))
        params = {"objective": objective, "eval_metric": f"{objective[-3:]}-nloglik", **STUMPS}
        params |= {"aft_loss_distribution_scale": 1.5} if objective == "survival:aft" else {}
        model = xgb.train(params, data, 4, evals=[(data, "a")], evals_result=log, verbose_eval=0)
        gains = list(model.get_score(importance_type="gain").values())
        return flat(log) | {"margin": model.predict(data, output_margin=True), "gain": gains}

    assert_same(results, XGB, 0.01)


@pytest.mark.parametrize(
    ("y", "objective"), [(Y.binary, "binary:logistic"), (Y.classes, "multi:softmax")]
)
def test_xgboost_files_load_and_train_on(y, objective, tmp_path):
    frame, path = pd.DataFrame(X).add_prefix("x").astype({"x1": int}), tmp_path / "model.ubj"
    original = XGB[1].XGBClassifier(objective=objective, eta=1, early_stopping_rounds=2, n_jobs=1)
    original.fit(frame[:900], y[:900], eval_set=[(frame[900:], y[900:])], verbose=False)
    original.save_model(path)

    def results(xgb):
        model, data = xgb.XGBClassifier(), xgb.DMatrix(frame)
        model.load_model(path)
        more = xgb.XGBClassifier(n_estimators=2, **STUMPS).fit(frame, y, xgb_model=str(path))
        return {
            "best": model.best_iteration,
            "probabilities": model.predict_proba(frame),
            "classes": model.predict(frame),
            "importances": model.feature_importances_,
            "booster": xgb.Booster(model_file=path).predict(data),
            "continued": more.get_booster().predict(data, output_margin=True),
        }

    assert_same(results, XGB)


@pytest.mark.parametrize("params", [{"objective": "poisson"}, {"app": "softmax", "num_class": 2}])
def test_lightgbm_files_load(params, tmp_path):
    frame, path = pd.DataFrame(X).add_prefix("x "), tmp_path / "model.txt"
    frame["x 1"] = frame["x 1"].astype(str).astype("category")
    LGB[1].train(params | {"verbose": -1}, LGB[1].Dataset(frame, Y.binary), 5).save_model(path)

    def results(lgb):
        model = lgb.Booster(model_file=path)
        return {"value": model.predict(frame, num_iteration=3), "n": model.feature_importance()}

    assert_same(results, LGB)
