"""What needs a real GPU: streams, devices, memory, and sizes at which races would show."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble import GradientBoostingRegressor
from gpuensemble.backends import cuda
from gpuensemble.backends.pages import Budget, Pages
from tests.boosting_cases import boost_case

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.skipif(not cuda.usable(), reason="no usable CUDA GPU")

X = np.random.default_rng(0).normal(size=(20_000, 12)).astype(np.float32)
Y = X[:, 0] * X[:, 1]


def fit(X, y, **parameters):
    return GradientBoostingRegressor(n_estimators=5, random_state=0, **parameters).fit(X, y)


@pytest.fixture(scope="module")
def expected():
    return fit(X, Y, device="cpu").predict(X)


@pytest.mark.parametrize(("n_rows", "n_features"), [(2_000_000, 28), (50_000, 700)])
def test_a_full_gpu_gives_the_cpu_model(n_rows, n_features):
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
def test_a_full_gpu_gives_the_cpu_trees_with_options(case):
    on_gpu, on_cpu = (boost_case(put, 400_000, 60, **case) for put in (cupy.asarray, np.asarray))
    for name, part in on_cpu.items():
        assert_array_equal(on_gpu[name], part, err_msg=name)


def test_a_full_gpu_reads_bins_from_the_host():
    def as_pages(X, use):
        least = cuda.backend(None).least_memory(X.shape, 2, use)
        return Pages(lambda: np.array_split(X, 3), X.shape, Budget(least))

    case = {"n_rows": 400_000, "n_columns": 60, "max_depth": 8, "tree_share": 0.9}
    on_gpu = boost_case(cupy.asarray, as_pages=as_pages, **case)
    for name, part in boost_case(np.asarray, **case).items():
        assert_array_equal(on_gpu[name], part, err_msg=name)


def test_an_array_that_another_stream_is_still_writing(expected):
    source, late, busy = cupy.asarray(X), cupy.zeros(X.shape, X.dtype), cupy.zeros(1 << 25)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(500):
            busy += 1.0
        late[...] = source
    assert_array_equal(fit(late, Y).predict(source).get(), expected)


def test_threads_on_their_own_streams(expected):
    shared = fit(X, Y, device="cpu")

    def work(_):
        with cupy.cuda.Stream(non_blocking=True):
            own = cupy.asarray(X)
            return [model.predict(own).get() for model in (fit(own, Y), shared)]

    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(work, range(16)))) == expected).all()


def test_an_array_on_a_second_device(expected):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("only one GPU")
    with cupy.cuda.Device(1):
        there = cupy.asarray(X)
    with cupy.cuda.Device(0):
        for device, name in [("auto", "cuda:1"), ("cuda:0", "cuda:0")]:
            model = fit(there, Y, device=device)
            predicted = model.predict(there)
            assert (model.device_, predicted.device.id) == (name, 1)
            assert cupy.cuda.runtime.getDevice() == 0
            assert_array_equal(predicted.get(), expected)


def test_running_out_of_memory_is_survived(expected):
    pool, on_gpu = cupy.cuda.MemoryPool(), cupy.asarray(X)
    pool.set_limit(size=1 << 20)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(MemoryError):
        fit(on_gpu, Y)
    assert_array_equal(fit(on_gpu, Y).predict(on_gpu).get(), expected)


def test_fits_give_all_their_memory_back():
    pool, on_gpu = cupy.get_default_memory_pool(), cupy.asarray(X)
    fit(on_gpu, Y).predict(on_gpu)
    used = pool.used_bytes()
    for _ in range(20):
        fit(on_gpu, Y).predict(on_gpu)
    assert pool.used_bytes() <= used
