"""The records of a document, and how they are written and read."""

from collections.abc import Collection
from types import UnionType
from typing import Any

import numpy as np

from gpuensemble.io.arrays import Packed, Record, pack

# None stands for any length.
Shape = tuple[int | None, ...]

# Features, rows and a tree's nodes are numbered in 32 bits.
LARGEST = 2**31 - 1


class RefusedError(ValueError):
    """The document may be sound, but holds what the caller does not allow or this release lacks."""


class Writer:
    """Writes a document for pickle, which takes any value as it is. `FileWriter` spells it out."""

    is_file = False

    def value(self, value: object) -> object:
        """Fitted state, of which nothing may be lost."""
        return value

    def parameter(self, value: object, where: str) -> object:
        """What only a fit uses, so that a file can leave code out."""
        return value

    def packed(self, array: np.ndarray) -> object:
        return pack(array).entry(np.asarray)


class Reader:
    """Reads a pickle's document. That can run any code anyway, so only a file's is checked."""

    is_file = False

    def value(self, data: object) -> object:
        return data

    def tensor(self, reference: str) -> np.ndarray:
        return np.asarray(reference)


class Fields:
    """A record whose fields are checked as they are read."""

    def __init__(self, record: Record, reader: Reader, where: str) -> None:
        self._record, self.reader, self._where = record, reader, where
        self.require(type(record) is dict, "it is not a record")

    def require(self, condition: object, problem: str) -> None:
        if not condition and self.reader.is_file:
            raise ValueError(f"in {self._where}, {problem}")

    def raw(self, name: str, kind: type | None = None) -> Any:
        if name not in self._record:
            self.require(False, f"{name} is missing")
        if kind is not None and type(self._record[name]) is not kind:
            self.require(False, f"{name} is not of type {kind.__name__}")
        return self._record[name]

    def plain(self) -> Record:
        """All the fields, unchecked."""
        return self._record

    def has(self, name: str) -> bool:
        """Whether an optional field is there. An absent one counts as null."""
        return self._record.get(name) is not None

    def flag(self, name: str) -> bool:
        return self.raw(name, bool)

    def integer(self, name: str, low: int, high: int = LARGEST) -> int:
        number = self.raw(name, int)
        self.require(low <= number <= high, f"{name} is not from {low} to {high}")
        return number

    def choice(self, name: str, choices: Collection[str]) -> str:
        text = self.raw(name, str)
        self.require(text in choices, f"{name} {text!r} is unknown")
        return text

    def record(self, name: str) -> "Fields":
        return Fields(self.raw(name), self.reader, f"{self._where}.{name}")

    def records(self, name: str, least: int = 0) -> list["Fields"]:
        records = self.raw(name, list)
        self.require(len(records) >= least, f"{name} is too short")
        where = f"{self._where}.{name}"
        return [Fields(one, self.reader, f"{where}[{i}]") for i, one in enumerate(records)]

    def value(self, name: str, kind: type | UnionType = object) -> Any:
        """A field in the notation of `io.values`."""
        value = self.reader.value(self.raw(name))
        self.require(isinstance(value, kind), f"{name} is of the wrong type")
        return value

    def packed(self, name: str, dtype: str | None, shape: Shape | None) -> Packed | np.ndarray:
        """An array whose entries may not be read yet. Without a dtype it holds any integers."""
        if isinstance(entry := self.raw(name, dict), np.ndarray):
            return entry
        packed = Packed.of_entry(entry, self.reader.tensor)
        is_right = np.can_cast(packed.dtype, np.int64) and packed.dtype.kind != "b"
        self.require(packed.dtype == dtype if dtype else is_right, f"{name} has a bad dtype")
        fits = shape is None or (
            len(shape) == len(packed.shape)
            and all(n in (None, given) for n, given in zip(shape, packed.shape, strict=True))
        )
        self.require(fits, f"{name} has a bad shape")
        return packed

    def array(self, name: str, dtype: str | None, shape: Shape | None) -> np.ndarray:
        return unpacked(self.packed(name, dtype, shape))

    def integers(self, name: str, shape: Shape, low: int, high: int) -> np.ndarray:
        """An array of any integer dtype, as it is stored."""
        array = self.array(name, None, shape)
        is_within = array.size == 0 or (low <= int(array.min()) and int(array.max()) <= high)
        self.require(is_within, f"{name} has entries that are not from {low} to {high}")
        return array

    def indices(self, name: str, shape: Shape, high: int) -> np.ndarray:
        """An int64 array with entries from 0 to `high`."""
        return self.integers(name, shape, 0, high).astype(np.int64, copy=False)


def unpacked(array: Packed | np.ndarray) -> np.ndarray:
    return (
        array.unpacked() if isinstance(array, Packed) else np.require(array, None, ["C", "W", "E"])
    )
