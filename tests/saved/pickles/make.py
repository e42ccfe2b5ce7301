"""Pickles of release 0.2.0 and what they must answer: python -m tests.saved.pickles.make

Run this only with that release. The pickles hold no pandas object, and of other libraries' fitted
models only those of a few plain arrays, so that they open under any version of those.
"""

import gzip
import io
import pickle
from pathlib import Path

import joblib
import numpy as np
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuensemble as ge
from tests.saved.v1 import make as v1

FOLDER = Path(__file__).parent


class Logged(ge.CustomLoss):
    def value(self, xp, y, raw):
        return xp.exp(raw) - y * raw

    def gradient(self, xp, y, raw):
        return xp.exp(raw) - y

    def hessian(self, xp, y, raw):
        return xp.exp(raw)

    def inverse_link(self, xp, raw):
        return xp.exp(raw)


class Reports(list):
    def __call__(self, report):
        self.append(report)


class Subclass(ge.RandomForestRegressor):
    pass


def assorted():
    """What else a user could pickle. Those that predict take the inputs "numbers"."""
    X, y, few = v1.inputs("numbers"), v1.target("value"), {"n_estimators": 2, "max_depth": 2}
    metric = ge.CustomMetric(mean_absolute_error, greater_is_better=False)
    stopping = {"eval_metric": metric, "early_stopping_rounds": 2}
    custom = ge.GradientBoostingRegressor(loss=Logged(), callbacks=[Reports()], **few, **stopping)
    forest = Subclass(**few, max_features=2, oob_score=False, random_state=0).fit(X, y)
    forest.note = "mine"
    shap = ge.inspection.shap_values(forest, X[:2])
    return {
        "custom": custom.fit(X, y),
        "subclass": forest,
        "member": forest.estimators_[1],
        "pipeline": make_pipeline(StandardScaler(), ge.ExtraTreesRegressor(**few)).fit(X, y),
        **{name: v1.fitted(name) for name in v1.CASES if "skops" in name},
        "unfitted": [ge.GradientBoostingClassifier(max_depth=3), ge.StackingRegressor([])],
        "results": [shap, shap.importances(), ge.inspection.tree_table(forest)],
    }


def write_assorted():
    things = assorted()
    X = v1.inputs("numbers")[: v1.N_ASKED]
    predicted = {name: one.predict(X) for name, one in things.items() if hasattr(one, "predict")}
    np.savez_compressed(FOLDER / "assorted.npz", **predicted)
    joblib.dump(things, dump := io.BytesIO())
    for name, data in {"pkl": pickle.dumps(things, 2), "joblib": dump.getvalue()}.items():
        (FOLDER / f"assorted.{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def _cases():
    few = {"n_estimators": 3, "max_depth": 3, "random_state": 0}
    classifier = ge.GradientBoostingClassifier(**few)
    regressor = ge.GradientBoostingRegressor(**few)
    members = [("booster", classifier), ("forest", ge.ExtraTreesClassifier(**few))]
    stack = ge.StackingClassifier(members, ge.SuperLearnerClassifier(), cv=2)
    return {name: case for name, case in v1.CASES.items() if "skops" not in name} | {
        "default_booster": (ge.GradientBoostingRegressor(random_state=0), "frame", "value"),
        "binary_booster": (classifier, "frame", "two"),
        "bagging_boosters": (ge.BaggingClassifier(classifier, 2, random_state=0), "frame", "two"),
        "adaboost_boosters": (ge.AdaBoostRegressor(regressor, n_estimators=2), "frame", "value"),
        "stack_frame": (stack, "frame", "three"),
    }


CASES = _cases()


def unpickled(name):
    return pickle.loads(gzip.decompress((FOLDER / f"{name}.pkl.gz").read_bytes()))


if __name__ == "__main__":
    from tests.saved.pickles import make  # so that pickle names this module

    if not (FOLDER / "assorted.npz").exists():
        make.write_assorted()
    for case, (recipe, kind, y) in CASES.items():
        if not (path := FOLDER / f"{case}.pkl.gz").exists():
            model = clone(recipe).fit(v1.inputs(kind), v1.target(y))
            # Answers come first, so that the pickle holds whatever a model keeps from being used.
            np.savez_compressed(FOLDER / f"{case}.npz", **v1.answers(model, v1.inputs(kind)))
            path.write_bytes(gzip.compress(pickle.dumps(model, protocol=5), mtime=0))
