"""Every kind of `Features` answers as the dense matrix does, and a plain fit meets no other."""

import pickle
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, issparse

from gpuensemble import RandomForestRegressor
from gpuensemble.backends import backend_of
from gpuensemble.backends.jobs import count_threads
from gpuensemble.backends.protocol.memory import MemoryBudget, MemoryNeeds
from gpuensemble.data import copies, dummies
from gpuensemble.data.dataset import read_dataset
from gpuensemble.data.matrix import as_features
from gpuensemble.data.sparse import as_sparse
from gpuensemble.data.streams import scan, sources


def streamed(X):
    source = sources.of_batches(lambda: np.array_split(X, 7), needs_y=False)
    return scan.open_stream(source, MemoryBudget(), 1, None).features


KINDS = {
    "dense": as_features,
    "sparse": lambda X: as_features(as_sparse(csr_array(X), "X", fitting=True)),
    "dummies": lambda X: dummies.DummyFeatures.of(pd.DataFrame(X)),
    "streamed": streamed,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_is_that_of_the_dense_matrix(kind, monkeypatch):
    monkeypatch.setattr(dummies, "MIN_ROWS", 100)
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=300).round(1), rng.random((300, 40)) < 0.02])
    y, weights = rng.normal(size=(300, 2)), np.arange(300) % 3
    with (backend := backend_of(X, 1)).active():
        data = read_dataset(backend, KINDS[kind](X), y, weights)
        assert (data.n_given, data.n_rows, data.features.shape) == (300, 200, (200, 41))
        part, rows = data.take(backend, np.arange(0, 200, 2)), np.flatnonzero(weights)[::2]
        assert np.array_equal(part.y, y[rows])
        assert np.array_equal(part.weights.repeats, weights[rows])
        found, dense = part.features, as_features(X[rows])
        some = found.host_rows(np.array([3, 50, 99]))
        assert np.array_equal(some.toarray() if issparse(some) else some, X[rows[[3, 50, 99]]])
        assert np.array_equal(found.row_hashes(), dense.row_hashes())
        for chosen in (None, np.array([0, 5])):
            cuts = (one.find_cuts(backend, weights[rows], 16, chosen) for one in (found, dense))
            assert all(np.array_equal(*pair) for pair in zip(*cuts, strict=True))


def test_a_stream_travels_to_a_worker_without_its_rows():
    features = streamed(X := np.zeros((50_000, 8)))
    without_source = replace(features, source=None, sampled=None)
    assert without_source.shape == X.shape
    assert len(pickle.dumps(without_source)) < 2000


def test_a_plain_fit_imports_neither_dask_nor_paging():
    program = """
import sys
import numpy as np
import gpuensemble

X = np.random.default_rng(0).normal(size=(200, 3))
for kind in (gpuensemble.GradientBoostingRegressor, gpuensemble.RandomForestRegressor):
    kind(n_estimators=2).fit(X, X[:, 0]).score(X, X[:, 0])
print(*sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    unwanted = r"dask|distributed|gpuensemble.*\.(distributed|streams|spill|paged)"
    assert [name for name in done.stdout.split() if re.match(unwanted, name)] == []


def test_a_forest_searches_for_copies_once(monkeypatch):
    calls, find = [], copies.find_copies
    monkeypatch.setattr(copies, "find_copies", lambda *a: calls.append(a) or find(*a))
    X = np.random.default_rng(0).integers(40, size=(400, 2))
    RandomForestRegressor(n_estimators=2, categorical_features=[0]).fit(X, X[:, 0] % 7)
    assert len(calls) == 1


def test_a_budget_leaves_the_bins_what_no_stage_holds():
    stages = [MemoryNeeds(held=1000, early=2500), MemoryNeeds(held=500, extra=1500)]
    assert MemoryBudget(6400).reserve(stages, least=100).limit == 6400 - 1500 - 2 * 200
    assert MemoryBudget(6400).reserve(stages, least=100, n_folds=2, shared=100).limit == 1600
    # The peak is 3,000 bytes, and blocks take a sixteenth of the limit.
    assert MemoryBudget(3200).reserve(stages, least=100).spent == 1700
    with pytest.raises(ValueError, match="at least 3,200"):
        MemoryBudget(3199).reserve(stages, least=100)
    with pytest.raises(ValueError, match="at least 6,400"):
        MemoryBudget(3199).reserve(stages, least=100, most=4500)


@pytest.mark.parametrize(
    ("n_jobs", "expected"), [(None, 8), (-1, 8), (-3, 6), (-9, 1), (3, 3), (12, 12)]
)
def test_n_jobs_on_a_worker(n_jobs, expected):
    assert count_threads(n_jobs, n_cores=8) == expected
