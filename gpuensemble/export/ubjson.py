"""As much of Universal Binary JSON as an XGBoost model needs. Arrays are written whole."""

import struct
from collections.abc import Iterator

import numpy as np

_MARKERS = {"i1": b"i", "u1": b"U", "i4": b"l", "i8": b"L", "f4": b"d"}


def encode(value: np.ndarray | dict | list | str | int) -> Iterator[bytes]:
    """The bytes of nested dicts, lists, strings, integers and one-dimensional arrays."""
    if isinstance(value, np.ndarray):
        yield b"[$" + _MARKERS[value.dtype.str[1:]] + b"#" + _integer(len(value))
        yield value.astype(value.dtype.newbyteorder(">")).tobytes()
    elif isinstance(value, dict):
        yield b"{"
        for key, item in value.items():
            yield _text(key)
            yield from encode(item)
        yield b"}"
    elif isinstance(value, list):
        yield b"[#" + _integer(len(value))
        for item in value:
            yield from encode(item)
    elif isinstance(value, str):
        yield b"S" + _text(value)
    else:
        yield _integer(value)


def _integer(value: int) -> bytes:
    return b"L" + struct.pack(">q", value)


def _text(text: str) -> bytes:
    data = text.encode()
    return _integer(len(data)) + data
