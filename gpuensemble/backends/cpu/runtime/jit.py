"""Compiling kernels with Numba, and making the rules callable from them."""

import ctypes
import gc
import hashlib
import importlib
import inspect
import pkgutil
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.typing import Signature
from numba.extending import register_jitable

from gpuensemble.backends import compile_time, kernel_cache, rules
from gpuensemble.backends.cpu.runtime import lowering  # noqa: F401  (teaches Numba the shim)
from gpuensemble.backends.cpu.runtime.records import Record, RecordType

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, so they need no reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_DIRECT = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)


def inlined(function: Function) -> Function:
    """A function that kernels may call, and that becomes part of its caller."""
    return register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def routine(function: Function) -> Function:
    """A function that kernels may call."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


for _name in sorted({module.name for module in pkgutil.iter_modules(rules.__path__)} - {"ops"}):
    _module = importlib.import_module(f"{rules.__name__}.{_name}")
    for _, _rule in inspect.getmembers(_module, inspect.isfunction):
        if _rule.__module__ == _module.__name__:
            inlined(_rule)


class Job(NamedTuple):
    """A compiled kernel with its arguments."""

    function: Any
    address: int
    record: Record

    def __call__(self, task: int = 0) -> int:
        """Run one task on this thread, without the GIL."""
        return self.function(self.record.address, task, 0)


class Direct(NamedTuple):
    """For jobs that take less time than making a `Record`: `run(pack(*words), None, None)`.

    The words are those of a record of the same type: its ints, the addresses of its records and the
    ids of its `Borrowed` arrays. Nothing checks them. None is 0, for the task and the thread:
    ctypes passes it in half the time of an int.
    """

    run: Callable[[bytes, None, None], int]
    pack: Callable[..., bytes]


class Kernel:
    """Decorates `body(record, task, thread) -> int`; calling the result with a record binds it."""

    def __init__(self, body: Callable[[Any, int, int], int]) -> None:
        self._body = body

    def __call__(self, record: Record) -> Job:
        compiled, function = _compile(self._body, record.type)
        return Job(function, compiled.address, record)

    def direct(self, like: Record) -> Direct:
        run = _DIRECT(_compile(self._body, like.type)[0].address)
        return Direct(run, struct.Struct(f"{like.n_words}q").pack)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Numba makes so many objects that collecting them as it goes takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
@compile_time.counted()
@_without_collector()
def _compile(body: FunctionType, record_type: RecordType) -> tuple[Any, Any]:
    # Numba's cache misses a change to a callee in another file. Its files are named after the
    # function, so a copy whose name holds a digest of all the sources is never stale.
    named = FunctionType(body.__code__, body.__globals__)
    identity = f"{_sources()}{record_type}{numba.config.BOUNDSCHECK}"
    named.__qualname__ = f"{body.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    signature = numba.int64(record_type, numba.int64, numba.int64)
    try:
        compiled = _compile_cached(named, signature)
    except (RuntimeError, OSError):  # there is nowhere to write a cache
        compiled = numba.cfunc(signature, **_OPTIONS)(named)
    return compiled, _PROTOTYPE(cast(int, compiled.address))


def _compile_cached(function: FunctionType, signature: Signature) -> CFunc:
    """Numba runs whatever its index and data files hold, so damaged ones are deleted first."""
    folder = Path(FunctionCache(function).cache_path)
    stem = f"{Path(function.__code__.co_filename).stem}.{function.__qualname__}"
    pattern, checksum_file = f"{stem}-*.nb[ic]", folder / f"{stem}.checksum"
    if not kernel_cache.is_intact(files := list(folder.glob(pattern)), checksum_file):
        for file in files:
            file.unlink(missing_ok=True)
    compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    if not compiled.cache_hits:
        kernel_cache.write_checksum(folder.glob(pattern), checksum_file)
    return compiled


def cache_file(name: str) -> Path | None:
    """A path beside the cached kernels that goes stale when they do; None if there is no cache."""
    try:
        folder = FunctionCache(inlined).cache_path
    except (RuntimeError, OSError):
        return None
    identity = f"{_sources()}{numba.__version__}{sys.version_info[:2]}"
    return Path(folder, f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}-{name}")


@cache
def _sources() -> str:
    here = Path(__file__).parents[1]
    files = sorted([*here.rglob("*.py"), *(here.parent / "rules").glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
