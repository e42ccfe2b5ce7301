"""What a kernel may use besides plain Python and the rules.

Kernels are Python functions that `transpiler` turns into CUDA C++. In them

- every integer is int64, also one loaded from a narrower array, unless it is cast with `int32`;
- every float literal is float64, and a float32 is a NumPy constant;
- a variable keeps the type of its first assignment;
- an array is a bare pointer, and `array + offset` is another;
- a `NamedTuple` is a struct, and plain functions are inlined;
- an element of a `StructArray` is a pointer too, through which its fields are read and written;
- an argument that is a function, a `bool` or None is fixed at compile time, so a branch that it
  rules out is never compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpuensemble.aliases import Array

# A device array on the host, and the address of its first element in a kernel.
Pointer: TypeAlias = Array

WARP = 32


@dataclass(frozen=True, eq=False)
class Kernel:
    """A kernel's body, its block size, and the most registers that a thread may take."""

    body: Callable[..., None]
    threads: int
    registers: int


def kernel(*, threads: int, registers: int = 64) -> Callable[[Callable[..., None]], Kernel]:
    """Mark a function as a kernel that runs in blocks of `threads`, a multiple of WARP."""
    return lambda body: Kernel(body, threads, registers)


def unrolled(count: int) -> range:
    """A range of constant length whose loop is unrolled, so it can index a `register_array`."""
    return range(count)


@dataclass(frozen=True)
class Intrinsic:
    """A C++ expression that kernels call like a function.

    `result` is a dtype, the position of the argument whose (element) type it has, or None. With
    `points`, the expression is a pointer to that type.
    """

    template: str
    result: type[np.generic] | int | None = None
    points: bool = False

    def __call__(self, *arguments: object) -> Array:
        raise TypeError(f"{self.template} exists only inside a kernel.")


@dataclass(frozen=True)
class Declaration:
    """A kind of array, which kernels declare by calling it with a dtype and a constant length."""

    storage: str

    def __call__(self, dtype: type[np.generic], length: int) -> Pointer:
        raise TypeError("Arrays can be declared only inside a kernel.")


register_array = Declaration("")
shared_array = Declaration("static __shared__")
# The shared memory that the launch asked for, as elements of the same type as the given array's.
dynamic_shared = Intrinsic("_shared_like({0})", 0, points=True)

# The same pointer to global memory, which the compiler must keep instead of working it out anew
# for every access.
computed = Intrinsic("_computed({0})", 0, points=True)
address_of = Intrinsic("(&{0})", 0, points=True)  # of a field of such an element

thread_index = Intrinsic("((long long)threadIdx.x)", np.int64)
# The same, but what follows from it is not lifted out of loops, where it would hold registers.
thread_index_anew = Intrinsic("_thread_index_anew()", np.int64)
block_index = Intrinsic("((long long)blockIdx.x)", np.int64)
block_size = Intrinsic("((long long)blockDim.x)", np.int64)
block_count = Intrinsic("((long long)gridDim.x)", np.int64)
sync_block = Intrinsic("__syncthreads()")

# Every lane of the warp must reach these together. Only `sync_warp` orders accesses to memory.
sync_warp = Intrinsic("__syncwarp()")
shuffle = Intrinsic("__shfl_sync(0xffffffffu, {0}, (int)({1}))", 0)
shuffle_up = Intrinsic("__shfl_up_sync(0xffffffffu, {0}, (unsigned)({1}))", 0)
shuffle_xor = Intrinsic("__shfl_xor_sync(0xffffffffu, {0}, (int)({1}))", 0)
ballot = Intrinsic("((long long)__ballot_sync(0xffffffffu, {0}))", np.int64)

# (array, index, value): these return the element as it was. Sums wrap around.
atomic_add = Intrinsic("_atomic_add({0} + {1}, {2})", 0)
atomic_max = Intrinsic("atomicMax({0} + {1}, {2})", 0)
atomic_or = Intrinsic("atomicOr({0} + {1}, {2})", 0)
# For an element that other threads use meanwhile, with no barrier between.
atomic_load = Intrinsic("_atomic_load({0} + {1})", 0)
atomic_store = Intrinsic("_atomic_store({0} + {1}, {2})")
# Adds to an int64 in shared memory, where only 32-bit atomics are native. The halves change one
# after the other, so the sum may be read only after a barrier.
shared_add = Intrinsic("_add_by_halves({0} + {1}, {2})")

# (array, index): the element in its own type, where `array[index]` would widen it.
element = Intrinsic("({0})[{1}]", 0)
int32 = Intrinsic("((int)({0}))", np.int32)
uint8 = Intrinsic("((unsigned char)({0}))", np.uint8)
wrapping_add = Intrinsic("((int)((unsigned)({0}) + (unsigned)({1})))", np.int32)
# Of two integers from 0 to 2**32 - 1: several times faster than `//`, which takes 64 bits.
quotient = Intrinsic("((long long)((unsigned)({0}) / (unsigned)({1})))", np.int64)
count_bits = Intrinsic("((long long)__popc((unsigned)({0})))", np.int64)
lowest_bit = Intrinsic("((long long)__ffs((int)({0})) - 1)", np.int64)
rotate_bytes = Intrinsic("((int)__funnelshift_r({0}, {0}, 8 * (int)({1})))", np.int32)
byte_of = Intrinsic("((int)__byte_perm({0}, 0, 0x4440 | (unsigned)({1})))", np.int32)
bits_of_float = Intrinsic("__double_as_longlong({0})", np.int64)
float_of_bits = Intrinsic("__longlong_as_double({0})", np.float64)
bits_of_single = Intrinsic("__float_as_int({0})", np.int32)
single_of_bits = Intrinsic("__int_as_float((int)({0}))", np.float32)
# Of two float32, to two units in the last place if the divisor lies between 2**-126 and 2**126.
fast_divide = Intrinsic("__fdividef({0}, {1})", np.float32)
