"""Files of format version 1 and what they must answer: python -m tests.saved.v1.make

Every later release has to open these very files, so they are never made again. Running this adds
only those of new cases.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuensemble as ge
from gpuensemble.inspection import shap_values, tree_table

FOLDER = Path(__file__).parent
N_ROWS, N_ASKED = 300, 12


def inputs(kind):
    """By integer arithmetic, which no release of NumPy changes."""
    row = np.arange(N_ROWS)
    numbers = np.stack([row * step % 101 / 100 for step in (7, 31, 43, 59)], axis=1)
    if kind == "numbers":
        return numbers
    return pd.DataFrame(
        {
            "a b": np.where(row % 11 == 0, np.nan, numbers[:, 0]),
            "安全": numbers[:, 1],
            "few": pd.Categorical(np.array(["x", "é", "z", None, "w"])[row * 3 % 5]),
            "many": [f"level {i}" for i in row * 7 % 280],
            "when": (row * 37 % 97).astype("datetime64[D]"),
        }
    )


def target(kind):
    row = np.arange(N_ROWS)
    value = row * 7 % 101 + row * 31 % 101 // 2 + 40 * (row * 3 % 5 % 2) + row * 37 % 97 // 2
    third = np.minimum(value // 80, 2)
    return {
        "value": value / 8,
        "values": np.stack([value / 8, row % 7 / 2], axis=1),
        "two": value > 110,
        "three": np.array(["low", "mid", "高"])[third],
        "labels": np.stack([value > 110, row % 5 > 2], axis=1).astype(np.int8),
        "outputs": np.stack([third, row % 5 - 3], axis=1),
    }[kind]


def _boosters():
    def booster(task, **parameters):
        kind = getattr(ge, f"GradientBoosting{task}")
        return kind(**{"n_estimators": 3, "max_depth": 3, "random_state": 0} | parameters)

    stopping = {"early_stopping_rounds": 2, "class_weight": {"low": 2.0}}
    return {
        "softmax": (booster("Classifier", **stopping), "frame", "three"),
        "log_loss": (booster("Classifier", subsample=0.8), "numbers", "labels"),
        "exponential": (booster("Classifier", loss="exponential"), "numbers", "two"),
        "squared_error": (booster("Regressor"), "frame", "values"),
        "absolute_error": (booster("Regressor", loss="absolute_error"), "numbers", "value"),
        "huber": (booster("Regressor", loss="huber"), "numbers", "value"),
        "tweedie": (booster("Regressor", loss="tweedie"), "numbers", "value"),
        "quantile": (
            booster("Regressor", loss="quantile", quantile=[0.1, 0.9]),
            "numbers",
            "value",
        ),
    }


def _ensembles():
    few, seed = {"n_estimators": 3, "random_state": 0}, {"random_state": 0}
    trees = few | {"max_depth": 4}
    stump = ge.DecisionTreeRegressor(max_depth=3)
    voting = {"bootstrap": "stratified", "voting": "hard", "oob_score": True}
    drawn = trees | {"random_state": np.random.RandomState(0)}
    return {
        "tree_classifier": (ge.DecisionTreeClassifier(max_depth=6, **seed), "frame", "three"),
        "tree_regressor": (ge.DecisionTreeRegressor(max_depth=4, **seed), "numbers", "values"),
        "forest_classifier": (ge.RandomForestClassifier(**trees, **voting), "frame", "two"),
        "forest_regressor": (ge.RandomForestRegressor(**trees), "frame", "value"),
        "extra_classifier": (ge.ExtraTreesClassifier(**drawn), "numbers", "outputs"),
        "extra_regressor": (
            ge.ExtraTreesRegressor(**few | {"n_estimators": 1}),
            "numbers",
            "value",
        ),
        "isolation": (ge.IsolationForest(**few, max_samples=32, max_features=3), "frame", "two"),
        "bagging_trees": (
            ge.BaggingRegressor(stump, **few, max_features=4, bootstrap_features=True),
            "frame",
            "value",
        ),
        "bagging_skops": (
            ge.BaggingClassifier(GaussianNB(), **few, max_features=3),
            "numbers",
            "three",
        ),
        "adaboost_classifier": (
            ge.AdaBoostClassifier(**few, keep_sample_weights=True),
            "frame",
            "three",
        ),
        "adaboost_regressor": (ge.AdaBoostRegressor(**few), "numbers", "value"),
        "adaboost_skops": (ge.AdaBoostRegressor(Ridge(), **few), "numbers", "value"),
    }


def _stacks():
    cases = {}
    for task, y in {"Classifier": "three", "Regressor": "value"}.items():
        stack, tree = (getattr(ge, name + task) for name in ("Stacking", "DecisionTree"))
        members = [(f"depth {d}", tree(max_depth=d, random_state=0)) for d in (1, 2)]
        finals = {
            "SuperLearner": ({}, {"refit": False}),
            "FeatureWeighted": ({}, {"passthrough": [1]}),
            "DynamicSelection": ({"max_references": 20, "n_neighbors": 3}, {}),
        }
        for name, (own, options) in finals.items():
            final = getattr(ge, name + task)(**own)
            model = stack([*members, ("gone", "drop")], final, cv=KFold(2), **options)
            cases[f"stack_{name}{task}".lower()] = model, "numbers", y
    piped = make_pipeline(StandardScaler(), ge.DecisionTreeRegressor(max_depth=2, random_state=0))
    cases["stack_skops"] = ge.StackingRegressor([("p", piped)], Ridge(), cv=2), "numbers", "value"
    return cases


CASES = _boosters() | _ensembles() | _stacks()


def fitted(name):
    model, X, y = CASES[name]
    weights = np.arange(N_ROWS) % 20 / 4 if name.startswith("forest") else None
    return clone(model).fit(inputs(X), target(y), weights)


def answers(model, X):
    """What the public methods and attributes give, as arrays by name."""
    X, found = X[:N_ASKED], {}
    methods = "predict", "predict_proba", "decision_function", "apply", "predict_quantiles"
    for name in (*methods, "transform"):
        if hasattr(model, name):
            found[name] = getattr(model, name)(X)
    if hasattr(model, "staged_predict"):
        found["staged_predict"] = list(model.staged_predict(X))
    attributes = "classes_", "oob_scores_", "train_score_", "estimator_errors_", "offset_"
    for name in (*attributes, "estimators_features_", "estimators_samples_"):
        if hasattr(model, name):
            found[name] = getattr(model, name)
    if hasattr(model, "feature_names_in_"):
        found["names"] = list(model.feature_names_in_)
        found["levels"] = [level for levels in model.categories_.values() for level in levels[:5]]
    if not hasattr(model, "final_estimator_") and not getattr(model, "_is_foreign", False):
        table = tree_table(model, -1)
        found["tree"] = [table.gain, table.cover, table.threshold]
        if not isinstance(model, ge.AdaBoostRegressor):
            found["shap"] = shap_values(model, X).values
    return {
        name: np.concatenate(list(map(np.ravel, x))) if isinstance(x, list) else np.asarray(x)
        for name, x in found.items()
        if not isinstance(x, list) or x
    }


if __name__ == "__main__":
    for case, (_, kind, _) in CASES.items():
        if not (FOLDER / f"{case}.gem").exists():
            model = fitted(case)
            ge.save(model, FOLDER / f"{case}.gem")
            np.savez_compressed(FOLDER / f"{case}.npz", **answers(model, inputs(kind)))
