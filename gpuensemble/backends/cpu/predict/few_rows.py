"""A booster's prediction for a few rows, in one call of a kernel.

Traversing the trees for a row takes about a microsecond. `Predictor.add` and `Backend.softmax`
give the same bits, but spend several times that in Python.
"""

from collections.abc import Callable

import numpy as np

from gpuensemble.backends.cpu.pointwise import softmax_rows
from gpuensemble.backends.cpu.predict.predictor import CpuPredictor
from gpuensemble.backends.cpu.predict.traversal import add_values, no_link, traverse_rows
from gpuensemble.backends.cpu.runtime.intrinsics import get, put
from gpuensemble.backends.cpu.runtime.jit import Direct
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import sigmoid


def binary_probabilities(raw: np.ndarray) -> None:
    n_rows = raw.shape[1]
    for row in range(n_rows):
        positive = sigmoid(get(raw, row))
        put(raw, row, 1.0 - positive)
        put(raw, n_rows + row, positive)


def multiclass_probabilities(raw: np.ndarray) -> None:
    softmax_rows(raw, 0, raw.shape[1], raw, 0)


class FewRows:
    """X is a NumPy matrix of 1 to `FEW_ROWS` rows, and `baseline` has a float64 for each output."""

    def __init__(self, backend: Backend, predictor: CpuPredictor) -> None:
        self.backend = backend  # so few rows never start a thread, which lets callers share it
        self._predictor, self._trees, self._n_trees = predictor, predictor.trees, predictor.n_trees
        self._raw: dict[np.dtype, Direct] = {}
        self._linked: dict[np.dtype, Direct] = {}

    def _bind(self, calls: dict[np.dtype, Direct], X: np.ndarray, link: Callable) -> Direct:
        like = self._predictor.traversal(X, add_values, np.empty((0, 0)), range(0), 0)
        return calls.setdefault(X.dtype, traverse_rows.direct(like._replace(link=link)))

    def scores(self, X: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        """The raw scores after all trees: (n_outputs, n_rows)."""
        run, pack = self._raw.get(X.dtype) or self._bind(self._raw, X, no_link)
        raw = np.empty((len(baseline), len(X)))
        words = pack(self._trees.address, id(X), id(baseline), id(raw), 0, self._n_trees, len(X))
        run(words, None, None)
        return raw

    def probabilities(self, X: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        """The classes' probabilities under the log loss: (n_rows, n_classes)."""
        n_classes = len(baseline) if len(baseline) > 1 else 2
        link = binary_probabilities if n_classes == 2 else multiclass_probabilities
        run, pack = self._linked.get(X.dtype) or self._bind(self._linked, X, link)
        out = np.empty((n_classes, len(X)))
        words = pack(self._trees.address, id(X), id(baseline), id(out), 0, self._n_trees, len(X))
        run(words, None, None)
        return out.T
