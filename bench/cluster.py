"""Boosting on a Dask cluster of local processes, beside xgboost.dask on the same partitions.

python -m bench.cluster [--workers 2] [--rows 2000000 200000] [--no-peer]
"""

import argparse
import logging
import time
from collections import Counter

import dask.array as da
import distributed
import numpy as np
from sklearn.metrics import log_loss

import gpuensemble as ge
from bench.measure import report
from bench.tables import synthetic

N_COLUMNS, DEPTH, RATE, N_TEST = 28, 8, 0.1, 100_000
PARTITIONS_PER_WORKER = 2


def ours(rounds):
    return ge.GradientBoostingClassifier(n_estimators=rounds, max_depth=DEPTH, learning_rate=RATE)


def xgboost(rounds):
    from xgboost.collective import Config
    from xgboost.dask import DaskXGBClassifier

    tracker = Config(tracker_host_ip="127.0.0.1")
    return DaskXGBClassifier(
        n_estimators=rounds, max_depth=DEPTH, learning_rate=RATE, coll_cfg=tracker, verbosity=0
    )


def count_traffic(dask_worker):
    """On a worker: from now on, count what it sends to the others."""
    from gpuensemble.distributed.internals import WorkerLinks

    send, dask_worker.traffic = WorkerLinks.send, Counter()

    def counted(self, rank, message):
        dask_worker.traffic.update(bytes=message.nbytes, messages=1)
        send(self, rank, message)

    WorkerLinks.send = counted


def spread(client, x):
    """Equal partitions, on the workers in turn."""
    workers = sorted(client.nthreads()) * PARTITIONS_PER_WORKER
    parts = np.array_split(x, len(workers))
    futures = [
        client.scatter(p, workers=w, hash=False) for p, w in zip(parts, workers, strict=True)
    ]
    return da.concatenate(
        [da.from_delayed(f, part.shape, x.dtype) for f, part in zip(futures, parts, strict=True)]
    )


def timed(client, call):
    """Seconds by the clock, and of the processors in this process and the workers."""

    def clocks():
        used = time.process_time() + sum(client.run(time.process_time).values())
        return np.array([time.perf_counter(), used])

    before = clocks()
    call()
    return clocks() - before


def compare(client, n_rows, rounds, libraries):
    X, y = synthetic(n_rows + N_TEST, N_COLUMNS)
    rows, labels, test = (spread(client, x) for x in (X[:n_rows], y[:n_rows], X[n_rows:]))
    print(f"{n_rows:,} x {N_COLUMNS}, {rounds} rounds of depth {DEPTH}")
    seconds = {}
    for make in libraries:
        make(2).fit(rows, labels).predict_proba(test).compute()  # loads libraries and kernels
        client.run(lambda dask_worker: dask_worker.traffic.clear())
        model = make(rounds)
        wall, used = seconds[make] = timed(client, lambda model=model: model.fit(rows, labels))
        loss = log_loss(y[n_rows:], model.predict_proba(test).compute())
        print(f"  {make.__name__}: {wall:.2f} s, {used:.2f} s of CPU, log loss {loss:.4f}")
        if make is ours:
            traffic = client.run(lambda dask_worker: dask_worker.traffic).values()
            for what, unit, size in ("bytes", " MB", 1e6), ("messages", "", 1):
                most = max(sent[what] for sent in traffic) / rounds / size
                report(f"{what} that a worker sends in a round", most, unit=unit)
    if xgboost in seconds:
        report("speed against xgboost.dask", seconds[xgboost][0] / seconds[ours][0], at_least=1.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="of each worker")
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 200_000])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--no-peer", action="store_true", help="leave XGBoost out")
    options = parser.parse_args()
    with (
        distributed.LocalCluster(
            n_workers=options.workers,
            threads_per_worker=options.threads,
            host="127.0.0.1",
            dashboard_address=None,
            memory_limit=0,
            silence_logs=logging.ERROR,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(count_traffic)
        for n_rows in options.rows:
            compare(client, n_rows, options.rounds, [ours] if options.no_peer else [ours, xgboost])


if __name__ == "__main__":
    main()
