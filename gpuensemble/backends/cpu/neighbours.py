"""Sums over each point's nearest references, by comparing it with all of them."""

from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import (
    Array,
)
from gpuensemble.backends.cpu.runtime import buffers
from gpuensemble.backends.cpu.runtime.intrinsics import count, get, load, put, splat
from gpuensemble.backends.cpu.runtime.jit import Kernel
from gpuensemble.backends.cpu.runtime.thread_pool import Threaded
from gpuensemble.backends.protocol.backend import References
from gpuensemble.backends.rules.ops import minimum

LANES = 16
POINTS_PER_TASK = 64
# Pairs of a point and a reference that are worth starting a thread for.
PAIRS_PER_THREAD = 500_000


class NeighbourSearch(NamedTuple):
    points: np.ndarray
    places: np.ndarray  # the references', filled up to whole vectors with NaN
    counts: np.ndarray
    amounts: np.ndarray
    wanted: int
    sums: np.ndarray
    # For each thread:
    distances: np.ndarray
    heaps: np.ndarray  # of references, with the farthest on top


def measure(job: NeighbourSearch, point: int, distances: np.ndarray) -> None:
    for at in range(0, len(distances), LANES):
        total = splat(0.0, LANES)
        for axis in range(len(job.points)):
            gap = job.points[axis, point] - load(job.places, axis * len(distances) + at, LANES)
            total = total + gap * gap
        put(distances, at, total)


def push(heap: np.ndarray, size: int, reference: int, distances: np.ndarray) -> None:
    hole = size
    while hole > 0 and get(distances, get(heap, (hole - 1) >> 1)) < get(distances, reference):
        put(heap, hole, get(heap, (hole - 1) >> 1))
        hole = (hole - 1) >> 1
    put(heap, hole, reference)


def pop(heap: np.ndarray, size: int, distances: np.ndarray) -> None:
    """Farther children move up all the way, and the last entry fills the hole that is left."""
    hole = 0
    while 2 * hole + 2 < size:
        child = 2 * hole + 1
        child += get(distances, get(heap, child + 1)) > get(distances, get(heap, child))
        put(heap, hole, get(heap, child))
        hole = child
    push(heap, hole, get(heap, size - 1), distances)


def find_radius(job: NeighbourSearch, distances: np.ndarray, heap: np.ndarray) -> float:
    """The heap holds the nearest references so far, and no more of them than are needed."""
    radius = np.inf
    size = total = 0
    for at in range(0, len(distances), LANES):
        is_any_nearer = count(load(distances, at, LANES) < radius) > 0
        for reference in range(at, at + LANES if is_any_nearer else at):
            if get(distances, reference) < radius:
                push(heap, size, reference, distances)
                size += 1
                total += get(job.counts, reference)
                while total - get(job.counts, get(heap, 0)) >= job.wanted:
                    total -= get(job.counts, get(heap, 0))
                    pop(heap, size, distances)
                    size -= 1
                if total >= job.wanted:
                    radius = get(distances, get(heap, 0))
    return radius


@Kernel
def sum_neighbours(job: NeighbourSearch, task: int, thread: int) -> int:
    distances, begin = job.distances[thread], task * POINTS_PER_TASK
    for point in range(begin, minimum(begin + POINTS_PER_TASK, job.points.shape[1])):
        measure(job, point, distances)
        radius = find_radius(job, distances, job.heaps[thread])
        for at in range(0, len(distances), LANES):
            is_any_near = count(load(distances, at, LANES) <= radius) > 0
            for reference in range(at, at + LANES if is_any_near else at):
                if get(distances, reference) <= radius:
                    for kind in range(len(job.amounts)):
                        job.sums[kind, point] += job.amounts[kind, reference]
    return 0


def neighbour_sums(
    backend: Threaded, points: Array, references: References, wanted: int
) -> np.ndarray:
    n_points, n_references = points.shape[1], len(references.counts)
    n_threads = backend.thread_pool.at_most(n_points * n_references // PAIRS_PER_THREAD)
    places = np.full((len(points), -(-n_references // LANES) * LANES), np.nan)
    places[:, :n_references] = references.places
    job = NeighbourSearch(
        np.ascontiguousarray(points),
        places,
        np.ascontiguousarray(references.counts),
        np.ascontiguousarray(references.amounts),
        wanted,
        sums=np.zeros((len(references.amounts), n_points), dtype=np.int64),
        distances=buffers.empty((n_threads, places.shape[1]), np.float64),
        heaps=buffers.empty((n_threads, places.shape[1]), np.int64),
    )
    backend.thread_pool.run(sum_neighbours(job), -(-n_points // POINTS_PER_TASK), n_threads)
    return job.sums
