"""Threads that share out a kernel's tasks.

A tree needs a hand-off or two per level, and a pool's takes tens of microseconds. So helpers poll
in native code, where it takes a fraction of one. Tasks are claimed one by one and nobody waits for
an idle helper, which keeps a busy machine from stalling the team. The threads last for one call, so
`fork` and other Python threads meet no shared state.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import joblib
import numpy as np

from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import (
    call_kernel,
    fetch_add,
    observe,
    pause,
    swap_if,
)
from gpuensemble.backends.cpu.runtime.jit import Job, Kernel
from gpuensemble.backends.cpu.runtime.records import Borrowed, Record

# Words of the board. What is polled has a cache line to itself.
KERNEL, RECORD, N_TASKS, CLOSED = 0, 1, 2, 3
UNCLAIMED = 8  # in its low half; the high half says how many threads may claim
UNFINISHED = 16
BOARD_WORDS = 24
LOW_HALF = (1 << 32) - 1

# A waiting thread polls this often, for about 0.1 ms, and then gives its core away for a nap.
POLLS = 5000
NAP_SECONDS = 5e-5
# While no work comes, as when a reader or the network is waited for, a helper's naps grow.
NAP_GROWTH = 1.25
LONGEST_NAP = 1e-3

# What `take_part` returns: the thread found no task, it ran some, or its part is over.
IDLE, WORKED, OVER = range(3)


class Shared(NamedTuple):
    board: np.ndarray


@Kernel
def take_part(shared: Shared, posting: int, thread: int) -> int:
    """Run tasks. Thread 0 posts them and its part is over when all are done; others' at closing."""
    board = shared.board
    if posting > 0:
        board[N_TASKS] = posting & LOW_HALF
        board[UNFINISHED] = posting & LOW_HALF
        fetch_add(board, UNCLAIMED, posting - board[UNCLAIMED])
    polls = 0
    outcome = IDLE
    while polls < POLLS:
        offer = observe(board, UNCLAIMED)
        unclaimed = offer & LOW_HALF
        if unclaimed > 0 and thread < offer >> 32:
            if swap_if(board, UNCLAIMED, offer, offer - 1):
                # The job cannot change while one of its tasks is claimed.
                call_kernel(board[KERNEL], board[RECORD], board[N_TASKS] - unclaimed, thread)
                fetch_add(board, UNFINISHED, -1)
                polls = 0
                outcome = WORKED
        elif observe(board, UNFINISHED) == 0 if thread == 0 else observe(board, CLOSED) == 1:
            return OVER
        else:
            pause()
            polls += 1
    return outcome


class Step(NamedTuple):
    """A job in a chain. If `planned`, its `n_tasks` are times what the last step returned."""

    job: Job
    n_tasks: int = 1
    planned: bool = False


class Chain(NamedTuple):
    steps: Any  # borrowed, int64: the addresses of a kernel and its record, then as in `Step`


@Kernel
def run_chain(chain: Chain, task: int, thread: int) -> int:
    steps, result = chain.steps, 0
    for step in range(len(steps)):
        for own_task in range(steps[step, 2] * (result if steps[step, 3] else 1)):
            result = call_kernel(steps[step, 0], steps[step, 1], own_task, 0)
    return result


class ThreadPool:
    """The calling thread and, while the team is entered, helpers that start when first needed."""

    def __init__(self, n_jobs: int | None) -> None:
        self._n_jobs = n_jobs
        self._helpers: list[threading.Thread] = []

    @cached_property
    def size(self) -> int:
        """The most threads that will run at once."""
        if self._n_jobs == 1:
            return 1
        cores = joblib.cpu_count()  # respects affinity and a container's quota
        if self._n_jobs is not None and self._n_jobs > 0:
            return min(int(self._n_jobs), cores)  # further threads would only take turns polling
        # joblib and Dask tell each of their workers its share of the cores this way.
        share = os.environ.get("OMP_NUM_THREADS", "")
        if share.isdecimal() and int(share) > 0:
            cores = min(cores, int(share))
        return max(cores + 1 + int(self._n_jobs or -1), 1)

    def at_most(self, n_threads: int) -> int:
        """That many threads, or `size`, which takes tens of microseconds to find out."""
        return 1 if n_threads <= 1 else min(n_threads, self.size)

    @cached_property
    def _member(self) -> Job:
        return take_part(Record(Shared(buffers.zeros((BOARD_WORDS,), np.int64))))

    def run(self, job: Job, n_tasks: int, n_threads: int | None = None) -> None:
        """Run all of a job's tasks, on threads numbered below `n_threads` and below `size`."""
        if n_tasks <= 1 or n_threads == 1 or self.size == 1:
            for task in range(n_tasks):
                job(task)
            return
        member = self._member
        n_threads = min(n_threads or self.size, self.size)
        while len(self._helpers) + 1 < min(n_threads, n_tasks):
            helper = threading.Thread(
                target=self._help, args=(len(self._helpers) + 1,), daemon=True
            )
            helper.start()
            self._helpers.append(helper)
        self._job = job  # its arrays must outlive the helpers' work, even after an interrupt
        board = member.record.fields.board
        board[KERNEL] = job.address
        board[RECORD] = job.record.address
        outcome = member(n_threads << 32 | n_tasks)
        while outcome != OVER:
            time.sleep(NAP_SECONDS)
            outcome = member()
        del self._job

    def chain(self, n_threads: int, *steps: Step) -> Callable[[], int]:
        """A function that runs the steps in turn. If the last has one task, it returns its result.

        On one thread that is a single call, as a small tree's steps take less time than calls.
        """
        if n_threads > 1:
            return partial(self._run_in_turn, n_threads, steps)
        table = np.array(
            [(job.address, job.record.address, *more) for job, *more in steps], np.int64
        )
        run, pack = run_chain.direct(Record(Chain(Borrowed(table))))
        call: Any = partial(run, pack(id(table)), None, None)
        call.keeps_alive = table, steps
        return call

    def _run_in_turn(self, n_threads: int, steps: tuple[Step, ...]) -> int:
        result = 0
        for job, n_tasks, planned in steps:
            if n_tasks == 1 and not planned:
                result = job()
            else:
                self.run(job, n_tasks * (result if planned else 1), n_threads)
        return result

    def _help(self, thread: int) -> None:
        member, nap = self._member, NAP_SECONDS
        while (outcome := member.function(member.record.address, 0, thread)) != OVER:
            nap = NAP_SECONDS if outcome == WORKED else min(nap * NAP_GROWTH, LONGEST_NAP)
            time.sleep(nap)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._helpers:
            self._member.record.fields.board[CLOSED] = 1
            for helper in self._helpers:
                helper.join()
            self._helpers.clear()
            del self._member
