"""`reductions.exact_sum` without a wait: the scale stays on the device."""

import math

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.runtime.buffers import zeros
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import (
    Pointer,
    atomic_max,
    bits_of_float,
    float_of_bits,
    kernel,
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

# The words of a sum. If the largest size is not finite, the other two count the entries that are
# not below infinity and those that are not above its negative.
LARGEST, WHOLE, REST = range(3)
INFINITY_BITS = 0x7FF << 52
# Times 2 to this power, a subnormal number is normal.
LIFT = 64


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
def find_largest(values: Pointer, length: int, words: Pointer) -> None:
    """Sizes are ordered as their bits are, with NaN last."""
    largest = 0
    for i in range(grid_index(), length, grid_size()):
        largest = max(largest, bits_of_float(values[i]) & SIGNLESS)
    largest = -warp_minimum(-largest)
    if lane_index() == 0:
        atomic_max(words, LARGEST, largest)


@kernel(threads=256)
def sum_parts(values: Pointer, length: int, bits: int, words: Pointer) -> None:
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
