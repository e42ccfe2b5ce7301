"""What Numba's Python cannot say: vector loads, prefetches, atomics, and calls by address.

An `index` here counts elements from the start of a C-contiguous array of any shape. It is checked
only under NUMBA_BOUNDSCHECK=1. Each intrinsic is given its arguments' types, and returns its
signature and the function that emits its LLVM instructions.
"""

import operator
import platform
from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import config, types
from numba.core import cgutils
from numba.core.types import Array, Literal, Type, int64
from numba.extending import intrinsic, overload

from gpuensemble.backends.cpu.runtime.compiler import Context, Signature
from gpuensemble.backends.cpu.runtime.lowering import Vector, convert

Typed = tuple[Signature, Callable[..., Value]]

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
# The largest table that `look_up` reads with one instruction on AVX2 and on NEON.
SHUFFLE_BYTES = 16


def address(
    context: Context, builder: IRBuilder, kind: Array, array: Value, index: Value, extent: int = 1
) -> Value:
    """A pointer to `extent` elements."""
    parts = context.make_array(kind)(context, builder, array)
    if config.BOUNDSCHECK and extent:
        for place in (index, builder.add(index, INT64(extent - 1))):
            cgutils.do_boundscheck(context, builder, place, parts.nitems)
    return builder.gep(parts.data, [index])


def _on_values(signature: Signature, emit: Callable[..., Value]) -> Typed:
    """An intrinsic whose code is `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, args: emit(builder, *args)


def _on_element(signature: Signature, emit: Callable[..., Value], extent: int = 1) -> Typed:
    """An intrinsic of `(array, index, *more)` whose code is `emit(builder, pointer, *more)`."""
    return signature, lambda context, builder, _, args: emit(
        builder, address(context, builder, signature.args[0], args[0], args[1], extent), *args[2:]
    )


def _shuffle(builder: IRBuilder, a: Value, b: Value, order: list[int] | range) -> Value:
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(order))(list(order)))


def _bits(builder: IRBuilder, mask: Value) -> Value:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), INT64)


def _call(builder: IRBuilder, name: str, *args: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in args])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic(prefer_literal=True)
def on_stack(typing: object, dtype: Type, length: Literal) -> Typed:
    """An uninitialised array that lasts until its function returns. `length` is a constant."""
    kind = Array(dtype.dtype, 1, "C")

    def emit(context: Context, builder: IRBuilder, *_: object) -> Value:
        item, array = context.get_data_type(kind.dtype), context.make_array(kind)(context, builder)
        with builder.goto_entry_block():
            data = builder.alloca(item, length.literal_value)
        size, shape = INT64(context.get_abi_sizeof(item)), [INT64(length.literal_value)]
        context.populate_array(
            array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(dtype, length), emit


@intrinsic
def get(typing: object, array: Array, index: Type) -> Typed:
    """array.flat[index], without the test for a negative index."""
    return _on_element(array.dtype(array, int64), IRBuilder.load)


@intrinsic
def put(typing: object, array: Array, index: Type, value: Type) -> Typed:
    """Write a scalar, or a vector's lanes, from array.flat[index] on."""
    lanes = value.lanes if isinstance(value, Vector) else 1

    def emit(builder: IRBuilder, pointer: Value, value: Value) -> None:
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    return _on_element(types.void(array, int64, value if lanes > 1 else array.dtype), emit, lanes)


