"""A booster's answer for a few rows, in one call of a kernel.

Serving a row takes about a microsecond of walking. The way through `Predictor.add` and
`Backend.softmax` gives the same bits, but spends several times that in Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuensemble.backends.cpu.backend import CpuBackend
from gpuensemble.backends.cpu.pointwise import softmax_rows
from gpuensemble.backends.cpu.predict.traversal import Walk, add_values, dense_value, walk_rows
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Direct, inlined
from gpuensemble.backends.cpu.runtime.records import Borrowed, Record
from gpuensemble.backends.rules.elementary import sigmoid
from gpuensemble.backends.rules.losses import identity


@inlined
def two_shares(raw: np.ndarray) -> None:
    n_rows = raw.shape[1]
    for row in range(n_rows):
        chance = sigmoid(get(raw, row))
        put(raw, row, 1.0 - chance)
        put(raw, n_rows + row, chance)


@inlined
def many_shares(raw: np.ndarray) -> None:
    softmax_rows(raw, 0, raw.shape[1], raw, 0)


class FewRows:
    """X is a NumPy matrix of 1 to `FEW_ROWS` rows, and `baseline` has a float64 for each output."""

    # So few rows never start a thread, which lets all callers share a backend.
    backend = CpuBackend(1)

    def __init__(self, trees: Record) -> None:
        self._trees, self._n_trees = trees, len(trees.fields.nodes.fields.output)
        self._scoring: dict[np.dtype, Direct] = {}
        self._sharing: dict[np.dtype, Direct] = {}

    def _bind(
        self, known: dict[np.dtype, Direct], X: np.ndarray, link: Callable[..., Any]
    ) -> Direct:
        baseline, out = Borrowed(np.empty(0)), Borrowed(np.empty((0, 0)))
        walk = Walk(self._trees, Borrowed(X), dense_value, add_values, link, baseline, out, 0, 0, 0)
        return known.setdefault(X.dtype, walk_rows.direct(Record(walk)))

    def scores(self, X: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        """The raw scores after all trees: (n_outputs, n_rows)."""
        run, pack = self._scoring.get(X.dtype) or self._bind(self._scoring, X, identity)
        raw = np.empty((len(baseline), len(X)))
        words = pack(self._trees.address, id(X), id(baseline), id(raw), 0, self._n_trees, len(X))
        run(words, None, None)
        return raw

    def shares(self, X: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        """The classes' probabilities under the log loss: (n_rows, n_classes)."""
        n_classes = len(baseline) if len(baseline) > 1 else 2
        run, pack = self._sharing.get(X.dtype) or self._bind(
            self._sharing, X, two_shares if n_classes == 2 else many_shares
        )
        out = np.empty((n_classes, len(X)))
        words = pack(self._trees.address, id(X), id(baseline), id(out), 0, self._n_trees, len(X))
        run(words, None, None)
        return out.T
