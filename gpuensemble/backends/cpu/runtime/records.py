"""Kernel arguments: a NamedTuple, packed once and then passed around as one pointer.

Threads can share such a pointer without Python, and a call costs nothing per field. In a kernel,
`record.name` is an array, an int, a float, a function or another record, as it was in the tuple.
A structured array without dimensions is its one struct, whose fields a kernel may also write.
"""

import ctypes
import hashlib
import struct
from array import array as packed_array
from collections.abc import Callable, Hashable
from functools import cache
from types import FunctionType
from typing import Any, Generic, TypeVar, cast

import numpy as np
from llvmlite.ir import IntType, IRBuilder, Value
from numba import config, from_dtype, types
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from gpuensemble.backends.cpu.runtime.compiler import AttributeTemplate, Context

Fields = TypeVar("Fields")  # a NamedTuple

WORD = IntType(64)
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


class Pointer(Strided):
    """Marks a flat, contiguous array whose indices are never negative, which saves a test."""


def address_of(array: np.ndarray) -> int:
    return _word_at(id(array) + DATA).value


class Record(Generic[Fields]):
    """A packed NamedTuple. It keeps its arrays alive, and packs the NamedTuples within it."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        self._inner: list[Record] = []
        words: list[int] = []
        kinds = tuple([self._pack(value, words) for value in fields])  # type: ignore[attr-defined]
        self.type = _record_type(fields._fields, kinds)  # type: ignore[attr-defined]
        self._words = packed_array("q", words)
        self.address, self.n_words = self._words.buffer_info()

    @property
    def nested(self) -> Fields:
        """Itself, typed as a kernel sees it: for a field of another record, with no repacking."""
        return cast(Fields, self)

    def _pack(self, value: Any, words: list[int]) -> Hashable:
        """Append a field's words, and return a description of its type."""
        if isinstance(value, int):
            words.append(value)
            return int
        if isinstance(value, np.ndarray):
            if value.ndim == 0:
                words.append(address_of(value))
                return value.dtype, 0, "struct"
            if not value.flags.c_contiguous:
                raise ValueError("A kernel was given an array that is not C-contiguous.")
            words += (address_of(value), *value.shape)
            return value.dtype, value.ndim, "C"
        if isinstance(value, Strided):
            array = value.array
            if isinstance(value, Borrowed):
                words.append(id(array))
                return array.dtype, array.ndim, "borrowed"
            if not isinstance(value, Pointer):
                words += (address_of(array), *array.shape, *array.strides)
                return array.dtype, array.ndim, "A"
            if config.BOUNDSCHECK:
                return self._pack(array, words)
            words.append(address_of(array))
            return array.dtype, 1, "pointer"
        if isinstance(value, tuple):
            self._inner.append(value := Record(value))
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
    def __init__(self, names: tuple[str, ...], kinds: tuple) -> None:
        # For each field, its first word and its Numba type; or None and a function.
        self.layout: dict[str, tuple[int | None, types.Type]] = {}
        self.borrowed = set()
        self.functions: list[FunctionType] = []  # those of inner records too
        offset = 0
        for name, kind in zip(names, kinds, strict=True):
            if isinstance(kind, FunctionType):
                self.layout[name] = None, kind
                self.functions.append(kind)
                continue
            field_type, n_words = SCALARS.get(kind, kind), 1
            match kind:
                case RecordType():
                    self.functions += kind.functions
                case dtype, _, "struct":
                    field_type = from_dtype(dtype)
                case dtype, _, "pointer":
                    field_type = types.CPointer(from_dtype(dtype))
                case dtype, ndim, "borrowed":
                    field_type = types.Array(from_dtype(dtype), ndim, "A")
                    self.borrowed.add(name)
                case dtype, ndim, layout:
                    field_type = types.Array(from_dtype(dtype), ndim, layout)
                    n_words += ndim * (1 if layout == "C" else 2)
            self.layout[name] = offset, field_type
            offset += n_words
        described = ", ".join(
            f"{'*' * (name in self.borrowed)}{name}: "
            + (f"{kind.__module__}.{kind.__name__}" if at is None else str(kind))
            for name, (at, kind) in self.layout.items()
        )
        super().__init__(f"Record({described})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"Record{hashlib.sha256(self.name.encode()).hexdigest()[:16]}", ()


_record_type: Callable[..., RecordType] = cache(RecordType)
register_model(RecordType)(models.OpaqueModel)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> types.Type:
        offset, kind = record.layout[name]
        return self.context.resolve_value_type(kind) if offset is None else kind


@lower_getattr_generic(RecordType)
def _load(context: Context, builder: IRBuilder, record: RecordType, at: Value, name: str) -> Value:
    offset, kind = record.layout[name]
    if offset is None:
        return context.get_dummy_value()

    def read(words: Value, i: int) -> Value:
        value = builder.load(builder.gep(words, [WORD(i)]))
        # No store changes a record, so these loads may leave loops.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    def word(i: int) -> Value:
        return read(builder.bitcast(at, WORD.as_pointer()), offset + i)

    def behind(address: Value, n_bytes: int) -> Value:
        return read(builder.inttoptr(address, WORD.as_pointer()), n_bytes // 8)

    if isinstance(kind, RecordType | types.CPointer | types.Record):
        return builder.inttoptr(word(0), context.get_value_type(kind))
    if not isinstance(kind, types.Array):
        return builder.bitcast(word(0), context.get_value_type(kind))
    axes = range(kind.ndim)
    item_size = WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    if name in record.borrowed:
        data, *lists = (behind(word(0), place) for place in (DATA, SHAPE, STRIDES))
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
