"""The `place` fixture runs a test on each of the four backends."""

import os
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpuensemble.backends import cuda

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

BACKENDS = ["numpy", "strict", "emulated", "cupy"]


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=BACKENDS,
        help="run one backend's share of the suite; tests that need none count as numpy's",
    )


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--backend"):
        config.hook.pytest_deselected(items=[i for i in items if backend_of_test(i) != chosen])
        items[:] = [item for item in items if backend_of_test(item) == chosen]


def backend_of_test(item):
    if "place" in item.fixturenames:
        return item.callspec.params["place"]
    if item.path.name.startswith("test_cuda"):
        return "cupy" if item.path.stem.endswith("hardware") else "emulated"
    return "numpy"


@pytest.fixture(params=BACKENDS)
def place(request):
    """Where arrays live: `put` moves a NumPy array there, and `get` brings one back."""
    name = request.param
    if name == "numpy":
        yield SimpleNamespace(name=name, put=np.asarray, get=np.asarray)
    elif name == "strict":
        device = array_api_strict.Device("device1")
        yield SimpleNamespace(
            name=name,
            put=lambda x: array_api_strict.asarray(x, device=device),
            get=lambda x: np.from_dlpack(x, device="cpu", copy=True),
        )
    elif name == "emulated":
        from tests.emulator import emulated_cuda

        with emulated_cuda() as gpu:
            yield SimpleNamespace(name=name, put=gpu.asarray, get=gpu.to_numpy)
    else:
        if not cuda.usable():
            pytest.skip("no usable CUDA GPU")
        import cupy

        if "GPUENSEMBLE_TEST_UNPOOLED" in os.environ:  # so that a sanitizer sees each array's end
            cupy.cuda.set_allocator(None)
        yield SimpleNamespace(name=name, put=cupy.asarray, get=cupy.asnumpy)
