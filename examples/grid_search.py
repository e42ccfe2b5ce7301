"""A grid search with scikit-learn, and its displays of the best model."""

from _common import Example
from matplotlib import pyplot
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import ConfusionMatrixDisplay, PrecisionRecallDisplay, RocCurveDisplay
from sklearn.model_selection import GridSearchCV, train_test_split

import gpuensemble as ge

example = Example(__doc__)
cancer = load_breast_cancer()
labels = cancer.target_names[cancer.target]
X, X_test, y, y_test = train_test_split(cancer.data, labels, stratify=labels, random_state=0)

grid = {"learning_rate": [0.03, 0.1, 0.3], "max_depth": [1, 2, 4]}
booster = ge.GradientBoostingClassifier(n_estimators=100, random_state=0, device=example.device)
search = GridSearchCV(booster, grid, scoring="neg_log_loss", cv=3).fit(X, y)
losses = -search.cv_results_["mean_test_score"].reshape(3, 3)
print(f"best: {search.best_params_}, log loss {losses.min():.3f}; worst: {losses.max():.3f}")
print(f"test accuracy: {search.best_estimator_.score(X_test, y_test):.3f}")

figure, axes = pyplot.subplots(2, 2, figsize=(9, 8), layout="constrained")
for depth, column in zip(grid["max_depth"], losses.T, strict=True):
    axes[0, 0].plot(grid["learning_rate"], column, "o-", label=f"depth {depth}")
axes[0, 0].set(xlabel="learning rate", ylabel="cross-validated log loss")
axes[0, 0].legend()
best = search.best_estimator_, X_test, y_test
ConfusionMatrixDisplay.from_estimator(*best, cmap="Blues", colorbar=False, ax=axes[0, 1])
RocCurveDisplay.from_estimator(*best, name="best model", ax=axes[1, 0])
PrecisionRecallDisplay.from_estimator(*best, name="best model", ax=axes[1, 1])
example.save(figure, "grid_search")
