"""Sharing out a streamed fit's memory limit."""

import math
from dataclasses import replace
from typing import Any

from gpuensemble.data.categories.effects import MOST_FEATURES
from gpuensemble.data.categories.pooling import FEW_CATEGORIES
from gpuensemble.data.streams.sources import BLOCK_SHARE, block_bytes
from gpuensemble.data.streams.stream import Stream

# The sample of rows, and the rows on their way from the source.
N_BLOCKS = 2
# In bytes a row, the most that reading targets and weights and numbering levels take.
TARGET_BYTES = 32
WEIGHT_BYTES = 48
LEVEL_BYTES = 120


def has_limit(X: Any) -> bool:
    return isinstance(X, Stream) and X.budget.limit is not None


def preparation_bytes(X: Stream, n_targets: int, is_weighted: bool) -> int:
    """For each row."""
    n_bytes = TARGET_BYTES * n_targets + WEIGHT_BYTES * is_weighted
    return n_bytes + LEVEL_BYTES * bool(X.layout.encoding.categories) + encoder_bytes(X)


def encoder_bytes(X: Stream) -> int:
    """What a `CategoryEncoder` holds for each row: its categories, and features with slopes."""
    counts = [len(levels.names) for levels in X.layout.encoding.categories.values()]
    n_features = min(MOST_FEATURES * sum(n > FEW_CATEGORIES for n in counts), X.shape[1])
    return 4 * len(counts) + X.dtype.itemsize * n_features


def set_aside(X: Stream, n_bytes: int, least_left: int, peak: int, most_left: int = 0) -> Stream:
    """X with a limit that is lower by what the fit holds anyway.

    Refuses one that would leave less than `least_left`, or is below a `peak` without the bins.
    If the bins may turn out to need more, up to `most_left`, every refusal names a limit for that.
    """
    least, enough = (
        math.ceil(max(n_bytes + left, peak) / (1 - N_BLOCKS * BLOCK_SHARE))
        for left in (least_left, most_left)
    )
    X = replace(X, budget=X.budget._replace(enough=enough))
    X.budget.require(least)
    spent = n_bytes + N_BLOCKS * block_bytes(X.budget)
    return with_limit(X, (X.budget.limit or 0) - spent)


def with_limit(X: Stream, limit: int) -> Stream:
    whole = X.budget.spent + (X.budget.limit or 0)
    return replace(X, budget=X.budget._replace(limit=limit, spent=whole - limit))
