"""Compile CUDA C++ with NVRTC, and keep the machine code on disk."""

import atexit
import hashlib
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from cupy.cuda import nvrtc

from gpuensemble.backends import compile_time, kernel_cache

# Fused multiply-add and flush-to-zero would round differently from the CPU.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def compile_cubin(source: str, architecture: int, *options: str) -> tuple[bytes, str]:
    """Machine code for `sm_<architecture>`, and the compiler's log."""
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, f"-arch=sm_{architecture}", *options))
        # CuPy takes the last byte for a string's terminator and drops it, but a file needs it.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(f"NVRTC could not compile for sm_{architecture}:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


@compile_time.counted()
def cubin_path(source: str, architecture: int) -> Path:
    """The file that holds the machine code of `source`, compiled unless it is there, intact."""
    key = repr((source, architecture, OPTIONS, nvrtc.getVersion()))
    path = _cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    checksum_file = path.with_suffix(".checksum")
    if not kernel_cache.is_intact([path], checksum_file):
        cubin, _ = compile_cubin(source, architecture)
        # Renamed into place, so that another process never loads half a file.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(cubin)
        Path(draft.name).replace(path)
        kernel_cache.write_checksum([path], checksum_file)
    return path


@cache
def _cache_folder() -> Path:
    """A folder in CuPy's kernel cache, or a temporary one where that is read-only."""
    root = os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")
    try:
        folder = Path(root).expanduser() / "gpuensemble"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        folder = Path(tempfile.mkdtemp(prefix="gpuensemble-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
