"""Large copies between host and device: in chunks, through pinned memory, beside the kernels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Literal, Self

import cupy
import cupyx
import joblib
import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Deferred
from gpuensemble.backends.protocol.matrices import PendingMatrix

# One core copies to pinned memory more slowly than the bus carries it away.
COPY_THREADS = 4
THREAD_BYTES = 1 << 20
ALIGNMENT = 256
# A matrix for binning is sent in groups of columns, so that one is sorted while the next arrives.
# A group has about this many cells, but the host reads no shorter runs of a row than this.
GROUP_CELLS = 1 << 24
RUN_BYTES = 1024
# Downloads that share one wait take at most this much pinned memory each.
SHARED_WAIT_BYTES = 4 << 20


@dataclass
class _Buffer:
    """Bytes on both sides of the bus."""

    host: np.ndarray
    device: Array
    is_read: cupy.cuda.Event  # after which `device` may be overwritten
    is_sent: cupy.cuda.Event | None = None  # after which `host` may


class Uploads:
    """Sends host arrays on a stream of its own, for the work of the current one.

    It has two buffers, so the host fills one while the other crosses the bus or is being read.
    """

    def __init__(self) -> None:
        self._work = cupy.cuda.get_current_stream()
        self._copies = cupy.cuda.Stream(non_blocking=True)
        self._n_threads = min(COPY_THREADS, joblib.cpu_count())
        self._threads = ThreadPoolExecutor(self._n_threads)
        self._older: _Buffer | None = None
        self._newer: _Buffer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown()
        # The buffers go back to CuPy's pools, which know nothing of the copies.
        self._copies.synchronize()

    def send(self, parts: Sequence[np.ndarray]) -> list[Array]:
        """The arrays on the device, for work that is queued before the next call."""
        if self._newer is not None:
            self._newer.is_read = self._work.record()
        arrays = self._transfer(parts)
        self._work.wait_event(self._copies.record())
        return arrays

    def put(self, place: Array, part: np.ndarray) -> None:
        """Fill a piece of an array allocated before the first call. No kernel delays it."""
        (array,) = self._transfer([part])
        with self._copies:
            place[...] = array
        self._work.wait_event(self._copies.record())

    def _transfer(self, parts: Sequence[np.ndarray]) -> list[Array]:
        sizes = [-(-part.nbytes // ALIGNMENT) * ALIGNMENT for part in parts]
        *offsets, size = np.cumulative_sum(sizes, include_initial=True).tolist()
        buffer, arrays = self._next_buffer(size), []
        for part, offset in zip(parts, offsets, strict=True):
            shape, dtype, order = part.shape, part.dtype.newbyteorder("="), order_of(part)
            self._copy(np.ndarray(shape, dtype, buffer.host, offset, order=order), part)
            arrays.append(cupy.ndarray(shape, dtype, buffer.device.data + offset, order=order))
        self._copies.wait_event(buffer.is_read)
        buffer.device[:size].set(buffer.host[:size], self._copies)
        buffer.is_sent = self._copies.record()
        return arrays

    def _next_buffer(self, size: int) -> _Buffer:
        buffer = self._older
        if buffer is not None and buffer.is_sent is not None:
            buffer.is_sent.synchronize()
        if buffer is None or len(buffer.host) < size:
            host, device = cupyx.empty_pinned(size, np.uint8), cupy.empty(size, np.uint8)
            # Queued kernels may still use the memory that the pool has just handed out.
            buffer = _Buffer(host, device, is_read=self._work.record())
        self._older, self._newer = self._newer, buffer
        return buffer

    def _copy(self, pinned: np.ndarray, part: np.ndarray) -> None:
        n_threads = min(self._n_threads, part.nbytes // THREAD_BYTES)
        if n_threads <= 1:
            pinned[...] = part
            return
        pieces = (np.array_split(x, n_threads, np.argmax(part.shape)) for x in (pinned, part))
        list(self._threads.map(np.copyto, *pieces))


def order_of(host: np.ndarray) -> Literal["C", "F"]:
    """The order that is nearest to an array's own."""
    return "F" if host.ndim > 1 and abs(host.strides[0]) < abs(host.strides[-1]) else "C"


