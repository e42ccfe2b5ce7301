"""The primitives of survival analysis, with a thread for each row or chunk."""

from collections.abc import Callable

from gpuensemble.aliases import Array, FloatPointer
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import kernel
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size
from gpuensemble.backends.rules.survival import (
    CHUNK,
    IntervalLoss,
    Terms,
    carry_into_chunk,
    strides,
    sum_chunk,
)


def accumulate(gpu: Gpu, x: Array) -> None:
    passes = [(x.size // stride, stride) for stride in strides(x.size)]
    for rule, in_turn in (sum_chunk, passes), (carry_into_chunk, passes[::-1]):
        for n_entries, stride in in_turn:
            launch_over(gpu, over_chunks, n_entries // CHUNK + 1, rule, x, n_entries, stride)()


def interval_terms(gpu: Gpu, loss: IntervalLoss, raw: Array, out: Terms) -> None:
    launch_over(gpu, write_terms, raw.size, loss, raw, raw.size, out)()


@kernel(threads=256)
def over_chunks(rule: Callable, x: FloatPointer, n_entries: int, stride: int) -> None:
    for chunk in range(grid_index(), n_entries // CHUNK + 1, grid_size()):
        rule(x, n_entries, stride, chunk)


@kernel(threads=256, registers=128)
def write_terms(loss: IntervalLoss, raw: FloatPointer, n_rows: int, out: Terms) -> None:
    for row in range(grid_index(), n_rows, grid_size()):
        terms = loss.rule(loss.errors, raw[row], loss.lower[row], loss.upper[row], loss.scale)
        out.value[row] = terms.value
        out.gradient[row] = terms.gradient
        out.hessian[row] = terms.hessian
