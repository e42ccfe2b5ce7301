"""Build and load the simulator's C++."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent / "native"
# Holds the built library and the kernels' PTX, each named after its content.
CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "gpuensemble-simulator"

COMPILER = [
    *("g++", "-std=c++20", "-O2", "-ftree-vectorize", "-march=native"),
    # Integers wrap, and floats round once for each instruction, in the mode that it names.
    *("-fwrapv", "-ffp-contract=off", "-frounding-math", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-fno-semantic-interposition", "-fvisibility-inlines-hidden"),
    # Under this name, it is what CuPy gets when it opens the driver.
    "-Wl,-soname,libcuda.so.1,-Bsymbolic",
]

LoadModule = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_bool)
FindKernel = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)


@cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_build()))
    size, pointer, text = ctypes.c_uint64, ctypes.c_void_p, ctypes.c_char_p
    for name, result, arguments in [
        ("start", None, [LoadModule, FindKernel]),
        ("set_device", None, [pointer]),
        ("read_kernel", pointer, [text]),
        ("take_faults", text, []),
        ("start_recording", size, []),
        ("stop_recording", size, []),
        ("get_event", None, [size, pointer]),
        ("used_bytes", size, []),
        ("open", pointer, [pointer, size, pointer, text]),
    ]:
        function = getattr(library, f"simulator_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _build() -> Path:
    from cuda.pathfinder import find_nvidia_header_directory

    # The compiler's own account of its version and of this processor.
    target = subprocess.run([*COMPILER, "-###", "-E", "-"], capture_output=True, check=True).stderr
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    path = CACHE / f"{hashlib.sha256(target + sources).hexdigest()[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        headers = find_nvidia_header_directory("cudart")
        subprocess.run([*COMPILER, f"-I{headers}", SOURCES / "driver.cpp", "-o", draft], check=True)
        draft.replace(path)
    return path
