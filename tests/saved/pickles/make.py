"""Pickles of release 0.2.0 and what they must answer: python -m tests.saved.pickles.make

Run this only with that release. The pickles hold no pandas object and no fitted model of another
library, so that they open under any version of those.
"""

import gzip
import pickle
from pathlib import Path

import numpy as np
from sklearn.base import clone

import gpuensemble as ge
from tests.saved.v1 import make as v1

FOLDER = Path(__file__).parent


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
    for case, (recipe, kind, y) in CASES.items():
        if not (path := FOLDER / f"{case}.pkl.gz").exists():
            model = clone(recipe).fit(v1.inputs(kind), v1.target(y))
            # Answers come first, so that the pickle holds whatever a model keeps from being used.
            np.savez_compressed(FOLDER / f"{case}.npz", **v1.answers(model, v1.inputs(kind)))
            path.write_bytes(gzip.compress(pickle.dumps(model, protocol=5), mtime=0))
