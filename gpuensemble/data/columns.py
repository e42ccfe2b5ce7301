"""One column of a table, as numbers, times or categories."""

import datetime
import math
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends import backend_of
from gpuensemble.backends.rules.ops import to_float

NUMBERS, DATETIMES, DURATIONS, CATEGORIES = "numbers", "dates", "durations", "categories"
MISSING = -1
FLOATS = frozenset(map(np.dtype, ("float32", "float64")))  # what kernels read
Cell: TypeAlias = Any  # a value of a table as a Python object: a number, a text or a time
_NUMBER = Real, Decimal, np.bool_
_MOMENT = datetime.date, np.datetime64
_DURATION = datetime.timedelta, datetime.time, np.timedelta64
TIMES: dict[str, tuple[type, ...]] = {DATETIMES: _MOMENT, DURATIONS: _DURATION}


class DictionaryColumn(NamedTuple):
    """A dictionary-encoded column: indices into a list of values, some unused or missing."""

    codes: Array  # integers; MISSING where there is no value
    values: list[Cell]
    is_declared: bool = False  # whether the column's type makes it categorical

    def spread(self, by_value: np.ndarray) -> Array:
        """Look each row up in a host array by value, whose last entry is for MISSING."""
        if isinstance(self.codes, np.ndarray):
            return by_value.take(self.codes)
        backend = backend_of(self.codes)
        return backend.xp.take(backend.from_host(by_value), self.codes % len(by_value))


# Else a one-dimensional array of numbers, datetime64 or timedelta64.
Column: TypeAlias = DictionaryColumn | Array


