"""Real threads, however small the table and however few the cores."""

from contextlib import contextmanager

import joblib
import pytest

from gpuensemble.backends.cpu.runtime.thread_pool import ThreadPool


@contextmanager
def all_threads():
    """Make a given `n_jobs` start that many threads. Yields a list of the workers' numbers."""
    started, help_out, at_most = [], ThreadPool._work, ThreadPool.at_most

    def all_that_were_given(thread_pool, n_threads):
        return thread_pool.size if thread_pool._n_jobs else at_most(thread_pool, n_threads)

    def note_and_help(thread_pool, thread):
        started.append(thread)
        help_out(thread_pool, thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ThreadPool, "at_most", all_that_were_given)
        patch.setattr(ThreadPool, "_work", note_and_help)
        patch.setattr(joblib, "cpu_count", lambda: 8)
        yield started
