import pytest

import gpuensemble as ge


def test_our_estimators_answer_other_libraries_names():
    X, y = [[0], [1]], [0, 1]
    booster = ge.GradientBoostingClassifier
    with pytest.raises(TypeError, match="Pass max_leaf_nodes= to the constructor"):
        booster(num_leaves=31)
    with pytest.raises(TypeError, match="Pass n_estimators="):
        booster(max_iter=5)
    with pytest.raises(TypeError, match="Pass n_jobs="):
        ge.RandomForestRegressor(nthread=5)
    with pytest.raises(ValueError, match="Pass learning_rate="):
        booster().set_params(eta=0.1)
    with pytest.raises(TypeError, match="Pass offset= to fit"):
        booster().fit(X, y, base_margin=y)
    with pytest.raises(TypeError, match="Pass early_stopping_rounds= to the constructor"):
        booster().fit(X, y, early_stopping_rounds=3)
    assert ge.RandomForestRegressor(max_features=2, verbose=0).max_features == 2
