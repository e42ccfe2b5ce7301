"""The operations that rules need beyond operators, for Array API arrays and host scalars.

The CPU and CUDA backends supply their own version of each. Python's own numbers take a short cut,
as table rules spend most of their time here when they run uncompiled.
"""

import math
from typing import TypeAlias

import numpy as np
from array_api_compat import array_namespace, device

from gpuensemble.aliases import Bool, Float, Int, Namespace

Number: TypeAlias = Int | Float

_POWERS_OF_TWO = np.ldexp(1.0, np.arange(-1022, 1024))
_ON_HOST = int, float, np.ndarray, np.generic


def _namespace(*values: Number) -> Namespace:
    for value in values:
        if not isinstance(value, _ON_HOST):
            return array_namespace(value)
    return np


def _cast(x: Number, dtype: str) -> Number:
    if isinstance(x, _ON_HOST):
        return np.asarray(x).astype(dtype)[()]
    xp = array_namespace(x)
    return xp.astype(x, getattr(xp, dtype))


def _powers_beside(x: Number) -> tuple[Namespace, Number, Number]:
    xp = _namespace(x)
    x = xp.asarray(x)
    return xp, xp.reshape(x, (-1,)), xp.asarray(_POWERS_OF_TWO, device=device(x))


def where(condition: Bool, if_true: Number, if_false: Number) -> Number:
    """Choose without branching. At least one of the two choices is not a literal."""
    if type(if_true) is type(if_false) is int and type(condition) is np.bool_:
        return if_true if condition else if_false
    xp = _namespace(condition, if_true, if_false)
    if xp is not np and type(if_true) is type(if_false) is float:  # the standard wants an array
        if_true = xp.asarray(if_true, dtype=xp.float64, device=device(condition))
    return xp.where(condition, if_true, if_false)


def minimum(a: Number, b: Number) -> Number:
    """The smaller of two values, neither of them NaN."""
    if type(a) is type(b) in (int, float):
        return a if a < b else b
    return _namespace(a, b).minimum(a, b)


def maximum(a: Number, b: Number) -> Number:
    """The larger of two values, neither of them NaN."""
    if type(a) is type(b) in (int, float):
        return a if a > b else b
    return _namespace(a, b).maximum(a, b)


def rint(x: Float) -> Float:
    """The nearest whole float, ties to even."""
    return _namespace(x).round(x)


def to_float(x: Number) -> Float:
    """Convert to float64."""
    return float(x) if type(x) is int else _cast(x, "float64")


def to_single(x: Number) -> Float:
    """Round to float32."""
    return _cast(x, "float32")


def to_int(x: Number) -> Int:
    """Truncate to int64."""
    return _cast(x, "int64")


def power_of_two(exponent: Int) -> Float:
    """Exactly 2.0 ** exponent, for integers from -1022 to 1023."""
    if type(exponent) is int:
        return math.ldexp(1.0, exponent)
    xp, flat, powers = _powers_beside(exponent)
    return xp.reshape(xp.take(powers, flat + 1022), getattr(exponent, "shape", ()))


def exponent_of(x: Float) -> Int:
    """floor(log2(|x|)) of a finite float64; -1023 for zero and subnormals."""
    if type(x) is float:
        return max(math.frexp(x)[1] - 1, -1023) if x else -1023
    xp, flat, powers = _powers_beside(x)
    position = to_int(xp.searchsorted(powers, abs(flat), side="right"))
    return xp.reshape(position - 1023, getattr(x, "shape", ()))
