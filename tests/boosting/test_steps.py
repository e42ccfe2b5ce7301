"""Where boosting starts, how far it steps, which rows it draws, and a range of its rounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuensemble as ge

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
y = 50 + 30 * X[:, 0] + rng.normal(size=200)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_steps_from_the_initial_score_are_limited(loss):
    options = {"initial_score": -500, "max_delta_step": 3, "learning_rate": 0.5}
    model = ge.GradientBoostingRegressor(loss=loss, n_estimators=2, **options).fit(X, y)
    assert_allclose(model.predict(X), -497)
    model.set_params(learning_rate_schedule=[2, 4].__getitem__)
    assert_allclose(model.fit(X, y).predict(X), -491)


def test_a_sample_of_rows_is_kept_for_some_rounds():
    options = {"subsample": 0.5, "subsample_freq": 3, "random_state": 0}
    model = ge.GradientBoostingRegressor(n_estimators=9, **options).fit(X, y)
    sizes = np.reshape([ge.inspection.tree_table(model, k).cover[0] for k in range(9)], (3, 3))
    assert (sizes == sizes[:, :1]).all()
    assert len(set(sizes[:, 0])) == 3


def test_rows_in_doubt_count_for_more_by_their_hessians():
    x = np.arange(100.0)[:, None]
    fit = {"X": x, "y": x[:, 0] < 3, "offset": np.where(x[:, 0] < 5, 0, -9)}
    options = {"min_samples_leaf": 20, "min_child_weight": 0, "reg_lambda": 0, "initial_score": 0}
    for by_hessian, n_rows in (False, 20), (True, 3):
        model = ge.GradientBoostingClassifier(
            n_estimators=1, max_depth=1, count_by_hessian=by_hessian, **options
        )
        assert np.count_nonzero(model.fit(**fit).apply(x) == 1) == n_rows


def test_gain_and_cover_are_in_the_units_of_the_data(tmp_path):
    model = ge.GradientBoostingRegressor(n_estimators=1, max_depth=1, reg_lambda=0, learning_rate=1)
    ge.save(model.fit(X, y, np.full(200, 7.5)), tmp_path / "model")
    tree = ge.inspection.tree_table(ge.load(tmp_path / "model"))
    assert_allclose([tree.cover[0], tree.gain[0]], [1500, 1500 * model.predict(X).var()], 1e-5)


def test_a_slice_has_only_its_rounds():
    model = ge.GradientBoostingClassifier(n_estimators=5).fit(X, np.digitize(y, [40, 60]))
    stages = list(model.staged_decision_function(X))
    assert_allclose(model.slice_rounds(0, 2).decision_function(X), stages[1])
    assert_array_equal(model.slice_rounds(2, 4).apply(X), model.apply(X)[:, 2:4])
    assert model.n_estimators_ == 5
    with pytest.raises(ValueError, match="stop must be an integer from 3 to 5"):
        model.slice_rounds(2, 6)


@pytest.mark.parametrize("options", [{"subsample_freq": 2}, {"initial_score": [1, 2]}])
def test_meaningless_values_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ge.GradientBoostingRegressor(n_estimators=1, **options).fit(X, y)
