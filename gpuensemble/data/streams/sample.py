"""A sample of rows that is taken in passing. It makes the search for cuts quick, never inexact."""

import math
from typing import NamedTuple

import numpy as np

from gpuensemble.backends.rules.sampling import DRAW_RANGE, draw

# Of n rows, a sample has this many times the root of n.
ROOT_FACTOR = 12
LEAST_ROWS = 4096


class Sample(NamedTuple):
    """Each row has a random ticket. These are the rows whose tickets are lowest."""

    values: np.ndarray  # (n_sampled, n_features)
    rows: np.ndarray
    tickets: np.ndarray


class Sampler:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.n_rows, self.bar = most_bytes, 0, DRAW_RANGE
        self.parts: list[Sample] = []
        self.n_held = 0

    def see(self, matrix: np.ndarray) -> None:
        self._lower_bar(len(matrix), matrix)
        tickets = draw(self.n_rows % DRAW_RANGE, np.arange(len(matrix)))
        (rows,) = np.nonzero(tickets < self.bar)
        self._keep(Sample(matrix[rows], rows, tickets[rows]), len(matrix))

    def add(self, later: Sample, n_rows: int) -> None:
        """Take in the sample of the next rows."""
        self._lower_bar(n_rows, later.values)
        self._keep(later, n_rows)

    def sample(self) -> Sample:
        for i, part in enumerate(self.parts):
            self.parts[i] = Sample(*(x[part.tickets < self.bar] for x in part))
        self.parts = [Sample(*map(np.concatenate, zip(*self.parts, strict=True)))]
        self.n_held = len(self.parts[0].rows)
        return self.parts[0]

    def _lower_bar(self, n_more: int, values: np.ndarray) -> None:
        n_rows = self.n_rows + n_more
        wanted = max(ROOT_FACTOR * math.isqrt(n_rows), LEAST_ROWS)
        self.size = min(wanted, self.most_bytes // (values.itemsize * values.shape[1]) + 1)
        self.bar = min(self.bar, DRAW_RANGE * self.size // n_rows + 1)

    def _keep(self, part: Sample, n_rows: int) -> None:
        self.parts.append(part._replace(rows=part.rows + self.n_rows))
        self.n_rows += n_rows
        self.n_held += len(part.rows)
        if self.n_held > 1.5 * self.size:
            self.sample()
