"""Kernel arguments: a NamedTuple, packed once and then passed around as one pointer.

Threads can share such a pointer without Python, and a call costs nothing per field. In a kernel,
`record.name` is an array, an int, a float, a rule or another record, as it was in the tuple.
"""

import ctypes
import hashlib
import struct
from array import array as packed_array
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

WORD = ir.IntType(64)
SCALARS = {int: types.int64, float: types.float64}
# Where NumPy's array object has the addresses of its data, its shape and its strides. These are
# part of NumPy's binary interface, and far quicker to read than `array.ctypes`.
DATA, SHAPE, STRIDES = (object.__basicsize__ + 8 * word for word in (0, 2, 3))
_word_at = ctypes.c_int64.from_address


class Strided:
    """Marks an array that may have any strides. All others must be C-contiguous."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


class Borrowed(Strided):
    """Marks an array whose one word is its `id`: the kernel reads the rest from the object."""


class Pointer:
    """Marks a flat array whose indices are never negative, which saves a test of each."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array


def address_of(array: np.ndarray) -> int:
    return _word_at(id(array) + DATA).value


class Record:
    """A packed tuple. It keeps its arrays alive."""

    def __init__(self, fields: Any) -> None:
        self.fields = fields
        words: list[int] = []
        kinds = tuple([_pack(value, words) for value in fields])
        self.type = _record_type(fields._fields, kinds)
        self._words = packed_array("q", words)
        self.address, self.n_words = self._words.buffer_info()


@cache
def _pointer_type(dtype: np.dtype) -> types.CPointer:
    return types.CPointer(from_dtype(dtype))


def _pack(value: Any, words: list[int]) -> Any:
    """Append a field's words, and return a hashable description of its type."""
    if isinstance(value, int):
        words.append(value)
        return int
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise ValueError("A kernel was given an array that is not C-contiguous.")
        words += (address_of(value), *value.shape)
        return value.dtype, value.ndim, "C"
    if isinstance(value, Strided):
        array = value.array
        if isinstance(value, Borrowed):
            words.append(id(array))
            return array.dtype, array.ndim, "borrowed"
        words += (address_of(array), *array.shape, *array.strides)
        return array.dtype, array.ndim, "A"
    if isinstance(value, Pointer):
        if config.BOUNDSCHECK:
            return _pack(value.array, words)
        words.append(address_of(value.array))
        return _pointer_type(value.array.dtype)
    if isinstance(value, Record):
        words.append(value.address)
        return value.type
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return float
    if callable(value):
        return value
    words.append(int(value))
    return int


class RecordType(types.Type):
    def __init__(self, names: tuple[str, ...], kinds: tuple[Any, ...]) -> None:
        # For each field, its first word and its Numba type; or None and a rule.
        self.layout: dict[str, tuple[int | None, Any]] = {}
        self.borrowed = set()
        offset = 0
        for name, kind in zip(names, kinds, strict=True):
            if isinstance(kind, tuple) and kind[2] == "borrowed":
                self.layout[name] = offset, types.Array(from_dtype(kind[0]), kind[1], "A")
                self.borrowed.add(name)
                offset += 1
            elif isinstance(kind, tuple):
                dtype, ndim, layout = kind
                self.layout[name] = offset, types.Array(from_dtype(dtype), ndim, layout)
                offset += 1 + ndim * (1 if layout == "C" else 2)
            elif isinstance(kind, types.Type) or kind in SCALARS:
                self.layout[name] = offset, SCALARS.get(kind, kind)
                offset += 1
            else:
                self.layout[name] = None, kind
        described = ", ".join(
            f"{'*' * (name in self.borrowed)}{name}: {kind.__name__ if at is None else kind}"
            for name, (at, kind) in self.layout.items()
        )
        super().__init__(f"Record({described})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"Record{hashlib.sha256(self.name.encode()).hexdigest()[:16]}", ()


_record_type: Callable[..., RecordType] = cache(RecordType)
register_model(RecordType)(models.OpaqueModel)


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        offset, kind = record.layout[name]
        return self.context.resolve_value_type(kind) if offset is None else kind


@lower_getattr_generic(RecordType)
def _load_field(context: Any, builder: Any, record: RecordType, pointer: Any, name: str) -> Any:
    offset, kind = record.layout[name]
    if offset is None:
        return context.get_dummy_value()

    def read(words: Any, i: int) -> Any:
        value = builder.load(builder.gep(words, [WORD(i)]))
        # No store changes a record, so these loads may leave loops.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    def word(i: int) -> Any:
        return read(builder.bitcast(pointer, WORD.as_pointer()), offset + i)

    def behind(address: Any, n_bytes: int) -> Any:
        return read(builder.inttoptr(address, WORD.as_pointer()), n_bytes // 8)

    if isinstance(kind, RecordType | types.CPointer):
        return builder.inttoptr(word(0), context.get_value_type(kind))
    if not isinstance(kind, types.Array):
        return builder.bitcast(word(0), context.get_value_type(kind))
    axes = range(kind.ndim)
    item_size = WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    if name in record.borrowed:
        data, *lists = (behind(word(0), at) for at in (DATA, SHAPE, STRIDES))
        shape, strides = ([behind(address, 8 * axis) for axis in axes] for address in lists)
    elif kind.layout == "C":
        data, shape, strides = word(0), [word(1 + axis) for axis in axes], [item_size]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], length))
    else:
        data, shape = word(0), [word(1 + axis) for axis in axes]
        strides = [word(1 + kind.ndim + axis) for axis in axes]
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(data, array.data.type)
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None
    )
    return array._getvalue()
