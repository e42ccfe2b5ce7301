"""Copies between host and device, in chunks so small that their buffers are used many times."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda
from gpuensemble.backends.cuda.runtime import device
from gpuensemble.backends.protocol.matrices import arrived
from gpuensemble.backends.reductions import exact_sum
from tests.backends.cuda.test_primitives import ORACLE, assert_same_cuts, awkward_columns

transfers = pytest.importorskip("gpuensemble.backends.cuda.runtime.transfers", exc_type=ImportError)

CELLS = np.random.default_rng(0).normal(size=(300, 40))
LAYOUTS = {
    "rows": lambda X: X,
    "columns": np.asfortranarray,
    "stepped": lambda X: np.repeat(X, 2, axis=1)[::-1, ::2],
}


@pytest.fixture
def backend(cupy, monkeypatch):
    monkeypatch.setattr(device, "SMALL_BYTES", 500)
    monkeypatch.setattr(device, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(transfers, "THREAD_BYTES", 500)
    backend = cuda.backend_on(None)
    with cupy.cuda.Stream(non_blocking=True), backend.active():
        yield backend


@pytest.mark.parametrize(
    "host",
    [
        *(layout(CELLS) for layout in LAYOUTS.values()),
        CELLS[:, 0],
        CELLS.reshape(2, 20, 300),
        CELLS.astype(">f4"),
        CELLS > 0,
        np.broadcast_to(CELLS[0], CELLS.shape),
    ],
)
def test_an_upload_in_chunks(backend, host):
    assert_array_equal(backend.to_host(backend.from_host(host)), host)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("dtype", "long_rows"), [("f4", 1), ("f4", 10**6), ("f8", 1)])
def test_cuts_of_a_matrix_as_it_arrives(backend, monkeypatch, layout, dtype, long_rows):
    monkeypatch.setattr("gpuensemble.backends.cuda.binning.cuts.LONG_ROWS", long_rows)
    monkeypatch.setattr(transfers, "GROUP_CELLS", 900)
    monkeypatch.setattr(transfers, "RUN_BYTES", 32)
    X = layout(awkward_columns(300, dtype))
    for weights in (None, np.arange(1, 301)):
        pending = backend.from_host_for_cuts(X)
        on_device = None if weights is None else backend.from_host(weights)
        assert_same_cuts(backend.find_cuts(pending, on_device, 8), ORACLE.find_cuts(X, weights, 8))
        assert_array_equal(backend.to_host(arrived(pending)), X)


def test_deferred_sums_are_exact_sums(backend):
    column = CELLS[:, 0]
    vectors = [column, column * 1e-312, column * 1e305, column[:0], np.zeros(3), np.ones(1)]
    vectors += map(np.array, [[1, np.inf], [-np.inf, 2], [np.inf, -np.inf], [np.nan, 1]])
    sums = [backend.deferred_sum(backend.from_host(x)) for x in vectors]
    with np.errstate(invalid="ignore"):
        assert_array_equal([total() for total in sums], list(map(exact_sum, vectors)))


def test_conversions_keep_subnormal_values(backend):
    tiny = (CELLS * 1e-41).astype(np.float32)
    wide = backend.xp.astype(backend.from_host(tiny).T, np.float64)
    assert_array_equal(backend.to_host(wide), tiny.T.astype(np.float64), strict=True)
    assert_array_equal(backend.to_host(backend.xp.astype(wide, np.float32)), tiny.T, strict=True)
