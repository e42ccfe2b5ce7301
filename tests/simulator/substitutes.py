"""Thrust and cuSPARSE come as machine code only, so NumPy and SciPy answer in their stead.

These are the calls that CuPy makes to sort, and to convert between sparse formats.
"""

import ctypes
import math
import sys
from types import ModuleType

import numpy as np
from scipy import sparse

from tests.simulator import library

# By their numbers in CUDA's library_types.h.
_VALUE_TYPES = {0: np.float32, 1: np.float64}


def install() -> None:
    import cupy
    from cupy_backends.cuda import libs

    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = _sort, _argsort
    # CuPy imports cuBLAS for every product of matrices, but multiplies integers by itself.
    for name, kind in [("cusparse", _Cusparse), ("cublas", ModuleType)]:
        module = sys.modules[f"{libs.__name__}.{name}"] = kind(name)
        setattr(libs, name, module)


def _view(address: int, shape, dtype=np.int32, call: str = "") -> np.ndarray:
    """Device memory as a NumPy array, after the work of the current stream."""
    import cupy

    size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    if size == 0:
        return np.empty(shape, dtype)
    stream = cupy.cuda.get_current_stream().ptr
    data = library.load().simulator_open(address, size, stream, call.encode())
    return np.frombuffer((ctypes.c_char * size).from_address(data), dtype).reshape(shape)


def _sort(dtype, data, keys, shape, descending=False):
    assert not descending
    _view(data, shape, dtype, "sort").sort(kind="stable")


def _argsort(dtype, order, data, keys, shape, descending=False):
    assert not descending
    values = _view(data, shape, dtype, "argsort")
    _view(order, shape, np.int64)[...] = values.argsort(kind="stable")


def _rows_of(indptr: int, n_rows: int) -> np.ndarray:
    return np.repeat(np.arange(n_rows), np.diff(_view(indptr, n_rows + 1)))


def _reorder(order: np.ndarray, *addresses: int) -> None:
    for address in addresses:
        values = _view(address, len(order))
        values[:] = values[order]


class _Cusparse(ModuleType):
    """With the names and arguments of cuSPARSE. A descriptor is the array that it describes."""

    def __getattr__(self, name):
        if name.startswith("CUSPARSE_"):
            return 0
        if name in ("create", "createMatDescr") or name.startswith("destroy") or "Size" in name:
            return lambda *arguments: 1
        if name in ("getVersion", "get_build_version"):
            return lambda *arguments: 12_600
        raise AttributeError(name)

    def is_cuda_python_build(self):
        return True

    def createIdentityPermutation(self, handle, n, order):
        _view(order, n)[:] = np.arange(n)

    def xcsr2coo(self, handle, indptr, n_entries, n_rows, rows, base):
        _view(rows, n_entries)[:] = _rows_of(indptr, n_rows)

    def xcoo2csr(self, handle, rows, n_entries, n_rows, indptr, base):
        _view(indptr, n_rows + 1)[:] = _view(rows, n_entries).searchsorted(np.arange(n_rows + 1))

    def xcsrsort(self, handle, n_rows, n_columns, n_entries, _, indptr, columns, order, buffer):
        keys = _view(columns, n_entries), _rows_of(indptr, n_rows)
        _reorder(np.lexsort(keys), columns, order)

    def xcoosortByRow(self, handle, n_rows, n_columns, n_entries, rows, columns, order, buffer):
        keys = _view(columns, n_entries), _view(rows, n_entries)
        _reorder(np.lexsort(keys), rows, columns, order)

    def xcoosortByColumn(self, handle, n_rows, n_columns, n_entries, rows, columns, order, buffer):
        self.xcoosortByRow(handle, n_columns, n_rows, n_entries, columns, rows, order, buffer)

    def csr2cscEx2(self, handle, n_rows, n_columns, n_entries, *arguments):
        def parts(data, indptr, indices, n_lines):
            values = _view(data, n_entries, _VALUE_TYPES[arguments[6]])
            return values, _view(indices, n_entries), _view(indptr, n_lines + 1)

        result = sparse.csr_array(parts(*arguments[:3], n_rows), (n_rows, n_columns)).tocsc()
        data, indices, indptr = parts(*arguments[3:6], n_columns)
        data[:], indices[:], indptr[:] = result.data, result.indices, result.indptr

    def createDnVec(self, size, values, value_type):
        return [_view(values, size, _VALUE_TYPES[value_type])]

    def createSpVec(self, size, n_entries, indices, values, index_type, base, value_type):
        return _view(indices, n_entries), _view(values, n_entries, _VALUE_TYPES[value_type])

    def gather(self, handle, dense, gathered):
        indices, values = gathered
        values[:] = dense[0][indices]
