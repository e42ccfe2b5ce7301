"""Threads, processes, memory and the kernel cache."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import joblib
import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpuensemble
from gpuensemble.backends.cpu.boosting.workspace import DenseBoosting
from gpuensemble.backends.cpu.runtime import jit
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool
from tests.support import booster, table

ROOT = Path(__file__).parents[3]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's process controls")


def run(code, cwd=ROOT, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def fit_and_predict(_=None):
    X, y = table(20_000, 10)
    return booster(n_jobs=3).fit(X, y).predict(X)


def test_python_threads_fit_and_predict_side_by_side():
    X, y = table(50_000, 10)
    shared = booster(n_estimators=20).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        fits, predictions = pool.map(fit_and_predict, range(4)), pool.map(shared.predict, [X] * 4)
        assert_array_equal(list(fits), [fit_and_predict()] * 4)
        assert_array_equal(list(predictions), [shared.predict(X)] * 4)


def test_joblib_workers_fit_and_take_only_their_share_of_the_cores():
    jobs = [joblib.delayed(fit_and_predict)(), joblib.delayed(lambda: ThreadPool(None).size)()]
    predicted, n_threads = joblib.Parallel(2)(jobs)
    assert_array_equal(predicted, fit_and_predict())
    assert n_threads <= max(joblib.cpu_count() // 2, 1)


@pytest.mark.parametrize(
    ("n_jobs", "expected"), [(None, 6), (-1, 6), (-2, 5), (-9, 1), (5, 5), (8, 6)]
)
def test_threads_follow_the_quota(monkeypatch, n_jobs, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 6)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert ThreadPool(n_jobs).size == expected


@linux_only
def test_a_forked_child_fits():
    code = """
import multiprocessing
from tests.backends.cpu.test_processes import fit_and_predict
parent = fit_and_predict()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(all((child == parent).all() for child in pool.map(fit_and_predict, range(2))))
"""
    assert run(code) == ["True"]


def test_an_interrupt_leaves_no_thread_and_no_model(monkeypatch):
    def interrupt(self):
        assert threading.active_count() > n_threads
        raise KeyboardInterrupt

    n_threads, model = threading.active_count(), booster(n_jobs=3)
    monkeypatch.setattr(DenseBoosting, "partition", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*table(20_000, 10))
    assert threading.active_count() == n_threads
    assert vars(model) == model.get_params()


def test_memory_is_flat_over_many_fits_without_the_collector():
    X, y = table(5000, 20)
    booster().fit(X, y).predict(X)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(100):
            booster().fit(X, y).predict(X)
        assert tracemalloc.get_traced_memory()[0] < X.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


@linux_only
def test_running_out_of_memory_is_catchable_and_the_next_fit_works():
    code = """
import resource, numpy as np
from tests.support import booster, table
model = booster(2).fit(*table(n_classes=2))
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
y = np.arange(1_000_000) % 2000
try:
    model.fit(y[:, None], y)
except MemoryError:
    print(len(model.classes_), len(model.fit(*table(n_classes=3)).classes_))
"""
    assert run(code) == ["2", "3"]


def test_importing_and_loading_start_neither_cuda_nor_the_compiler(tmp_path):
    X, y = table()
    model = booster().fit(X, y)
    model.device, model.device_ = "cuda", "cuda:0"
    (tmp_path / "model").write_bytes(pickle.dumps((model, X, model.predict(X))))
    code = f"""
import pickle, sys
model, X, expected = pickle.load(open({str(tmp_path / "model")!r}, "rb"))
print("cupy" in sys.modules, "numba" in sys.modules)
sys.modules["cupy"] = None
print((model.predict(X) == expected).all())
"""
    assert run(code) == ["False", "False", "True"]


def test_cached_kernels_follow_an_edited_rule_and_need_no_writable_folder(tmp_path):
    package = tmp_path / "gpuensemble"
    shutil.copytree(ROOT / "gpuensemble", package, ignore=shutil.ignore_patterns("__pycache__"))
    code = """
import numpy as np
from gpuensemble.backends import backend_of
from gpuensemble.backends.rules.elementary import sigmoid
print(backend_of(np.zeros(1)).map(sigmoid, np.zeros(1))[0])
"""
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run(code, tmp_path, **cache) == ["0.5"]
    assert list((tmp_path / "cache").rglob("*.nbc"))
    rules = package / "backends" / "rules" / "elementary.py"
    rules.write_text(rules.read_text().replace("1.0 / (1.0 + exp", "3.0 / (1.0 + exp"))
    assert run(code, tmp_path, **cache) == ["1.5"]
    # Files where the folders would go block even root.
    (package / "backends" / "cpu" / "__pycache__").touch()
    nowhere = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(rules))
    assert run(code, tmp_path, **nowhere) == ["1.5"]


DAMAGES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbled": lambda data: data[: len(data) // 4] + data[len(data) // 4 :][::-1],
    "one bit": lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
}


class Arguments(NamedTuple):
    n: int


def seven(record, task, thread):
    return 7


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "checksum"])
def test_a_damaged_kernel_cache_is_compiled_again(suffix, tmp_path, monkeypatch):
    def is_cached():
        compiled, function = jit._compile.__wrapped__(seven, record.type)
        assert function(record.address, 0, 0) == 7
        return compiled.cache_hits > 0

    record = Record(Arguments(1))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [is_cached(), is_cached()] == [False, True]
    for damage in DAMAGES.values():
        (file,) = tmp_path.rglob(f"*.{suffix}")
        file.write_bytes(damage(file.read_bytes()))
        assert [is_cached(), is_cached()] == [False, True]


def test_public_names():
    names = {name for name, value in vars(gpuensemble).items() if callable(value)}
    assert names - {"__getattr__"} == set(gpuensemble.__all__)


@pytest.mark.skipif(
    "GPUENSEMBLE_LARGE" not in os.environ, reason="set GPUENSEMBLE_LARGE: needs 6 GB"
)
def test_more_than_two_billion_cells():
    n_rows, n_columns = 2**22, 520
    line = np.random.default_rng(0).integers(0, 2, n_rows + n_columns).astype(np.float32)
    X = np.lib.stride_tricks.sliding_window_view(line, n_columns)[:n_rows]
    y = X[:, -1] + 2 * X[:, -2]
    model = booster(n_estimators=2, max_depth=2, learning_rate=1, device="cpu").fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-4)
