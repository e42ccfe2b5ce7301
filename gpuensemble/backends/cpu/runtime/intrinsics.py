"""What Numba's Python cannot say: vector loads, prefetches, atomics, and calls by address.

An `index` here counts elements from the start of a C-contiguous array of any shape. It is checked
only under NUMBA_BOUNDSCHECK=1.
"""

import operator
import platform
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from gpuensemble.backends.cpu.runtime.lowering import Vector, convert

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
# The largest table that `look_up` reads with one instruction on AVX2 and on NEON.
SHUFFLE_BYTES = 16


def address(context: Any, builder: Any, kind: Any, array: Any, index: Any, extent: int = 1) -> Any:
    """A pointer to `extent` elements."""
    parts = context.make_array(kind)(context, builder, array)
    if config.BOUNDSCHECK and extent:
        for place in (index, builder.add(index, INT64(extent - 1))):
            cgutils.do_boundscheck(context, builder, place, parts.nitems)
    return builder.gep(parts.data, [index])


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, dtype: Any, length: Any) -> Any:
    """An uninitialised array that lasts until its function returns. `length` is a constant."""
    kind = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item = context.get_data_type(kind.dtype)
        size, array = (
            INT64(context.get_abi_sizeof(item)),
            context.make_array(kind)(context, builder),
        )
        with builder.goto_entry_block():
            data = builder.alloca(item, length.literal_value)
        shape = [INT64(length.literal_value)]
        context.populate_array(
            array, data=data, shape=shape, strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(dtype, length), emit


@intrinsic
def get(typing: Any, array: Any, index: Any) -> Any:
    """array.flat[index], without the test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(address(context, builder, array, *args))

    return array.dtype(array, types.int64), emit


@intrinsic
def put(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a scalar, or a vector's lanes, from array.flat[index] on."""
    lanes = value.lanes if isinstance(value, Vector) else 1

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = address(context, builder, array, args[0], args[1], lanes)
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)

    return types.void(array, types.int64, value if lanes > 1 else array.dtype), emit


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """A vector of array.flat[index : index + lanes]. `lanes` is a constant."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, array, args[0], args[1], vector.lanes)
        llvm_type = context.get_value_type(vector)
        return builder.load(builder.bitcast(pointer, llvm_type.as_pointer()), align=1)

    return vector(array, types.int64, lanes), emit


@intrinsic
def gather(typing: Any, array: Any, indices: Any) -> Any:
    """array.flat[i] for each lane i. Single loads, as gather instructions are often slower."""
    vector = Vector(array.dtype, indices.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        found = context.get_value_type(vector)(ir.Undefined)
        for i in map(INT32, range(vector.lanes)):
            pointer = address(context, builder, array, args[0], builder.extract_element(args[1], i))
            found = builder.insert_element(found, builder.load(pointer), i)
        return found

    return vector(array, indices), emit


@overload(operator.getitem, jit_options={"forceinline": True, "_nrt": False})
def _index_by_vector(array, indices):  # type: ignore[no-untyped-def]
    """With this, table rules run on vectors too."""
    if isinstance(array, types.Array) and isinstance(indices, Vector):
        return lambda array, indices: gather(array, indices)
    return None


@intrinsic
def to_uint16(typing: Any, vector: Any) -> Any:
    """The low 16 bits of each lane of wider integers."""
    narrow = Vector(types.uint16, vector.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.trunc(args[0], context.get_value_type(narrow))

    return narrow(vector), emit


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    """A vector with the value in every lane. `lanes` is a constant."""
    vector = Vector(types.unliteral(value), lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return convert(context, builder, args[0], value, vector)

    return vector(value, lanes), emit


@intrinsic
def lane(typing: Any, vector: Any, index: Any) -> Any:
    """One lane of a vector."""
    return vector.dtype(vector, types.int64), lambda c, builder, s, args: builder.extract_element(
        *args
    )


@intrinsic
def as_bits(typing: Any, mask: Any) -> Any:
    """A boolean vector, of at most 64 lanes, as an int64 with lane i at bit i."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), INT64)

    return types.int64(mask), emit


