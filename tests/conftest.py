"""The `place` fixture runs a test on each of the three backends."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpuensemble.backends import cuda
from tests import simulator

# Small tables would otherwise never reach the CPU kernels. test_startup.py covers the other route.
os.environ.setdefault("GPUENSEMBLE_COMPILE_FIRST", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

BACKENDS = ["numpy", "strict", "cupy"]


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=BACKENDS,
        help="run one backend's share of the suite; tests that need none count as numpy's",
    )
    parser.addoption("--simulate", action="store_true", help="give CuPy a simulated GPU")


def pytest_configure(config):
    if config.getoption("--simulate"):
        simulator.start()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A fault in a kernel fails its test, even if nothing waited for it or the error was caught."""
    try:
        return (yield)
    finally:
        if simulator.is_running():
            simulator.check()


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backend"):
        config.hook.pytest_deselected(items=[i for i in items if backend_of_test(i) != chosen])
        items[:] = [item for item in items if backend_of_test(item) == chosen]


def backend_of_test(item):
    if "place" in item.fixturenames:
        return item.callspec.params["place"]
    needs_gpu = "cupy" in item.fixturenames or item.path.parent.name == "cuda"
    return "cupy" if needs_gpu else "numpy"


@pytest.fixture(scope="session")
def cupy():
    """CuPy, with a real or a simulated GPU."""
    if not cuda.usable():
        pytest.skip("no usable CUDA GPU, and no --simulate")
    import cupy

    if "GPUENSEMBLE_TEST_UNPOOLED" in os.environ:  # so that a sanitizer sees each array's end
        cupy.cuda.set_allocator(None)
    return cupy


@pytest.fixture(scope="session")
def simulated(cupy):
    """The simulator, for tests of what only it can count or change."""
    if not simulator.is_running():
        pytest.skip("needs --simulate")
    return simulator


@pytest.fixture(params=BACKENDS)
def place(request):
    """Where arrays live: `put` moves a NumPy array there, and `get` brings one back."""
    name = request.param
    if name == "numpy":
        return SimpleNamespace(name=name, put=np.asarray, get=np.asarray)
    if name == "strict":
        import array_api_strict

        device = array_api_strict.Device("device1")
        return SimpleNamespace(
            name=name,
            put=lambda x: array_api_strict.asarray(x, device=device),
            get=lambda x: np.from_dlpack(x, device="cpu", copy=True),
        )
    cupy = request.getfixturevalue("cupy")
    return SimpleNamespace(name=name, put=cupy.asarray, get=cupy.asnumpy)
