"""How each library makes the sweep's models, and how it is asked for each call."""

from collections import deque
from functools import partial
from importlib.util import find_spec

import numpy as np
import sklearn.tree
from sklearn.linear_model import LinearRegression, Ridge

from bench import boosters, forests
from bench.forests import ONEDAL, OURS, SKLEARN

# name: (module, the families that it has, or None for all)
LIBRARIES = {
    OURS: ("gpuensemble", None),
    "bonsai": ("bonsai", ["boosting"]),
    "hessboost": ("hessboost", ["boosting"]),
    "xgboost": ("xgboost", ["boosting"]),
    "lightgbm": ("lightgbm", ["boosting"]),
    "lightgbm-quantised": ("lightgbm", ["boosting"]),
    "catboost": ("catboost", ["boosting"]),
    SKLEARN: ("sklearn", None),
    ONEDAL: ("sklearnex", ["boosting", "RandomForest", "ExtraTrees", "Stacking"]),
}
ON_CUDA = OURS, "bonsai", "xgboost"
BACKGROUND_ROWS = 50
# Stands for no limit where a library needs a number. No tree of the sweep has so many leaves.
MANY_LEAVES, GREAT_DEPTH = 2**15, 60


class UnsupportedError(Exception):
    """The library has no such model or call."""


class ConvexRegression(LinearRegression):
    """Least squares whose weights are then scaled to sum to 1, as a Super Learner's do."""

    def fit(self, X, y):
        self.coef_ = super().fit(X, y).coef_ / self.coef_.sum()
        return self


def libraries_with(family):
    return [
        name
        for name, (module, families) in LIBRARIES.items()
        if find_spec(module) and (families is None or family in families)
    ]


def make(library, setup, device, n_threads):
    task = "Classifier" if setup.table.n_classes else "Regressor"
    if setup.family == "boosting":
        return _booster(library, setup.table, device, n_threads, **setup.settings)
    if setup.family == "Stacking":
        return _stack(library, setup, task, device, n_threads)
    name = setup.family + task * (setup.family != "IsolationForest")
    if (library, setup.family) == (SKLEARN, "DecisionTree"):
        return getattr(sklearn.tree, name)(random_state=0, **setup.settings)
    model = forests.make(library, name, device, **setup.settings)
    return model.set_params(n_jobs=n_threads) if "n_jobs" in model.get_params() else model


def _booster(library, table, device, n_threads, n_estimators, max_depth, validated=False, **shares):
    if library in ("bonsai", ONEDAL) and table.columns == "levels":
        raise UnsupportedError("no categories")
    if library in ("bonsai", SKLEARN) and table.columns == "sparse":
        raise UnsupportedError("no sparse matrices")
    if library == ONEDAL:  # predicts with XGBoost's trees
        library = "xgboost"
    if library == "catboost":
        return _catboost(table, n_threads, n_estimators, max_depth, shares)
    model = boosters.make(library, table.n_classes, n_estimators, max_depth or GREAT_DEPTH, device)
    if library == SKLEARN:
        if shares:
            raise UnsupportedError("no sampling of rows")
        return model.set_params(early_stopping=validated, n_iter_no_change=n_estimators)
    if library == "bonsai":
        if shares:
            model.params["tree.feature_fraction"] = shares["colsample_bytree"]
            model.set_params(sampler="bernoulli", subsample=shares["subsample"])
        return model.set_params(n_threads=n_threads)
    model.set_params(n_jobs=n_threads, random_state=0, **shares)
    if library == OURS:
        return model.set_params(max_depth=max_depth)
    if library == "hessboost":
        return model
    if library == "xgboost":
        return model.set_params(enable_categorical=table.columns == "levels")
    n_leaves = min(model.num_leaves, MANY_LEAVES)
    return model.set_params(num_leaves=n_leaves, subsample_freq=int(bool(shares)))


