"""Replacing a file all at once."""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

# Characters of the file's name that its draft's name repeats. Names have at most 255 bytes.
NAME_LENGTH = 48
BUFFER_BYTES = 1 << 18


def replace_file(path: str, pieces: Iterable[Any]) -> None:
    """Write a draft beside the file, or beside a link's target, and rename it once it is whole."""
    target = os.path.realpath(path)
    old = _status(target)
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:NAME_LENGTH]}.{os.urandom(6).hex()}.tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    try:
        descriptor = os.open(draft, flags, 0o666 if old is None else 0o600)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        with open(descriptor, "wb", buffering=BUFFER_BYTES) as file:
            if old is not None and os.name == "posix":
                _inherit(descriptor, old)
            file.writelines(pieces)
            file.flush()
            os.fsync(descriptor)
        _rename(draft, target)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(draft)
        raise


def _rename(draft: str, target: str) -> None:
    try:
        os.replace(draft, target)
    except PermissionError as error:
        raise PermissionError(
            error.errno,
            "The model was not saved, and the old file is unchanged. It may be open in this or "
            "another program, which on Windows keeps it from being replaced. Close it, or save "
            "under another name",
            target,
        ) from error


def _status(path: str) -> os.stat_result | None:
    """That of a file that may be replaced; None if there is none yet."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file, so save cannot replace it.")
    # A rename asks only for leave to write in the folder.
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    return status


def _inherit(descriptor: int, old: os.stat_result) -> None:
    # Only a group's members may choose it, and only root may give a file away.
    for owners in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, *owners)
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != stat.S_IMODE(old.st_mode):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
