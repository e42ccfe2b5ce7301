"""One fit's use of a cluster: its tasks, waiting for them, and letting go of them."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, Self
from uuid import uuid4
from weakref import WeakSet

import dask
from dask.delayed import Delayed
from dask.utils import funcname
from distributed import Future, KilledWorker, get_client

from gpuensemble.distributed.partitions import Opaque

# While it waits, the client looks this often at which workers there are.
POLL_SECONDS = 0.5
# How long a fit waits for a new worker once the last has gone.
PATIENCE_SECONDS = 30.0

_configuring = threading.Lock()


class Session:
    """A context manager. At its end the cluster forgets all that the fit had there."""

    def __init__(self) -> None:
        try:
            self.client = get_client()
        except ValueError:
            raise RuntimeError(
                "A fit to a Dask collection runs on the active distributed.Client, and there is "
                "none. Start one: Client() for this machine, or Client(address) for a scheduler."
            ) from None
        if self.client.asynchronous:
            raise RuntimeError("fit waits for the cluster, so its Client cannot be asynchronous.")
        self.first_workers = set(self.workers())
        self._has_had_workers = bool(self.first_workers)
        self._futures: WeakSet[Future] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for future in list(self._futures):
            future.release()

    def workers(self) -> dict[str, int]:
        """Return the number of threads at each address."""
        return self.client.nthreads()

    def compute(self, delayed: list[Delayed]) -> list[Future]:
        futures = self.client.compute(delayed, optimize_graph=False)
        self._futures.update(futures)
        return futures

    def submit(
        self,
        function: Callable[..., object],
        futures: list[Future],
        *arguments: object,
        near: str | None = None,
        is_actor: bool = False,
    ) -> Future:
        """Start `function(*results of the futures, *arguments)`, if possible on a given worker."""
        key = f"gpuensemble-{funcname(function).strip('_')}-{uuid4().hex}"
        place = {"workers": [near], "allow_other_workers": True} if near else {}
        # Scattered, as the warning advises, the arguments would be lost with their worker.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
        with _configuring, dask.config.set(quiet):
            future = self.client.submit(
                _call, Opaque((function, arguments)), *futures, key=key, actor=is_actor, **place
            )
        self._futures.add(future)
        return future

    def wait(self, futures: Iterable[Future]) -> None:
        """Return when all are done, and raise the error of one that fails."""
        for future in futures:
            self._watch(future, future.exception)
            if future.status != "finished":
                self.result(future)

    def result(self, future: Future) -> Any:
        return self._watch(future, future.result)

    def _watch(self, future: Future, ask: Callable[[float | None], Any]) -> Any:
        last_seen = time.monotonic()
        while True:
            try:
                # The time limit would also cut short the fetching of a large result.
                return ask(None if future.done() else POLL_SECONDS)
            except (CancelledError, KilledWorker) as error:
                raise RuntimeError(
                    "The fit lost a part of its data or work that the cluster cannot compute "
                    f"again. Dask says: {error}"
                ) from error
            except TimeoutError:
                if future.status == "error":
                    raise
            if self.workers():
                self._has_had_workers, last_seen = True, time.monotonic()
            elif self._has_had_workers and time.monotonic() - last_seen > PATIENCE_SECONDS:
                raise RuntimeError("The cluster has lost all its workers, and no new one has come.")


def _call(
    call: Opaque[tuple[Callable[..., object], tuple[object, ...]]], *results: object
) -> object:
    function, arguments = call.content
    return function(*results, *arguments)
