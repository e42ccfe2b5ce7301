"""Boosting's learning rate and depth: small steps need more rounds, and deep trees overfit."""

from _common import Example
from matplotlib import pyplot
from sklearn.datasets import make_hastie_10_2
from sklearn.model_selection import train_test_split

import gpuensemble as ge
from gpuensemble import plot

example = Example(__doc__)
X, X_val, y, y_val = train_test_split(*make_hastie_10_2(3000, random_state=0), random_state=0)

rates, depths = [0.03, 0.2, 1.0], [1, 6]
figure, axes = pyplot.subplots(
    2, 3, figsize=(11, 6), sharex=True, sharey=True, layout="constrained"
)
print("depth  rate  best round  validation log loss")
for depth, row in zip(depths, axes, strict=True):
    for rate, ax in zip(rates, row, strict=True):
        model = ge.GradientBoostingClassifier(
            n_estimators=600,
            learning_rate=rate,
            max_depth=depth,
            early_stopping_rounds=200,
            device=example.device,
        ).fit(X, y, X_val=X_val, y_val=y_val)
        loss = min(model.evals_result_["validation"]["log_loss"])
        print(f"{depth:5}{rate:6}{model.n_estimators_:12}{loss:21.3f}")
        plot.training_curves(model, ax=ax).set_title(f"depth {depth}, learning rate {rate}")
        ax.label_outer()
example.save(figure, "learning_rate_and_depth")