def _catboost(table, n_threads, rounds, depth, shares):
    """With ordinary trees, as the others grow; its symmetric ones are another kind of model."""
    import catboost

    if depth is None:
        raise UnsupportedError("no depth above 16")
    kind = catboost.CatBoostClassifier if table.n_classes else catboost.CatBoostRegressor
    sampling = {"bootstrap_type": "No"}
    if shares:
        sampling = {"bootstrap_type": "Bernoulli", "subsample": shares["subsample"]}
        sampling["rsm"] = shares["colsample_bytree"]
    has_categories = table.columns == "levels"
    return kind(
        iterations=rounds,
        depth=depth,
        learning_rate=boosters.rate_for(table.n_classes, 1),
        grow_policy="Depthwise",
        l2_leaf_reg=1,
        random_strength=0,
        leaf_estimation_iterations=1,
        cat_features=list(range(0, table.n_columns, 3)) if has_categories else None,
        thread_count=n_threads,
        verbose=False,
        allow_writing_files=False,
        **sampling,
    )


def _stack(library, setup, task, device, n_threads):
    """A booster and a forest. The peers stack LightGBM with their own forest."""
    from sklearn import ensemble, neighbors

    import gpuensemble

    booster = OURS if library == OURS else "lightgbm"
    forest = forests.make(library, f"RandomForest{task}", device, n_estimators=20, max_depth=10)
    members = [
        ("boosting", _booster(booster, setup.table, device, n_threads, 40, 4)),
        ("forest", forest.set_params(n_jobs=n_threads, max_features="sqrt")),
    ]
    final = setup.settings.get("final")
    if library == OURS:
        combiner = final and getattr(gpuensemble, final + task)()
    else:  # the nearest that scikit-learn has to each combiner
        combiner = {
            None: None,
            "SuperLearner": ConvexRegression(positive=True, fit_intercept=False),
            "FeatureWeighted": Ridge(),
            "DynamicSelection": neighbors.KNeighborsClassifier(30),
        }[final]
    kind = getattr(gpuensemble if library == OURS else ensemble, f"Stacking{task}")
    return kind(members, combiner, passthrough=final in ("FeatureWeighted", "DynamicSelection"))


def fit(library, setup, model, X, y, X_test, y_test):
    if not setup.settings.get("validated"):
        return model.fit(X, y)
    if library in (OURS, SKLEARN):
        return model.fit(X, y, X_val=X_test, y_val=y_test)
    if library == "bonsai":
        return model.fit(X, y, eval_set=(X_test, y_test))
    quiet = {"verbose": False} if library in ("xgboost", ONEDAL) else {}
    return model.fit(X, y, eval_set=[(X_test, y_test)], **quiet)


def predictor(library, setup, model, n_threads):
    """The method that gives probabilities, quantities or scores of normality."""
    if setup.family == "IsolationForest":
        return model.score_samples
    if (library, setup.family) == (ONEDAL, "boosting"):
        model = _converted(model)
    method = model.predict_proba if setup.table.n_classes else model.predict
    if (library, setup.table.form) == (ONEDAL, "polars"):
        return lambda X: method(X.to_numpy())
    return partial(method, thread_count=n_threads) if library == "catboost" else method


def _converted(model):
    import daal4py.mb

    return daal4py.mb.convert_model(model.get_booster())


def call(name, library, setup, model, X, y, background, n_threads):
    """A function of no arguments that does the named work on a fitted model."""
    if name == "predict":
        return partial(predictor(library, setup, model, n_threads), X)
    if library == OURS:
        calls = _our_calls(model, X, y, background)
    elif (library, setup.family) == (ONEDAL, "boosting"):
        converted = _converted(model)
        calls = {
            "shap": lambda: converted.predict(X, pred_contribs=True),
            "interactions": lambda: converted.predict(X, pred_interactions=True),
        }
    else:
        calls = _common_calls(model, X, y) | _peer_calls(library, model, X, n_threads)
        if name in ("shap", "interactions", "background") and name not in calls:
            return _shap_call(name, library, model, X, background)
    if name not in calls:
        raise UnsupportedError(f"no {name}")
    return calls[name]


