"""Python values in JSON: what JSON lacks is a record whose one key is a tag."""

import datetime as dt
import importlib
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from gpuensemble.boosting.custom import CustomMetric
from gpuensemble.io import arrays
from gpuensemble.io.versions import Tensors

MAX_DEPTH = 32
_PLAIN = {type(None), bool, int, str}
_SPECIAL = "inf", "-inf", "nan"


class Notation(NamedTuple):
    """A type as a list of other values."""

    kind: Any  # the type, or the name of one of pandas, which is imported only if a file has it
    parts: Callable[[Any], Any]
    make: Callable[[list[Any]], Any]


def _from_pandas(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(importlib.import_module("pandas"), name)(*args, **kwargs)


def _clock(time: Any) -> list[Any]:
    return [time.hour, time.minute, time.second, time.microsecond, time.tzinfo, time.fold]


def _timestamp(parts: list[Any]) -> Any:
    moment, zone = _from_pandas("Timestamp", parts[0]), parts[1]
    if zone is None:
        return moment
    if not isinstance(zone, dt.tzinfo):  # pandas can take a string for the name of a file
        raise ValueError("a timestamp has a bad zone")
    return moment.tz_localize("UTC").tz_convert(zone)


def _scalar(parts: list[Any]) -> np.generic:
    (scalar,) = arrays.from_bytes(bytes.fromhex(parts[1]), arrays.named_dtype(parts[0]))
    return scalar


def _scalar_parts(scalar: np.generic) -> list[str]:
    array = np.array(scalar)
    return [arrays.dtype_name(array.dtype), arrays.to_bytes(array).hex()]


def _objects(parts: list[Any], dtype: Any = object) -> np.ndarray:
    shape, items = arrays.read_shape(parts[0]), parts[1]
    if not isinstance(items, list):
        raise ValueError("an array of objects has no list of them")
    return np.fromiter(items, dtype=object).astype(dtype).reshape(shape)


def _strings(parts: list[Any]) -> np.ndarray:
    options = {"na_object": parts[2]} if len(parts) > 2 else {}
    return _objects(parts, np.dtypes.StringDType(**options))


def _object_parts(array: np.ndarray) -> list[Any]:
    missing = [array.dtype.na_object] if hasattr(array.dtype, "na_object") else []
    return [list(array.shape), array.ravel().tolist(), *missing]


def _whole(parts: list[Any]) -> list[int]:
    if not all(type(part) is int for part in parts):
        raise ValueError("a fraction is not made of integers")
    return parts


def _mapping(pairs: list[Any]) -> dict[Any, Any]:
    # `dict` would spell out any other sequence first, however long a range it is.
    if not all(type(pair) is list for pair in pairs):
        raise ValueError("a dict is not made of pairs")
    return dict(pairs)


def _in_order(items: Any) -> list[Any]:
    return sorted(items, key=repr)


NOTATIONS = {
    "tuple": Notation(tuple, list, tuple),
    "set": Notation(set, _in_order, set),
    "frozenset": Notation(frozenset, _in_order, frozenset),
    "dict": Notation(dict, lambda x: map(list, x.items()), _mapping),
    "range": Notation(range, lambda x: [x.start, x.stop, x.step], lambda p: range(*p)),
    "bytes": Notation(bytes, lambda x: [x.hex()], lambda p: bytes.fromhex(*p)),
    "complex": Notation(complex, lambda x: [x.real, x.imag], lambda p: complex(*p)),
    "decimal": Notation(Decimal, lambda x: [str(x)], lambda p: Decimal(*p)),
    "fraction": Notation(Fraction, Fraction.as_integer_ratio, lambda p: Fraction(*_whole(p))),
    "uuid": Notation(UUID, lambda x: [x.hex], lambda p: UUID(*p)),
    "path": Notation(type(Path()), lambda x: [str(x)], lambda p: Path(*p)),
    "date": Notation(dt.date, lambda x: x.timetuple()[:3], lambda p: dt.date(*p)),
    "time": Notation(dt.time, _clock, lambda p: dt.time(*p[:5], fold=p[5])),
    "datetime": Notation(
        dt.datetime, lambda x: [x.date(), x.timetz()], lambda p: dt.datetime.combine(*p)
    ),
    "timedelta": Notation(
        dt.timedelta, lambda x: [x.days, x.seconds, x.microseconds], lambda p: dt.timedelta(*p)
    ),
    "timezone": Notation(dt.timezone, lambda x: [x.utcoffset(None)], lambda p: dt.timezone(*p)),
    "zone": Notation(ZoneInfo, lambda x: [x.key], lambda p: ZoneInfo(*p)),
    "scalar": Notation(None, _scalar_parts, _scalar),
    "objects": Notation(None, _object_parts, _objects),
    "strings": Notation(None, _object_parts, _strings),
    "longdoubles": Notation(
        None,
        lambda x: [list(x.shape), list(map(str, x.ravel()))],
        lambda p: _objects(p, np.longdouble),
    ),
    "metric": Notation(
        CustomMetric,
        lambda x: [x.function, x.greater_is_better, x.name],
        lambda p: CustomMetric(p[0], greater_is_better=p[1], name=p[2]),
    ),
    "pandas.Interval": Notation(
        "Interval", lambda x: [x.left, x.right, x.closed], lambda p: _from_pandas("Interval", *p)
    ),
    "pandas.Period": Notation(
        "Period",
        lambda x: [int(x.ordinal), x.freqstr],
        lambda p: _from_pandas("Period", ordinal=p[0], freq=p[1]),
    ),
    "pandas.Timedelta": Notation(
        "Timedelta", lambda x: [x.to_timedelta64()], lambda p: _from_pandas("Timedelta", *p)
    ),
    "pandas.Timestamp": Notation("Timestamp", lambda x: [x.to_datetime64(), x.tzinfo], _timestamp),
}
_TAGS = {notation.kind: tag for tag, notation in NOTATIONS.items()}


def _tag_of(value: Any) -> str | None:
    kind = type(value)
    if isinstance(value, np.generic):
        return "scalar"
    if kind is np.ndarray:
        return {"O": "objects", "T": "strings", "g": "longdoubles"}.get(value.dtype.char, "array")
    return _TAGS.get(kind.__name__ if kind.__module__.split(".")[0] == "pandas" else kind)


def write_value(value: Any, other: Callable[[Any, int], Any], depth: int = 0) -> Any:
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
        return {tag: value}
    return {tag: write_value(list(NOTATIONS[tag].parts(value)), other, depth)}


def read_value(
    data: Any, tensors: Tensors, other: Callable[[str, Any], Any], depth: int = 0
) -> Any:
    if type(data) not in (list, dict):
        return data
    if depth > MAX_DEPTH:
        raise ValueError("values are nested too deeply")
    if type(data) is list:
        if set(map(type, data)).isdisjoint((list, dict)):
            return data
        return [read_value(item, tensors, other, depth + 1) for item in data]
    ((tag, content),) = data.items()
    if tag == "float" and content in _SPECIAL:
        return float(content)
    if tag == "array":
        return arrays.Packed.of_entry(content, tensors).unpacked()
    if tag not in NOTATIONS:
        return other(tag, content)
    if type(content) is not list:
        raise ValueError(f"a {tag} is not a list")
    return NOTATIONS[tag].make(read_value(content, tensors, other, depth))