def upload(host: np.ndarray, chunk_bytes: int) -> Array:
    if order_of(host) == "F":
        return upload(host.T, chunk_bytes).T
    array = cupy.empty(host.shape, host.dtype.newbyteorder("="))
    with Uploads() as uploads:
        for piece in _pieces(host.shape, max(chunk_bytes // host.itemsize, 1)):
            uploads.put(array[piece], host[piece])
    return array


def _pieces(shape: tuple[int, ...], most_cells: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut an array in C order into contiguous pieces."""
    step = most_cells // math.prod(shape[1:])
    for begin in range(0, shape[0], max(step, 1)):
        if step > 0:
            yield (slice(begin, begin + step),)
        else:
            yield from ((slice(begin, begin + 1), *rest) for rest in _pieces(shape[1:], most_cells))


def upload_by_columns(host: np.ndarray, chunk_bytes: int) -> PendingMatrix:
    (n_rows, n_columns), order = host.shape, order_of(host)
    array = cupy.empty(host.shape, host.dtype, order)
    least_columns = 1 if order == "F" else RUN_BYTES // host.itemsize
    group_size = min(max(GROUP_CELLS // n_rows, least_columns), n_columns)
    step = max(chunk_bytes // (group_size * host.itemsize), 1)

    def blocks() -> Iterator[tuple[slice, slice]]:
        with Uploads() as uploads:
            for first in range(0, n_columns, group_size):
                columns = slice(first, min(first + group_size, n_columns))
                for begin in range(0, n_rows, step):
                    rows = slice(begin, min(begin + step, n_rows))
                    uploads.put(array[rows, columns], host[rows, columns])
                    yield rows, columns

    return PendingMatrix(array, blocks(), group_size)


def map_chunks(
    work: Callable[..., Array], chunks: Iterable[tuple[Sequence[np.ndarray], np.ndarray]]
) -> None:
    """For each pair of inputs and place on the host: `place[...] = work(*inputs)`, on the device.

    While the device works on one chunk, the host sends the next and stores the previous answer.
    """
    stream = cupy.cuda.get_current_stream()
    under_way: list[tuple[np.ndarray, np.ndarray, cupy.cuda.Event]] = []

    def store_oldest() -> None:
        place, pinned, is_complete = under_way[0]
        is_complete.synchronize()
        place[...] = pinned
        del under_way[0]

    with Uploads() as uploads:
        try:
            for inputs, place in chunks:
                pinned = _queue_download(work(*uploads.send(inputs)))
                under_way.append((place, pinned, stream.record()))
                if len(under_way) > 1:
                    store_oldest()
            while under_way:
                store_oldest()
        finally:
            stream.synchronize()  # no copy may outlive its pinned memory


class Downloads:
    """Copies to the host that are put off until one is needed. They then share a wait."""

    def __init__(self) -> None:
        self._deferred: list[tuple[Array, list[np.ndarray]]] = []

    def defer(self, array: Array) -> Deferred[np.ndarray]:
        if array.nbytes > SHARED_WAIT_BYTES:
            return cache(array.get)
        result: list[np.ndarray] = []
        self._deferred.append((array, result))

        def read() -> np.ndarray:
            if not result:
                self._fetch()
            return result[0]

        return read

    def _fetch(self) -> None:
        copies = [(_queue_download(array), result) for array, result in self._deferred]
        cupy.cuda.get_current_stream().synchronize()
        for pinned, result in copies:
            result.append(pinned.copy())
        self._deferred = []


def _queue_download(array: Array) -> np.ndarray:
    pinned = cupyx.empty_pinned(array.shape, array.dtype, "F" if array.flags.fnc else "C")
    return array.get(out=pinned, blocking=False) if array.size else pinned
