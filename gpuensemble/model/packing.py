"""Arrays in fewer bytes, without loss, as plain dicts of arrays."""

import math
from typing import Any

import numpy as np


def pack(array: np.ndarray) -> dict[str, Any]:
    """Booleans as bits, integers narrowed, and floats that repeat as indices into a list."""
    packed: dict[str, Any] = {"shape": array.shape, "dtype": array.dtype.name}
    flat = array.ravel()
    if array.dtype.kind == "b":
        return packed | {"bits": np.packbits(flat)}
    if array.dtype.kind == "i":
        return packed | {"entries": _narrowed(flat)}
    patterns = flat.view(f"i{flat.itemsize}")  # which tell -0.0 from 0.0
    ordered = np.sort(patterns)
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    if distinct.nbytes + flat.size * np.min_scalar_type(len(distinct)).itemsize >= flat.nbytes:
        return packed | {"entries": flat}
    index = _narrowed(np.searchsorted(distinct, patterns))
    return packed | {"entries": distinct.view(flat.dtype), "index": index}


def unpack(packed: dict[str, Any]) -> np.ndarray:
    if "bits" in packed:
        flat = np.unpackbits(packed["bits"], count=math.prod(packed["shape"]))
    else:
        flat = packed["entries"][packed.get("index", ...)]
    return np.array(flat, dtype=packed["dtype"]).reshape(packed["shape"])


def spread(entries: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The entries where the mask holds, and 0 elsewhere."""
    full = np.zeros(len(mask), dtype=entries.dtype)
    full[mask] = entries
    return full


def _narrowed(integers: np.ndarray) -> np.ndarray:
    low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
    return integers.astype(np.min_scalar_type(high if low == 0 else min(low, -high - 1)))
