"""Fits to a Parquet file four times the memory cap: python -m bench.batches [cases]

Each fit has a process of its own. Ours is ended if its resident memory, with all libraries and
mapped files, passes the cap. The system's cache of files is not capped. Linux only.
"""

import argparse
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import log_loss

from bench import boosters, measure, tables
from bench.measure import report

BATCH_CELLS = 1 << 22


class Case(NamedTuple):
    n_rows: int
    n_columns: int
    rounds: int = 100
    depth: int = 6
    is_forest: bool = False
    # The part of the cap that is left to Python, its libraries, and the reader with its batches.
    process_bytes: int = 400 * 10**6

    @property
    def cap(self):
        return self.n_rows * self.n_columns  # a quarter of the float32 values


CASES = {
    "wide": Case(4_000_000, 256),
    "forest": Case(4_000_000, 256, rounds=10, depth=12, is_forest=True, process_bytes=460 * 10**6),
}


def write(case, path):
    """Returns test rows. A table's signal depends on its seed, so the batches are one table's."""
    size = BATCH_CELLS // case.n_columns
    X, y = tables.synthetic(8 * size, case.n_columns)
    rng, writer = np.random.default_rng(0), None
    for begin in range(0, case.n_rows, size):
        rows = rng.integers(size, len(y), min(size, case.n_rows - begin))
        noisy = X[rows].T + 0.1 * rng.standard_normal((case.n_columns, len(rows)), np.float32)
        batch = pa.table({f"x{i}": column for i, column in enumerate(noisy)} | {"y": y[rows]})
        options = {"use_dictionary": False, "write_statistics": False}
        writer = writer or pq.ParquetWriter(path, batch.schema, **options)
        writer.write_table(batch)
    writer.close()
    return pa.table({f"x{i}": column for i, column in enumerate(X[:size].T.copy())}), y[:size]


def read(path):
    file = pq.ParquetFile(path)
    for group in range(file.num_row_groups):
        batch = file.read_row_group(group)
        yield batch.drop_columns("y"), batch["y"]


def estimator(case, **parameters):
    import gpuensemble

    if case.is_forest:
        model = gpuensemble.RandomForestClassifier(case.rounds, max_depth=case.depth)
    else:
        model = boosters.make("gpuensemble", 2, case.rounds, case.depth, "cpu")
    return model.set_params(random_state=0, **parameters)


def in_memory(case, path, X_test):
    X = np.empty((case.n_rows, case.n_columns), np.float32)
    begin, labels = 0, []
    for features, y in read(path):
        X[begin : (begin := begin + len(y))] = np.column_stack(features.columns)
        labels.append(np.array(y))
    start = time.perf_counter()
    model = estimator(case).fit(X, np.concatenate(labels))
    return time.perf_counter() - start, model.predict_proba(np.column_stack(X_test.columns))[:, 1]


def enforce(cap):
    while (peak := measure.resident("VmHWM")) <= cap:
        time.sleep(0.1)
    print(f"  {peak:,} bytes are past the cap of {cap:,}.", flush=True)
    os._exit(1)


def streamed(case, path, X_test):
    threading.Thread(target=enforce, args=(case.cap,), daemon=True).start()
    model = estimator(case, memory_limit=case.cap - case.process_bytes, temp_folder=path.parent)
    start = time.perf_counter()
    model.fit_batches(partial(read, path))
    return time.perf_counter() - start, model.predict_proba(X_test)[:, 1]


def external_xgboost(case, path, X_test):
    import xgboost

    class Batches(xgboost.DataIter):
        def reset(self):
            self.batches = read(path)

        def next(self, input_data):
            if batch := next(self.batches, None):
                input_data(data=batch[0], label=batch[1].to_numpy())
            return batch is not None

    start = time.perf_counter()
    batches = Batches(cache_prefix=str(path.with_name("xgboost")))
    batches.reset()
    parameters = {"objective": "binary:logistic", "eta": boosters.RATE, "max_depth": case.depth}
    model = xgboost.train(parameters, xgboost.ExtMemQuantileDMatrix(batches), case.rounds)
    return time.perf_counter() - start, model.inplace_predict(X_test)


def with_peak(fit, *arguments):
    return *fit(*arguments), measure.resident("VmHWM")


def warm_up(case):
    X, y = tables.synthetic(100_000, 40)
    estimator(case).fit(X, y).predict_proba(X)
    estimator(case, memory_limit="1GB").fit(X, y)


def run_case(name, case, fits):
    print(f"\n{name}: {case.n_rows:,} x {case.n_columns}, {4 * case.cap / 1e9:.1f} GB", flush=True)
    measure.in_own_process(warm_up, case)
    seconds, answers = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        X_test, y_test = measure.in_own_process(write, case, path)
        for fit in fits:
            seconds[fit], answers[fit], peak = measure.in_own_process(
                with_peak, fit, case, path, X_test
            )
            loss = log_loss(y_test, answers[fit])
            print(f"  {fit.__name__:18}{seconds[fit]:7.1f} s{peak / 1e6:7.0f} MB  loss {loss:.4f}")
            if fit is streamed and peak > case.cap:
                raise MemoryError(f"The cap of {case.cap / 1e6:.0f} MB was passed.")
    if not np.array_equal(answers[streamed], answers[in_memory]):
        raise AssertionError("The streamed model differs from the one in memory.")
    report("time over that in memory", seconds[streamed] / seconds[in_memory], at_most=1.5)
    if external_xgboost in seconds:
        report("against XGBoost", seconds[external_xgboost] / seconds[streamed], at_least=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default, all of {list(CASES)}")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    for name in args.cases or CASES:
        has_peer = not (args.no_peer or CASES[name].is_forest)
        run_case(name, CASES[name], [streamed, in_memory, *[external_xgboost] * has_peer])


if __name__ == "__main__":
    main()
