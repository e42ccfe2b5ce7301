"""The arguments of the primitives of learning to rank."""

from typing import NamedTuple

from gpuensemble.aliases import Array


class QueryLayout(NamedTuple):
    """The rows listed query by query. A *position* is a place in that list. Arrays are int64."""

    rows: Array  # by position
    queries: Array  # by position, counted from 0
    starts: Array  # each query's first position, and then the number of rows
    largest: int  # the most rows of a query


class PairWeights(NamedTuple):
    """What a ranking is worth, and what swapping two of its rows changes. Arrays are float64.

    A query's pairs are those whose upper row is among its first `truncation`. The swap changes the
    query's metric by `scale * min(abs(difference of gains), 1) * (upper - lower)`.
    """

    truncation: int
    gains: Array  # by row
    scales: Array  # by query
    upper: Array  # by position, for the upper row of a pair
    lower: Array  # likewise; for rows whose gains differ, 0 <= upper - lower <= 32
    credits: Array  # by position, for each unit of gain there
