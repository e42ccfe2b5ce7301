"""The isolation forest."""

import numpy as np
import pytest
import sklearn.ensemble
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble import IsolationForest
from tests.support import assert_same_model, table


@pytest.mark.parametrize(
    "parameters",
    [{}, {"bootstrap": True, "max_features": 3}, {"max_samples": 0.3, "contamination": 0.1}],
)
@pytest.mark.parametrize("n_rows", [500, 5000])
def test_scores_are_close_to_scikit_learns(parameters, n_rows):
    X = table(n_rows, missing=0.02)[0]
    X[:10] += 6
    ours, theirs = (
        kind(n_estimators=200, random_state=0, **parameters).fit(X)
        for kind in (IsolationForest, sklearn.ensemble.IsolationForest)
    )
    assert np.abs(ours.score_samples(X) - theirs.score_samples(X)).mean() < 0.02
    assert ours.offset_ == pytest.approx(theirs.offset_, abs=0.02)
    assert ours.max_samples_ == theirs.max_samples_
    assert (ours.predict(X[:10]) == -1).all()


def test_the_score_is_the_papers():
    X = table(5000)[0]
    model = IsolationForest(n_estimators=20, max_features=3, random_state=0).fit(X)

    def unfinished(n):
        return 2 * (np.log(n - 1) + np.euler_gamma - (n - 1) / n) if n > 2 else n - 1

    lengths = []
    for tree, rows, columns in zip(
        model.estimators_, model.estimators_samples_, model.estimators_features_, strict=True
    ):
        sizes = np.bincount(tree.apply(X[rows][:, columns]))
        x = X[:100, columns]
        lengths.append(
            tree.decision_path(x).sum(axis=1) - 1 + [unfinished(n) for n in sizes[tree.apply(x)]]
        )
        assert tree.get_depth() == 8
    assert_allclose(model.score_samples(X[:100]), -(2 ** (-np.mean(lengths, 0) / unfinished(256))))


def test_binning_only_the_drawn_rows_changes_nothing(place, monkeypatch):
    X = table(7000, 2, missing=0.05)[0]
    model = IsolationForest(n_estimators=3, max_samples=32, random_state=0, warm_start=True)
    model.fit(place.put(X)).set_params(n_estimators=5).fit(place.put(X))
    monkeypatch.setattr("gpuensemble.forest.isolation.GROUP_ROWS", 7000)
    assert_same_model(model, IsolationForest(n_estimators=5, max_samples=32, random_state=0).fit(X))


def test_contamination_is_the_share_of_anomalies():
    X = table(1000)[0]
    assert np.mean(IsolationForest(contamination=0.07).fit_predict(X) == -1) == 0.07


@pytest.mark.parametrize("n_rows", [1, 2, 50])
def test_equal_rows_are_at_the_threshold(n_rows):
    X = np.ones((n_rows, 2))
    model = IsolationForest().fit(X)
    assert_allclose(model.score_samples(X), -0.5)
    assert_array_equal(model.predict(X), 1)


def test_more_samples_than_rows_warns():
    with pytest.warns(UserWarning, match="max_samples=300"):
        assert IsolationForest(max_samples=300).fit(table()[0]).max_samples_ == 200
