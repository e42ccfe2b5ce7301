"""Callbacks, time limits and interrupts, for the ensembles other than the boosters."""

import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.tree import DecisionTreeRegressor

import gpuensemble as ge
from tests.support import answers, table

ENSEMBLES = [
    ge.RandomForestClassifier(class_weight="balanced_subsample", oob_score=True, n_jobs=1),
    ge.ExtraTreesRegressor(n_jobs=2),
    ge.BaggingRegressor(DecisionTreeRegressor(max_depth=2)),
    ge.BaggingRegressor(DecisionTreeRegressor(max_depth=2), n_jobs=2),
    ge.AdaBoostClassifier(),
    ge.AdaBoostRegressor(),
    ge.IsolationForest(max_samples=1.0),
]


@pytest.fixture(params=ENSEMBLES, ids=lambda model: type(model).__name__)
def model(request):
    return clone(request.param).set_params(n_estimators=40, random_state=0)


X, y = table(5000, n_classes=2)


@pytest.mark.parametrize("stop", [{"callbacks": [lambda report: True]}, {"time_limit": 1e-9}])
def test_a_fit_that_is_ended_is_a_smaller_ensemble(model, stop):
    stopped = clone(model).set_params(**stop).fit(X, y)
    n_members = len(stopped.estimators_)
    assert 0 < n_members < 40
    model.set_params(n_estimators=n_members).fit(X, y)
    assert_array_equal(answers(stopped, X), answers(model, X))
    if hasattr(model, "warm_start"):
        assert len(stopped.estimators_samples_) == n_members
        stopped.set_params(warm_start=True, callbacks=None, time_limit=None, n_estimators=20)
        model.set_params(n_estimators=20)
        assert_array_equal(answers(stopped.fit(X, y), X), answers(model.fit(X, y), X))


def test_reports_count_up_to_the_total(model, capsys):
    reports = []
    model.set_params(n_estimators=4, callbacks=[reports.append], verbose=1).fit(X, y)
    assert (reports[-1].done, reports[-1].total) == (4, 4)
    assert "4/4" in capsys.readouterr().err
    if hasattr(model, "estimator_errors_"):
        assert [report.metrics["error"] for report in reports] == model.estimator_errors_.tolist()


def test_an_interrupt_leaves_no_model(model):
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.set_params(callbacks=[interrupt]).fit(X, y)
    assert not hasattr(model, "n_features_in_")
