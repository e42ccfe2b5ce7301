"""Explanations by whole arrays. The walk of `rules.shap` runs in Python, on all rows at once."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.protocol.shap import Block, Lanes, ShapProblem, Swaps, Walk, walks
from gpuensemble.backends.rules import shap
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.backends.rules.splits import (
    BITSET_WORDS,
    category_bin,
    is_in_bitset,
    value_goes_left,
)

BATCH_TERMS = 1 << 18


def read(array: Array, slot: int) -> Array:
    return array[:, slot, :]


def write(array: Array, slot: int, numbers: Array) -> None:
    array[:, slot, :] = numbers


def add(contributions: Array, slot: int, numbers: Array) -> None:
    contributions[:, slot, :] += to_int(numbers)


def peek(array: Array, slot: int) -> float:
    return float(array[0, slot, 0])


def fill(block: Block, number: float) -> Array:
    return array_namespace(block.scratch).full_like(read(block.scratch, 0), float(number))


def any_lane(booleans: Array) -> bool:
    return bool(array_namespace(booleans).any(booleans))


def goes_left(walk: Walk, block: Block, split: int) -> Array:
    values = read(block.columns, shap.field(walk, split, shap.COLUMN))
    first_word = shap.field(walk, split, shap.ROW) * BITSET_WORDS
    if first_word < 0:
        missing_left = shap.field(walk, split, shap.MISSING_LEFT) == 1
        return to_float(value_goes_left(values, walk.threshold[split], missing_left))
    xp, codes = array_namespace(values), category_bin(values)
    words = walk.sets[first_word : first_word + BITSET_WORDS]
    words = xp.asarray(words, dtype=xp.int64, device=device(values))
    return to_float(is_in_bitset(words[codes >> 6], codes))


class PortableExplainer:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def contributions(self, problem: ShapProblem, blocks: Array, n_rows: int) -> Array:
        xp = self.backend.xp

        def slots(n_slots: int, dtype: Any) -> Array:
            shape = blocks.shape[0], n_slots, shap.LANES
            return xp.zeros(shape, dtype=dtype, device=self.backend.device)

        block = Block(
            blocks, slots(problem.n_slots, xp.float64), slots(problem.n_contributions, xp.int64)
        )
        lanes = Lanes(read, write, add, peek, fill, any_lane, goes_left)
        for batch in walks(problem, lanes, np.asarray, BATCH_TERMS):
            # Only Python's own numbers mix with the arrays of every library.
            walk = Walk._make(x.tolist() if isinstance(x, np.ndarray) else x for x in batch)
            for item in range(walk.n_items):
                shap.walk_tree(walk, block, item)
        return block.contributions

    def add_changes(self, nodes: Nodes, swaps: Swaps, trees: range, counts: Array | None) -> None:
        backend, (X, donors, changes) = self.backend, swaps
        xp, predictor = backend.xp, backend.predictor(nodes)
        columns = xp.arange(X.shape[1], device=backend.device)
        for tree in trees:
            own = xp.zeros_like(changes[0, 0, ...])
            predictor.add(backend, X, own, tree, tree + 1)
            for repeat in range(donors.shape[0]):
                donated = xp.take(X, donors[repeat, :], axis=0)
                for column in np.unique(nodes.feature[slice(*nodes.start[tree : tree + 2])])[1:]:
                    swapped = xp.where(columns == int(column), donated, X)
                    other = xp.zeros_like(own)
                    predictor.add(backend, swapped, other, tree, tree + 1)
                    change = other - own
                    if counts is not None:
                        change = xp.where(counts[tree - trees.start, :] == 0, change, 0.0)
                    changes[repeat, int(column), ...] += change
