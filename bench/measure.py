"""One library on one table, in a process of its own so that its memory and threads are its own."""

import multiprocessing
import os
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

STATUS = Path("/proc/self/status")
OURS = "gpuensemble"
# Under --avx2 we also run with our kernels and NumPy held to AVX2, as on most laptops.
OURS_AVX2 = "gpuensemble, AVX2"
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


class Result(NamedTuple):
    fit: float  # seconds
    memory: float  # peak bytes of the host beyond the data; NaN outside Linux
    loss: float  # log loss or RMSE on the test rows
    predict: float  # seconds for all training rows
    predict_one: float  # seconds for one row


def add_avx2_option(parser):
    parser.add_argument("--avx2", action="store_true", help="also time us without AVX-512")


def with_avx2(libraries, args):
    """The libraries to run, of which ours is the first."""
    return [OURS, *[OURS_AVX2] * args.avx2, *libraries[1:]]


def plain_name(library):
    return OURS if library == OURS_AVX2 else library


def own_process(library=OURS):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, AVX2 if library == OURS_AVX2 else {}):
        pool.submit(int).result()  # starts the process
    return pool


def in_own_process(function, *arguments, library=OURS):
    with own_process(library) as pool:
        return pool.submit(function, *arguments).result()


def in_fresh_process(make, folder, device, library=OURS):
    """Measure `make()` on the arrays that `save` put in the folder."""
    return in_own_process(_measure, make, folder, device, library=library)


def ours_and_peers(results):
    """Yield each of our results with those of the peers, under its name as a heading."""
    peers = {name: result for name, result in results.items() if plain_name(name) != OURS}
    for name in results:
        if name not in peers:
            print(f" {name}:")
            yield results[name], peers


def save(folder, arrays):
    for i, array in enumerate(arrays):
        np.save(Path(folder, f"{i}.npy"), array)


def best_time(call, device, budget=1.5, most=200, least=2, clock=time.perf_counter):
    """The shortest of as many calls as fit in the budget, but of at least `least`."""
    times, spent = [], 0.0
    while len(times) < least or (spent < budget and len(times) < most):
        start = clock()
        call()
        if device != "cpu":
            import cupy

            cupy.cuda.Device().synchronize()
        times.append(clock() - start)
        spent += times[-1]
    return min(times)


def report(what, value, at_least=None, at_most=None, unit="x"):
    verdict = ""
    if at_least or at_most:
        met = value >= at_least if at_least else value <= at_most
        verdict = f" (target {at_least or at_most}{unit}: {'met' if met else 'MISSED'})"
    print(f"  {what}: {value:.3g}{unit}{verdict}", flush=True)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", STATUS.read_text())[1])


def peak_memory(call):
    if not STATUS.exists():
        call()
        return np.nan
    STATUS.with_name("clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def _measure(make, folder, device):
    warnings.simplefilter("ignore")
    X, y, X_test, y_test = (np.load(Path(folder, f"{i}.npy")) for i in range(4))
    # Loads libraries and compiled kernels, on rows that hold every class.
    few = np.r_[: min(len(y), 300), np.unique(y, return_index=True)[1][:100]]
    to_host = np.asarray
    if device != "cpu":
        import cupy

        X, y, X_test, to_host = *map(cupy.asarray, (X, y, X_test)), cupy.asnumpy
    make().fit(X[few], y[few])

    model = make()
    first = []
    memory = peak_memory(
        lambda: first.append(best_time(lambda: model.fit(X, y), device, 0, least=1))
    )
    fit = min(*first, best_time(lambda: make().fit(X, y), device, least=1))
    if y_test.dtype.kind == "f":
        predict = model.predict
        loss = root_mean_squared_error(y_test, to_host(predict(X_test)))
    else:
        predict = model.predict_proba
        loss = log_loss(y_test, to_host(predict(X_test)), labels=np.unique(to_host(y)))
    row = X[:1]
    return Result(
        fit,
        memory,
        loss,
        best_time(lambda: predict(X), device, budget=0.5, least=1),
        best_time(lambda: predict(row), device, budget=0.1, most=2000, least=200),
    )
