"""Operators and `rules.ops` as LLVM instructions, for scalars and SIMD vectors alike.

With a vector type, a rule written for numbers runs on a register of them. LLVM maps vectors of any
length onto whatever registers the processor has.
"""

import operator
import struct
from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.core.types import Type
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gpuensemble.backends.cpu.runtime.compiler import Context, Signature, target
from gpuensemble.backends.rules import ops

MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
# Within SMALL_INTEGER of this number, floats are the whole numbers, and their bits count up by 1.
INTEGER_MANTISSA, SMALL_INTEGER = 1.5 * 2.0**52, 2.0**51


class Vector(Type):
    def __init__(self, dtype: Type, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector_{dtype}_{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def element(kind: Type) -> Type:
    return kind.dtype if isinstance(kind, Vector) else types.unliteral(kind)


def like(kind: Type, dtype: Type) -> Type:
    """The type of the shape of `kind` with other elements."""
    return Vector(dtype, kind.lanes) if isinstance(kind, Vector) else dtype


def has_avx512() -> bool:
    return "+avx512dq" in target()[2]


def _converts_int64_vectors() -> bool:
    """Whether the processor does, to and from float64. AVX2 would go lane by lane."""
    return has_avx512() or not target()[0].startswith("x86")


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _shaped(value: Value, scalar_type: ir.Type) -> ir.Type:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(scalar_type, value.type.count) if is_vector else scalar_type


def _float_by_halves(builder: IRBuilder, word: Value) -> Value:
    """int64 to float64. Each half becomes a mantissa, and only their sum is rounded."""
    words, floats = word.type, _shaped(word, ir.DoubleType())
    low = builder.or_(builder.and_(word, words((1 << 32) - 1)), words(_bits(2.0**52)))
    high = builder.xor(builder.lshr(word, words(32)), words(_bits(2.0**84 + 2.0**63)))
    upper = builder.fsub(builder.bitcast(high, floats), floats(2.0**84 + 2.0**63 + 2.0**52))
    return builder.fadd(upper, builder.bitcast(low, floats))


def _int_by_halves(builder: IRBuilder, number: Value) -> Value:
    """float64 to int64. Adding a large constant leaves each half in the low bits of a mantissa."""
    floats, words = number.type, _shaped(number, ir.IntType(64))
    whole = _call_llvm(builder, "trunc", number)
    high = builder.fadd(whole, floats(INTEGER_MANTISSA * 2.0**32))
    rest = builder.fsub(whole, builder.fsub(high, floats(INTEGER_MANTISSA * 2.0**32)))
    low = builder.bitcast(builder.fadd(rest, floats(INTEGER_MANTISSA)), words)
    upper = builder.shl(builder.bitcast(high, words), words(32))
    return builder.add(upper, builder.sub(low, words(_bits(INTEGER_MANTISSA))))


def convert(context: Context, builder: IRBuilder, value: Value, source: Type, to: Type) -> Value:
    """Cast a scalar or vector. A scalar that becomes a vector fills every lane."""
    if source == to:
        return value
    if isinstance(source, Vector) == isinstance(to, Vector) and not _converts_int64_vectors():
        # Single floats too, since most are in loops that LLVM vectorises.
        if (element(source), element(to)) == (types.float64, types.int64):
            return _int_by_halves(builder, value)
        if isinstance(to, Vector) and (source.dtype, to.dtype) == (types.int64, types.float64):
            return _float_by_halves(builder, value)
    if not isinstance(to, Vector):
        return context.cast(builder, value, source, to)
    llvm_type = context.get_value_type(to)
    if not isinstance(source, Vector):
        scalar = context.cast(builder, value, source, to.dtype)
        first = builder.insert_element(llvm_type(ir.Undefined), scalar, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), to.lanes)(None))
    if isinstance(source.dtype, types.Float):
        return builder.fptosi(value, llvm_type)
    if isinstance(to.dtype, types.Float):
        return builder.sitofp(value, llvm_type)
    return (builder.sext if source.dtype.signed else builder.zext)(value, llvm_type)


@intrinsic
def small_to_float(typing: object, vector: Vector) -> tuple[Signature, Callable]:
    """`to_float` of int64 lanes that are within SMALL_INTEGER of 0, which AVX2 does faster."""
    floats = like(vector, types.float64)

    def emit(context: Context, builder: IRBuilder, _: Signature, args: list[Value]) -> Value:
        llvm_type = context.get_value_type(floats)
        if _converts_int64_vectors():
            return builder.sitofp(args[0], llvm_type)
        bits = builder.add(args[0], args[0].type(_bits(INTEGER_MANTISSA)))
        return builder.fsub(builder.bitcast(bits, llvm_type), llvm_type(INTEGER_MANTISSA))

    return floats(vector), emit


def _common(*kinds: Type) -> Type:
    """A vector's own type wins; scalars meet as float64 or int64."""
    vectors = [kind for kind in kinds if isinstance(kind, Vector)]
    if vectors:
        return vectors[0]
    return types.float64 if any(isinstance(k, types.Float) for k in kinds) else types.int64


def _define(function: Callable, arity: int, result: Callable[..., Type], on: list) -> Callable:
    """Register `emit(context, builder, kinds, values)` as the code of `function`."""

    def register(emit: Callable[..., Value]) -> Callable[..., Value]:
        typers = {
            1: lambda a: result(a),
            2: lambda a, b: result(a, b),
            3: lambda a, b, c: result(a, b, c),
        }
        type_callable(function)(lambda _: typers[arity])
        for pattern in on:
            lower_builtin(function, *pattern)(lambda c, b, sig, args: emit(c, b, sig.args, args))
        return emit

    return register


