"""Local Dask clusters, and collections whose partitions lie on chosen workers."""

import logging
import time
from contextlib import contextmanager
from itertools import cycle, pairwise
from unittest import mock

import numpy as np
import pytest

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

# Where partitions end, as shares of the rows. They are uneven, and two are empty.
CUTS = 0.0, 0.1, 0.1, 0.55, 0.6, 1.0


@contextmanager
def local_client(n_workers, processes=True):
    settings = {
        "distributed.worker.profile.enabled": False,
        "distributed.scheduler.work-stealing": False,
        # Or the cluster gives up a worker that is restarting when this time after a kill is up.
        "distributed.deploy.lost-worker-timeout": "1h",
    }
    with (
        dask.config.set(settings),
        # Workers within this process would look up the address of its outer interface.
        mock.patch("distributed.comm.inproc.get_ip", return_value="127.0.0.1"),
        distributed.LocalCluster(
            n_workers=n_workers,
            **({"host": "127.0.0.1"} if processes else {}),
            processes=processes,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
            memory_limit=0,
            threads_per_worker=1,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def spread(client, x, n_workers=3, cuts=CUTS):
    """An array or a frame as a collection. Its partitions go to the first workers in turn."""
    ends = [0, *(round(cut * len(x)) for cut in cuts)]
    rows = getattr(x, "iloc", x)
    parts = [rows[begin:end] for begin, end in pairwise(ends)]
    workers = cycle(sorted(client.nthreads())[:n_workers])
    futures = [
        client.submit(lambda part=part: part, workers=worker, allow_other_workers=True, pure=False)
        for part, worker in zip(parts, workers, strict=False)
    ]
    distributed.wait(futures)
    if not isinstance(x, np.ndarray):
        return dd.from_delayed(futures, meta=x.iloc[:0], verify_meta=False)
    return da.concatenate(
        [da.from_delayed(f, part.shape, meta=x[:0]) for f, part in zip(futures, parts, strict=True)]
    )


def _leftovers(dask_worker):
    import threading

    from gpuensemble.distributed import workers

    threads = [thread.name for thread in threading.enumerate()]
    names = [*dask_worker.state.tasks, *dask_worker.handlers, *threads]
    prefixes = "gpuensemble", "_as_batch", "_read_piece"
    return [name for name in names if str(name).startswith(prefixes)] + list(workers._states)


def assert_nothing_is_left(client):
    deadline = time.monotonic() + 20
    while any((left := client.run(_leftovers)).values()):
        assert time.monotonic() < deadline, left
        time.sleep(0.02)