@intrinsic(prefer_literal=True)
def load(typing: object, array: Array, index: Type, lanes: Literal) -> Typed:
    """A vector of array.flat[index : index + lanes]. `lanes` is a constant."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Context, builder: IRBuilder, _: Signature, args: list[Value]) -> Value:
        pointer = address(context, builder, array, args[0], args[1], vector.lanes)
        llvm_type = context.get_value_type(vector)
        return builder.load(builder.bitcast(pointer, llvm_type.as_pointer()), align=1)

    return vector(array, int64, lanes), emit


@intrinsic
def gather(typing: object, array: Array, indices: Vector) -> Typed:
    """array.flat[i] for each lane i. Single loads, as gather instructions are often slower."""
    vector = Vector(array.dtype, indices.lanes)

    def emit(context: Context, builder: IRBuilder, _: Signature, args: list[Value]) -> Value:
        found = context.get_value_type(vector)(ir.Undefined)
        for i in map(INT32, range(vector.lanes)):
            pointer = address(context, builder, array, args[0], builder.extract_element(args[1], i))
            found = builder.insert_element(found, builder.load(pointer), i)
        return found

    return vector(array, indices), emit


@overload(operator.getitem, jit_options={"forceinline": True, "_nrt": False})
def _index_by_vector(array, indices):  # type: ignore[no-untyped-def]
    """With this, table rules run on vectors too."""
    if isinstance(array, Array) and isinstance(indices, Vector):
        return lambda array, indices: gather(array, indices)
    return None


@intrinsic
def to_uint16(typing: object, vector: Vector) -> Typed:
    """The low 16 bits of each lane of wider integers."""
    narrow, llvm = Vector(types.uint16, vector.lanes), ir.VectorType(ir.IntType(16), vector.lanes)
    return _on_values(narrow(vector), lambda builder, wide: builder.trunc(wide, llvm))


@intrinsic
def as_pairs(typing: object, vector: Vector) -> Typed:
    """A vector of bytes as half as many uint16."""
    pairs = Vector(types.uint16, vector.lanes // 2)
    llvm = ir.VectorType(ir.IntType(16), pairs.lanes)
    return _on_values(pairs(vector), lambda builder, single: builder.bitcast(single, llvm))


@intrinsic(prefer_literal=True)
def splat(typing: object, value: Type, lanes: Literal) -> Typed:
    """A vector with the value in every lane. `lanes` is a constant."""
    vector = Vector(types.unliteral(value), lanes.literal_value)
    return vector(value, lanes), lambda c, b, _, args: convert(c, b, args[0], value, vector)


@intrinsic
def lane(typing: object, vector: Vector, index: Type) -> Typed:
    """One lane of a vector."""
    return _on_values(vector.dtype(vector, int64), IRBuilder.extract_element)


@intrinsic
def as_bits(typing: object, mask: Vector) -> Typed:
    """A boolean vector, of at most 64 lanes, as an int64 with lane i at bit i."""
    return _on_values(int64(mask), _bits)


@intrinsic
def count(typing: object, mask: Vector) -> Typed:
    """How many lanes of a boolean vector, of at most 64, are true."""
    return _on_values(int64(mask), lambda builder, lanes: builder.ctpop(_bits(builder, lanes)))


@intrinsic
def count_bits(typing: object, word: Type) -> Typed:
    """How many bits of an int64 are set."""
    return _on_values(int64(int64), IRBuilder.ctpop)


@intrinsic(prefer_literal=True)
def repeat(typing: object, vector: Vector, times: Literal) -> Typed:
    """A vector's lanes several times over. `times` is a constant."""
    order = list(range(vector.lanes)) * times.literal_value
    signature = Vector(vector.dtype, len(order))(vector, times)
    return _on_values(signature, lambda builder, lanes, _: _shuffle(builder, lanes, lanes, order))


@intrinsic
def look_up(typing: object, table: Vector, indices: Vector) -> Typed:
    """table[i] for each lane i, all in range. LLVM knows this pattern as a byte shuffle."""
    step = min(table.lanes, indices.lanes)

    def emit(builder: IRBuilder, entries: Value, places: Value) -> Value:
        parts = []
        for first in range(0, indices.lanes, step):
            part = some = _shuffle(builder, places, places, range(first, first + step))
            for i in map(INT32, range(step)):
                found = builder.extract_element(entries, builder.extract_element(some, i))
                part = builder.insert_element(part, found, i)
            parts.append(part)
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]

    return _on_values(Vector(table.dtype, indices.lanes)(table, indices), emit)


