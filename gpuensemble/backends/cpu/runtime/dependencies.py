"""What a kernel depends on: the functions and constants that it names, and theirs in turn.

Numba's cache misses a change in any file but the kernel's own, so its key needs these.
"""

import hashlib
import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np

from gpuensemble.backends.rules import ops

# The modules that say how kernels become machine code.
CODE_GENERATORS = "compiler.py", "intrinsics.py", "lowering.py", "records.py"


def reachable(roots: Iterable[FunctionType]) -> list[FunctionType]:
    """The functions, and all that they may call directly or not."""
    found = list(dict.fromkeys(roots))
    for function in found:
        found += [callee for callee in _scan(function)[1] if callee not in found]
    return found


def digest(functions: Iterable[FunctionType], *more: object) -> str:
    """A hash of the functions' bytecode and constants, in which comments play no part."""
    generators = [_file_digest(Path(__file__).with_name(name)) for name in CODE_GENERATORS]
    parts = [generators, [_scan(function)[0] for function in functions], more]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@cache
def _scan(function: FunctionType) -> tuple[str, list[FunctionType]]:
    """A description of the function, and its callees, but for libraries' and those of `ops`."""
    code, values = function.__code__, list(_named_values(function))
    constants = [constant for constant in code.co_consts if constant is not function.__doc__]
    description = code.co_code, code.co_names, vars(function), _describe((*constants, *values))
    packages = "gpuensemble", function.__module__.partition(".")[0]
    callees = [
        value
        for value in values
        if isinstance(value, FunctionType) and value.__module__.partition(".")[0] in packages
    ]
    return repr(description), [f for f in dict.fromkeys(callees) if f.__module__ != ops.__name__]


def _named_values(function: FunctionType) -> Iterator[object]:
    """Bytecode lists attributes among its names, so this may yield more than is used."""
    names, scopes = function.__code__.co_names, [function.__globals__]
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for scope in scopes:
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                yield value
            elif not any(vars(value) is seen for seen in scopes):
                scopes.append(vars(value))


def _describe(value: object) -> object:
    """Text that is the same in every process."""
    if isinstance(value, tuple):
        return [_describe(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, int | float | str | np.generic | None):
        return value
    if type(value).__name__ == "_Intrinsic":
        return _file_digest(Path(inspect.getfile(vars(value)["__wrapped__"])))
    return [getattr(value, name, None) for name in ("__module__", "__name__", "_fields")]


@cache
def _file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
