"""DrawJob rows with replacement."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.thread_pool import Step, ThreadPool
from gpuensemble.backends.protocol.forest import BootstrapSampler
from gpuensemble.backends.rules.ops import minimum, where
from gpuensemble.backends.rules.sampling import random_index

BLOCK = 256
DRAWS_PER_THREAD = 50_000
# Fewer draws than this need no return to Python, which answers Ctrl-C.
BRIEF_DRAWS = 1 << 22


class DrawJob(NamedTuple):
    order: np.ndarray  # empty where the sampler has None
    ends: np.ndarray
    strata: np.ndarray
    keys: np.ndarray
    counts: np.ndarray
    scratch: np.ndarray  # (n_threads, 2, BLOCK)


@Kernel
def draw_rows(job: DrawJob, task: int, thread: int) -> int:
    counts, key, ends = job.counts[task], job.keys[task], job.ends
    indices, found = job.scratch[thread, 0], job.scratch[thread, 1]
    for row in range(len(counts)):
        put(counts, row, 0)
    index = 0
    for stratum in range(len(job.strata)):
        begin, end, n_draws = job.strata[stratum, 0], job.strata[stratum, 1], job.strata[stratum, 2]
        for done in range(0, n_draws, BLOCK):
            n = minimum(BLOCK, n_draws - done)
            for i in range(n):
                drawn = begin + random_index(key, index + done + i, end - begin)
                put(indices, i, drawn)
                put(found, i, 0 if len(ends) > 0 else drawn)
            # A block's binary searches advance together, so that their cache misses overlap.
            length = len(ends)
            while length > 1:
                half = length >> 1
                for i in range(n):
                    is_past = get(ends, get(found, i) + half - 1) <= get(indices, i)
                    put(found, i, get(found, i) + where(is_past, half, 0))
                length -= half
            for i in range(n):
                row = get(job.order, get(found, i)) if len(job.order) > 0 else get(found, i)
                put(counts, row, get(counts, row) + 1)
        index += n_draws
    return 0


def count_draws(thread_pool: ThreadPool, sampler: BootstrapSampler, keys: np.ndarray) -> np.ndarray:
    counts = np.empty((len(keys), sampler.n_rows), dtype=np.int32)
    order, ends, strata, keys = (
        np.ascontiguousarray([] if part is None else part, np.int64)
        for part in (*sampler[1:], keys)
    )
    n_threads = thread_pool.at_most(counts.size // DRAWS_PER_THREAD)
    scratch = buffers.empty((n_threads, 2, BLOCK), np.int64)
    job = draw_rows(DrawJob(order, ends, strata, keys, counts, scratch))
    if len(keys) * int(strata[:, 2].sum()) < BRIEF_DRAWS:
        thread_pool.chain(n_threads, Step(job, len(keys)))()
    else:
        thread_pool.run(job, len(keys), n_threads)
    return counts
