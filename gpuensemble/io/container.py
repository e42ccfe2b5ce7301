"""The bytes of a file: flat tensors in the safetensors layout, of which the last is a checksum."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuensemble.io import versions
from gpuensemble.io.versions import Tensors

DOCUMENT, CHECKSUM = "document", "checksum"
LENGTH_BYTES, CHECKSUM_BYTES = 8, 4
# How the header of every version begins.
SIGNATURE = b'{"__metadata__":{"format":"gpuensemble","version":"'
# With at most this many of its bytes wrong, a file is damaged rather than foreign.
NEAR_MISS = 4
HEAD_BYTES = 80

DTYPES: dict[str, np.dtype] = {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_LOOKS = {
    rb"\x80[\x02-\x05]": "a pickle or a joblib dump",
    rb"PK\x03\x04": "a zip archive",
    rb'\{(L.{8}|\s*")learner|binf': "an XGBoost model",
    rb"tree\r?\n": "a LightGBM model",
    rb'.{8}\{"': "some other safetensors file",
}
# What Python and NumPy raise when a field holds something that it should not.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError),
    OSError,  # for a time zone
)


class RefusedError(ValueError):
    """The file may be sound, but holds what the caller does not allow or this release lacks."""


def pieces(tensors: Tensors) -> Iterator[Any]:
    """The file. Tensors of wider entries come first, so that each is aligned."""
    ordered = dict(sorted(tensors.items(), key=lambda pair: -pair[1].itemsize))
    metadata = {"format": "gpuensemble", "version": str(versions.newest())}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in (ordered | {CHECKSUM: np.zeros(CHECKSUM_BYTES, np.uint8)}).items():
        begin, end = end, end + tensor.nbytes
        dtype = _NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": [tensor.size], "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    checksum = 0
    for piece in (len(text).to_bytes(LENGTH_BYTES, "little"), text, *ordered.values()):
        checksum = zlib.crc32(memoryview(piece), checksum)  # type: ignore[arg-type]
        yield piece
    yield checksum.to_bytes(CHECKSUM_BYTES, "little")


def read(path: str) -> tuple[int, Tensors]:
    """A file's version and tensors, once its checksum holds."""
    with open(path, "rb", buffering=0) as file:
        head = file.read(HEAD_BYTES)
        _check_signature(path, head)
        data = np.empty(os.fstat(file.fileno()).st_size, dtype=np.uint8)
        file.seek(0)
        n_read = 0
        while count := file.readinto(data[n_read:].data):
            n_read += count
    data = data[:n_read]
    digits = re.match(rb'([1-9]\d*)"', head[LENGTH_BYTES + len(SIGNATURE) :])
    body, checksum = data[:-CHECKSUM_BYTES].data, data[-CHECKSUM_BYTES:].tobytes()
    if zlib.crc32(body) != int.from_bytes(checksum, "little"):
        raise ValueError(f"{path} {_damage(data)}.")
    if digits and int(digits[1]) > versions.newest():
        raise ValueError(
            f"{path} is newer than this release of gpuensemble: it has format version "
            f"{int(digits[1])}, and versions up to {versions.newest()} can be read. Upgrade."
        )
    with refusing(path):
        places, size = _layout(data)
        if not digits or size != len(data):
            raise ValueError("its header gives no version, or the wrong size")
        return int(digits[1]), {name: data[at].view(dtype) for name, (dtype, at) in places.items()}


def parse(text: np.ndarray) -> Any:
    return json.loads(text.tobytes().decode("ascii"))


@contextmanager
def refusing(path: str) -> Iterator[None]:
    """Around the reading of a file whose checksum holds."""
    try:
        yield
    except RefusedError as error:
        raise ValueError(f"{path} {error}") from None
    except _MALFORMED as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(
            f"{path} is invalid: it was altered, or not written by gpuensemble.save. "
            f"Cause: {cause[:500].rstrip('.')}."
        ) from error


def _check_signature(path: str, head: bytes) -> None:
    given = head[LENGTH_BYTES:][: len(SIGNATURE)]
    if len(given) == len(SIGNATURE):
        n_wrong = sum(a != b for a, b in zip(given, SIGNATURE, strict=True))
        if n_wrong == 0:
            return
        if n_wrong <= NEAR_MISS:
            raise ValueError(f"{path} was altered or damaged: its signature is wrong.")
    # The high bytes of a header's length are 0.
    elif SIGNATURE.startswith(given) and not any(head[3:LENGTH_BYTES]):
        raise ValueError(f"{path} is truncated: it has only {len(head)} bytes.")
    looks = (name for start, name in _LOOKS.items() if re.match(start, head, re.DOTALL))
    guess = "".join(f" It looks like {name}." for name in list(looks)[:1])
    raise ValueError(f"{path} is foreign: it is not a gpuensemble model file.{guess}")


def _damage(data: np.ndarray) -> str:
    """What happened to a file whose checksum fails."""
    try:
        size = _layout(data)[1]
    except _MALFORMED:
        is_cut = _header_end(data) > len(data) and b"]}}" not in data.tobytes()
        size = _header_end(data) if is_cut else 0
    if size > len(data):
        return f"is truncated: it has {len(data):,} bytes of at least {size:,}"
    return "was altered or damaged: its checksum does not match"


def _header_end(data: np.ndarray) -> int:
    return LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES].tobytes(), "little")


def _layout(data: np.ndarray) -> tuple[dict[str, tuple[np.dtype, slice]], int]:
    """Each tensor's dtype and bytes, and the size that the file should have."""
    first = _header_end(data)
    header, places, end = parse(data[LENGTH_BYTES:first]), {}, 0
    del header["__metadata__"]
    for name, entry in header.items():
        dtype, (length,), begin = DTYPES[entry["dtype"]], entry["shape"], end
        if type(length) is not int or length < 0:
            raise ValueError(f"tensor {name} has a bad length")
        end += length * dtype.itemsize
        if entry["data_offsets"] != [begin, end]:
            raise ValueError(f"tensor {name} is out of place")
        places[name] = dtype, slice(first + begin, first + end)
    if places.pop(CHECKSUM)[1] != slice(first + end - CHECKSUM_BYTES, first + end):
        raise ValueError("the checksum is out of place")
    return places, first + end
