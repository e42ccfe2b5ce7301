"""Workers that each keep an object, and call a method of it side by side.

Each has a thread of its own for that. If they took Dask's, two fits could each hold the thread
that the other is waiting for.
"""

import asyncio
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple
from uuid import uuid4

from distributed import Future, Worker, get_worker
from distributed.comm import CommClosedError

from gpuensemble.backends import compile_time
from gpuensemble.distributed.allreduce import RingCommunicator
from gpuensemble.distributed.internals import PeerLost, WorkerLinks, event_loop
from gpuensemble.distributed.session import POLL_SECONDS, Session

# On a worker: the state of each group, by the worker's address and the group's name.
_states: dict[tuple[str, str], "_WorkerState"] = {}


class WorkerLost(RuntimeError):
    pass


class WorkerSpec(NamedTuple):
    """A worker's object is `make(results of the futures, *arguments)`, made in a task."""

    futures: list[Future]
    make: Callable[..., object]
    arguments: tuple[object, ...]


class WorkerGroup:
    """The client's side. The objects last until it is dropped or closed, or the session ends."""

    def __init__(self, session: Session, specs: dict[str, WorkerSpec]) -> None:
        """`specs` is by the workers' addresses. Each object has a method `join(communicator)`."""
        self._session, self._addresses = session, list(specs)
        self._name = f"gpuensemble-{uuid4().hex}"
        self._leases = [
            session.submit(_lease, spec.futures, self._name, spec[1:], near=address, is_actor=True)
            for address, spec in specs.items()
        ]

    def start(self) -> list[str]:
        """Connect the workers, and return what their objects answer to `join`."""
        self._session.wait(self._leases)
        self._run("connect", self._addresses)
        return self._run("join")

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method on every worker, and return the results by rank."""
        return self._run("call", method, *arguments)

    def close(self) -> None:
        for lease in self._leases:
            lease.release()

    def _run(self, *request: object) -> list[Any]:
        client, addresses = self._session.client, self._addresses
        asking = client.run(
            _serve, self._name, *request, workers=addresses, on_error="return", asynchronous=True
        )
        pending = asyncio.run_coroutine_threadsafe(asking, event_loop(client))
        while not wait([pending], POLL_SECONDS).done:
            self._check_all_are_there()
        answers = [pending.result()[address] for address in addresses]
        errors = [answer for answer in answers if isinstance(answer, BaseException)]
        for error in errors:
            if not isinstance(error, PeerLost | CommClosedError):
                self._check_all_are_there()
                raise error
        if errors:
            self._check_all_are_there()
            raise WorkerLost(f"A worker dropped out of the fit: {errors[0]}.") from errors[0]
        compile_time.add(max(compiling for _, compiling in answers))
        return [answer for answer, _ in answers]

    def _check_all_are_there(self) -> None:
        if gone := set(self._addresses) - set(self._session.workers()):
            raise WorkerLost(f"The worker at {min(gone)} has left the cluster.")


class _Lease:
    """What Dask holds for a worker's state. As an actor it is neither moved nor spilled, and it is
    dropped even if the client dies."""


def _lease(*arguments: Any) -> _Lease:
    *results, name, (make, own_arguments) = arguments
    worker, lease = get_worker(), _Lease()
    # A spec whose worker has gone may come to one that has its own. The call will then fail.
    if (worker.address, name) not in _states:
        state = _WorkerState(worker, name, make(results, *own_arguments))
        weakref.finalize(lease, state.close_soon).atexit = False
    return lease


class _WorkerState:
    def __init__(self, worker: Worker, name: str, held: object) -> None:
        self._key, self._held = (worker.address, name), held
        self._loop, self._links = event_loop(worker), WorkerLinks(worker, name)
        self._thread = ThreadPoolExecutor(1, "gpuensemble")
        _states[self._key] = self

    async def connect(self, addresses: list[str]) -> None:
        rank = addresses.index(self._key[0])
        self._communicator = RingCommunicator(rank, len(addresses), self._links)
        await self._links.connect(
            rank, {other: addresses[other] for other in self._communicator.partners}
        )

    async def join(self) -> object:
        return await self.call("join", self._communicator)

    async def call(self, method: str, *arguments: object) -> object:
        return await self._loop.run_in_executor(
            self._thread, getattr(self._held, method), *arguments
        )

    def close(self) -> None:
        _states.pop(self._key, None)
        self._links.close()
        self._thread.shutdown(wait=False)
        self._held = None

    def close_soon(self) -> None:
        with suppress(RuntimeError):  # the worker's loop has ended
            self._loop.call_soon_threadsafe(self.close)


async def _serve(name: str, step: str, *arguments: object, dask_worker: Worker = None) -> object:
    """Return the result and the seconds that went into compiling, or else an error."""
    state = _states.get((dask_worker.address, name))
    if state is None:
        return PeerLost(f"{dask_worker.address} no longer has its part")
    try:
        compiling = compile_time.Stopwatch()
        return await getattr(state, step)(*arguments), compiling.seconds
    except BaseException as error:
        state.close()  # which frees the peers that wait for it
        if isinstance(error, PeerLost):
            return error  # raised, it would be logged beside the error that matters
        raise
