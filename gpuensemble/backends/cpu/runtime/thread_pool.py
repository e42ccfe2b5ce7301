"""A thread pool that runs a kernel's tasks.

A tree needs a hand-off or two per level, and that of an ordinary pool takes tens of microseconds.
So worker threads poll in native code, where it takes a fraction of one. Tasks are claimed one by
one and nobody waits for an idle worker, so a busy machine cannot stall the pool. The threads last
for one call, so `fork` and other Python threads meet no shared state.
"""

import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Protocol, Self

import numpy as np

from gpuensemble.aliases import IntPointer
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import (
    call_kernel,
    fetch_add,
    observe,
    pause,
    swap_if,
)
from gpuensemble.backends.cpu.runtime.jit import BoundKernel, Kernel
from gpuensemble.backends.cpu.runtime.records import Borrowed
from gpuensemble.backends.jobs import count_threads

# Words of the task queue. What is polled has a cache line to itself.
KERNEL, RECORD, N_TASKS, CLOSED = 0, 1, 2, 3
UNCLAIMED = 8  # in its low half; the high half says how many threads may claim
UNFINISHED = 16
NEXT_STEP = 24  # of a chain
QUEUE_WORDS = 32
LOW_HALF = (1 << 32) - 1

# A waiting thread polls this often, for about 0.1 ms, and then gives its core away and sleeps.
POLLS = 5000
SLEEP_SECONDS = 5e-5
# While no work comes, as when a reader or the network is waited for, a worker's sleeps grow.
SLEEP_GROWTH = 1.25
LONGEST_SLEEP = 1e-3

# What `poll_tasks` returns: the thread found no task, it ran some, or it is done for good.
IDLE, WORKED, OVER = range(3)


class TaskQueue(NamedTuple):
    words: np.ndarray


@Kernel
def poll_tasks(shared: TaskQueue, posting: int, thread: int) -> int:
    """Run tasks. Thread 0 posts them and returns when all are done; the others, at closing."""
    queue = shared.words
    if posting > 0:
        queue[N_TASKS] = posting & LOW_HALF
        queue[UNFINISHED] = posting & LOW_HALF
        fetch_add(queue, UNCLAIMED, posting - queue[UNCLAIMED])
    polls = 0
    outcome = IDLE
    while polls < POLLS:
        offer = observe(queue, UNCLAIMED)
        unclaimed = offer & LOW_HALF
        if unclaimed > 0 and thread < offer >> 32:
            if swap_if(queue, UNCLAIMED, offer, offer - 1):
                # The job cannot change while one of its tasks is claimed.
                call_kernel(queue[KERNEL], queue[RECORD], queue[N_TASKS] - unclaimed, thread)
                fetch_add(queue, UNFINISHED, -1)
                polls = 0
                outcome = WORKED
        elif observe(queue, UNFINISHED) == 0 if thread == 0 else observe(queue, CLOSED) == 1:
            return OVER
        else:
            pause()
            polls += 1
    return outcome


class Step(NamedTuple):
    """A job in a chain. If `planned`, its `n_tasks` are times what the last step returned."""

    job: BoundKernel
    n_tasks: int = 1
    planned: bool = False


class Chain(NamedTuple):
    steps: (
        IntPointer  # borrowed, int64: the addresses of a kernel and its record, then as in `Step`
    )


@Kernel
def run_chain(chain: Chain, task: int, thread: int) -> int:
    steps, result = chain.steps, 0
    for step in range(len(steps)):
        for own_task in range(steps[step, 2] * (result if steps[step, 3] else 1)):
            result = call_kernel(steps[step, 0], steps[step, 1], own_task, 0)
    return result


class SharedChain(NamedTuple):
    steps: np.ndarray  # as in `Chain`
    queue: np.ndarray
    poll: int  # the address of `poll_tasks`
    shared: int  # and of its record
    n_threads: int


