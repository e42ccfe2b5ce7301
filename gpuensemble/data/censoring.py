"""Censored times: from the forms in which users have them to the target of a `Dataset`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.data.arrays import Columns, host_columns, to_numbers
from gpuensemble.data.columns import is_missing

FORMATS = "auto", "event_time", "time_event", "bounds"
# A first column of whole numbers up to this may be a status, such as R's 1 and 2.
LARGEST_STATUS = 9
# Beside lower bounds of 0 and 1, up to this many upper bounds may be the times of a few visits.
FEW_TIMES = 4


class Times(NamedTuple):
    """The rows of a survival target, all finite. A right-censored time is both its bounds."""

    event: Array  # 1.0 if the event is known to have come by `upper`, else 0.0
    lower: Array
    upper: Array

    @classmethod
    def of(cls, target: Array) -> "Times":
        return cls(target[0, :], target[1, :], target[2, :])

    @property
    def is_exact(self) -> Array:
        return (self.event == 1.0) & (self.lower == self.upper)


def read_times(
    y: ArrayLike, name: str, y_format: str, *, takes_bounds: bool, takes_zero: bool
) -> Columns:
    """Validate y, and return the `Times` on the host."""
    columns = _two_columns(y, name)
    first, second = (as_days(column, name) for column in columns)
    if np.isnan(first).any() or np.isnan(second).any():
        advice = " An open bound is 0 or infinity." if takes_bounds else ""
        raise ValueError(f"{name} has a missing time or event.{advice}")
    if y_format == "auto":
        y_format = _find_format(columns, (first, second), name, takes_bounds)
    if y_format == "bounds":
        times = _of_bounds(first, second, name)
    else:
        event, time = (first, second) if y_format == "event_time" else (second, first)
        if not _is_flag(event):
            raise ValueError(f"The events in {name} must be 0 or 1; they have {_some(event)}.")
        times = Times(event, time, time)
    if (smallest := times.lower.min(initial=0.0)) < 0.0:
        raise ValueError(f"{name} has a negative time: {smallest:g}.")
    if np.isinf(times.lower).any():
        raise ValueError(f"{name} has an infinite time. Give the time at which it was censored.")
    is_zero = (times.upper == 0.0) & (y_format != "bounds" or times.event == 1.0)
    if not takes_zero and is_zero.any():
        raise ValueError(
            f"{name} has a time of 0, and loss='aft' takes logarithms. Give such rows a small "
            "positive time or bounds from 0 to one, or use loss='cox'."
        )
    return Columns(times)


def as_days(x: np.ndarray, name: str) -> np.ndarray:
    """Numbers as float64, and durations as their number of days."""
    x = _typed(x)
    if x.dtype.kind == "M":
        raise ValueError(f"{name} has dates, but needs durations. Subtract each row's start.")
    return x / np.timedelta64(1, "D") if x.dtype.kind == "m" else to_numbers(x, name)


def _two_columns(y: ArrayLike, name: str) -> list[np.ndarray]:
    columns = host_columns(np.array(y, dtype=object) if isinstance(y, list) else y)
    if len(columns) == 1 and (fields := columns[0].dtype.names):
        columns = [columns[0][field] for field in fields]
    if len(columns) != 2 or columns[0].ndim != 1:
        raise ValueError(
            f"{name} must have two columns or fields, the event and the time or else the lower "
            f"and the upper bound; it has {len(columns)}."
        )
    columns = list(map(_typed, columns))
    if any(column.dtype.kind in "SU" for column in columns):
        raise ValueError(f"{name} has text. Give the events as booleans, and the times as numbers.")
    return columns


def _typed(x: np.ndarray) -> np.ndarray:
    """Objects in the dtype that they would have had in a column of their own."""
    if x.dtype.kind != "O":
        return x
    values = [np.nan if is_missing(value) else value for value in x.ravel().tolist()]
    is_duration = all(isinstance(value, timedelta) for value in values)
    return np.array(values, dtype="m8[us]" if is_duration else None)


def _find_format(
    given: Sequence[np.ndarray], values: Sequence[np.ndarray], name: str, takes_bounds: bool
) -> str:
    """The only reading that the dtypes, or else the values, leave."""
    kinds, (first, second) = [column.dtype.kind for column in given], values
    if kinds.count("b") == 1:
        return "event_time" if kinds[0] == "b" else "time_event"
    is_event = [kind != "m" and _is_flag(x) for kind, x in zip(kinds, values, strict=True)]
    readings = [own for own, fits in zip(FORMATS[1:3], is_event, strict=True) if fits]
    if takes_bounds and not readings:
        is_status = kinds[0] != "m" and np.isin(first, range(LARGEST_STATUS + 1)).all()
        if not is_status or np.isinf(second).any():
            return "bounds"
        raise ValueError(
            f"The first column of {name} has {_some(first)}. If those are events, recode them as "
            "0 and 1. If they are lower bounds, set y_format='bounds'."
        )
    may_be_bounds = takes_bounds and (first <= second).all()
    if may_be_bounds and (np.isinf(second).any() or len(np.unique(second)) <= FEW_TIMES):
        readings.append("bounds")
    if not readings:
        raise ValueError(
            f"{name} needs a column of events that are 0 or 1; its columns have {_some(first)} "
            f"and {_some(second)}. Lower and upper bounds need loss='aft'."
        )
    if len(readings) > 1:
        raise ValueError(
            f"The columns of {name} can be read in several ways. Set y_format to "
            f"{' or '.join(map(repr, readings))}, or give the events as booleans."
        )
    return readings[0]


def _of_bounds(lower: np.ndarray, upper: np.ndarray, name: str) -> Times:
    if (is_reversed := lower > upper).any():
        row = is_reversed.argmax()
        raise ValueError(
            f"Row {row} of {name} has a lower bound of {lower[row]:g}, above its upper bound of "
            f"{upper[row]:g}. If a column is the event instead, it must be 0 or 1."
        )
    has_event = np.isfinite(upper)
    return Times(has_event.astype(np.float64), lower, np.where(has_event, upper, lower))


def _is_flag(x: np.ndarray) -> bool:
    return bool(((x == 0.0) | (x == 1.0)).all())


def _some(x: np.ndarray) -> str:
    values = np.unique(x)
    return (
        "[" + ", ".join([f"{value:g}" for value in values[:4]] + ["..."] * (len(values) > 4)) + "]"
    )
