"""Streams, devices, memory, and sizes that fill the GPU. The simulated one takes far fewer rows."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble import GradientBoostingRegressor
from gpuensemble.backends import cuda
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages
from tests import simulator
from tests.boosting_cases import boost_case

pytestmark = pytest.mark.usefixtures("cupy")

SHRINK = 200 if simulator.is_running() else 1
X = np.random.default_rng(0).normal(size=(20_000 // SHRINK, 12)).astype(np.float32)
Y = X[:, 0] * X[:, 1]


def fit(X, y, **parameters):
    size = {"n_estimators": 2, "max_depth": 3} if simulator.is_running() else {"n_estimators": 5}
    return GradientBoostingRegressor(random_state=0, **size | parameters).fit(X, y)


@pytest.fixture(scope="module")
def expected():
    return fit(X, Y, device="cpu").predict(X)


@pytest.mark.parametrize(("n_rows", "n_features"), [(2_000_000, 28), (50_000, 700)])
def test_a_full_gpu_gives_the_cpu_model(cupy, n_rows, n_features):
    n_rows //= SHRINK
    X = np.random.default_rng(0).standard_normal((n_rows, n_features), dtype=np.float32)
    y = np.exp(X[:, 0] * X[:, 1]) + X[:, -1]
    on_gpu = fit(cupy.asarray(X), y, max_depth=11, subsample=0.8)
    on_cpu = fit(X, y, max_depth=11, subsample=0.8, device="cpu")
    assert_array_equal(on_gpu.predict(cupy.asarray(X)).get(), on_cpu.predict(X))


@pytest.mark.parametrize(
    "case",
    [
        {"n_levels": 255, "max_depth": 9, "min_rows": 20, "sets_values": True},
        {"max_leaves": 255, "max_depth": 40, "is_monotone": True, "node_share": 0.4},
        {"as_sparse": True, "zeros": 0.95, "max_depth": 12, "missing": 0.01, "subsample": 0.8},
    ],
    ids=lambda case: "-".join(case),
)
def test_a_full_gpu_gives_the_cpu_trees_with_options(cupy, case):
    shape = 400_000 // SHRINK, 12 if simulator.is_running() else 60
    on_gpu, on_cpu = (boost_case(put, *shape, **case) for put in (cupy.asarray, np.asarray))
    for name, part in on_cpu.items():
        assert_array_equal(on_gpu[name], part, err_msg=name)


def test_a_full_gpu_reads_bins_from_the_host(cupy):
    def as_pages(X, use):
        least = cuda.backend_on(None).least_memory(X.shape, 2, use)
        return Pages(lambda: np.array_split(X, 3), X.shape, MemoryBudget(least))

    case = {"n_rows": 400_000 // SHRINK, "n_columns": 60, "max_depth": 8, "tree_share": 0.9}
    on_gpu = boost_case(cupy.asarray, as_pages=as_pages, **case)
    for name, part in boost_case(np.asarray, **case).items():
        assert_array_equal(on_gpu[name], part, err_msg=name)


def test_an_array_that_another_stream_is_still_writing(cupy, expected):
    source, late, busy = (
        cupy.asarray(X),
        cupy.zeros(X.shape, X.dtype),
        cupy.zeros((1 << 25) // SHRINK**2),
    )
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(500):
            busy += 1.0
        late[...] = source
    assert_array_equal(fit(late, Y).predict(source).get(), expected)


def test_threads_on_their_own_streams(cupy, expected):
    shared = fit(X, Y, device="cpu")

    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            own = cupy.asarray(X)
            return [model.predict(own).get() for model in (fit(own, Y), shared)]

    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(work, range(16)))) == expected).all()


@pytest.fixture
def two_devices(cupy):
    with simulator.device(count=2) if simulator.is_running() else nullcontext():
        if cupy.cuda.runtime.getDeviceCount() < 2:
            pytest.skip("only one GPU")
        yield


def test_an_array_on_a_second_device(cupy, two_devices, expected):
    with cupy.cuda.Device(1):
        there = cupy.asarray(X)
    with cupy.cuda.Device(0):
        for device, name in [("auto", "cuda:1"), ("cuda:0", "cuda:0")]:
            model = fit(there, Y, device=device)
            predicted = model.predict(there)
            assert (model.device_, predicted.device.id) == (name, 1)
            assert cupy.cuda.runtime.getDevice() == 0
            assert_array_equal(predicted.get(), expected)


def test_running_out_of_memory_is_survived(cupy, expected):
    pool, on_gpu = cupy.cuda.MemoryPool(), cupy.asarray(X)
    pool.set_limit(size=(1 << 20) // SHRINK)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
        fit(on_gpu, Y)
    assert_array_equal(fit(on_gpu, Y).predict(on_gpu).get(), expected)


def test_fits_give_all_their_memory_back(cupy):
    pool, on_gpu = cupy.cuda.MemoryPool(), cupy.asarray(X)
    with cupy.cuda.using_allocator(pool.malloc):
        fit(on_gpu, Y).predict(on_gpu)
        used = pool.used_bytes()
        for _ in range(20):
            fit(on_gpu, Y).predict(on_gpu)
    assert pool.used_bytes() <= used < pool.total_bytes()
