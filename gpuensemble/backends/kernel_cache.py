"""Checksums of cached machine code, which would crash or miscompute if it were damaged."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash


def is_intact(files: Iterable[Path], checksum_file: Path) -> bool:
    """Whether the files are just those for which the checksum was written."""
    try:
        return checksum_file.read_bytes() == _checksum(files)
    except OSError:
        return False


def write_checksum(files: Iterable[Path], checksum_file: Path) -> None:
    """It needs no lock: a failed or half-done write only costs another compilation."""
    with suppress(OSError):
        checksum_file.write_bytes(_checksum(files))


def _checksum(files: Iterable[Path]) -> bytes:
    return b"".join(xxhash.xxh3_64_digest(file.read_bytes()) for file in sorted(files))