def _common_calls(model, X, y):
    from sklearn.inspection import permutation_importance

    from gpuensemble.inspection import bias_variance

    staged = "staged_predict_proba" if hasattr(model, "staged_predict_proba") else "staged_predict"
    calls = {
        "permutation": lambda: permutation_importance(model, X, y, random_state=0),
        "bias-variance": lambda: bias_variance(model, X, y, X, y, n_repeats=5, random_state=0),
    }
    for name, (attribute, work) in {
        "staged": (staged, lambda: deque(getattr(model, staged)(X), maxlen=1)),
        "apply": ("apply", lambda: model.apply(X)),
        "path": ("decision_path", lambda: model.decision_path(X)),
        "importances": ("feature_importances_", lambda: model.feature_importances_),
    }.items():
        if hasattr(type(model), attribute):
            calls[name] = work
    return calls


def _our_calls(model, X, y, background):
    from gpuensemble import inspection

    trees = range(getattr(model, "n_estimators", 1))
    return _common_calls(model, X, y) | {
        "shap": lambda: inspection.shap_values(model, X),
        "interactions": lambda: inspection.shap_interaction_values(model, X),
        "background": lambda: inspection.shap_values(model, X, background=background),
        "permutation": lambda: inspection.permutation_importance(model, X, y, random_state=0),
        "importances": lambda: inspection.feature_importances(model, "gain"),
        "quantiles": lambda: model.predict_quantiles(X, [0.1, 0.5, 0.9]),
        "text": lambda: [inspection.tree_text(model, tree) for tree in trees],
    }


def _peer_calls(library, model, X, n_threads):
    if library == "xgboost":
        from xgboost import DMatrix

        booster = model.get_booster()
        return {
            "shap": lambda: booster.predict(DMatrix(X), pred_contribs=True),
            "interactions": lambda: booster.predict(DMatrix(X), pred_interactions=True),
            "text": booster.get_dump,
        }
    if library.startswith("lightgbm"):
        return {
            "apply": lambda: model.predict(X, pred_leaf=True),
            "shap": lambda: model.predict(X, pred_contrib=True),
            "text": model.booster_.model_to_string,
        }
    if library == "bonsai":
        return {
            "apply": lambda: model.predict_leaf(X),
            "shap": lambda: model.pred_contribs(X),
            "text": model.dump,
        }
    if library == "catboost":
        from catboost import Pool

        explain = partial(model.get_feature_importance, thread_count=n_threads)
        return {
            "apply": lambda: model.calc_leaf_indexes(X, thread_count=n_threads),
            "shap": lambda: explain(Pool(X), type="ShapValues"),
        }
    if hasattr(model, "tree_"):
        return {"text": lambda: sklearn.tree.export_text(model)}
    return {}


def _shap_call(name, library, model, X, background):
    """The `shap` package on this library's trees. Reading them is not timed."""
    if library not in (SKLEARN, "xgboost") or not find_spec("shap"):
        raise UnsupportedError(f"no {name}")
    import shap

    explainer = shap.TreeExplainer(model, background if name == "background" else None)
    if name == "interactions":
        return partial(explainer.shap_interaction_values, X)
    return partial(explainer.shap_values, X, check_additivity=False)


def error(setup, answer, y):
    """The RMSE of quantities or of probabilities; for outliers, the share of misordered pairs."""
    if setup.family == "IsolationForest":
        from sklearn.metrics import roc_auc_score

        return roc_auc_score(y, answer)
    truth = y[:, None] == np.arange(answer.shape[-1]) if setup.table.n_classes else y
    return float(np.sqrt(np.mean(np.square(answer.reshape(truth.shape) - truth))))
