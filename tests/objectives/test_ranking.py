"""The ranking losses and metrics against their definitions, on every backend."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.data.dataset import NO_FEATURES, Dataset
from gpuensemble.data.queries import Queries
from gpuensemble.data.weights import Weights
from gpuensemble.objectives import LOSSES
from gpuensemble.objectives.ranking import Lambdas
from gpuensemble.objectives.ranking_metrics import ranking_score
from tests import ranking_cases as cases


def make_loss(name="ndcg", truncation_level=30, gain="exponential"):
    return LOSSES["ranking"][name].create(1, {"truncation_level": truncation_level, "gain": gain})


def derivatives(put, get, loss, y, scores, ids):
    data = Dataset(NO_FEATURES, put(y[None, :]), Weights(), queries=put(ids))
    with (backend := backend_of(data.target, 2)).active():
        lambdas = Lambdas(backend, loss, data)
        train_loss = lambdas.update(put(scores[None, :]))()
        return np.vstack([get(lambdas.gradients), get(lambdas.hessians)]), train_loss


@pytest.mark.parametrize("name", cases.LOSSES)
def test_derivatives_match_swapping_each_pair(place, name):
    rng, loss = np.random.default_rng(0), make_loss(name, truncation_level=9)
    _, y, ids = cases.queries([1, 2, 3, 8, 9, 10, 17, 70, 4])
    ids, scores = rng.permutation(ids), 2 * rng.normal(size=len(y))
    y[ids == 8] = 2.0
    found, train_loss = derivatives(place.put, place.get, loss, y, scores, ids)
    for own in (ids == query for query in range(9)):
        assert_allclose(found[:, own], cases.lambdas(name, y[own], scores[own], 9), atol=1e-9)
    on_cpu = derivatives(np.asarray, np.asarray, loss, y, scores, ids)
    assert_array_equal(found, on_cpu[0])
    assert train_loss == on_cpu[1]
    assert derivatives(np.asarray, np.asarray, loss, y, y, ids)[1] == pytest.approx(0, abs=1e-12)


def test_threads_give_the_portable_bits_for_long_queries_and_ties():
    strict = pytest.importorskip("array_api_strict")
    X, y, ids = cases.queries([3000, 1, 9000, *[33] * 200])
    arguments = make_loss("map", truncation_level=5), y, X[:, 0].round(1), ids
    expected = derivatives(strict.asarray, np.from_dlpack, *arguments)
    np.testing.assert_equal(derivatives(np.asarray, np.asarray, *arguments), expected)


def test_queries_are_sorted_stably_whatever_their_size(place):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(6), [1, 8, 9, 256, 257, 800]))
    scores = rng.choice([*range(-40, 40), -0.0, np.inf, -np.inf, np.nan], len(ids))
    with (backend := backend_of(place.put(scores), 1)).active():
        rows = backend.sort_queries(Queries(backend, place.put(ids)).layout, place.put(scores))
    keys = np.where(np.isnan(scores), np.inf, -scores)
    assert_array_equal(place.get(rows), np.lexsort([keys, ids]))


@pytest.mark.parametrize(
    ("name", "definition"),
    [("ndcg", cases.ndcg), ("map", cases.average_precision), ("mrr", cases.reciprocal_rank)],
)
def test_metrics_are_the_mean_over_the_orders_of_ties(place, name, definition):
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(14), [1, 1, 2, 3, 4, *[5] * 9]))
    y, weights = rng.choice([0, 0, 0, 0.5, 1, 3], len(ids)), 1 + rng.random(14)
    raw = rng.integers(3, size=(1, len(ids))) * (ids > 6) * 1.0

    def score(raw, k):
        with (backend := backend_of(raw, 1)).active():
            full = f"{name}@{k}" if k else name
            return ranking_score(backend, make_loss(), full, raw, y, weights[ids], ids)(raw)

    for k in (None, 2):
        each = [
            cases.mean_over_orders(definition, y[ids == query], raw[0, ids == query], k)
            for query in range(14)
        ]
        found = score(place.put(raw), k)
        assert found == score(raw, k) == pytest.approx(np.average(each, weights=weights), 1e-10)
    assert score(y[None, :], None) == 1.0
