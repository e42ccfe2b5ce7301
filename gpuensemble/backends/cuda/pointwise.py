"""Functions of each row's raw scores, with a thread for each row."""

from collections.abc import Callable
from typing import NamedTuple

from gpuensemble.aliases import (
    Array,
    FloatPointer,
)
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.rules.elementary import exp


class Scores(NamedTuple):
    raw: FloatPointer  # float64 (n_outputs, n_rows)
    n_outputs: int
    n_rows: int


def map_rule(gpu: Gpu, rule: Callable[[float], float], x: Array, dtype: str = "float64") -> Array:
    out = gpu.xp.empty(x.shape, dtype=dtype, device=gpu.device)
    launch_over(gpu, apply_rule, x.size, rule, gpu.contiguous(x), out, x.size)()
    return out


def softmax(gpu: Gpu, raw: Array) -> Array:
    scores, out = Scores(raw, *raw.shape), gpu.xp.empty_like(raw)
    normalisers = gpu.xp.empty((2, scores.n_rows), dtype=raw.dtype, device=gpu.device)
    launch_over(gpu, find_normalisers, scores.n_rows, scores, normalisers)()
    launch_over(gpu, write_probabilities, scores.n_rows, scores, normalisers, out)()
    return out


@kernel(threads=256)
def apply_rule(rule: Callable, values: FloatPointer, out: FloatPointer, length: int) -> None:
    for i in range(grid_index(), length, grid_size()):
        out[i] = rule(values[i])


@kernel(threads=256)
def find_normalisers(scores: Scores, normalisers: FloatPointer) -> None:
    """Write each row's largest raw score and its sum of odds, as float64 (2, n_rows)."""
    for row in range(grid_index(), scores.n_rows, grid_size()):
        largest = scores.raw[row]
        for output in range(1, scores.n_outputs):
            largest = max(largest, scores.raw[output * scores.n_rows + row])
        total = 0.0
        for output in range(scores.n_outputs):
            total += exp(scores.raw[output * scores.n_rows + row] - largest)
        normalisers[row] = largest
        normalisers[scores.n_rows + row] = total


def probability(scores: Scores, normalisers: FloatPointer, output: int, row: int) -> float:
    odds = exp(scores.raw[output * scores.n_rows + row] - normalisers[row])
    return odds / normalisers[scores.n_rows + row]


@kernel(threads=256)
def write_probabilities(scores: Scores, normalisers: FloatPointer, out: FloatPointer) -> None:
    for row in range(grid_index(), scores.n_rows, grid_size()):
        for output in range(scores.n_outputs):
            out[output * scores.n_rows + row] = probability(scores, normalisers, output, row)
