"""Python values in JSON: what JSON lacks is a record whose one key is a tag.

What a value costs to make, hash or compare is bounded by its length in the file. So no constructor
gets an argument of a type that `save` does not write.
"""

import datetime as dt
import importlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from sklearn.metrics import make_scorer

from gpuensemble.base.sklearn_private import Scorer, scorer_parts
from gpuensemble.io import arrays
from gpuensemble.io.fields import Reader
from gpuensemble.objectives.custom import CustomMetric

MAX_DEPTH = 32
_PLAIN = {type(None), bool, int, str}
_SPECIAL = "inf", "-inf", "nan"
# Of a decimal when it is spelled out, as `int` does. Python allows JSON's integers as many.
MOST_DIGITS = 4300
# Of a time zone or a frequency.
LONGEST_NAME = 64
# Keys with one hash are each compared with all the others.
MOST_COLLISIONS = 256
# An array without entries takes no bytes, whatever its other axes and its dtype declare.
LARGEST_EMPTY_BYTES = 2**20


# Any value that a model holds, or its form in JSON.
Value: TypeAlias = Any


class Notation(NamedTuple):
    """A type as a list of other values."""

    kind: (
        type | str | None
    )  # the type, or the name of one of pandas, which is imported only if a file has it
    types: list[type | UnionType] | None  # of the parts; None for any number of any type
    parts: Callable[[Value], Value]
    make: Callable[[list[Value]], Value]


def _from_pandas(name: str, *args: Value, **kwargs: Value) -> Value:
    return getattr(importlib.import_module("pandas"), name)(*args, **kwargs)


def _time_parts(time: dt.time) -> list[Value]:
    return [time.hour, time.minute, time.second, time.microsecond, time.tzinfo, time.fold]


def _timestamp(parts: list[Value]) -> Value:
    moment, zone = _from_pandas("Timestamp", parts[0]), parts[1]
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


def _decimal(text: str) -> Decimal:
    number = Decimal(text)
    if len(text) > MOST_DIGITS or abs(number.adjusted()) > MOST_DIGITS:
        raise ValueError(f"A file cannot hold a Decimal of more than {MOST_DIGITS:,} digits.")
    return number


def _name(text: str) -> str:
    if len(text) > LONGEST_NAME:
        raise ValueError("the name of a zone or a frequency is too long")
    return text


def _scalar(parts: list[Value]) -> np.generic:
    (scalar,) = arrays.from_bytes(bytes.fromhex(parts[1]), arrays.named_dtype(parts[0]))
    return scalar


def _scalar_parts(scalar: np.generic) -> list[str]:
    array = np.array(scalar)
    return [arrays.dtype_name(array.dtype), arrays.to_bytes(array).hex()]


def _backed(array: np.ndarray) -> np.ndarray:
    declared = array.itemsize * math.prod(filter(None, array.shape))
    if array.size == 0 and declared > LARGEST_EMPTY_BYTES:
        raise ValueError("A file cannot hold an empty array with so large a shape or dtype.")
    return array


def _objects(parts: list[Value]) -> np.ndarray:
    return _backed(np.fromiter(parts[1], dtype=object).reshape(arrays.read_shape(parts[0])))


def _strings(parts: list[Value]) -> np.ndarray:
    _, items, *missing = parts
    # NumPy takes the `str` of each.
    is_plain = type(items) is list and all(
        isinstance(x, str | int | float | np.generic | None) or type(x).__name__ == "NAType"
        for x in items + missing
    )
    if not is_plain:
        raise ValueError("an array of strings holds something else")
    options = {"na_object": missing[0]} if missing else {}
    return _objects(parts).astype(np.dtypes.StringDType(**options))


def _longdoubles(parts: list[Value]) -> np.ndarray:
    if not all(type(text) is str for text in parts[1]):
        raise ValueError("an array of longdoubles is not made of texts")
    return _objects(parts).astype(np.longdouble)


def _object_parts(array: np.ndarray) -> list[Value]:
    missing = [array.dtype.na_object] if hasattr(array.dtype, "na_object") else []
    return [list(array.shape), array.ravel().tolist(), *missing]


def as_set(keys: list[Value]) -> set[Value]:
    """In a time that grows with their number, and not with its square."""
    if max(Counter(map(hash, keys)).values(), default=0) > MOST_COLLISIONS:
        raise ValueError("too many keys have the same hash")
    return set(keys)


def _mapping(pairs: list[Value]) -> dict[Value, Value]:
    # `dict` would spell out any other sequence first, however long a range it is.
    if not all(type(pair) is list for pair in pairs):
        raise ValueError("a dict is not made of pairs")
    as_set([key for key, _ in pairs])
    return dict(pairs)


def _in_order(items: Iterable[Value]) -> list[Value]:
    return sorted(items, key=repr)


