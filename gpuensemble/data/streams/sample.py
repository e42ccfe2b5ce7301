"""A sample of rows that is taken in passing. It makes the search for cuts quick, never inexact."""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw

# Of n rows, a sample has this many times the root of n.
ROOT_FACTOR = 12
LEAST_ROWS = 4096


class StreamSample(NamedTuple):
    """Each row has a random key. These are the rows whose keys are lowest."""

    values: np.ndarray  # (n_sampled, n_features)
    rows: np.ndarray
    keys: np.ndarray


class Sampler:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.n_rows, self.threshold = most_bytes, 0, DRAW_RANGE
        self.parts: list[StreamSample] = []
        self.n_held = 0

    def add(self, matrix: np.ndarray) -> None:
        self._lower_threshold(len(matrix), matrix)
        keys = draw(self.n_rows % DRAW_RANGE, np.arange(len(matrix)))
        (rows,) = np.nonzero(keys < self.threshold)
        self._keep(StreamSample(matrix[rows], rows, keys[rows]), len(matrix))

    def merge(self, later: "Sampler") -> None:
        """Take in the sampler of the next rows."""
        if later.n_rows:
            sample = later.sample()
            self._lower_threshold(later.n_rows, sample.values)
            self._keep(sample, later.n_rows)

    def sample(self) -> StreamSample:
        for i, part in enumerate(self.parts):
            self.parts[i] = StreamSample(*(x[part.keys < self.threshold] for x in part))
        self.parts = [StreamSample(*map(np.concatenate, zip(*self.parts, strict=True)))]
        self.n_held = len(self.parts[0].rows)
        return self.parts[0]

    def _lower_threshold(self, n_more: int, values: np.ndarray) -> None:
        n_rows = self.n_rows + n_more
        wanted = max(ROOT_FACTOR * math.isqrt(n_rows), LEAST_ROWS)
        self.size = min(wanted, self.most_bytes // (values.itemsize * values.shape[1]) + 1)
        self.threshold = min(self.threshold, DRAW_RANGE * self.size // n_rows + 1)

    def _keep(self, part: StreamSample, n_rows: int) -> None:
        self.parts.append(part._replace(rows=part.rows + self.n_rows))
        self.n_rows += n_rows
        self.n_held += len(part.rows)
        if self.n_held > 1.5 * self.size:
            self.sample()
