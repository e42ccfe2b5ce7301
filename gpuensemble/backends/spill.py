"""Arrays in temporary files, which the process maps and lets go of piece by piece."""

import math
import mmap
import tempfile
from typing import Any

import numpy as np

# The file is reserved in writes of this size, a huge page, so that the system may cache it in
# pieces that take one fault to map again.
PIECE_BYTES = 2 << 20


class _Spilled(mmap.mmap):
    """Tells our mappings from a user's, which may be private and lose values with its pages."""


def mapped(shape: tuple[int, ...], dtype: Any, folder: str | None) -> np.ndarray:
    """An array of zeros in a file without a name, which goes with the array or with the process.

    Its space is taken here, where a full disk is an OSError. In a mapping it would be a SIGBUS.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    zeros = memoryview(bytes(min(size, PIECE_BYTES) or 1))
    try:
        with tempfile.TemporaryFile(prefix="gpuensemble-", dir=folder) as file:
            for begin in range(0, size or 1, PIECE_BYTES):
                file.write(zeros[: size - begin or 1])
            file.flush()
            return np.ndarray(shape, dtype, _Spilled(file.fileno(), 0))
    except OSError as error:
        place = folder or tempfile.gettempdir()
        message = f"{error.strerror}: a temporary file of {size:,} bytes cannot be made in {place}"
        raise OSError(error.errno, f"{message}. Choose another with temp_folder.") from error


def release(part: np.ndarray, is_shared: bool = False) -> None:
    """Take the pages that a view of a `mapped` array spans out of the process. Its values stay.

    The system still caches them while it has room. Any other array is left alone, unless its
    mapping `is_shared` with a file.
    """
    whole = part
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if (
        isinstance(whole.base, mmap.mmap if is_shared else _Spilled)
        and part.size > 0
        and hasattr(mmap, "MADV_DONTNEED")
    ):
        begin, end = (at - whole.ctypes.data for at in np.lib.array_utils.byte_bounds(part))
        # A fault maps the pages around it too.
        begin, end = begin - begin % PIECE_BYTES, end + -end % PIECE_BYTES
        whole.base.madvise(mmap.MADV_DONTNEED, begin, end - begin)
