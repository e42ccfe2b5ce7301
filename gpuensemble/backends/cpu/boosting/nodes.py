"""The steps of a level that one thread takes: opening the frontier, splitting it, and finishing."""

import numpy as np

from gpuensemble.backends.cpu.boosting import state as g
from gpuensemble.backends.cpu.boosting.state import Growth
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Kernel, inlined, routine
from gpuensemble.backends.rules.best_first import choose_best_first, undo_unchosen
from gpuensemble.backends.rules.ops import to_float
from gpuensemble.backends.rules.record import (
    FLOAT_FIELDS,
    GAIN,
    GROUPS,
    HESSIAN,
    IS_CATEGORICAL,
    KEY,
    MIN_HESSIAN,
    NO_GAIN,
    NODE_FIELDS,
    STEP,
    constrain_children,
    step_of_node,
    write_bitset,
    write_gain,
    write_split,
)
from gpuensemble.backends.rules.sampling import DRAW_MASK, draw
from gpuensemble.backends.rules.splits import NO_SPLIT


@inlined
def is_heavy_enough(w: Growth, node: int) -> bool:
    return to_float(w.nodes[node * NODE_FIELDS + HESSIAN]) >= 2.0 * w.terms[MIN_HESSIAN]


@inlined
def trait(w: Growth, column: int, field: int) -> int:
    return get(w.feature_metadata, column * (GROUPS + w.n_words) + field)


@inlined
def feature_cutoff(w: Growth, node: int) -> int:
    """The n_node_features-th smallest of a node's draws for its tree's features, bit by bit."""
    features, draws = w.features, w.draws
    if w.n_node_features == len(features):
        return DRAW_MASK
    key = w.nodes[node * NODE_FIELDS + KEY]
    for i in range(len(features)):
        put(draws, i, draw(key, get(features, i)))
    cutoff = DRAW_MASK
    for bit in range(31, -1, -1):
        trial = np.uint32(cutoff - (1 << bit))
        n_within = 0
        for i in range(len(features)):
            n_within += get(draws, i) <= trial
        if n_within >= w.n_node_features:
            cutoff -= 1 << bit
        if n_within == w.n_node_features:
            break
    return cutoff


@routine
def open_frontier(w: Growth) -> None:
    first = w.state[g.FIRST]
    for node in range(first, w.state[g.STOP]):
        w.cutoffs[node - first] = feature_cutoff(w, node)
        for tile in range(w.scores.shape[1]):
            w.scores[node - first, tile] = NO_SPLIT


@Kernel
def take_best_candidates(w: Growth, task: int, thread: int) -> int:
    """Record each frontier node's gain, and move its best candidate to the first tile."""
    first = w.state[g.FIRST]
    for node in range(first, w.state[g.STOP]):
        scores, candidates = w.scores[node - first], w.candidates[node - first]
        best = 0
        for tile in range(1, len(scores)):
            is_earlier = candidates[tile, 0] < candidates[best, 0]
            if scores[tile] > scores[best] or (scores[tile] == scores[best] and is_earlier):
                best = tile
        write_gain(w.nodes, w.floats, w.terms, node, scores[best])
        for field in range(g.CANDIDATE_FIELDS):
            candidates[0, field] = candidates[best, field]
    return 0


@Kernel
def limit_leaves(w: Growth, task: int, thread: int) -> int:
    choose_best_first(w.nodes, w.floats, w.heap, w.max_leaves)
    return 0


@Kernel
def split_frontier(w: Growth, task: int, thread: int) -> int:
    """Record the splits, and return the size of the new frontier."""
    first, stop = w.state[g.FIRST], w.state[g.STOP]
    left = stop
    for node in range(first, stop):
        if w.floats[node * FLOAT_FIELDS + GAIN] == NO_GAIN:
            continue
        c = w.candidates[node - first, 0]
        write_split(w.nodes, w.floats, node, left, c[0], c[1], c[2], c[3], c[4], c[5])
        if trait(w, c[0], IS_CATEGORICAL):
            write_bitset(w.nodes, node, c, g.CANDIDATE_SETS)
        constrain_children(
            w.nodes, w.floats, w.terms, w.feature_metadata, w.groups, w.n_words, node
        )
        left += 2
    w.state[g.PARENTS] = first
    w.state[g.FIRST] = stop
    w.state[g.STOP] = left
    w.state[g.DEPTH] += 1
    return left - stop


@Kernel
def drop_unchosen(w: Growth, task: int, thread: int) -> int:
    w.state[g.STOP] = undo_unchosen(w.nodes, w.floats)
    return 0


@Kernel
def write_values(w: Growth, task: int, thread: int) -> int:
    for node in range(w.state[g.STOP]):
        w.values[node, 0] = step_of_node(w.nodes, w.floats, w.terms, node) * w.terms[STEP]
    return w.state[g.STOP]
