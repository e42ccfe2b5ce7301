"""The simulator notices each kind of planted fault, passes its repair, and counts exactly."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends import cuda

KERNEL = """extern "C" __global__ void planted(int* x) {
  __shared__ int s[64];
  int t = threadIdx.x;
  %s
}"""

# What is reported, a kernel with that fault, and the same without it.
FAULTS = [
    ("access out of bounds", "x[t + 65] = 1;", "x[t + 64] = 1;"),
    ("access out of bounds", "x[0] = x[128];", "x[0] = x[63];"),
    ("outside any live array|out of bounds", "x[t - 1] = 1;", "x[t] = 1;"),
    ("misaligned", "*(long long*)(x + 1) = 1;", "*(long long*)(x + 2) = 1;"),
    ("uninitialised read", "x[t] = x[64];", "x[t + 64] = x[63];"),
    ("uninitialised read", "atomicAdd(x + 64, t);", "atomicAdd(x + 63, t);"),
    ("shared access out of bounds", "s[t + 1] = t; x[t] = s[x[t]];", "s[t] = t; x[t] = s[x[t]];"),
    (
        "uninitialised shared read",
        "if (t) s[t] = t; __syncthreads(); x[t] = s[63 - t];",
        "s[t] = t; __syncthreads(); x[t] = s[63 - t];",
    ),
    (
        "race.* in shared memory",
        "s[t] = t; __syncwarp(); x[t] = s[63 - t];",
        "s[t] = t; __syncthreads(); x[t] = s[63 - t];",
    ),
    (
        "a read races with a write in shared memory",
        "s[t] = t; int u = __shfl_xor_sync(~0u, t, 1); x[t] = s[u];",
        "s[t] = t; __syncwarp(); x[t] = s[t ^ 1];",
    ),
    (
        "race.* in global memory",
        "int u = x[0]; __syncwarp(); if (t == 63) x[0] = 1; x[t + 64] = u;",
        "int u = x[0]; __syncthreads(); if (t == 63) x[0] = 1; x[t + 64] = u;",
    ),
    ("two writes race", "x[0] = t;", "x[0] = 5;"),
    ("two writes race", "((char*)x)[t / 2] = t;", "((char*)x)[t] = t;"),
    ("race", "if (t > *x) atomicMax(x, t);", "if (t > *(volatile int*)x) atomicMax(x, t);"),
    ("only some threads reach a barrier", "if (t < 32) __syncthreads();", "__syncthreads();"),
    (
        "lane that has exited|only some lanes",
        "if (t < 16) x[t] = __shfl_sync(~0u, t, 0);",
        "if (t < 16) x[t] = __shfl_sync(0xffff, t, 0);",
    ),
]


def launch(cupy, body, blocks=1, x=None):
    """Queue a kernel of 64 threads on 128 integers, of which the first 64 have been written."""
    if x is None:
        x = cupy.empty(128, np.int32)
        x[:64].set(np.arange(64, dtype=np.int32))
    cuda.backend_on(None).gpu.load(KERNEL % body, "planted")(blocks, 64, 0, np.uint64(x.data.ptr))
    return x


@pytest.mark.parametrize(("message", "faulty", "repaired"), FAULTS)
def test_a_planted_fault(cupy, simulated, message, faulty, repaired):
    launch(cupy, repaired)
    simulated.check()
    launch(cupy, faulty)
    with pytest.raises(AssertionError, match=f"planted: .*({message})"):
        simulated.check()


def test_no_barrier_orders_two_blocks(cupy, simulated):
    body = "if (t == blockIdx.x) x[64] = t; __syncthreads();"
    launch(cupy, body, blocks=1)
    simulated.check()
    launch(cupy, body, blocks=2)
    with pytest.raises(AssertionError, match="two writes race in global memory"):
        simulated.check()


def test_a_stale_pointer_and_another_device(cupy, simulated):
    x = cupy.zeros(64, np.int32)
    memory = cupy.cuda.UnownedMemory(x.data.ptr, x.nbytes, None)
    x = cupy.ndarray(64, np.int32, cupy.cuda.MemoryPointer(memory, 0))
    launch(cupy, "x[t] = 1;", x=x)
    with pytest.raises(AssertionError, match="outside any live array"):
        simulated.check()
    with simulated.device(count=2):
        with cupy.cuda.Device(1):
            x = cupy.zeros(64, np.int32)
        launch(cupy, "x[t] = 1;", x=x)
        with pytest.raises(AssertionError, match="another device's memory"):
            simulated.check()


def test_a_fault_is_raised_by_the_next_wait_and_is_kept(cupy, simulated):
    with pytest.raises(RuntimeError, match="out of bounds"):
        launch(cupy, "x[t + 65] = 1;").get()
    with pytest.raises(AssertionError, match="out of bounds"):
        simulated.check()


def test_a_fault_fails_the_test_that_caused_it(simulated, tmp_path):
    (tmp_path / "test_planted.py").write_text(
        "from tests.backends.cuda.test_simulator import launch\n"
        "def test_faulty(cupy): launch(cupy, 'x[t + 65] = 1;')\n"
        "def test_sound(cupy): launch(cupy, 'x[t] = 1;')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--simulate", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "::test_faulty" in done.stdout
    assert "1 failed, 1 passed" in done.stdout


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_that_does_not_wait_sees_stale_data(cupy, simulated, waits):
    x = cupy.zeros(4)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as writer:
        x += 1
    with cupy.cuda.Stream(non_blocking=True) as reader:
        if waits:
            reader.wait_event(writer.record())
        assert_array_equal(x.get(), float(waits))


def test_counts_of_kernels(cupy, simulated):
    x = cupy.ones(1024, np.int32)
    body = "double v = x[8 * t]; x[512 + t] = v * v; atomicAdd(x + 1000, t); __syncthreads();"
    with simulated.measure() as cost:
        launch(cupy, body, x=x)
    (event,) = cost.of("kernel")
    assert (event.name, event.blocks, event.threads) == ("planted", 1, 64)
    assert (event.bytes_read, event.bytes_written) == (32 * (64 + 1), 32 * (8 + 1))
    assert event.bytes_requested == 32 * (64 + 8 + 2)
    assert (event.global_atomics, event.barriers) == (64, 1)
    assert cost.by_kernel("fp64_operations") == {"planted": 3 * 64}  # with two conversions


def test_counts_of_the_host(cupy, simulated):
    import cupyx

    pinned, stream = cupyx.zeros_pinned(100), cupy.cuda.get_current_stream()
    with simulated.measure() as cost:
        x = cupy.empty(100)
        x.set(np.ones(100))
        x.set(pinned, stream)
        x += 1
        assert float(x[0]) == 1
        stream.synchronize()  # on nothing
    copies = [(e.kind, e.size, e.is_pinned) for e in cost.of("upload", "download")]
    assert copies == [("upload", 800, False), ("upload", 800, True), ("download", 8, False)]
    assert (cost.waits, len(cost.of("cupy")), cost.peak_bytes) == (1, 1, 800)


def test_the_device_can_be_changed(cupy, simulated):
    with simulated.device(memory_bytes=cupy.cuda.runtime.memGetInfo()[1] // 2, processors=7):
        capacity = cuda.backend_on(None).gpu.capacity
        assert capacity.processors == 7
        with pytest.raises(MemoryError):
            cupy.empty(capacity.memory_bytes + 1, np.uint8)
    cupy.empty(capacity.memory_bytes + 1, np.uint8)
    assert cuda.backend_on(None).gpu.capacity.processors != 7
