"""One fit's use of a cluster: its tasks, waiting for them, and letting go of them."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, Self
from uuid import uuid4
from weakref import WeakSet

from gpuensemble.distributed.partitions import Parcel
from gpuensemble.extras import needs_extra

# While it waits, the client looks this often at which workers there are.
LOOK_SECONDS = 0.5
# How long a fit waits for a new worker once the last has gone.
PATIENCE_SECONDS = 30.0

_configuring = threading.Lock()


class Session:
    """A context manager. At its end the cluster forgets all that the fit had there."""

    def __init__(self) -> None:
        with needs_extra("dask", "A fit to a Dask collection"):
            import distributed
        try:
            self.client = distributed.get_client()
        except ValueError:
            raise RuntimeError(
                "A fit to a Dask collection runs on the active distributed.Client, and there is "
                "none. Start one: Client() for this machine, or Client(address) for a scheduler."
            ) from None
        if self.client.asynchronous:
            raise RuntimeError("fit waits for the cluster, so its Client cannot be asynchronous.")
        self.first_workers = set(self.workers())
        self._has_had_workers = bool(self.first_workers)
        self._futures: WeakSet[Any] = WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for future in list(self._futures):
            future.release()

    def workers(self) -> dict[str, int]:
        """The number of threads at each address."""
        return self.client.nthreads()

    def compute(self, delayed: list[Any]) -> list[Any]:
        futures = self.client.compute(delayed, optimize_graph=False)
        self._futures.update(futures)
        return futures

    def submit(
        self,
        function: Callable[..., Any],
        futures: list[Any],
        *arguments: Any,
        near: str | None = None,
        is_actor: bool = False,
    ) -> Any:
        """Start `function(*results of the futures, *arguments)`, if possible on a given worker."""
        import dask

        key = f"gpuensemble-{function.__name__.strip('_')}-{uuid4().hex}"
        place = {"workers": [near], "allow_other_workers": True} if near else {}
        # Scattered, as the warning advises, the arguments would be lost with their worker.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1 PB"}
        with _configuring, dask.config.set(quiet):
            future = self.client.submit(
                _call, Parcel((function, arguments)), *futures, key=key, actor=is_actor, **place
            )
        self._futures.add(future)
        return future

    def wait(self, futures: Iterable[Any]) -> None:
        """Return when all are done, and raise the error of one that fails."""
        for future in futures:
            self._watch(future, future.exception)
            if future.status != "finished":
                self.result(future)

    def result(self, future: Any) -> Any:
        return self._watch(future, future.result)

    def _watch(self, future: Any, ask: Callable[[float | None], Any]) -> Any:
        from distributed import KilledWorker

        last_seen = time.monotonic()
        while True:
            try:
                # The time limit would also cut short the fetching of a large result.
                return ask(None if future.done() else LOOK_SECONDS)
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


def _call(parcel: Parcel, *results: Any) -> Any:
    function, arguments = parcel.content
    return function(*results, *arguments)


def threads_for(n_jobs: int | None, n_threads: int) -> int:
    """What `n_jobs` means on a worker, whose threads stand for a machine's cores."""
    return n_jobs if n_jobs and n_jobs > 0 else max(n_threads + 1 + (n_jobs or -1), 1)


def threads_here(n_jobs: int | None) -> int:
    """The same in a task, for its worker."""
    from distributed import get_worker

    return threads_for(n_jobs, get_worker().state.nthreads)
