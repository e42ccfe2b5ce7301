"""Arrays in temporary files, which the process maps and lets go of piece by piece."""

import math
import mmap
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedRandom

import numpy as np
from numpy.typing import DTypeLike

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol import memory


class _SpillMapping(mmap.mmap):
    """Tells our mappings from a user's, which may be private and lose values with its pages."""

    file: BufferedRandom
    folder: str | None


def mapped(shape: tuple[int, ...], dtype: DTypeLike, folder: str | None) -> np.ndarray:
    """Return zeros in a nameless file, which goes with the array or with the process.

    Its space is taken here, where a full disk is an OSError. In a mapping it would be a SIGBUS.
    """
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    zeros = memoryview(bytes(min(size, memory.PIECE_BYTES)))
    with _explain_errors(size, folder), ExitStack() as closing:
        file = closing.enter_context(tempfile.TemporaryFile(prefix="gpuensemble-", dir=folder))
        for begin in range(0, size, memory.PIECE_BYTES):
            file.write(zeros[: size - begin])
        file.flush()
        mapping = _SpillMapping(file.fileno(), size)
        mapping.file, mapping.folder = file, folder
        weakref.finalize(mapping, closing.pop_all().close)
    # What the cache has lost is then read back in whole pieces. Not every system has huge pages.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, mapping)


def is_mapped(part: np.ndarray) -> bool:
    """Whether it is a view of a `mapped` array."""
    return isinstance(_base_array(part).base, _SpillMapping)


def release(part: np.ndarray, is_shared: bool = False) -> None:
    """Take the pieces that a view of a `mapped` array spans out of the process. Its values stay.

    The system still caches them if it can. Any other array is left alone, unless its mapping
    `is_shared` with a file.
    """
    is_safe = isinstance(_base_array(part).base, mmap.mmap if is_shared else _SpillMapping)
    if is_safe and part.size > 0 and hasattr(mmap, "MADV_DONTNEED"):
        mapping, begin, end = _locate(part)
        begin, end = begin - begin % memory.PIECE_BYTES, end + -end % memory.PIECE_BYTES
        mapping.madvise(mmap.MADV_DONTNEED, begin, end - begin)


def write(lines: np.ndarray, values: np.ndarray) -> None:
    """`lines[:] = values` for contiguous lines of a `mapped` array, without mapping their pages."""
    mapping, begin, _ = _locate(lines)
    with _explain_errors(len(mapping), mapping.folder):
        for number, line in enumerate(values):
            mapping.file.seek(begin + number * lines.strides[0])
            mapping.file.write(line)
        mapping.file.flush()


def read(lines: np.ndarray, numbers: np.ndarray, out: np.ndarray) -> None:
    """`out[:] = lines[numbers]`, likewise."""
    mapping, begin, _ = _locate(lines)
    for number, line in zip(numbers.tolist(), out, strict=True):
        mapping.file.seek(begin + number * lines.strides[0])
        mapping.file.readinto(line)


def _base_array(part: np.ndarray) -> Array:
    while isinstance(part.base, np.ndarray):
        part = part.base
    return part


def _locate(part: np.ndarray) -> tuple[_SpillMapping, int, int]:
    whole = _base_array(part)
    begin, end = np.lib.array_utils.byte_bounds(part)
    return whole.base, begin - whole.ctypes.data, end - whole.ctypes.data


@contextmanager
def _explain_errors(size: int, folder: str | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror}: a temporary file of {size:,} bytes cannot be written in "
            f"{folder or tempfile.gettempdir()}. Choose another place with temp_folder.",
        ) from error
