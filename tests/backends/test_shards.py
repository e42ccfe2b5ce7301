"""Shards that add their integer sums do what one workspace does with all rows."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gpuensemble.backends import backend_of
from gpuensemble.backends.cpu.boosting import workspace as cpu_dense
from gpuensemble.backends.protocol.shards import Shard
from gpuensemble.backends.reductions import exact_sum, group_quantiles
from tests.boosting_cases import CASES, boost_case
from tests.shards import side_by_side


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 13])
@pytest.mark.parametrize("length", [0, 2, 1000])
@pytest.mark.parametrize("large_share", [0.0, 0.01, 0.9])
def test_peers_add_vectors_of_any_size(size, length, large_share):
    rng = np.random.default_rng(0)
    bits = np.where(rng.random((size, length)) < large_share, 58, 26)
    vectors = rng.integers(-(2**bits), 2**bits)

    def add(peers):
        totals = vectors[peers.rank] // np.arange(1, 5)[:, None]
        for vector in totals:
            peers.allreduce(vector)
        return totals, peers._links.sent

    for totals, sent in side_by_side(add, size):
        assert_array_equal(totals, [(vectors // n).sum(axis=0) for n in range(1, 5)])
        assert sent["messages"] / 4 <= 2 * math.ceil(math.log2(size))
        assert sent["bytes"] / 4 <= 2 * (8 if large_share else 4) * (length + size)


def owners_of(n_rows, size, seed):
    """The shard of each row. The last shard of three has none."""
    return np.random.default_rng(seed).choice(min(size, 2), n_rows, p=[0.3, 0.7][:size])


def assert_as_whole(puts, **case):
    if case.get("max_leaves"):
        case["max_depth"] = min(case.get("max_depth", 4), case["max_leaves"] - 1)
    expected = boost_case(np.asarray, **case)
    owners = owners_of(case["n_rows"], len(puts), case.get("seed", 0))

    def boost(peers):
        rows = np.flatnonzero(owners == peers.rank)
        return rows, boost_case(puts[peers.rank], n_jobs=3, part=(peers, rows), **case)

    for rows, actual in side_by_side(boost, len(puts)):
        for name, part in expected.items():
            is_by_row = name == "raw" or name.startswith("leaves")
            wanted = part[..., rows] if is_by_row else part
            assert_array_equal(actual[name], wanted, err_msg=name, strict=True)


@settings(max_examples=20)
@given(case=CASES, order=st.sampled_from([(0, 1), (1, 0), (0, 1, 0), (1, 0, 0)]))
def test_any_problem_beside_a_shard_on_the_cpu(place, case, order):
    case["n_columns"] = min(case["n_columns"], 4 if place.name == "strict" else 35)
    assert_as_whole([(place.put, np.asarray)[i] for i in order], **case)


def test_nodes_that_a_shard_cuts_into_pieces():
    case = {"n_rows": 60_000, "n_columns": 9, "weighting": "spread", "subsample": 0.9}
    assert_as_whole([np.asarray] * 2, **case)


@pytest.mark.parametrize("pool_bytes", [0, 600_000])
def test_a_shard_that_keeps_few_histograms(place, monkeypatch, pool_bytes):
    monkeypatch.setattr(cpu_dense, "POOL_BYTES", pool_bytes)
    case = {"n_rows": 300, "n_columns": 9, "max_depth": 6, "loss": "BINARY_LOG_LOSS"}
    assert_as_whole([place.put, np.asarray], **case)


def test_only_the_lighter_child_travels_and_only_in_bins_that_exist():
    def boost(peers):
        rows = np.arange(peers.rank, 900, 2)
        case = {"loss": "BINARY_LOG_LOSS", "max_bins": 9, "max_depth": 4}
        boost_case(np.asarray, 900, 4, part=(peers, rows), **case)
        return peers._links.sent

    for sent in side_by_side(boost, 2):
        assert sent["messages"] == 1 + 3 + 2 * 4
        assert sent["bytes"] < 3 * 2100 + 2 * 8 * 4 * 10 * 8 + 100


def on_shards(place, function, n_rows):
    owners = owners_of(n_rows, 3, 0)

    def run(peers):
        shard = Shard(peers, np.flatnonzero(owners == peers.rank), n_rows, np.empty(0))
        backend = backend_of(place.put(np.empty(1)))
        with backend.active():
            return function(backend, shard, lambda x: place.put(x[shard.rows]))

    return side_by_side(run, 3)


VALUES = {
    "normal": lambda rng: rng.normal(size=200),
    "ties": lambda rng: rng.choice([-1.0, -0.0, 0.0, 1.0, np.nextafter(1, 2)], 200),
    "any size": lambda rng: rng.normal(size=200) * 10.0 ** rng.integers(-323, 305, 200),
    "subnormal": lambda rng: rng.integers(-9, 9, 200) * 5e-324,
    "zeros": lambda rng: np.zeros(200),
}


@pytest.mark.parametrize("kind", VALUES)
def test_sums_and_quantiles_over_shards(place, kind):
    rng = np.random.default_rng(0)
    values, weights = VALUES[kind](rng), rng.integers(1, 2**40, 200)
    groups = rng.choice([-1, 0, 2, 3], 200).astype(np.int32)
    levels = 0.5, 1e-9, 0.3, 1 - 2.0**-53

    def reduce(backend, shard, own):
        return [exact_sum(own(values), shard)] + [
            backend.to_host(
                group_quantiles(backend, shard, own(groups), own(values), some, 5, level)
            ).tobytes()
            for some, level in zip([None, own(weights)] * 2, levels, strict=True)
        ]

    expected = reduce(backend_of(values, 1), None, np.asarray)
    assert on_shards(place, reduce, 200) == [expected] * 3
