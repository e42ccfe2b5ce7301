"""The meaning of `n_jobs`, for the whole package."""

import os

import joblib

# More of joblib's threads or processes would only take memory. No model depends on their number.
MOST_JOBS_PER_CORE = 8


def count_threads(n_jobs: int | None, n_cores: int | None = None) -> int:
    """Return the threads to use. None and -1 mean one for each core, and -2 all but one.

    `n_cores` is what a Dask worker has been given. By default the cores are those that this process
    may use, and no `n_jobs` gets more threads than those.
    """
    if n_jobs == 1:
        return 1
    cores = n_cores or joblib.cpu_count()  # respects affinity and a container's quota
    if n_jobs is not None and n_jobs > 0:
        return int(n_jobs if n_cores else min(n_jobs, cores))
    # joblib and Dask tell each of their workers its share of the cores this way.
    share = os.environ.get("OMP_NUM_THREADS", "")
    if n_cores is None and share.isdecimal() and int(share) > 0:
        cores = min(cores, int(share))
    return max(cores + 1 + int(n_jobs or -1), 1)


def within_reason(n_jobs: int) -> int:
    """Cap the `n_jobs` that goes to `joblib.Parallel`, which resolves it for its own backend."""
    if n_jobs <= MOST_JOBS_PER_CORE:
        return int(n_jobs)
    return int(min(n_jobs, MOST_JOBS_PER_CORE * joblib.cpu_count()))