def _unified(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> tuple[Type, list]:
    kind = _common(*kinds)
    pairs = zip(values, kinds, strict=True)
    return element(kind), [convert(context, builder, v, k, kind) for v, k in pairs]


def _compare(builder: IRBuilder, symbol: str, dtype: Type, a: Value, b: Value) -> Value:
    if isinstance(dtype, types.Float):
        # As for scalars, "!=" alone is true of NaN.
        return (builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered)(symbol, a, b)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, a, b)


def _call_llvm(builder: IRBuilder, name: str, value: Value) -> Value:
    """A one-argument LLVM intrinsic on float64."""
    suffix = f"v{value.type.count}f64" if isinstance(value.type, ir.VectorType) else "f64"
    signature = ir.FunctionType(value.type, [value.type])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, [value])


def _if_vector(*kinds: Type) -> Type:
    kind = _common(*kinds)
    return kind if isinstance(kind, Vector) else None


_WITH_VECTOR = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]


def _arithmetic(function: Callable, on_floats: str | None, on_integers: str | None) -> None:
    @_define(function, 2, _if_vector, _WITH_VECTOR)
    def emit(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
        dtype, operands = _unified(context, builder, kinds, values)
        instruction = on_floats if isinstance(dtype, types.Float) else on_integers
        if instruction == "ashr" and not dtype.signed:
            instruction = "lshr"
        return getattr(builder, str(instruction))(*operands)


def _comparison(function: Callable, symbol: str) -> None:
    def result(a: Type, b: Type) -> Type:
        return _if_vector(a, b) and like(_common(a, b), types.boolean)

    @_define(function, 2, result, _WITH_VECTOR)
    def emit(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
        dtype, operands = _unified(context, builder, kinds, values)
        return _compare(builder, symbol, dtype, *operands)


def _extreme(function: Callable, symbol: str) -> None:
    @_define(function, 2, _common, [(types.Any, types.Any)])
    def emit(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
        dtype, (a, b) = _unified(context, builder, kinds, values)
        return builder.select(_compare(builder, symbol, dtype, a, b), a, b)


def _cast(function: Callable, dtype: Type) -> None:
    @_define(function, 1, lambda x: like(x, dtype), [(types.Any,)])
    def emit(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
        return convert(context, builder, values[0], kinds[0], like(kinds[0], dtype))


_arithmetic(operator.add, "fadd", "add")
_arithmetic(operator.sub, "fsub", "sub")
_arithmetic(operator.isub, "fsub", "sub")
_arithmetic(operator.mul, "fmul", "mul")
_arithmetic(operator.truediv, "fdiv", None)
_arithmetic(operator.and_, None, "and_")
_arithmetic(operator.or_, None, "or_")
_arithmetic(operator.xor, None, "xor")
_arithmetic(operator.lshift, None, "shl")
_arithmetic(operator.rshift, None, "ashr")
_comparison(operator.eq, "==")
_comparison(operator.ne, "!=")
_comparison(operator.lt, "<")
_comparison(operator.le, "<=")
_comparison(operator.gt, ">")
_comparison(operator.ge, ">=")
_extreme(ops.minimum, "<")
_extreme(ops.maximum, ">")
_cast(ops.to_float, types.float64)
_cast(ops.to_single, types.float32)
_cast(ops.to_int, types.int64)


def _chosen(condition: Type, a: Type, b: Type) -> Type:
    kind = _common(a, b)
    return kind if isinstance(kind, Vector) else like(condition, kind)


@_define(ops.where, 3, _chosen, [(types.Any, types.Any, types.Any)])
def _where(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    a, b = (convert(context, builder, values[i], kinds[i], _chosen(*kinds)) for i in (1, 2))
    choice = builder.select(values[0], a, b)
    # Without this, LLVM makes a branch of a choice that waits for a load.
    choice.set_metadata("unpredictable", builder.module.add_metadata([]))
    return choice


@_define(bool, 1, lambda x: _if_vector(x) and types.boolean, [(Vector,)])
def _any(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    """A rule's loop goes on while any lane needs it."""
    bits = builder.bitcast(values[0], ir.IntType(kinds[0].lanes))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@_define(abs, 1, _if_vector, [(Vector,)])
def _abs(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    return _call_llvm(builder, "fabs", values[0])


@_define(ops.rint, 1, lambda x: like(x, types.float64), [(types.float64,), (Vector,)])
def _rint(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    return _call_llvm(builder, "rint", values[0])


@_define(ops.power_of_two, 1, lambda x: like(x, types.float64), [(types.int64,), (Vector,)])
def _power_of_two(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    word = values[0].type
    bits = builder.shl(builder.add(values[0], word(EXPONENT_BIAS)), word(MANTISSA_BITS))
    return builder.bitcast(bits, context.get_value_type(like(kinds[0], types.float64)))


@_define(ops.exponent_of, 1, lambda x: like(x, types.int64), [(types.float64,), (Vector,)])
def _exponent_of(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    word = context.get_value_type(like(kinds[0], types.int64))
    bits = builder.bitcast(_call_llvm(builder, "fabs", values[0]), word)
    return builder.sub(builder.lshr(bits, word(MANTISSA_BITS)), word(EXPONENT_BIAS))


@_define(operator.neg, 1, _if_vector, [(Vector,)])
def _negate(context: Context, builder: IRBuilder, kinds: tuple, values: list) -> Value:
    return (builder.fneg if isinstance(kinds[0].dtype, types.Float) else builder.neg)(values[0])