def is_missing(value: Cell) -> bool:
    # NaN is unequal to itself, and pandas.NA compares to neither true nor false.
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def code_objects(values: np.ndarray, label: str) -> DictionaryColumn:
    items = values.tolist()
    try:
        number = {value: i for i, value in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise TypeError(f"{label} cannot be used: {error}.") from None
    return DictionaryColumn(
        np.fromiter(map(number.__getitem__, items), np.intp, len(items)), list(number)
    )


def kind_of(column: Column, label: str) -> str | None:
    """Return what a column holds; None if it has no type and no value."""
    if not isinstance(column, DictionaryColumn):
        return {"M": DATETIMES, "m": DURATIONS}.get(getattr(column.dtype, "kind", ""), NUMBERS)
    return CATEGORIES if column.is_declared else kind_of_values(column.values, label)


def kind_of_values(values: list[Cell], label: str) -> str | None:
    types = {type(value) for value in values if type(value) is str or not is_missing(value)}
    if not types:
        return None
    for kind, members in ((DURATIONS, _DURATION), (DATETIMES, _MOMENT), (NUMBERS, _NUMBER)):
        if all(issubclass(one, members) for one in types):
            return kind
    if all(issubclass(one, (str, bytes, *_NUMBER)) for one in types):
        return CATEGORIES
    raise TypeError(
        f"{label} holds values of type {', '.join(sorted(one.__name__ for one in types))}. "
        "Convert it to numbers, text or times, or name it in categorical_features."
    )


def is_empty(column: Column) -> bool:
    """Whether every entry is missing, in which case frames guess any type."""
    if isinstance(column, DictionaryColumn):
        return bool(column.spread(np.array([*map(is_missing, column.values), True])).all())
    return bool(backend_of(column).xp.all(column != column))


def as_categories(column: Column, label: str) -> DictionaryColumn:
    """Dictionary-encode any column. A time stands as its seconds."""
    if isinstance(column, DictionaryColumn):
        if any(issubclass(one, _MOMENT + _DURATION) for one in set(map(type, column.values))):
            return column._replace(values=list(map(as_category, column.values)))
        return column
    if getattr(column.dtype, "kind", "") == "c":
        raise ValueError(f"Complex data not supported: {label} has dtype {column.dtype}.")
    return _code_numbers(column if kind_of(column, label) == NUMBERS else as_seconds(column, 0))


def as_objects(column: Column, label: str) -> DictionaryColumn:
    """Dictionary-encode any column on the host. Times stay times."""
    if isinstance(column, DictionaryColumn):
        return column
    if kind_of(column, label) == NUMBERS:
        backend = backend_of(column)
        with backend.active():
            return _code_numbers(backend.to_host(column))
    values, codes = np.unique(column, return_inverse=True)
    return DictionaryColumn(codes, list(values))


def as_category(value: Cell) -> Cell:
    if isinstance(value, _MOMENT + _DURATION):
        return as_seconds(DictionaryColumn(np.zeros(1, np.intp), [value]), 0).item()
    return value


def common_order(orders: Sequence[list[Cell] | None]) -> list[Cell] | None:
    """Return the list of categories that contains all the others in their order, if any."""
    known = [order for order in orders if order is not None]
    if not known or len(known) < len(orders):
        return None
    longest = max(known, key=len)
    for order in known:
        rest = iter(longest)
        if order != longest and not all(value in rest for value in order):
            return None
    return longest


def _code_numbers(x: Array) -> DictionaryColumn:
    backend = backend_of(x)
    xp = backend.xp
    x = xp.astype(x, xp.uint8) if x.dtype == xp.bool else x
    if xp is not np and x.dtype == xp.float32:  # a GPU may take a tiny one for 0
        x = xp.astype(x, xp.float64)
    is_absent = x != x
    filled = xp.where(is_absent, xp.zeros_like(x), x)
    # Small whole numbers are their own codes, which saves a sort.
    if float(xp.min(filled)) >= 0 and (largest := float(xp.max(filled))) < x.shape[0]:
        codes = xp.astype(filled, xp.int64)
        if xp.all(to_float(codes) == to_float(filled)):
            return DictionaryColumn(
                xp.where(is_absent, MISSING, codes), list(range(int(largest) + 1))
            )
    distinct = xp.sort(xp.unique_values(filled))
    codes = xp.where(is_absent, MISSING, xp.searchsorted(distinct, filled))
    return DictionaryColumn(codes, backend.to_host(distinct).tolist())


def as_numbers(column: DictionaryColumn) -> np.ndarray:
    numbers = [math.nan if is_missing(value) else float(value) for value in column.values]
    return column.spread(np.array([*numbers, math.nan]))


def as_seconds(column: Column, origin: int) -> np.ndarray:
    """Seconds after `origin`, which counts from 1970 in UTC. No bit depends on the time unit."""
    whole, fraction = _split_seconds(column)
    return (whole - origin) + fraction


def choose_origin(column: Column) -> int:
    """0, unless the times have nanoseconds, which float64 loses so far from 1970."""
    whole, fraction = _split_seconds(column)
    is_finer = has_nanoseconds(fraction)
    return int(whole[is_finer][0]) if is_finer.any() else 0


def has_nanoseconds(fraction: np.ndarray) -> np.ndarray:
    """Whether each part of a second is finer than microseconds."""
    return np.rint(fraction * 1e9) % 1000 > 0


def _split_seconds(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Whole seconds, and what is left over; that is NaN for a missing time."""
    if isinstance(column, DictionaryColumn):
        seconds, rest = zip(*map(split_time, [*column.values, None]), strict=True)
        return column.spread(np.array(seconds)), column.spread(np.array(rest))
    unit = np.datetime_data(column.dtype)[0]
    per_second = {"ms": 10**3, "us": 10**6, "ns": 10**9, "ps": 10**12}.get(unit, 1)
    times = column.astype(f"{column.dtype.kind}8[{unit if per_second > 1 else 's'}]", copy=False)
    is_absent = np.isnat(times)
    ticks = np.where(is_absent, 0, times.view(np.int64))
    whole = ticks // per_second
    return whole, np.where(is_absent, np.nan, (ticks - whole * per_second) / per_second)


def split_time(value: Cell) -> tuple[int, float]:
    """The whole seconds of one time, and what is left over."""
    if is_missing(value):
        return 0, math.nan
    if isinstance(value, np.generic):
        whole, fraction = _split_seconds(np.array([value]))
        return whole.item(), fraction.item()
    if isinstance(value, datetime.time):
        return value.hour * 3600 + value.minute * 60 + value.second, value.microsecond / 10**6
    if isinstance(value, datetime.date):
        if not isinstance(value, datetime.datetime):
            value = datetime.datetime(value.year, value.month, value.day)
        value = value - datetime.datetime(1970, 1, 1, tzinfo=value.tzinfo and datetime.UTC)
    nanoseconds = value.microseconds * 1000 + getattr(value, "nanoseconds", 0)
    return value.days * 86400 + value.seconds, nanoseconds / 10**9
