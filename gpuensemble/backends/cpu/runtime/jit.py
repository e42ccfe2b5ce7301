"""Kernels: Python functions that Numba compiles, and that threads call by their address.

A kernel may call any plain function of the package, such as a rule, which then becomes part of it.
Annotations mean nothing to the compiler.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Generic, NamedTuple, TypeVar

import numba

from gpuensemble.backends import compile_time
from gpuensemble.backends.cpu.runtime import compiler, dependencies, lowering  # noqa: F401
from gpuensemble.backends.cpu.runtime.records import Fields, Record, RecordType

Function = TypeVar("Function", bound=Callable[..., object])

_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_DIRECT = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)


def routine(function: Function) -> Function:
    """Marks a function that kernels call, and that LLVM need not inline."""
    vars(function)["is_routine"] = True
    return function


class BoundKernel(NamedTuple):
    """A compiled kernel with its arguments."""

    function: Callable[[int, int, int], int]
    address: int
    record: Record

    def __call__(self, task: int = 0) -> int:
        """Run one task on this thread, without the GIL."""
        return self.function(self.record.address, task, 0)


class Direct(NamedTuple):
    """For calls that take less time than making a `Record`: `run(pack(*words), None, None)`.

    The words are those of a record of the same type: its ints, the addresses of its records and the
    ids of its `Borrowed` arrays. Nothing checks them. None is 0, for the task and the thread:
    ctypes passes it in half the time of an int.
    """

    run: Callable[[bytes, None, None], int]
    pack: Callable[..., bytes]


class Kernel(Generic[Fields]):
    """Decorates `body(record, task, thread) -> int`. Calling the result binds it to a record."""

    def __init__(self, body: Callable[[Fields, int, int], int]) -> None:
        self._body = body

    def __call__(self, arguments: Record | Fields) -> BoundKernel:
        record = arguments if isinstance(arguments, Record) else Record(arguments)
        compiled, function = _compile(self._body, record.type)
        return BoundKernel(function, compiled.address, record)

    def direct(self, like: Record | Fields) -> Direct:
        _, address, record = self(like)
        return Direct(_DIRECT(address), struct.Struct(f"{record.n_words}q").pack)


@cache
@compile_time.counted()
def _compile(body: FunctionType, record_type: RecordType) -> tuple[compiler.CFunc, Callable]:
    functions = dependencies.reachable([body, *record_type.functions])
    for callee in functions[1:]:
        compiler.register_callee(callee, inline="is_routine" not in vars(callee))
    # Numba's cache files are named after the function, so this copy is never stale.
    named = FunctionType(body.__code__, body.__globals__)
    digest = dependencies.digest(functions, record_type.name, numba.config.BOUNDSCHECK)
    named.__qualname__ = f"{body.__name__}_{digest}"
    compiled = compiler.compile_kernel(named, numba.int64(record_type, numba.int64, numba.int64))
    return compiled, _PROTOTYPE(compiled.address)
