"""All the ensembles on one real table: 1,797 handwritten digits of 8 x 8 pixels."""

import time

from _common import Example
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OutputCodeClassifier

import gpuensemble as ge

example = Example(__doc__)
X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

common = {"random_state": 0, "device": example.device}
booster = ge.GradientBoostingClassifier(n_estimators=50, learning_rate=0.3, max_depth=3, **common)
extra_trees = ge.ExtraTreesClassifier(**common)
pair = [("boosting", booster), ("extra trees", extra_trees)]
models = {
    "one tree": ge.DecisionTreeClassifier(**common),
    "bagging": ge.BaggingClassifier(n_estimators=100, **common),
    "random forest": ge.RandomForestClassifier(**common),
    "extra trees": extra_trees,
    "AdaBoost": ge.AdaBoostClassifier(
        ge.DecisionTreeClassifier(max_depth=6), n_estimators=100, **common
    ),
    "gradient boosting": booster,
    "output codes": OutputCodeClassifier(booster, code_size=2, random_state=0),
    "soft vote": VotingClassifier(pair, voting="soft"),
    "stacking": ge.StackingClassifier(pair, cv=3),
}
for _, member in pair:  # so that loading the kernels is not timed
    member.fit(X[:100], y[:100])
errors, seconds = [], []
print(f"{'':18}{'test error':>11}{'fit s':>8}")
for name, model in models.items():
    start = time.perf_counter()
    model.fit(X, y)
    seconds.append(time.perf_counter() - start)
    errors.append(1 - model.score(X_test, y_test))
    print(f"{name:18}{errors[-1]:11.1%}{seconds[-1]:8.2f}")

figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
left.bar_label(left.barh(list(models), [100 * error for error in errors]), fmt="%.1f", padding=2)
right.bar_label(right.barh(list(models), seconds, color="C1"), fmt="%.2f", padding=2)
left.set(xlabel="test error, %", xmargin=0.12)
right.set(xlabel=f"seconds to fit on {example.device}", xmargin=0.12)
left.invert_yaxis()
example.save(figure, "all_ensembles")
