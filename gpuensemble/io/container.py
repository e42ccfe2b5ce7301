"""The bytes of a file: flat tensors in a safetensors file, of which the last is a checksum."""

import errno
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from gpuensemble.io import versions
from gpuensemble.io.arrays import Tensors
from gpuensemble.io.fields import Record, RefusedError

# safetensors puts tensors of bytes last, in the order of their names.
DOCUMENT, CHECKSUM = "document", "trailer"
LENGTH_BYTES, CHECKSUM_BYTES = 8, 4
# How the header of every version begins.
SIGNATURE = b'{"__metadata__":{"format":"gpuensemble","version":"'
# With at most this many of its bytes wrong, a file is damaged rather than foreign.
NEAR_MISS = 4
HEAD_BYTES = 80

File = str | os.PathLike[str] | BinaryIO

_OTHER_FORMATS = {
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


def name_of_file(file: File) -> str:
    """What messages call it."""
    if isinstance(file, str | bytes | os.PathLike):
        return os.fsdecode(file)
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise TypeError(
            f"path must be a path or a file object in binary mode; got {type(file).__name__}."
        )
    return name if isinstance(name := getattr(file, "name", None), str) else "The file object"


def write(file: File, tensors: Tensors) -> None:
    from safetensors.numpy import save

    name, version = name_of_file(file), str(versions.newest())
    tensors = tensors | {CHECKSUM: np.zeros(CHECKSUM_BYTES, np.uint8)}
    data = memoryview(save(tensors, {"format": "gpuensemble", "version": version}))
    # safetensors writes the two keys in either order.
    head = bytes(data[:LENGTH_BYTES]) + SIGNATURE + f'{version}"'.encode()
    body = data[len(head) : -CHECKSUM_BYTES]
    checksum = zlib.crc32(body, zlib.crc32(head)).to_bytes(CHECKSUM_BYTES, "little")
    if isinstance(file, str | bytes | os.PathLike):
        _replace(Path(name), [head, body, checksum])
    elif isinstance(file, io.RawIOBase):  # which may take only part of what it is given
        buffered = io.BufferedWriter(file)
        buffered.writelines([head, body, checksum])
        buffered.detach()
    else:
        file.write(b"".join([head, body, checksum]))


def _replace(path: Path, pieces: list[bytes | memoryview]) -> None:
    """Write a temporary file beside the old one, and rename it once it is on the disk."""
    import safer

    old = path.stat() if path.exists() else None
    if old and not path.is_file() and not path.is_dir():
        raise ValueError(f"{path} is not a regular file, so save cannot replace it.")
    if old and not os.access(path, os.W_OK):  # a rename asks only for leave to write in the folder
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    folder = path.resolve().parent.resolve(strict=True)
    temporary = folder / f".{path.name[:48]}.{os.urandom(6).hex()}.tmp"
    with cast(BinaryIO, safer.open(path, "wb", temp_file=temporary)) as file:
        if old and os.name == "posix":
            temporary.chmod(0o600)  # until it gets the old file's mode
            # Only a group's members may choose it, and only root may give a file away.
            for owners in ((-1, old.st_gid), (old.st_uid, -1)):
                with suppress(OSError):
                    os.chown(temporary, *owners)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
        try:
            file.close()
        except PermissionError as error:
            message = (
                "The model was not saved, and the old file is unchanged. It may be open in this or "
                "another program, which on Windows keeps it from being replaced. Close it, or save "
                "under another name"
            )
            raise PermissionError(error.errno, message, str(path)) from error


def _contents(file: File, name: str) -> bytes:
    """All its bytes. A foreign file is refused by its head, however long it is."""
    if isinstance(file, str | bytes | os.PathLike):
        with open(file, "rb", buffering=0) as opened:
            _check_signature(name, opened.read(HEAD_BYTES))
            opened.seek(0)  # which saves a copy
            return opened.read()
    head = b""
    while len(head) < HEAD_BYTES and (more := file.read(HEAD_BYTES - len(head))):
        head += more
    if not head and getattr(file, "seekable", bool)() and file.tell():
        raise ValueError(f"{name} is at its end. Rewind it with seek(0).")
    _check_signature(name, head)
    return head + file.read()


def read(file: File) -> tuple[int, Record, Tensors]:
    """A file's version, document and other tensors, once its checksum holds."""
    from safetensors import SafetensorError
    from safetensors.numpy import load

    data = _contents(file, path := name_of_file(file))
    body, checksum = memoryview(data)[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
    if zlib.crc32(body) != int.from_bytes(checksum, "little"):
        if (size := _declared_size(data)) > len(data):
            raise ValueError(
                f"{path} is truncated: it has {len(data):,} bytes of {size:,} or more."
            )
        raise ValueError(f"{path} was altered or damaged: its checksum does not match.")
    with refusing(path, SafetensorError):
        digits = data[LENGTH_BYTES + len(SIGNATURE) : HEAD_BYTES].partition(b'"')[0]
        version = versions.checked(int(digits))
        tensors = {name: tensor.ravel() for name, tensor in load(data).items()}
        return version, json.loads(tensors.pop(DOCUMENT).tobytes().decode("ascii")), tensors


@contextmanager
def refusing(path: str, *errors: type[Exception]) -> Iterator[None]:
    """Around the reading of a file whose checksum holds."""
    try:
        yield
    except RefusedError as error:
        raise ValueError(f"{path} {error}") from None
    except _MALFORMED + errors as error:
        cause = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(
            f"{path} is invalid: it was altered, or not written by gpuensemble.save. "
            f"Cause: {cause[:500].rstrip('.')}."
        ) from error


def _check_signature(path: str, head: bytes) -> None:
    given = head[LENGTH_BYTES:][: len(SIGNATURE)]
    if given == SIGNATURE:
        return
    if len(given) == len(SIGNATURE) and sum(map(int.__ne__, given, SIGNATURE)) <= NEAR_MISS:
        raise ValueError(f"{path} was altered or damaged: its signature is wrong.")
    # The high bytes of a header's length are 0.
    if SIGNATURE.startswith(given) and not any(head[3:LENGTH_BYTES]):
        raise ValueError(f"{path} is truncated: it has only {len(head)} bytes.")
    matches = (name for start, name in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL))
    guess = next((f" It looks like {name}." for name in matches), "")
    raise ValueError(f"{path} is foreign: it is not a gpuensemble model file.{guess}")


def _declared_size(data: bytes) -> int:
    """The least size that a damaged file's header tells of; 0 if that is damaged itself."""
    end = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES], "little")
    if b"]}}" not in data[:end]:
        return end * (end > len(data))
    with suppress(*_MALFORMED):
        *_, last = json.loads(data[LENGTH_BYTES:end]).values()
        begin, stop = last["data_offsets"]
        return (end + stop) * (stop == begin + CHECKSUM_BYTES)
    return 0
