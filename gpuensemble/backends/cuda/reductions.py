"""Integer sums by group, and `reductions.exact_sum` with its scale kept on the device."""

import math

import numpy as np

from gpuensemble.aliases import (
    Array,
    FloatPointer,
    IntPointer,
)
from gpuensemble.backends.cuda.runtime.buffers import zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    atomic_add,
    atomic_max,
    bits_of_float,
    block_size,
    float_of_bits,
    kernel,
    shared_add,
    shared_array,
    sync_block,
    thread_index,
)
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import (
    SIGNLESS,
    add_over_block,
    grid_index,
    grid_size,
    lane_index,
    warp_minimum,
)
from gpuensemble.backends.reductions import join_parts, part_bits
from gpuensemble.backends.rules.ops import exponent_of, power_of_two, to_float, to_int

# The first groups are summed in shared memory: where there are few, all threads meet on them.
SHARED_GROUPS = 1024
# The words of an exact sum. If the largest size is not finite, the other two count the entries
# that are not below infinity and those that are not above its negative.
LARGEST, WHOLE, REST = range(3)
INFINITY_BITS = 0x7FF << 52
# Times 2 to this power, a subnormal number is normal.
LIFT = 64


def sum_groups(gpu: Gpu, groups: Array, amounts: Array, n_groups: int) -> Array:
    totals, n_rows = zeros(gpu, n_groups, "int64"), groups.shape[0]
    rows = gpu.contiguous(groups), gpu.contiguous(amounts), n_rows
    launch_over(gpu, add_by_group, n_rows, *rows, totals)()
    return totals


@kernel(threads=256)
def add_by_group(groups: IntPointer, amounts: IntPointer, n_rows: int, totals: IntPointer) -> None:
    sums = shared_array(np.int64, SHARED_GROUPS)
    for group in range(thread_index(), SHARED_GROUPS, block_size()):
        sums[group] = 0
    sync_block()
    for row in range(grid_index(), n_rows, grid_size()):
        if groups[row] >= SHARED_GROUPS:
            atomic_add(totals, groups[row], amounts[row])
        elif groups[row] >= 0:
            shared_add(sums, groups[row], amounts[row])
    sync_block()
    for group in range(thread_index(), SHARED_GROUPS, block_size()):
        if sums[group] != 0:
            atomic_add(totals, group, sums[group])


def sum_words(gpu: Gpu, x: Array) -> Array:
    words, values, length = zeros(gpu, 3, "int64"), gpu.contiguous(x), x.shape[0]
    launch_over(gpu, find_largest, length, values, length, words)()
    launch_over(gpu, sum_parts, length, values, length, part_bits(length), words)()
    return words


def read_sum(words: np.ndarray, length: int) -> float:
    largest, whole, rest = words.view(np.float64).item(LARGEST), words.item(WHOLE), words.item(REST)
    if math.isfinite(largest):
        return join_parts(whole, rest, largest, part_bits(length))
    return math.nan if whole and rest else math.inf if whole else -math.inf


@kernel(threads=256)
def find_largest(values: FloatPointer, length: int, words: IntPointer) -> None:
    """Sizes are ordered as their bits are, with NaN last."""
    largest = 0
    for i in range(grid_index(), length, grid_size()):
        largest = max(largest, bits_of_float(values[i]) & SIGNLESS)
    largest = -warp_minimum(-largest)
    if lane_index() == 0:
        atomic_max(words, LARGEST, largest)


@kernel(threads=256)
def sum_parts(values: FloatPointer, length: int, bits: int, words: IntPointer) -> None:
    whole = 0
    rest = 0
    largest = float_of_bits(words[LARGEST])
    if words[LARGEST] < INFINITY_BITS:
        lift = LIFT if largest < 1.0 else 0
        shift = bits - (exponent_of(largest * power_of_two(lift)) - lift + 1)
        for i in range(grid_index(), length, grid_size()):
            scaled = values[i] * power_of_two(shift >> 1) * power_of_two(shift - (shift >> 1))
            whole += to_int(scaled)
            rest += to_int((scaled - to_float(to_int(scaled))) * power_of_two(bits))
    else:
        for i in range(grid_index(), length, grid_size()):
            whole += not values[i] < float_of_bits(INFINITY_BITS)
            rest += not values[i] > -float_of_bits(INFINITY_BITS)
    add_over_block(words + WHOLE, whole)
    add_over_block(words + REST, rest)