@intrinsic
def count(typing: Any, mask: Any) -> Any:
    """How many lanes of a boolean vector, of at most 64, are true."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(builder.zext(builder.bitcast(args[0], ir.IntType(mask.lanes)), INT64))

    return types.int64(mask), emit


@intrinsic
def count_bits(typing: Any, word: Any) -> Any:
    """How many bits of an int64 are set."""
    return types.int64(types.int64), lambda c, builder, s, args: builder.ctpop(args[0])


@intrinsic(prefer_literal=True)
def repeat(typing: Any, vector: Any, times: Any) -> Any:
    """A vector's lanes several times over. `times` is a constant."""
    longer = Vector(vector.dtype, vector.lanes * times.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        order = ir.VectorType(INT32, longer.lanes)([i % vector.lanes for i in range(longer.lanes)])
        return builder.shuffle_vector(args[0], args[0], order)

    return longer(vector, times), emit


@intrinsic
def look_up(typing: Any, table: Any, indices: Any) -> Any:
    """table[i] for each lane i, all in range. LLVM knows this pattern as a byte shuffle."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts, step = [], min(table.lanes, indices.lanes)
        for first in range(0, indices.lanes, step):
            lanes = ir.VectorType(INT32, step)(list(range(first, first + step)))
            part = some = builder.shuffle_vector(args[1], args[1], lanes)
            for i in map(INT32, range(step)):
                found = builder.extract_element(args[0], builder.extract_element(some, i))
                part = builder.insert_element(part, found, i)
            parts.append(part)
        while len(parts) > 1:
            width = 2 * parts[0].type.count
            both = ir.VectorType(INT32, width)(list(range(width)))
            parts = [
                builder.shuffle_vector(a, b, both)
                for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        return parts[0]

    return Vector(table.dtype, indices.lanes)(table, indices), emit


@intrinsic
def as_pairs(typing: Any, vector: Any) -> Any:
    """A vector of bytes as half as many uint16."""
    pairs = Vector(types.uint16, vector.lanes // 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(pairs))

    return pairs(vector), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask for an element's cache line. The index may be out of range."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.bitcast(
            address(context, builder, array, args[0], args[1], 0), cgutils.voidptr_t
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT32(0), INT32(3), INT32(1)])

    return types.void(array, types.int64), emit


@intrinsic
def join_floats(typing: Any, high: Any, low: Any) -> Any:
    """The bits of two float32 as one int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        upper, lower = (builder.zext(builder.bitcast(half, INT32), INT64) for half in args)
        return builder.or_(builder.shl(upper, INT64(32)), lower)

    return types.int64(types.float32, types.float32), emit


@intrinsic
def bits_of(typing: Any, value: Any) -> Any:
    """The bits of a float64 as an int64."""
    return types.int64(types.float64), lambda c, builder, s, args: builder.bitcast(args[0], INT64)


@intrinsic
def low_float(typing: Any, word: Any) -> Any:
    """The float32 in the low half of an int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.trunc(args[0], INT32), ir.FloatType())

    return types.float32(types.int64), emit


@intrinsic
def fetch_add(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Add atomically to an int64, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, array, args[0], args[1])
        return builder.atomic_rmw("add", pointer, args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), emit


@intrinsic
def observe(typing: Any, array: Any, index: Any) -> Any:
    """Read an int64 that other threads change, and all they wrote before it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(address(context, builder, array, *args), "acquire", 8)

    return types.int64(array, types.int64), emit


@intrinsic
def swap_if(typing: Any, array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Write an int64 atomically if it still is as expected, and say whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = address(context, builder, array, args[0], args[1])
        outcome = builder.cmpxchg(pointer, args[2], args[3], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(array, types.int64, types.int64, types.int64), emit


@intrinsic
def pause(typing: Any) -> Any:
    """Idle for some nanoseconds in a loop that waits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() in ("x86_64", "AMD64"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(
                cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause"), []
            )
        else:
            builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def keep_scalar(typing: Any) -> Any:
    """Keep LLVM from vectorising this loop: its gathers can be slower than single loads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), emit


@intrinsic
def call_kernel(typing: Any, kernel: Any, record: Any, task: Any, thread: Any) -> Any:
    """Call a compiled kernel by its address and its record's."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(INT64, [cgutils.voidptr_t, INT64, INT64])
        pointer = builder.inttoptr(args[1], cgutils.voidptr_t)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), [pointer, *args[2:]])

    return types.int64(types.int64, types.int64, types.int64, types.int64), emit
