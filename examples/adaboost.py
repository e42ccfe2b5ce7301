"""AdaBoost on circles and moons: stumps add up to curves by stressing the rows they get wrong."""

from _common import Example
from matplotlib import pyplot
from sklearn.datasets import make_circles, make_moons
from sklearn.model_selection import train_test_split

import gpuensemble as ge
from gpuensemble import plot

example = Example(__doc__)
tables = {
    "circles": make_circles(600, noise=0.15, factor=0.45, random_state=0),
    "moons": make_moons(600, noise=0.22, random_state=0),
}
for name, table in tables.items():
    X, X_test, y, y_test = train_test_split(*table, test_size=0.5, random_state=0)
    model = ge.AdaBoostClassifier(
        n_estimators=60, keep_sample_weights=True, random_state=0, device=example.device
    )
    scores = list(model.fit(X, y).staged_score(X_test, y_test))
    print(f"{name}: test accuracy {scores[0]:.3f} with one stump, {scores[-1]:.3f} with 60")

    figure = pyplot.figure(figsize=(13, 6.6), layout="constrained")
    above, below = figure.subfigures(2)
    plot.decision_boundary(model, X, y, rounds=[1, 3, 10, 60], ax=above.subplots(1, 4))
    left, middle, right = below.subplots(1, 3)
    plot.adaboost_errors(model, {"training": (X, y), "test": (X_test, y_test)}, ax=left)
    plot.member_weights(model, ax=middle)
    plot.sample_weights(model, ax=right)
    example.save(figure, f"adaboost_{name}")
