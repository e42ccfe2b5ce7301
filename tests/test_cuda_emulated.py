"""What only the emulator can show: launches, waits, offsets, and that it notices faulty kernels."""

import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble import GradientBoostingRegressor
from gpuensemble.backends import cuda
from gpuensemble.backends.cuda import runtime
from gpuensemble.backends.cuda.jit.language import (
    dynamic_shared,
    kernel,
    shared_array,
    shuffle,
    sync_block,
    thread_index,
)
from gpuensemble.backends.protocol import Limits, Objective, Sample
from gpuensemble.backends.rules import record
from gpuensemble.backends.rules.losses import SQUARED_ERROR
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.tree.grower import grow
from tests.emulator import emulated_cuda
from tests.test_cuda_boosting import Case, boost

X = np.random.default_rng(0).normal(size=(300, 5))
Y = X[:, 0] * X[:, 1]


@pytest.fixture
def gpu():
    with emulated_cuda() as gpu:
        yield gpu


def cost_of_fit(gpu, **parameters):
    launches, waits = gpu.launches.total(), gpu.n_waits
    GradientBoostingRegressor(**parameters).fit(gpu.asarray(X), Y)
    return np.array([gpu.launches.total() - launches, gpu.n_waits - waits])


@pytest.mark.parametrize(
    ("parameters", "launches", "waits"),
    [
        ({"max_depth": 1}, 8, 0),
        ({"max_depth": 8}, 36, 0),
        ({"max_depth": 10, "subsample": 0.5}, 44, 0),
        ({"max_depth": 4, "colsample_bynode": 0.5}, 24, 0),
        ({"max_depth": 4, "colsample_bytree": 0.5, "random_state": 0}, 21, 0),
        ({"max_depth": None, "gamma": 1e9}, 44, 1),
    ],
    ids=str,
)
def test_launches_and_waits_of_one_more_tree(parameters, launches, waits):
    with emulated_cuda(memory_bytes=1 << 30) as gpu:
        one, two = (cost_of_fit(gpu, n_estimators=n, **parameters) for n in (1, 2))
    assert tuple(two - one) == (launches, waits)


@pytest.mark.parametrize(
    "options",
    [
        {"as_sparse": True},
        {"max_leaves": 9, "max_depth": 300},
        {"categorical": (0,), "min_rows": 3},
    ],
    ids=str,
)
def test_options_add_no_wait_between_rounds(gpu, options):
    waits = []
    for n_rounds in (1, 3):
        before = gpu.n_waits
        boost(cuda.backend(None), Case(abs(X * 4).round(), Y, n_rounds=n_rounds, **options))
        waits.append(gpu.n_waits - before)
    assert waits[0] == waits[1]


