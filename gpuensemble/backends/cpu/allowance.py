"""How long a kind of work may still go on without its kernels.

The time used is kept beside the cached kernels, as the length of a file. Processes append to it,
so they need no lock, and a file that cannot be read or written only makes the count start anew.
"""

import contextlib
from functools import cache

from gpuensemble.backends.cpu.runtime.jit import cache_file

BYTES_PER_SECOND = 32


class Allowance:
    def __init__(self, name: str, seconds: float) -> None:
        self._file = cache_file(f"{name}.spent")
        self._seconds, self._spent = seconds, 0.0
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._spent = self._file.stat().st_size / BYTES_PER_SECOND

    @property
    def seconds_left(self) -> float:
        return self._seconds - self._spent

    def charge(self, seconds: float) -> None:
        self._raise_to(self._spent + seconds)

    def give_up(self) -> None:
        """The kernels are being compiled, so there is no wait left to spare anyone."""
        self._raise_to(max(self._spent, self._seconds))

    def _raise_to(self, spent: float) -> None:
        n_bytes = int(spent * BYTES_PER_SECOND) - int(self._spent * BYTES_PER_SECOND)
        self._spent = spent
        if n_bytes > 0 and self._file is not None:
            with contextlib.suppress(OSError), self._file.open("ab") as file:
                file.write(b"." * n_bytes)


allowance = cache(Allowance)
