"""Bagging against random forests: trees that are less alike average to a better model."""

from _common import Example
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gpuensemble as ge
from gpuensemble import plot

example = Example(__doc__)
X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

common = {"n_estimators": 150, "oob_score": True, "random_state": 0, "device": example.device}
models = {
    "bagged trees": ge.BaggingClassifier(**common),
    "random forest": ge.RandomForestClassifier(**common),
    "extra trees": ge.ExtraTreesClassifier(bootstrap=True, **common),
}
print(f"{'accuracy':15}{'one tree':>10}{'out of bag':>12}{'test':>8}")
for name, model in models.items():
    model.fit(X, y)
    one_tree = model.oob_scores_[0]
    print(f"{name:15}{one_tree:10.3f}{model.oob_score_:12.3f}{model.score(X_test, y_test):8.3f}")

ax = plot.out_of_bag(models)
ax.set(title="Handwritten digits", ylim=(0.85, 0.99))
example.save(ax.figure, "bagging_and_forests")
