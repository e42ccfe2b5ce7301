"""The best of the candidates that the threads of a warp or a block hold."""

from typing import NamedTuple

import numpy as np

from gpuensemble.backends.cuda.runtime.language import (
    WARP,
    block_size,
    int32,
    shared_array,
    shuffle_xor,
    sync_block,
    thread_index,
    unrolled,
)
from gpuensemble.backends.cuda.runtime.threads import WARP_BITS, lane_index


class Choice(NamedTuple):
    score: float
    rank: int  # int32: the lowest wins a tie


def better(a: Choice, b: Choice) -> Choice:
    if b.score > a.score or (b.score == a.score and b.rank < a.rank):
        return b
    return a


def best_in_warp(choice: Choice) -> Choice:
    for step in unrolled(WARP_BITS):
        score = shuffle_xor(choice.score, 1 << step)
        choice = better(choice, Choice(score, shuffle_xor(choice.rank, 1 << step)))
    return choice


def best_in_block(choice: Choice) -> Choice:
    scores = shared_array(np.float64, WARP)
    ranks = shared_array(np.int32, WARP)
    choice = best_in_warp(choice)
    if lane_index() == 0:
        scores[thread_index() >> WARP_BITS] = choice.score
        ranks[thread_index() >> WARP_BITS] = choice.rank
    sync_block()
    for warp in range(block_size() >> WARP_BITS):
        choice = better(choice, Choice(scores[warp], int32(ranks[warp])))
    sync_block()
    return choice