_ZONE = dt.tzinfo | None
_END = int | float | np.generic | dt.datetime | dt.timedelta  # of an interval
NOTATIONS = {
    "tuple": Notation(tuple, None, list, tuple),
    "set": Notation(set, None, _in_order, as_set),
    "frozenset": Notation(frozenset, None, _in_order, lambda p: frozenset(as_set(p))),
    "dict": Notation(dict, None, lambda x: map(list, x.items()), _mapping),
    "range": Notation(range, [int] * 3, lambda x: [x.start, x.stop, x.step], lambda p: range(*p)),
    "bytes": Notation(bytes, [str], lambda x: [x.hex()], lambda p: bytes.fromhex(*p)),
    "complex": Notation(complex, [float] * 2, lambda x: [x.real, x.imag], lambda p: complex(*p)),
    "decimal": Notation(Decimal, [str], lambda x: [str(_decimal(str(x)))], lambda p: _decimal(*p)),
    "fraction": Notation(Fraction, [int] * 2, Fraction.as_integer_ratio, lambda p: Fraction(*p)),
    "uuid": Notation(UUID, [str], lambda x: [x.hex], lambda p: UUID(*p)),
    "path": Notation(type(Path()), [str], lambda x: [str(x)], lambda p: Path(*p)),
    "date": Notation(dt.date, [int] * 3, lambda x: x.timetuple()[:3], lambda p: dt.date(*p)),
    "time": Notation(
        dt.time, [int, int, int, int, _ZONE, int], _time_parts, lambda p: dt.time(*p[:5], fold=p[5])
    ),
    "datetime": Notation(
        dt.datetime,
        [dt.date, dt.time],
        lambda x: [x.date(), x.timetz()],
        lambda p: dt.datetime.combine(*p),
    ),
    "timedelta": Notation(
        dt.timedelta,
        [int] * 3,
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda p: dt.timedelta(*p),
    ),
    "timezone": Notation(
        dt.timezone, [dt.timedelta], lambda x: [x.utcoffset(None)], lambda p: dt.timezone(*p)
    ),
    "zone": Notation(ZoneInfo, [str], lambda x: [x.key], lambda p: ZoneInfo(_name(*p))),
    "scalar": Notation(None, [str, str], _scalar_parts, _scalar),
    "objects": Notation(None, [list, list], _object_parts, _objects),
    "strings": Notation(None, None, _object_parts, _strings),
    "longdoubles": Notation(
        None, [list, list], lambda x: [list(x.shape), list(map(str, x.ravel()))], _longdoubles
    ),
    "metric": Notation(
        CustomMetric,
        [object] * 3,
        lambda x: [x.function, x.greater_is_better, x.name],
        lambda p: CustomMetric(p[0], greater_is_better=p[1], name=p[2]),
    ),
    "scorer": Notation(Scorer, [object, dict], scorer_parts, lambda p: make_scorer(p[0], **p[1])),
    "pandas.Interval": Notation(
        "Interval",
        [_END, _END, str],
        lambda x: [x.left, x.right, x.closed],
        lambda p: _from_pandas("Interval", *p),
    ),
    "pandas.Period": Notation(
        "Period",
        [int, str],
        lambda x: [int(x.ordinal), x.freqstr],
        lambda p: _from_pandas("Period", ordinal=p[0], freq=_name(p[1])),
    ),
    "pandas.Timedelta": Notation(
        "Timedelta",
        [np.timedelta64],
        lambda x: [x.to_timedelta64()],
        lambda p: _from_pandas("Timedelta", *p),
    ),
    "pandas.Timestamp": Notation(
        "Timestamp", [np.datetime64, _ZONE], lambda x: [x.to_datetime64(), x.tzinfo], _timestamp
    ),
}
_TAGS = {notation.kind: tag for tag, notation in NOTATIONS.items()}


def _tag_of(value: Value) -> str | None:
    kind = type(value)
    if isinstance(value, np.generic):
        return "scalar"
    if kind is np.ndarray:
        return {"O": "objects", "T": "strings", "g": "longdoubles"}.get(value.dtype.char, "array")
    return _TAGS.get(kind.__name__ if kind.__module__.split(".")[0] == "pandas" else kind)


def write_value(value: Value, other: Callable[[Value, int], Value], depth: int = 0) -> Value:
    """`other` takes what has no notation here, and its depth. Arrays are left to be packed."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if depth >= MAX_DEPTH:
        raise ValueError(f"Values that are nested more than {MAX_DEPTH} deep cannot be saved.")
    if kind is list:
        if set(map(type, value)) <= _PLAIN:
            return value
        return [write_value(item, other, depth + 1) for item in value]
    if (tag := _tag_of(value)) is None:
        return other(value, depth)
    if tag == "array":
        return {tag: _backed(value)}
    return {tag: write_value(list(NOTATIONS[tag].parts(value)), other, depth)}


def read_value(
    data: Value, reader: Reader, other: Callable[[str, Value], Value], depth: int = 0
) -> Value:
    if type(data) not in (list, dict):
        return data
    if depth > MAX_DEPTH:
        raise ValueError("values are nested too deeply")
    if type(data) is list:
        if set(map(type, data)).isdisjoint((list, dict)):
            return data
        return [read_value(item, reader, other, depth + 1) for item in data]
    ((tag, content),) = data.items()
    if tag == "float" and content in _SPECIAL:
        return float(content)
    if tag == "array":
        return _backed(arrays.Packed.of_entry(content, reader.tensor).unpacked())
    if tag not in NOTATIONS:
        return other(tag, content)
    if type(content) is not list:
        raise ValueError(f"a {tag} is not a list")
    parts, types = read_value(content, reader, other, depth), NOTATIONS[tag].types
    if types and not (len(parts) == len(types) and all(map(isinstance, parts, types))):
        raise ValueError(f"a {tag} has parts of the wrong types")
    return NOTATIONS[tag].make(parts)
