"""A ceiling on `n_jobs`."""

import joblib

# More threads or processes would only take memory. No model depends on their number.
MOST_JOBS_PER_CORE = 8


def within_reason(n_jobs: int) -> int:
    """`n_jobs` as joblib takes it, but no more than the machine can bear."""
    if n_jobs <= MOST_JOBS_PER_CORE:
        return int(n_jobs)
    return int(min(n_jobs, MOST_JOBS_PER_CORE * joblib.cpu_count()))
