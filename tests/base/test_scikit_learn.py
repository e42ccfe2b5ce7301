"""Life inside scikit-learn."""

import inspect

import pytest
import sklearn.ensemble
import sklearn.tree
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuensemble as ge
from gpuensemble.io.estimators import KINDS

CHECKED = [
    ge.GradientBoostingClassifier(),
    ge.GradientBoostingRegressor(),
    ge.GradientBoostingClassifier(n_estimators=20),
    ge.GradientBoostingRegressor(n_estimators=20),
    ge.DecisionTreeClassifier(),
    ge.DecisionTreeRegressor(),
    ge.RandomForestClassifier(10),
    ge.RandomForestRegressor(10),
    ge.ExtraTreesClassifier(10),
    ge.ExtraTreesRegressor(10),
    ge.BaggingClassifier(),
    ge.BaggingRegressor(),
    ge.BaggingClassifier(GaussianNB(), 2),
    ge.BaggingRegressor(Ridge(), 2),
    ge.AdaBoostClassifier(n_estimators=10),
    ge.AdaBoostClassifier(n_estimators=10, algorithm="M2"),
    ge.AdaBoostRegressor(n_estimators=10),
    ge.IsolationForest(n_estimators=20),
]


def expected_failures(estimator):
    draws_rows = isinstance(estimator, ge.AdaBoostRegressor | ge.IsolationForest)
    draws_rows |= getattr(estimator, "n_estimators", None) == "auto"
    if not draws_rows and not getattr(estimator, "bootstrap", False):
        return {}
    reason = "weights set the probabilities of a draw, so they equal repeats only in distribution"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@pytest.mark.filterwarnings("ignore:The first member's error")
@parametrize_with_checks(CHECKED, expected_failed_checks=expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in ge.__all__
        if name.startswith(
            ("Ada", "Bagging", "Decision", "Extra", "Isolation", "Random", "Stacking")
        )
    ],
)
def test_parameters_have_scikit_learns_names_defaults_and_positions(name):
    twin = getattr(sklearn.tree if "Decision" in name else sklearn.ensemble, name)
    ours, theirs = (inspect.signature(kind).parameters for kind in (getattr(ge, name), twin))
    for parameter in theirs.values():
        own = ours[parameter.name]
        assert own.kind == parameter.kind
        # Until scikit-learn 1.8, bagging spelled "as many as there are rows" 1.0.
        if parameter.default != "deprecated" and (own.name, parameter.default) != (
            "max_samples",
            1,
        ):
            assert own.default == parameter.default, own.name


@pytest.mark.parametrize("is_enabled", [False, True])
def test_every_estimator_has_its_metadata_routing(is_enabled):
    members = [("tree", ge.DecisionTreeRegressor()), ("piped", make_pipeline(RidgeCV()))]
    inner = ge.StackingRegressor(members)
    with sklearn.config_context(enable_metadata_routing=is_enabled):
        for final in (None, RidgeCV(), ge.SuperLearnerRegressor(), inner):
            for kind in (ge.StackingRegressor, ge.StackingClassifier):
                routing = kind([*members, ("inner", inner)], final).get_metadata_routing()
                assert routing.consumes("fit", ["groups", "other"]) == {"groups"}
        for name, kind in KINDS.items():
            if "Stacking" not in name:
                assert "sample_weight" in kind().get_metadata_routing().fit.requests


@pytest.mark.parametrize("kind", [ge.GradientBoostingClassifier, ge.RandomForestClassifier])
def test_grid_search_over_a_pipeline(kind):
    pipeline = make_pipeline(StandardScaler(), kind(random_state=0))
    grid = {f"{kind.__name__.lower()}__n_estimators": [1, 50]}
    search = GridSearchCV(pipeline, grid, cv=3).fit(*load_breast_cancer(return_X_y=True))
    assert search.best_estimator_[-1].n_estimators == 50
    assert search.best_score_ > 0.94
