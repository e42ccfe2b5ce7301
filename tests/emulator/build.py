"""Build the kernels' C++ for the host, and run grids of it."""

import ctypes
import getpass
import hashlib
import os
import shlex
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import numpy as np

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fcf-protection=none")
_FAULTS = {
    1: "the lanes of a warp reached different barriers",
    2: "some warps of a block ended while others waited at a barrier",
    3: "a block wrote past its dynamic shared memory",
}
_running = threading.Lock()


class HostKernel:
    """One kernel, built for the host."""

    def __init__(self, source: str, name: str) -> None:
        self._name = name
        self._run_grid = _scheduler().run_grid
        shim = (_HERE / "cuda_shim.h").read_text()
        entry = (
            "template <class A> void unpack(void (*kernel)(A), const void* record) {"
            " kernel(*(const A*)record); }\n"
            f'extern "C" void enter(const void* record) {{ unpack({name}, record); }}\n'
        )
        self._entry = ctypes.CDLL(_build(shim + source + entry)).enter

    def run(self, blocks: int, threads: int, shared_bytes: int, arguments: np.ndarray) -> None:
        """Run a whole grid."""
        record = ctypes.c_void_p(arguments.ctypes.data)
        with _running:
            fault = self._run_grid(self._entry, record, blocks, threads, shared_bytes)
        if fault:
            raise AssertionError(f"{self._name}: {_FAULTS[fault]}")


@cache
def _scheduler() -> ctypes.CDLL:
    return ctypes.CDLL(_build((_HERE / "scheduler.cpp").read_text()), ctypes.RTLD_GLOBAL)


def _build(source: str) -> str:
    command = ["g++", *_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", "")), "-x", "c++", "-"]
    folder = Path(tempfile.gettempdir()) / f"gpuensemble-emulator-{getpass.getuser()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / "draft.so"
            subprocess.run([*command, "-o", draft], input=source, text=True, check=True)
            draft.replace(library)
    return str(library)
