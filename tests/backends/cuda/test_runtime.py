"""Opening a device, the kernels' language, and offsets beyond 32 bits."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble import GradientBoostingRegressor
from gpuensemble.backends import cuda
from gpuensemble.backends.cuda.runtime.language import kernel
from gpuensemble.backends.protocol.boosting import Objective, Sample, TreeParameters
from gpuensemble.backends.rules import record
from gpuensemble.objectives.regression import SquaredError
from gpuensemble.tree.grower import grow

X = np.random.default_rng(0).normal(size=(300, 5))
Y = X[:, 0] * X[:, 1]


@pytest.fixture
def vast_gpu(simulated):
    """Its large arrays take memory only where they are written."""
    with simulated.device(memory_bytes=1 << 34):
        yield


def test_a_matrix_that_spans_more_than_2_to_the_31_cells(cupy, vast_gpu):
    far_apart = cupy.empty((300, 7_200_000), np.float32)[:, :5]
    near = cupy.asarray(X.astype(np.float32))
    far_apart[...] = near
    models = [GradientBoostingRegressor(n_estimators=1).fit(x, Y) for x in (far_apart, near)]
    found, expected = (m.predict(x) for m, x in zip(models, (far_apart, near), strict=True))
    assert_array_equal(cupy.asnumpy(found), cupy.asnumpy(expected))


def test_bins_beyond_2_to_the_32_cells(cupy, vast_gpu):
    from gpuensemble.backends.cuda.binning.encode import ColumnBins

    n_rows, n_features = 1024, (1 << 22) + 2
    bins = cupy.empty((n_features, n_rows), np.uint8)
    level = np.arange(n_rows) % 4
    bins[-1, :] = cupy.asarray((level + 1).astype(np.uint8))
    raw = cupy.asarray(np.zeros((1, n_rows)))
    inputs = cupy.asarray(level[None, :] * 1.0), cupy.asarray(np.zeros(1)), None, None
    objective = Objective(SquaredError.rules, raw, *inputs, 1.0, 1.0, 1.0, 0)
    feature_metadata = np.zeros((n_features, record.GROUPS), dtype=np.int64)
    params = TreeParameters(feature_metadata, 2, 1, 1, 1, 1)
    last = np.array([n_features - 1])
    backend = cuda.backend_on(None)
    with backend.active():
        codes = ColumnBins(bins, n_rows, n_features)
        workspace = backend.boosting_workspace(codes, raw, objective, params, [])
        workspace.take_gradients()
        workspace.init_root(0, Sample(0, 0, last, last))
        grow(workspace, 2)
        workspace.finish_tree()
        workspace.keep_tree(None)
        assert workspace.trees()[0].nodes[0, record.FEATURE] == n_features - 1
        assert_array_equal(cupy.asnumpy(raw)[0], level)
        with pytest.raises(ValueError, match="at most 8,388,608"):
            backend.boosting_workspace(
                codes._replace(n_columns=2**23 + 1), raw, objective, params, []
            )


def test_only_device_arrays_are_owned(cupy):
    assert cuda.owns(cupy.asarray(X))
    assert not cuda.owns(X)


def test_a_device_that_does_not_exist(cupy):
    count = cupy.cuda.runtime.getDeviceCount()
    with pytest.raises(ValueError, match=f"'cuda:{count}' does not exist"):
        cuda.backend_on(count)


def test_a_gpu_with_too_little_shared_memory(simulated):
    with simulated.device(shared_bytes=48 * 1024):
        assert not cuda.usable()
        with pytest.raises(RuntimeError, match="too old"):
            cuda.backend_on(0)


def test_without_cupy_the_error_says_what_to_install():
    with mock.patch.dict(sys.modules, cupy=None):
        assert not cuda.usable()
        with pytest.raises(RuntimeError, match=r'pip install "\.\[cuda13\]"'):
            cuda.backend_on(None)


@pytest.mark.parametrize("version", ["13.6.0", "14.1.1", "15.0.0a1"])
def test_an_unsupported_cupy_is_named(cupy, monkeypatch, version):
    monkeypatch.setattr(cupy, "__version__", version)
    with pytest.raises(RuntimeError, match=f"CuPy {version} is installed"):
        cuda.backend_on(None)


@pytest.mark.parametrize("version", ["14.2.0", "14.10.1"])
def test_a_supported_cupy_is_taken(cupy, monkeypatch, version):
    monkeypatch.setattr(cupy, "__version__", version)
    assert cuda.usable()


def test_asking_about_an_array_does_not_import_cupy():
    script = (
        "import sys; from gpuensemble.backends import cuda;"
        "assert not cuda.owns([1.0]); assert 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@kernel(threads=32)
def mixes_types(narrow, out):
    out[0] = narrow[0] * narrow[0]
    out[1] = ~(narrow[0] > 0)
    out[2] = -narrow[1] // 2
    out[3] = -narrow[1] % 4
    out[4] = narrow[1] * 0.1 == 0.30000000000000004


def run(chosen, *arguments):
    from gpuensemble.backends.cuda.runtime.launch import Launch

    gpu = cuda.backend_on(None).gpu
    with gpu.active():
        Launch(gpu, chosen, 1, *arguments)()


def test_kernels_compute_as_int64_and_float64_arrays_do(cupy):
    out = cupy.asarray(np.zeros(5, dtype=np.int64))
    run(mixes_types, cupy.asarray(np.array([2**20, 3], dtype=np.int32)), out)
    assert_array_equal(cupy.asnumpy(out), [2**40, 0, -2, 1, 1])


def test_a_strided_array_is_refused_as_a_pointer(cupy):
    with pytest.raises(ValueError, match="contiguous"):
        run(mixes_types, cupy.zeros(2, np.int32), cupy.arange(10)[::2])
