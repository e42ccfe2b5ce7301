"""Workers with a GPU, and partitions that live on one. The workers are threads of this process."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuensemble as ge
from gpuensemble.backends import cuda
from gpuensemble.data.arrays import on_host
from tests.clusters import da, local_client, spread
from tests.support import assert_same_model, assert_same_trees, booster, small, table

X, Y = table(300, 4, missing=0.05)
WEIGHTS = np.random.default_rng(0).lognormal(0, 2, 300)

pytestmark = pytest.mark.parametrize("place", ["cupy"], indirect=True)


@pytest.fixture(scope="module")
def client():
    with local_client(2, processes=False) as client:
        yield client


def test_workers_boost_on_their_gpus(place, client):
    model = booster(loss="huber", subsample=0.7, n_estimators=2)
    more = {"sample_weight": WEIGHTS, "X_val": X[:50], "y_val": Y[:50]}
    expected = booster(**model.get_params()).fit(X, Y, **more)
    model.set_params(device="cuda").fit(spread(client, X, 2), Y, **more)
    assert model.device_ == "cuda:0"
    assert model.evals_result_ == expected.evals_result_
    assert_same_trees(expected, model)


def test_workers_grow_a_forest_on_their_gpus(place, client):
    model = small(ge.RandomForestRegressor, device="cuda").fit(spread(client, X, 2), Y, WEIGHTS)
    assert model.device_ == model.estimators_[0].device_ == "cuda:0"
    assert_same_model(small(ge.RandomForestRegressor).fit(X, Y, WEIGHTS), model)


def upload(x):
    return cuda.backend_on(None).from_host(x)


def test_partitions_on_a_gpu(place, client):
    def on_gpu(x):
        return da.from_array(x, 300).map_blocks(upload, meta=place.put(x[:0]))

    expected, model = booster().fit(X, Y), booster().fit(on_gpu(X), on_gpu(Y))
    assert model.device_ == "cuda:0"
    assert_same_trees(expected, model)
    lazy = model.predict(on_gpu(X)).map_blocks(on_host, meta=np.empty(0))
    assert_array_equal(lazy.compute(), expected.predict(X))
    assert model.score(on_gpu(X), on_gpu(Y)) == expected.score(X, Y)
