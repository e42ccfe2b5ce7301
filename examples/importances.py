"""Impurity, permutation and SHAP importance: impurity rewards a column of pure noise."""

from dataclasses import replace

import numpy as np
from _common import Example
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import gpuensemble as ge
from gpuensemble import inspection, plot

example = Example(__doc__)
diabetes = load_diabetes(scaled=False)
noise = np.random.default_rng(0).normal(size=len(diabetes.target))
names = [*diabetes.feature_names, "noise"]
table = np.column_stack([diabetes.data, noise]), diabetes.target
X, X_test, y, y_test = train_test_split(*table, random_state=0)

forest = ge.RandomForestRegressor(100, oob_score=True, random_state=0, device=example.device).fit(
    X, y
)
shap = replace(inspection.shap_values(forest, X_test), feature_names=names)
results = {
    "impurity": inspection.feature_importances(forest, "gain"),
    "permutation, out of bag": inspection.permutation_importance(
        forest, X, y, out_of_bag=True, random_state=0
    ),
    "permutation, test rows": inspection.permutation_importance(
        forest, X_test, y_test, random_state=0
    ),
    "SHAP": shap.importances(),
}
# Arrays have no column names; a model that is fitted to a frame knows them.
results = {label: replace(result, feature_names=names) for label, result in results.items()}
for label, result in results.items():
    share = result.values[-1] / np.abs(result.values).sum()
    print(f"{label:24} noise gets {share:6.1%}; first come", *(n for n, _ in result.ranking()[:3]))

example.save(plot.importances(results).figure, "importances")
example.save(plot.shap_summary(shap).figure, "shap_summary")
example.save(plot.tree(forest).figure, "tree")
