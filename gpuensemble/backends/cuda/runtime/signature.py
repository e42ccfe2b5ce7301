"""Kernel arguments, split into what is compiled in and the words that are passed at launch."""

import struct
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuensemble.aliases import Array


@dataclass(frozen=True)
class StructArray:
    """An int64 array on the device, which kernels see as one of a structured dtype."""

    words: Array
    dtype: np.dtype


@dataclass(frozen=True)
class Fixed:
    """A value known at compile time."""

    value: Hashable


@dataclass(frozen=True)
class Scalar:
    dtype: np.dtype


@dataclass(frozen=True)
class Address:
    """A pointer to elements of one dtype."""

    dtype: np.dtype


@dataclass(frozen=True)
class Record:
    """A `NamedTuple`."""

    name: str
    fields: tuple[tuple[str, "Kind"], ...]


Kind = Fixed | Scalar | Address | Record

_INTEGER = Scalar(np.dtype(np.int64))
_REAL = Scalar(np.dtype(np.float64))


def describe(arguments: Iterable[object], words: list[int]) -> tuple[Kind, ...]:
    """The kinds of `arguments`. Their run-time values are appended to `words`, an int64 each."""
    return tuple(_describe(argument, words) for argument in arguments)


def _describe(value: Any, words: list[int]) -> Kind:
    if value is None or isinstance(value, bool) or callable(value):
        return Fixed(value)
    if isinstance(value, int | np.integer):
        words.append(int(value))
        return _INTEGER
    if isinstance(value, float):
        words.extend(struct.unpack("q", struct.pack("d", value)))
        return _REAL
    if hasattr(value, "_fields"):
        kinds = describe(value, words)
        if all(isinstance(kind, Fixed) for kind in kinds):
            # As an empty struct it would still take up space among the words.
            return Fixed(value)
        return Record(type(value).__name__, tuple(zip(value._fields, kinds, strict=True)))
    if isinstance(value, StructArray):
        words.append(value.words.data.ptr)
        return Address(value.dtype)
    if not value.flags.c_contiguous:
        raise ValueError("A kernel's arrays must be C-contiguous.")
    words.append(value.data.ptr)
    return Address(value.dtype)
