"""What a piece of code costs on the simulator, in counts."""

import ctypes
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from tests.simulator import library


class Event(NamedTuple):
    """One thing that the host asked of the device. The kinds are:

    - "kernel" and "cupy": a launch of one of the package's kernels, or of CuPy's;
    - "library": a call that NumPy or SciPy answered, such as a sort;
    - "upload", "download", "copy" (within the device) and "memset";
    - "wait": the host blocked on work that was still queued;
    - "allocate" and "free" (device memory), and "pin" (host memory).
    """

    kind: str
    name: str
    stream: int
    size: int  # in bytes
    address: int  # of what is allocated or freed
    is_pinned: int  # whether the host's side of an upload or a download is

    # The rest is for launches.
    blocks: int
    threads: int
    shared_bytes: int
    instructions: int  # of PTX, for each thread
    warp_instructions: int
    fp64_operations: int  # a division or a root counts as 9
    shared_atomics: int
    global_atomics: int
    barriers: int
    # Device memory in sectors of 32 bytes, each counted once a launch: a perfect cache's traffic.
    bytes_read: int
    bytes_written: int
    bytes_requested: int  # counted once for each instruction of a warp: the traffic with no cache
    host_bytes: int  # the part of that which lies in pinned host memory

    @property
    def traffic(self) -> int:
        """Bytes to and from device memory, with a perfect cache."""
        passes = {"copy": 2, "memset": 1, "upload": 1, "download": 1}.get(self.kind, 0)
        return self.bytes_read + self.bytes_written + passes * self.size


class _RawEvent(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char * 16),
        ("name", ctypes.c_char * 96),
        ("numbers", ctypes.c_uint64 * (len(Event._fields) - 2)),
    )


class Cost:
    """The events of a `measure` block, in the order in which the host asked for them."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def of(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event.kind in kinds]

    @property
    def launches(self) -> Counter[str]:
        """Of the package's own kernels, by name."""
        return Counter(event.name for event in self.of("kernel"))

    @property
    def waits(self) -> int:
        return len(self.of("wait"))

    @property
    def peak_bytes(self) -> int:
        """The most device memory that was held at once, of what the block itself allocated."""
        own = {event.address for event in self.of("allocate")}
        events = (event for event in self.of("allocate", "free") if event.address in own)
        changes = (event.size if event.kind == "allocate" else -event.size for event in events)
        return max(accumulate(changes, initial=0))

    def by_kernel(self, counter: str) -> Counter[str]:
        """The sums of one of `Event`'s numbers. What is no kernel comes under its kind."""
        sums: Counter[str] = Counter()
        for event in self.events:
            sums[event.name or event.kind] += getattr(event, counter)
        return +sums


@contextmanager
def measure() -> Iterator[Cost]:
    """Log what all threads ask of the device. The `Cost` is filled in when the block ends."""
    native, cost, raw = library.load(), Cost(), _RawEvent()
    start = native.simulator_start_recording()
    try:
        yield cost
    finally:
        for index in range(start, native.simulator_stop_recording()):
            native.simulator_get_event(index, ctypes.byref(raw))
            cost.events.append(Event(raw.kind.decode(), raw.name.decode(), *raw.numbers))
