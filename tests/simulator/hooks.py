"""Put the simulator under CuPy."""

import ctypes
import mmap
import os
import platform
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.simulator import library, ptx, substitutes

_modules: list[tuple[ptx.Module, bool]] = []
_wants_machine_code = False


def install() -> None:
    assert "cupy" not in sys.modules, "the simulator must start before CuPy is imported"
    # The cache will hold PTX where machine code is expected, so it must not be the usual one.
    os.environ["CUPY_CACHE_DIR"] = str(library.CACHE / "kernels")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB comes as machine code only
    native = library.load()
    native.simulator_start(_load_module, _find_kernel)
    _redirect_bindings(native)
    import cupy

    if cupy.__version__.startswith("14.2."):
        _redirect_static_runtime(native)
    _compile_to_ptx(cupy.cuda.nvrtc)
    substitutes.install()


def _redirect_bindings(native: ctypes.CDLL) -> None:
    """CuPy 14.3 takes CUDA's functions from the tables that these Cython modules export."""
    from cuda.bindings import cydriver, cyruntime

    for module in (cydriver, cyruntime):
        for name, capsule in module.__pyx_capi__.items():
            if function := getattr(native, name, None):
                ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(capsule), function)


def _redirect_static_runtime(native: ctypes.CDLL) -> None:
    """CuPy 14.2 has CUDA's runtime linked in, so each of its functions is made to jump to ours."""
    from cupy_backends.cuda.api import runtime

    assert platform.machine() == "x86_64", "on other processors, use CuPy 14.3 or later"
    symbols = subprocess.check_output(["nm", "--defined-only", runtime.__file__], text=True)
    offsets = {name: int(at, 16) for at, _, name in map(str.split, symbols.splitlines())}
    start = _address_of(ctypes.CDLL(runtime.__file__).PyInit_runtime) - offsets["PyInit_runtime"]
    protect = ctypes.CDLL(None).mprotect
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(native, name):
            page = ctypes.c_void_p((start + offset) & -mmap.PAGESIZE)
            protect(page, 2 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
            target = _address_of(getattr(native, name)).to_bytes(8, "little")
            jump = b"\x48\xb8" + target + b"\xff\xe0"  # mov rax, target; jmp rax
            ctypes.memmove(start + offset, jump, len(jump))


def _address_of(function) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value


@contextmanager
def machine_code() -> Iterator[None]:
    """Let NVRTC make what it is asked for. The simulator cannot run that."""
    global _wants_machine_code
    _wants_machine_code = True
    try:
        yield
    finally:
        _wants_machine_code = False


def _compile_to_ptx(nvrtc) -> None:
    """NVRTC stops at the PTX that it would have assembled, which also halves its time."""
    compile_program, get_cubin = nvrtc.compileProgram, nvrtc.getCUBIN

    def compile_for_simulator(program, options):
        if not _wants_machine_code:
            options = [option.replace("-arch=sm_", "-arch=compute_") for option in options]
        compile_program(program, options)

    nvrtc.compileProgram = compile_for_simulator
    nvrtc.getCUBIN = lambda program: (get_cubin if _wants_machine_code else nvrtc.getPTX)(program)


@library.LoadModule
def _load_module(ptx_or_path: bytes, is_path: bool) -> int | None:
    """The package loads its kernels from files, and CuPy its own from memory."""
    try:
        text = Path(os.fsdecode(ptx_or_path)).read_bytes() if is_path else ptx_or_path
        return _handle_of(text.rstrip(b"\0"), is_path)
    except Exception:  # which cannot pass through C
        return traceback.print_exc()


@cache
def _handle_of(text: bytes, is_own: bool) -> int:
    _modules.append((ptx.Module(text.decode()), is_own))
    return len(_modules)


@library.FindKernel
@cache
def _find_kernel(handle: int, name: bytes) -> int | None:
    module, is_own = _modules[handle - 1]
    try:
        return library.load().simulator_read_kernel(module.listing(name.decode(), is_own).encode())
    except Exception:
        return traceback.print_exc()
