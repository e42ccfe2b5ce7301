"""The walk of `rules.shap`, in Python, with whole arrays of all the rows as its vectors."""

import numpy as np
from array_api_compat import array_namespace, device

from gpuensemble.aliases import Array, DType
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.shap import ShapProblem, walks
from gpuensemble.backends.rules import shap
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.shap import RowBlock, Walk
from gpuensemble.backends.rules.splits import bitset_bin, is_in_bitset, value_goes_left

BATCH_TERMS = 1 << 18


def read(array: Array, slot: int) -> Array:
    return array[:, slot, :]


def write(array: Array, slot: int, numbers: Array) -> None:
    array[:, slot, :] = numbers


def add(contributions: Array, slot: int, numbers: Array) -> None:
    contributions[:, slot, :] += to_int(numbers)


def peek(array: Array, slot: int) -> float:
    return float(array[0, slot, 0])


def fill(block: RowBlock, number: float) -> Array:
    return array_namespace(block.scratch).full_like(read(block.scratch, 0), float(number))


def any_lane(booleans: Array) -> bool:
    return bool(array_namespace(booleans).any(booleans))


def goes_left(walk: Walk, block: RowBlock, split: int) -> Array:
    values = read(block.columns, shap.field(walk, split, shap.COLUMN))
    first_word = shap.field(walk, split, shap.ROW) * walk.n_words
    if first_word < 0:
        missing_left = shap.field(walk, split, shap.MISSING_LEFT) == 1
        return to_float(value_goes_left(values, walk.threshold[split], missing_left))
    xp, bins = array_namespace(values), bitset_bin(values, walk.n_words)
    words = walk.sets[first_word : first_word + walk.n_words]
    words = xp.asarray(words, dtype=xp.int64, device=device(values))
    return to_float(is_in_bitset(words[bins >> 6], bins))


def contributions(backend: Backend, problem: ShapProblem, blocks: Array) -> Array:
    def slots(n_slots: int, dtype: DType) -> Array:
        shape = blocks.shape[0], n_slots, shap.LANES
        return backend.xp.zeros(shape, dtype=dtype, device=backend.device)

    scratch = slots(problem.n_slots, backend.xp.float64)
    block = RowBlock(blocks, scratch, slots(problem.n_contributions, backend.xp.int64))
    lanes = read, write, add, peek, fill, any_lane, goes_left
    for batch in walks(problem, lanes, np.asarray, BATCH_TERMS):
        # Only Python's own numbers mix with the arrays of every library.
        walk = Walk._make(x.tolist() if isinstance(x, np.ndarray) else x for x in batch)
        for item in range(walk.n_items):
            shap.walk_tree(walk, block, item)
    return block.contributions