def sparse_array(gpu, shape, dtype):
    """A device array of zeros that takes memory only where it is written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize, flags)
    host = np.frombuffer(memory, dtype).reshape(shape)
    array = gpu.asarray(host[:1, :1])
    array._array = host
    return array


def test_a_matrix_that_spans_more_than_2_to_the_31_cells(gpu):
    far_apart = sparse_array(gpu, (300, 7_200_000), np.float32)[:, :5]
    near = gpu.asarray(X.astype(np.float32))
    far_apart[...] = near
    models = [GradientBoostingRegressor(n_estimators=1).fit(x, Y) for x in (far_apart, near)]
    found, expected = (m.predict(x) for m, x in zip(models, (far_apart, near), strict=True))
    assert_array_equal(gpu.to_numpy(found), gpu.to_numpy(expected))


def test_bins_beyond_2_to_the_32_cells(gpu):
    from gpuensemble.backends.cuda.encode import ColumnCodes

    n_rows, n_features = 1024, (1 << 22) + 2
    bins = sparse_array(gpu, (n_features, n_rows), np.uint8)
    level = np.arange(n_rows) % 4
    bins[-1, :] = gpu.asarray((level + 1).astype(np.uint8))
    raw = gpu.asarray(np.zeros((1, n_rows)))
    inputs = gpu.asarray(level[None, :] * 1.0), gpu.asarray(np.zeros(1)), None, None
    objective = Objective(SQUARED_ERROR, raw, *inputs, 1.0, 1.0, 1.0, 0)
    penalties = np.zeros(record.GRADIENT_UNIT)
    penalties[[record.STEP, record.MAX_STEP]] = 1.0, np.inf
    traits = np.zeros((n_features, record.GROUPS), dtype=np.int64)
    limits = Limits(penalties, traits, 2, 0, 1, 0, DRAW_RANGE, 1, 1, 1)
    last = np.array([n_features - 1])
    backend = cuda.backend(None)
    with backend.active():
        codes = ColumnCodes(bins, n_rows, n_features)
        workspace = backend.boosting_workspace(codes, raw, objective, limits, None)
        workspace.take_gradients()
        workspace.plant(0, Sample(0, 0, last, last))
        grow(workspace, 2)
        workspace.finish_tree()
        workspace.keep_tree(None)
        assert workspace.trees()[0].nodes[0, record.FEATURE] == n_features - 1
        assert_array_equal(gpu.to_numpy(raw)[0], level)
        with pytest.raises(ValueError, match="at most 8,388,608"):
            backend.boosting_workspace(
                codes._replace(n_columns=2**23 + 1), raw, objective, limits, None
            )


def test_threads_fit_and_predict_at_once(gpu):
    shared = GradientBoostingRegressor(n_estimators=2, max_depth=3).fit(X, Y)

    def work(_):
        own = GradientBoostingRegressor(n_estimators=2, max_depth=3).fit(gpu.asarray(X), Y)
        return [gpu.to_numpy(model.predict(gpu.asarray(X))) for model in (own, shared)]

    with ThreadPoolExecutor(4) as pool:
        results = np.array(list(pool.map(work, range(8))))
    assert (results == shared.predict(X)).all()


def test_only_device_arrays_are_owned(gpu):
    assert cuda.owns(gpu.asarray(X))
    assert not cuda.owns(X)
    with pytest.raises(RuntimeError, match="convert"):
        np.asarray(gpu.asarray(X))


def test_a_device_that_does_not_exist(gpu):
    with pytest.raises(ValueError, match="'cuda:1' does not exist"):
        cuda.backend(1)


def test_a_gpu_with_too_little_shared_memory():
    with emulated_cuda(shared_bytes=48 * 1024):
        assert not cuda.usable()
        with pytest.raises(RuntimeError, match="too old"):
            cuda.backend(0)


def test_without_cupy_the_error_says_what_to_install():
    with mock.patch.dict(sys.modules, cupy=None):
        assert not cuda.usable()
        with pytest.raises(RuntimeError, match=r'pip install "\.\[cuda13\]"'):
            cuda.backend(None)


def test_asking_about_an_array_does_not_import_cupy():
    script = (
        "import sys; from gpuensemble.backends import cuda;"
        "assert not cuda.owns([1.0]); assert 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_emulator_stands_in_for_all_of_the_runtime(gpu):
    for real, stand_in in [(runtime.Gpu, gpu), (runtime.Driver, runtime.driver)]:
        assert {name for name in vars(real) if name[0] != "_"} <= set(dir(stand_in))


@kernel(threads=64)
def half_a_warp_shuffles(out):
    if thread_index() < 16:
        out[0] = shuffle(1, 0)


@kernel(threads=64)
def one_warp_waits(out):
    if thread_index() < 32:
        sync_block()


@kernel(threads=64)
def overruns_shared_memory(out):
    shared = dynamic_shared(out)
    shared[thread_index()] = 1


@kernel(threads=64)
def reverses(out, with_barrier):
    shared = shared_array(np.int64, 64)
    shared[thread_index()] = out[thread_index()]
    if with_barrier:
        sync_block()
    out[thread_index()] = shared[63 - thread_index()]


@kernel(threads=32)
def mixes_types(narrow, out):
    out[0] = narrow[0] * narrow[0]
    out[1] = ~(narrow[0] > 0)
    out[2] = -narrow[1] // 2
    out[3] = -narrow[1] % 4
    out[4] = narrow[1] * 0.1 == 0.30000000000000004


def run(gpu, chosen, *arguments):
    from gpuensemble.backends.cuda.jit.launch import Launch

    with gpu.active():
        Launch(gpu, chosen, 1, *arguments, shared_bytes=8)()


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (half_a_warp_shuffles, "lanes of a warp"),
        (one_warp_waits, "some warps"),
        (overruns_shared_memory, "past its dynamic shared memory"),
    ],
)
def test_the_emulator_reports_faults(gpu, faulty, message):
    with pytest.raises(AssertionError, match=message):
        run(gpu, faulty, gpu.asarray(np.zeros(1, dtype=np.int64)))


@pytest.mark.parametrize("with_barrier", [False, True])
def test_the_emulator_exposes_a_missing_barrier(gpu, with_barrier):
    values = np.arange(1, 65)
    out = gpu.asarray(values)
    run(gpu, reverses, out, with_barrier)
    assert np.array_equal(gpu.to_numpy(out), values[::-1]) == with_barrier


def test_kernels_compute_as_int64_and_float64_arrays_do(gpu):
    out = gpu.asarray(np.zeros(5, dtype=np.int64))
    run(gpu, mixes_types, gpu.asarray(np.array([2**20, 3], dtype=np.int32)), out)
    assert_array_equal(gpu.to_numpy(out), [2**40, 0, -2, 1, 1])


def test_a_strided_array_is_refused_as_a_pointer(gpu):
    with pytest.raises(ValueError, match="contiguous"):
        run(gpu, reverses, gpu.asarray(np.arange(128))[::2], True)