@intrinsic
def prefetch(typing: object, array: Array, index: Type) -> Typed:
    """Ask for an element's cache line. The index may be out of range."""

    def emit(builder: IRBuilder, pointer: Value) -> None:
        byte = builder.bitcast(pointer, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", byte, INT32(0), INT32(3), INT32(1))

    return _on_element(types.void(array, int64), emit, extent=0)


@intrinsic
def join_floats(typing: object, high: Type, low: Type) -> Typed:
    """The bits of two float32 as one int64."""

    def emit(builder: IRBuilder, *halves: Value) -> Value:
        upper, lower = (builder.zext(builder.bitcast(half, INT32), INT64) for half in halves)
        return builder.or_(builder.shl(upper, INT64(32)), lower)

    return _on_values(int64(types.float32, types.float32), emit)


@intrinsic
def bits_of(typing: object, value: Type) -> Typed:
    """The bits of a float64 as an int64."""
    return _on_values(int64(types.float64), lambda builder, x: builder.bitcast(x, INT64))


@intrinsic
def low_float(typing: object, word: Type) -> Typed:
    """The float32 in the low half of an int64."""
    signature = types.float32(int64)
    return _on_values(signature, lambda b, word: b.bitcast(b.trunc(word, INT32), ir.FloatType()))


@intrinsic
def fetch_add(typing: object, array: Array, index: Type, value: Type) -> Typed:
    """Add atomically to an int64, and return what it was."""
    signature = int64(array, int64, int64)
    return _on_element(signature, lambda b, at, term: b.atomic_rmw("add", at, term, "acq_rel"))


@intrinsic(prefer_literal=True)
def add_to_field(typing: object, struct: types.Record, name: Literal, value: Type) -> Typed:
    """`fetch_add` to the field of a struct. `name` is a constant."""

    def emit(context: Context, builder: IRBuilder, _: Signature, args: list[Value]) -> Value:
        at = cgutils.get_record_member(builder, args[0], struct.offset(name.literal_value), INT64)
        return builder.atomic_rmw("add", at, args[2], "acq_rel")

    return int64(struct, name, int64), emit


@intrinsic
def observe(typing: object, array: Array, index: Type) -> Typed:
    """Read an int64 that other threads change, and all they wrote before it."""
    return _on_element(int64(array, int64), lambda b, at: b.load_atomic(at, "acquire", 8))


@intrinsic
def swap_if(typing: object, array: Array, index: Type, expected: Type, value: Type) -> Typed:
    """Write an int64 atomically if it still is as expected, and say whether it was."""

    def emit(builder: IRBuilder, pointer: Value, old: Value, new: Value) -> Value:
        return builder.extract_value(builder.cmpxchg(pointer, old, new, "acq_rel", "acquire"), 1)

    return _on_element(types.boolean(array, int64, int64, int64), emit)


@intrinsic
def pause(typing: object) -> Typed:
    """Idle for some nanoseconds in a loop that waits."""

    def emit(builder: IRBuilder) -> None:
        if platform.machine() in ("x86_64", "AMD64"):
            _call(builder, "llvm.x86.sse2.pause")
        else:
            builder.fence("seq_cst")

    return _on_values(types.void(), emit)


@intrinsic
def keep_scalar(typing: object) -> Typed:
    """Keep LLVM from vectorising this loop: its gathers can be slower than single loads."""

    def emit(builder: IRBuilder) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return _on_values(types.void(), emit)


@intrinsic
def call_kernel(typing: object, kernel: Type, record: Type, task: Type, thread: Type) -> Typed:
    """Call a compiled kernel by its address and its record's."""

    def emit(builder: IRBuilder, kernel: Value, record: Value, *numbers: Value) -> Value:
        kind = ir.FunctionType(INT64, [cgutils.voidptr_t, INT64, INT64])
        pointer = builder.inttoptr(record, cgutils.voidptr_t)
        return builder.call(builder.inttoptr(kernel, kind.as_pointer()), [pointer, *numbers])

    return _on_values(int64(int64, int64, int64, int64), emit)