@Kernel
def post_chain(chain: SharedChain, task: int, thread: int) -> int:
    """Run the steps from NEXT_STEP on, until one keeps this thread waiting for too long."""
    steps, queue, result = chain.steps, chain.queue, 0
    for step in range(queue[NEXT_STEP], len(steps)):
        n_tasks = steps[step, 2] * (result if steps[step, 3] else 1)
        queue[NEXT_STEP] = step + 1
        if n_tasks == 1:
            result = call_kernel(steps[step, 0], steps[step, 1], 0, 0)
        elif n_tasks > 1:
            queue[KERNEL], queue[RECORD] = steps[step, 0], steps[step, 1]
            if call_kernel(chain.poll, chain.shared, chain.n_threads << 32 | n_tasks, 0) != OVER:
                return result
    queue[NEXT_STEP] = 0
    return result


class ThreadPool:
    """The calling thread and, within `with`, worker threads that start when first needed."""

    def __init__(self, n_jobs: int | None) -> None:
        self._n_jobs = n_jobs
        self._workers: list[threading.Thread] = []

    @cached_property
    def size(self) -> int:
        """The most threads that will run at once."""
        return count_threads(self._n_jobs)

    def at_most(self, n_threads: int) -> int:
        """That many threads, or `size`, which takes tens of microseconds to find out."""
        return 1 if n_threads <= 1 else min(n_threads, self.size)

    @cached_property
    def _queue(self) -> np.ndarray:
        return buffers.zeros((QUEUE_WORDS,), np.int64)

    @cached_property
    def _poll(self) -> BoundKernel:
        return poll_tasks(TaskQueue(self._queue))

    def run(self, job: BoundKernel, n_tasks: int, n_threads: int | None = None) -> None:
        """Run all of a job's tasks, on threads numbered below `n_threads` and below `size`."""
        if n_tasks <= 1 or n_threads == 1 or self.size == 1:
            for task in range(n_tasks):
                job(task)
            return
        poll, n_threads = self._poll, min(n_threads or self.size, self.size)
        self._start_workers(min(n_threads, n_tasks))
        self._job: object = (
            job  # its arrays must outlive the workers' work, even after an interrupt
        )
        self._queue[KERNEL] = job.address
        self._queue[RECORD] = job.record.address
        if poll(n_threads << 32 | n_tasks) != OVER:
            self._wait()
        del self._job

    def chain(self, n_threads: int, *steps: Step) -> Callable[[], int]:
        """A function that runs the steps in turn. If the last has one task, it returns its result.

        That is a single call, as a small tree's steps take less time than calls.
        """
        table = np.array(
            [(job.address, job.record.address, *more) for job, *more in steps], np.int64
        )
        if n_threads > 1 and not any(step.planned for step in steps):
            n_threads = min(n_threads, max(step.n_tasks for step in steps))
        if n_threads > 1 and self.size > 1:
            poll, n_threads = poll_tasks(TaskQueue(self._queue)), min(n_threads, self.size)
            chain = SharedChain(table, self._queue, poll.address, poll.record.address, n_threads)
            return partial(self._post, post_chain(chain), (poll, steps))
        run, pack = run_chain.direct(Chain(Borrowed(table)))
        call = partial(run, pack(id(table)), None, None)
        vars(call)["keeps_alive"] = table, steps
        return call

    def _post(self, chain: BoundKernel, kept_alive: object) -> int:
        self._start_workers(chain.record.fields.n_threads)
        self._job = kept_alive
        result = chain()
        while self._queue[NEXT_STEP]:
            self._wait()
            result = chain()
        del self._job
        return result

    def _start_workers(self, n_threads: int) -> None:
        while (thread := len(self._workers) + 1) < n_threads:
            worker = threading.Thread(target=self._work, args=(thread,), daemon=True)
            worker.start()
            self._workers.append(worker)

    def _wait(self) -> None:
        time.sleep(SLEEP_SECONDS)
        while self._poll() != OVER:
            time.sleep(SLEEP_SECONDS)

    def _work(self, thread: int) -> None:
        poll, pause_seconds = self._poll, SLEEP_SECONDS
        while (outcome := poll.function(poll.record.address, 0, thread)) != OVER:
            pause_seconds = (
                SLEEP_SECONDS
                if outcome == WORKED
                else min(pause_seconds * SLEEP_GROWTH, LONGEST_SLEEP)
            )
            time.sleep(pause_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._workers:
            self._queue[CLOSED] = 1
            for worker in self._workers:
                worker.join()
            self._workers.clear()
            self._queue.fill(0)
            del self._poll


class Threaded(Protocol):
    """The CPU backend, as its primitives see it."""

    thread_pool: ThreadPool
