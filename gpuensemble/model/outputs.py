"""How the values of a leaf stand for classes or numeric targets."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuensemble.aliases import Array
from gpuensemble.backends.rules.ops import to_int


class Outputs(NamedTuple):
    """A leaf holds each numeric target's mean, or each output's class probabilities in turn.

    If every output has two classes, only the second's probability is held. *Scores* are such
    values, or means of them, with shape (width, n).
    """

    n_outputs: int
    n_classes: tuple[int, ...] = ()  # empty for numeric targets

    @property
    def is_binary(self) -> bool:
        return set(self.n_classes) == {2}

    @property
    def width(self) -> int:
        return sum(self.n_classes) if self.n_classes and not self.is_binary else self.n_outputs

    @property
    def n_shared(self) -> int:
        """How many rows at the head of a table's values are shared by its pure leaves."""
        return self.n_classes[0] if len(self.n_classes) == 1 else 0

    def pure_values(self) -> np.ndarray:
        """Those rows, one for each class."""
        if not self.n_shared:
            return np.empty((0, self.width))
        return self.one_hot(np.arange(self.n_shared)[:, None])

    def by_output(self, scores: Array) -> list[Array]:
        """Each output's probabilities (n_classes, n), or its values (1, n)."""
        if self.is_binary:
            xp = array_namespace(scores)
            return [xp.stack([1.0 - scores[i, :], scores[i, :]]) for i in range(self.n_outputs)]
        bounds = accumulate(self.n_classes or (1,) * self.n_outputs, initial=0)
        return [scores[begin:end, :] for begin, end in pairwise(bounds)]

    def best(self, scores: Array) -> Array:
        """The index of the likeliest class, the first of equals: (n, n_outputs)."""
        if self.is_binary:
            return to_int(scores > 0.5).T
        xp = array_namespace(scores)
        return xp.stack([xp.argmax(part, axis=0) for part in self.by_output(scores)], axis=1)

    def one_hot(self, classes: np.ndarray) -> np.ndarray:
        """Values (n, width) that are certain of the given classes (n, n_outputs)."""
        if self.is_binary:
            return classes.astype(np.float64)
        value = np.zeros((len(classes), self.width))
        np.put_along_axis(value, classes + np.cumsum((0, *self.n_classes[:-1])), 1.0, axis=1)
        return value
