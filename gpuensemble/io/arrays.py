"""Arrays as flat tensors, in few bytes and without loss.

No entry takes less than a bit, which bounds what a file can make a reader allocate.
"""

import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
Record = dict[str, Any]

_COUNT = r"[1-9]\d{0,8}"
_DTYPE = re.compile(rf"b1|[iu][1248]|f[248]|c8|c16|[US]{_COUNT}|[Mm]8(\[({_COUNT})?[a-zA-Z]+\])?")
_PARTS = "values", "index", "mask"
MAX_AXES = 8
# Shorter arrays are not worth a mask or an index.
WORTHWHILE = 256
# 2**64 over the golden ratio: the high bits of a product with it make a good hash.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Entries that tell whether an array repeats enough for an index.
SAMPLE = 4096


@dataclass(frozen=True)
class Packed:
    """The entries are `values`, or `values[index]`; with a `mask`, only those that are not 0."""

    dtype: np.dtype
    shape: tuple[int, ...]
    values: np.ndarray | None = None  # None for booleans, which are the mask
    index: np.ndarray | None = None
    mask: np.ndarray | None = None

    def entry(self, store: Callable[[np.ndarray], object]) -> Record:
        """Its entry in a document, with what `store` returns in the place of each tensor."""
        parts = {part: getattr(self, part) for part in _PARTS}
        stored = {part: store(tensor) for part, tensor in parts.items() if tensor is not None}
        return {"dtype": dtype_name(self.dtype), "shape": list(self.shape), **stored}

    @classmethod
    def of_entry(cls, entry: Record, fetch: Callable[[str], np.ndarray]) -> "Packed":
        dtype, shape = named_dtype(entry["dtype"]), read_shape(entry["shape"])
        values, index, mask = (fetch(entry[part]) if part in entry else None for part in _PARTS)
        size = math.prod(shape)
        if mask is not None:
            if mask.dtype != np.uint8 or len(mask) != -(-size // 8):
                raise ValueError("an array's mask does not fit its shape")
            size = int(np.bitwise_count(mask).sum())
        if dtype.kind == "b":
            is_sound = mask is not None and values is None and index is None
        elif values is None:
            is_sound = False
        elif dtype.kind in "iuf":
            n_entries = len(values if index is None else index)
            is_sound = np.can_cast(values.dtype, dtype) and size == n_entries
            is_sound &= index is None or (index.dtype.kind == "u" and index.itemsize <= 4)
        else:
            is_sound = mask is None and index is None and values.nbytes == size * dtype.itemsize
        if not is_sound:
            raise ValueError("an array's tensors do not fit its dtype and shape")
        return cls(dtype, shape, values, index, mask)

    def unpacked(self) -> np.ndarray:
        """A new C-contiguous array."""
        if self.values is not None and self.dtype.kind not in "iuf":
            return from_bytes(self.values.tobytes(), self.dtype).reshape(self.shape)
        size = math.prod(self.shape)
        if self.mask is not None:
            is_set = np.unpackbits(self.mask, count=size, bitorder="little").view(np.bool_)
        if self.values is None:
            return is_set.reshape(self.shape)
        flat = self.values.astype(self.dtype)
        flat = flat if self.index is None else flat.take(self.index)
        if self.mask is not None:
            flat, entries = np.zeros(size, self.dtype), flat
            flat[np.flatnonzero(is_set)] = entries
        return flat.reshape(self.shape)


def pack(array: np.ndarray) -> Packed:
    dtype, flat = named_dtype(dtype_name(array.dtype)), array.ravel()
    if dtype.kind == "b":
        return Packed(dtype, array.shape, mask=np.packbits(flat, bitorder="little"))
    if dtype.kind not in "iuf":
        return Packed(dtype, array.shape, np.frombuffer(to_bytes(flat), np.uint8))
    flat, index, mask = flat.astype(dtype, copy=False), None, None
    if len(flat) < WORTHWHILE:
        return Packed(dtype, array.shape, flat)
    flat = flat if dtype.kind == "f" else narrowed(flat)
    bits = flat.view(f"u{flat.itemsize}")  # which tell -0.0 from 0.0
    if np.count_nonzero(is_set := bits != 0) * 4 < len(bits):
        mask, bits = np.packbits(is_set, bitorder="little"), bits.take(np.flatnonzero(is_set))
    if dtype.kind == "f" and len(bits):
        bits, index = _indexed(bits)
    return Packed(dtype, array.shape, bits.view(flat.dtype), index, mask)


def narrowed(integers: np.ndarray) -> np.ndarray:
    low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
    dtype = np.min_scalar_type(high if low == 0 else min(low, -high - 1))
    return integers.astype(dtype) if dtype.itemsize < integers.itemsize else integers


def _indexed(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The distinct entries and an index into them, if those take fewer bytes."""
    sample = bits[:: len(bits) // SAMPLE + 1]
    if len(_distinct(sample)) > 0.97 * len(sample):
        return bits, None
    distinct = _distinct(bits)
    dtype = np.min_scalar_type(len(distinct) - 1)
    if distinct.nbytes + len(bits) * dtype.itemsize >= bits.nbytes:
        return bits, None
    # A hash table finds most entries in a tenth of the time that a binary search takes.
    n_bits = len(distinct).bit_length() + 4
    table = np.zeros(1 << n_bits, dtype)
    table[_hashed(distinct, n_bits)] = np.arange(len(distinct), dtype=dtype)
    index = table.take(_hashed(bits, n_bits))
    missed = np.flatnonzero(distinct.take(index) != bits)
    index[missed] = np.searchsorted(distinct, bits[missed])
    return distinct, index


def _distinct(bits: np.ndarray) -> np.ndarray:
    ordered = np.sort(bits)
    return np.concatenate([ordered[:1], ordered[1:].compress(ordered[1:] != ordered[:-1])])


def _hashed(bits: np.ndarray, n_bits: int) -> np.ndarray:
    slots = bits * GOLDEN
    slots >>= np.uint64(64 - n_bits)
    return slots.view(np.int64)


def dtype_name(dtype: np.dtype) -> str:
    if not _DTYPE.fullmatch(name := dtype.str[1:]):
        raise TypeError(f"Arrays and numbers of dtype {dtype} cannot be saved.")
    return name


def named_dtype(name: str) -> np.dtype:
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is not a dtype of the format")
    return np.dtype(name)


def read_shape(shape: object) -> tuple[int, ...]:
    if type(shape) is not list or len(shape) > MAX_AXES:
        raise ValueError("an array has a bad shape")
    if not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("an array has a bad length")
    return tuple(shape)


def to_bytes(array: np.ndarray) -> bytes:
    return array.astype(array.dtype.newbyteorder("<")).tobytes()


def from_bytes(data: bytes, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "U" and np.frombuffer(data, "<u4").max(initial=0) > sys.maxunicode:
        raise ValueError("an array of text is not Unicode")
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)
