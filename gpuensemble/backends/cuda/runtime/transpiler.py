"""Turn a kernel and the functions that it calls into CUDA C++ that needs no headers.

This is the only module that touches the private transpiler of `cupyx.jit`. That translates
statements and expressions; calls, records and the functions of `rules.ops` are resolved here.
"""

import ast
import builtins
import copy
import inspect
import itertools
import textwrap
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any, TypeAlias, cast

import numpy as np
from cupyx.jit import _compile, _cuda_types
from cupyx.jit import range as jit_range
from cupyx.jit._compile import Environment
from cupyx.jit._cuda_types import TypeBase
from cupyx.jit._internal_types import BuiltinFunc, Constant, Data

from gpuensemble.backends.cuda.runtime.language import Declaration, Intrinsic, Kernel, unrolled
from gpuensemble.backends.cuda.runtime.signature import Address, Fixed, Kind, Record, Scalar
from gpuensemble.backends.rules import ops

Value: TypeAlias = Constant | Data  # known at compile time, or an expression in C++

REGISTERS_PER_PROCESSOR = 1 << 16

_PRELUDE = """\
#define INLINE __device__ __forceinline__
extern __shared__ __align__(16) int _dynamic_shared[];
template <class T> INLINE T* _shared_like(T*) { return (T*)_dynamic_shared; }
template <class T> INLINE T* _computed(T* p) {
  asm("" : "+l"(p));
  __builtin_assume(__isGlobal(p));
  return p;
}
INLINE long long _thread_index_anew() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
INLINE long long _floor_divide(long long a, long long b) {
  long long q = a / b;
  return q - ((a < 0) != (b < 0) && q * b != a);
}
template <class T> INLINE T _atomic_load(T* cell) { return *(volatile T*)cell; }
template <class T> INLINE void _atomic_store(T* cell, T value) { *(volatile T*)cell = value; }
INLINE int _atomic_add(int* sum, int term) { return atomicAdd(sum, term); }
INLINE long long _atomic_add(long long* sum, long long term) {
  return atomicAdd((unsigned long long*)sum, (unsigned long long)term);
}
INLINE void _add_by_halves(long long* sum, long long term) {
  unsigned low = (unsigned)term;
  unsigned before = atomicAdd((unsigned*)sum, low);
  unsigned high = (unsigned)(term >> 32) + (before + low < before);
  if (high != 0) atomicAdd((unsigned*)sum + 1, high);
}
template <class T> INLINE T _pick(bool test, T a, T b) { return test ? a : b; }
template <class T> INLINE T _least(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T _greatest(T a, T b) { return a > b ? a : b; }
INLINE long long _magnitude(long long a) { return a < 0 ? -a : a; }
INLINE float _magnitude(float a) { return fabsf(a); }
INLINE double _magnitude(double a) { return fabs(a); }
"""

# The operands of these are first promoted to one type, as NumPy would.
_SELECTIONS: dict[object, str] = {
    ops.where: "_pick",
    ops.minimum: "_least",
    ops.maximum: "_greatest",
    min: "_least",
    max: "_greatest",
}

_OPERATIONS: dict[object, Intrinsic] = {
    abs: Intrinsic("_magnitude({0})", 0),
    ops.to_float: Intrinsic("((double)({0}))", np.float64),
    ops.to_single: Intrinsic("((float)({0}))", np.float32),
    ops.to_int: Intrinsic("((long long)({0}))", np.int64),
    ops.rint: Intrinsic("rint((double)({0}))", np.float64),
    ops.power_of_two: Intrinsic("__longlong_as_double((({0}) + 1023ll) << 52)", np.float64),
    ops.exponent_of: Intrinsic("(((__double_as_longlong({0}) >> 52) & 2047) - 1023)", np.int64),
}


