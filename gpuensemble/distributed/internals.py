"""All that uses undocumented parts of Dask, which is why pyproject.toml bounds its version.

Chiefly messages from worker to worker, over connections that Dask makes and secures.
"""

import asyncio
from collections import defaultdict
from queue import SimpleQueue

import numpy as np
from distributed import Client, Worker, get_worker
from distributed.comm import Comm, connect
from distributed.protocol import to_serialize


def worker_threads() -> int:
    """In a task: the number of its worker's threads."""
    return get_worker().state.nthreads


def event_loop(node: Client | Worker) -> asyncio.AbstractEventLoop:
    return node.loop.asyncio_loop


class PeerLost(ConnectionError):
    """Another worker has failed or gone, or the fit is over."""


class WorkerLinks:
    """One worker's `Links`. A thread sends and receives; the rest runs on the worker's loop."""

    def __init__(self, worker: Worker, name: str) -> None:
        self._worker, self._name, self._loop = worker, name, event_loop(worker)
        self._outgoing: dict[int, Comm] = {}
        self._incoming: list[Comm] = []
        self._inboxes: dict[int, SimpleQueue[np.ndarray | None]] = defaultdict(SimpleQueue)
        self._is_closed = False
        worker.handlers[name] = self._listen

    async def connect(self, own_rank: int, addresses: dict[int, str]) -> None:
        """Open a connection to each of those peers."""
        for rank, address in addresses.items():
            try:
                self._outgoing[rank] = comm = await connect(address, **self._worker.connection_args)
                await comm.write({"op": self._name, "rank": own_rank, "reply": False})
                await comm.read()
            except OSError as error:
                raise PeerLost(f"{self._worker.address} cannot reach {address}") from error
            finally:
                if self._is_closed:
                    self.close()

    async def _listen(self, comm: Comm, rank: int) -> None:
        self._incoming.append(comm)
        inbox = self._inboxes[rank]
        try:
            await comm.write("listening")
            while True:
                inbox.put((await comm.read())["sums"])
        except OSError:
            comm.abort()
        finally:
            inbox.put(None)

    def send(self, rank: int, message: np.ndarray) -> None:
        # Waiting for the write to be queued keeps the messages in order.
        asyncio.run_coroutine_threadsafe(self._write(rank, message), self._loop).result()

    async def _write(self, rank: int, message: np.ndarray) -> None:
        try:
            await self._outgoing[rank].write({"sums": to_serialize(message)})
        except OSError as error:
            raise PeerLost("a connection between workers was closed") from error

    def receive(self, rank: int) -> np.ndarray:
        message = self._inboxes[rank].get()
        if message is None:
            raise PeerLost("a connection between workers was closed")
        return message

    def close(self) -> None:
        """Whoever waits for a message from this worker, or on it, then gets `PeerLost`."""
        self._is_closed = True
        self._worker.handlers.pop(self._name, None)
        for comm in [*self._outgoing.values(), *self._incoming]:
            comm.abort()
        for inbox in self._inboxes.values():
            inbox.put(None)
