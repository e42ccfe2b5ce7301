"""Life inside scikit-learn."""

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpuensemble import GradientBoostingClassifier, GradientBoostingRegressor


@parametrize_with_checks([GradientBoostingClassifier(), GradientBoostingRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), GradientBoostingClassifier())
    grid = {"gradientboostingclassifier__n_estimators": [1, 50]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(*load_breast_cancer(return_X_y=True))
    assert search.best_estimator_[-1].n_estimators_ == 50
    assert search.best_score_ > 0.94