@cache
def translate(kernel: Kernel, kinds: tuple[Kind, ...]) -> str:
    """The source of `kernel`, specialised for arguments of these kinds.

    The entry point has the name of the kernel's body and takes one struct of 8-byte fields.
    """
    unit = _Unit()
    names = inspect.signature(kernel.body).parameters
    record = unit.type_of(Record("Arguments", tuple(zip(names, kinds, strict=True))))
    arguments = Data("arguments", record)
    call = unit.call(kernel.body, [record.member(name, arguments) for name in names])
    blocks = REGISTERS_PER_PROCESSOR // (kernel.registers * kernel.threads)
    entry = (
        f'extern "C" __global__ void __launch_bounds__({kernel.threads}, {blocks}) '
        f"{kernel.body.__name__}(const {record} arguments) {{ {call.code}; }}\n"
    )
    return "\n".join([_PRELUDE, *unit.codes, entry])


class _Pointer(_cuda_types.Ptr):
    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __getattr__(self, name: str) -> MethodType:
        """A field of the struct that it points to."""
        struct = cast(TypeBase, self.child_type)
        if name not in (struct.dtype.names or ()):
            raise AttributeError(name)
        return MethodType(lambda _, at: struct.member(name, Data(f"(*{at.code})", struct)), self)


class _Array(TypeBase):
    def __init__(self, storage: str, element: TypeBase, length: int) -> None:
        self.storage, self.element, self.length = storage, element, length

    def __str__(self) -> str:
        return f"{self.element}[{self.length}]"

    def declvar(self, name: str, init: None) -> str:
        return f"{self.storage} {self.element} {name}[{self.length}]"


class _Struct(TypeBase):
    def __init__(
        self, name: str, members: dict[str, TypeBase], dtype: np.dtype | None = None
    ) -> None:
        self._name, self._members, self.dtype = name, members, dtype

    def __str__(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> MethodType:
        # The transpiler reads `value.name` by calling the method `name` of the value's type.
        if name not in self._members:
            raise AttributeError(name)
        return MethodType(lambda struct, value: struct.member(name, value), self)

    def member(self, name: str, value: Data) -> Value:
        member = self._members[name]
        if isinstance(member, Constant):
            return member
        return Data(f"{value.code}.{name}", member)


class _Callable(BuiltinFunc):
    def __init__(self, emit: Callable[[Environment, Sequence[Value]], Value]) -> None:
        self.emit = emit

    def call(self, env: Environment, *arguments: Value) -> Value:
        return self.emit(env, arguments)


class _Unit(_compile.Generated):
    """The structs and device functions of one kernel, each after those that it uses."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self._structs: dict[Record | np.dtype, _Struct] = {}
        self._records: dict[_Struct, Record] = {}
        self._functions: dict[tuple[Callable, tuple[Kind, ...]], tuple[str, TypeBase]] = {}

    def add_code(self, code: str) -> None:
        # Without CuPy's limit of 100 pieces.
        if code not in self.codes:
            self.codes.append(code)

    def type_of(self, kind: Kind) -> TypeBase:
        match kind:
            case Fixed(value):
                return Constant(value)
            case Scalar(dtype):
                return _cuda_types.Scalar(dtype)
            case Address(dtype):
                return _Pointer(self._element(dtype) if dtype.names else _cuda_types.Scalar(dtype))
        if kind not in self._structs:
            members = {name: self.type_of(field) for name, field in kind.fields}
            struct = _Struct(f"{kind.name}_{len(self._structs)}", members)
            fields = [f"{t} {name};" for name, t in members.items() if not isinstance(t, Constant)]
            self.add_code(f"struct {struct} {{ {' '.join(fields)} }};")
            self._structs[kind], self._records[struct] = struct, kind
        return self._structs[kind]

    def _element(self, dtype: np.dtype) -> _Struct:
        """The element of a `StructArray`. A field that is an array reads as a pointer."""
        if dtype not in self._structs:
            members, fields = {}, []
            for name in dtype.names or ():
                scalar, shape = _cuda_types.Scalar(dtype[name].base), dtype[name].shape
                members[name] = _Pointer(scalar) if shape else scalar
                fields.append(f"{scalar} {name}{list(shape) or ''};")
            self._structs[dtype] = struct = _Struct(f"Element_{len(self._structs)}", members, dtype)
            self.add_code(f"struct {struct} {{ {' '.join(fields)} }};")
        return self._structs[dtype]

    def call(self, function: Callable, arguments: Sequence[Value]) -> Data:
        kinds, codes = self._split(arguments)
        if (function, kinds) not in self._functions:
            self._functions[function, kinds] = self._define(function, kinds)
        name, result = self._functions[function, kinds]
        return Data(f"{name}({codes})", result)

    def _construct(self, record: Any, arguments: Sequence[Value]) -> Data:
        kinds, codes = self._split(arguments)
        fields = tuple(zip(record._fields, kinds, strict=True))
        struct = self.type_of(Record(record.__name__, fields))
        return Data(f"{struct}{{{codes}}}", struct)

    def _split(self, arguments: Sequence[Value]) -> tuple[tuple[Kind, ...], str]:
        """The kinds of the arguments, and the C++ list of those passed at run time."""
        kinds: list[Kind] = []
        codes = []
        for argument in arguments:
            if isinstance(argument, Constant) and not _is_number(argument.obj):
                kinds.append(Fixed(argument.obj))
                continue
            value = _data(argument)
            codes.append(value.code)
            if isinstance(value.ctype, _Struct):
                kinds.append(self._records[value.ctype])
            elif isinstance(value.ctype, _cuda_types.Ptr):
                kinds.append(Address(value.ctype.child_type.dtype))
            else:
                kinds.append(Scalar(value.ctype.dtype))
        return tuple(kinds), ", ".join(codes)

    def _define(self, function: Callable, kinds: tuple[Kind, ...]) -> tuple[str, TypeBase]:
        parsed, source = _parse(function)
        scope = {**vars(builtins), **function.__globals__}
        for hook in (self._callee, _address, _widen, _invert, _is_none):
            scope[hook.__name__] = _Callable(hook)
        definition = copy.copy(parsed)
        definition.args = copy.copy(parsed.args)
        definition.args.args = []
        types = []
        for parameter, kind in zip(parsed.args.args, kinds, strict=True):
            if isinstance(kind, Fixed):
                scope[parameter.arg] = kind.value
            else:
                definition.args.args.append(parameter)
                types.append(self.type_of(kind))
        # A name that the function assigns is local, even if its module has the same name.
        local = set(function.__code__.co_varnames[function.__code__.co_argcount :])
        used = {node.id for node in ast.walk(parsed) if isinstance(node, ast.Name)} - local
        constants = {name: scope[name] for name in used if name in scope}
        name = f"{function.__name__}_{next(self._numbers)}"
        code, env = _compile._transpile_function(
            definition, name, "INLINE", "numpy", constants, types, None, self, source=source
        )
        self.add_code(code)
        return name, env.ret_type

    def _callee(self, env: Environment, arguments: Sequence[Value]) -> Value:
        """Decide what calling an object means."""
        target = arguments[0].obj
        target = _OPERATIONS.get(target, target)
        if target in _SELECTIONS:
            return _Callable(partial(_select, _SELECTIONS[target]))
        if target is unrolled:
            return _Callable(lambda env, stop: jit_range.call(env, *stop, unroll=Constant(True)))
        if isinstance(target, Intrinsic):
            return _Callable(partial(_expand, target))
        if isinstance(target, Declaration):
            return _Callable(partial(_declare, target))
        if isinstance(target, FunctionType):
            return _Callable(lambda env, values: self.call(target, values))
        if isinstance(target, type) and issubclass(target, tuple):
            return _Callable(lambda env, values: self._construct(target, values))
        return arguments[0]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _data(value: Value) -> Data:
    if isinstance(value, Data):
        return value
    ctype = _cuda_types.Scalar(np.asarray(value.obj).dtype)
    return Data(_cuda_types.get_cuda_code_from_constant(value.obj, ctype), ctype)


def _expand(intrinsic: Intrinsic, env: Environment, arguments: Sequence[Value]) -> Data:
    values = [_data(argument) for argument in arguments]
    code = intrinsic.template.format(*(value.code for value in values))
    if intrinsic.result is None:
        return Data(code, _cuda_types.void)
    if isinstance(intrinsic.result, int):
        source = values[intrinsic.result].ctype
        result = getattr(source, "child_type", source)
    else:
        result = _cuda_types.Scalar(intrinsic.result)
    return Data(code, _Pointer(result) if intrinsic.points else result)


def _select(name: str, env: Environment, arguments: Sequence[Value]) -> Data:
    values = [_data(argument) for argument in arguments]
    result = _cuda_types.Scalar(np.result_type(*(value.ctype.dtype for value in values[-2:])))
    return Data(f"{name}<{result}>({', '.join(value.code for value in values)})", result)


def _declare(declaration: Declaration, env: Environment, arguments: Sequence[Value]) -> Data:
    element = _cuda_types.Scalar(arguments[0].obj)
    name = env.get_fresh_variable_name("_array")
    env.decls[name] = Data(name, _Array(declaration.storage, element, arguments[1].obj))
    return Data(name, _Pointer(element))


def _address(env: Environment, arguments: Sequence[Value]) -> Data:
    return Data(f"(&{arguments[0].code})", _Pointer(arguments[0].ctype))


def _widen(env: Environment, arguments: Sequence[Value]) -> Value:
    (value,) = arguments
    if isinstance(value, Data) and value.ctype.dtype.names:
        return _address(env, arguments)
    if isinstance(value, Data) and value.ctype.dtype.kind in "iu":
        return Data(f"((long long){value.code})", _cuda_types.Scalar(np.int64))
    return value


def _invert(env: Environment, arguments: Sequence[Value]) -> Data:
    # The transpiler would emit `~` for a bool too, and in C++ that is always true.
    value = _data(arguments[0])
    return Data(f"({'!' if value.ctype.dtype.kind == 'b' else '~'}{value.code})", value.ctype)


def _is_none(env: Environment, arguments: Sequence[Value]) -> Constant:
    (value,) = arguments
    return Constant(isinstance(value, Constant) and value.obj is None)


class _Rewriter(ast.NodeTransformer):
    """Route callees, loads, stores to fields, `~` and `is None` through the hooks above."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        node.func = self._hook("_callee", node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        return self._hook("_widen", node) if isinstance(node.ctx, ast.Load) else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return node
        # The transpiler stores only to names and elements.
        first = ast.copy_location(ast.Constant(0), node)
        return ast.copy_location(ast.Subscript(self._hook("_address", node), first, node.ctx), node)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        match node:
            case ast.Assign([ast.Subscript() as target], ast.Subscript() as value):
                # An element is copied as it is, be it a number or a struct.
                self.generic_visit(target)
                self.generic_visit(value)
            case _:
                self.generic_visit(node)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return self._hook("_invert", node.operand) if isinstance(node.op, ast.Invert) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Compare(value, [ast.Is()], [ast.Constant(None)]):
                return self._hook("_is_none", value)
            case ast.Compare(value, [ast.IsNot()], [ast.Constant(None)]):
                return ast.copy_location(
                    ast.UnaryOp(ast.Not(), self._hook("_is_none", value)), node
                )
        return node

    @staticmethod
    def _hook(name: str, argument: ast.expr) -> ast.expr:
        hook = ast.copy_location(ast.Name(name, ast.Load()), argument)
        return ast.copy_location(ast.Call(hook, [argument], []), argument)


@cache
def _parse(function: Callable) -> tuple[ast.FunctionDef, str]:
    source = textwrap.dedent(inspect.getsource(function))
    definition = _Rewriter().visit(ast.parse(source).body[0])
    definition.decorator_list = []
    # What follows an early return becomes its `else`, which a fixed condition can then rule out.
    for position, statement in reversed(list(enumerate(definition.body))):
        match statement:
            case ast.If(body=[*_, ast.Return()], orelse=[]):
                statement.orelse = definition.body[position + 1 :]
                del definition.body[position + 1 :]
    return definition, source
