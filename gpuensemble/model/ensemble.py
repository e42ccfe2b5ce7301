"""A fitted model, as trainers make it and as saving, export and inspection read it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.data.column_labels import Label
from gpuensemble.data.encoding import PLAIN, Encoding
from gpuensemble.model.links import IDENTITY, Link
from gpuensemble.model.trees import Trees


class Columns(NamedTuple):
    """What a fitted estimator knows of the columns of X and y."""

    n_features: int = 0  # 0 for a stack whose X was no table
    names: Sequence[str] | np.ndarray | None = None  # `feature_names_in_`
    labels: list[Label] | None = None  # a frame's column labels, if they are not all text
    categorical_features: list[int | str | bool] | None = None  # as the fit was given them
    encoding: Encoding = PLAIN
    classes: Sequence[np.ndarray] = ()  # of each output, for a classifier
    target_names: list[str] | None = None  # if y was a frame of several columns

    @property
    def feature_names(self) -> list[str]:
        if self.names is None:
            return [f"x{feature}" for feature in range(self.n_features)]
        return list(map(str, self.names))


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """The raw scores are `baseline + scale * sum(trees) / total_weight`, and `link` predicts."""

    trees: Trees
    baseline: np.ndarray  # (n_outputs,)
    link: Link = IDENTITY
    _: KW_ONLY
    scale: float = 1.0
    total_weight: float = 1.0
    columns: Columns = field(default_factory=Columns)
    names: Sequence[str] | None = None  # of the raw scores, if not after the targets or classes
    keeps_axis: bool = False  # whether a single output still has an axis in predictions
    grown: Trees | None = None  # the trees before their leaves became votes, or were weighted
    tree_weights: np.ndarray | None = None
    is_median: bool = False  # whether the trees' weighted median takes the place of their sum
    xgboost_objective: dict[str, object] | None = None  # None for the usual one of the link

    @property
    def n_outputs(self) -> int:
        return len(self.baseline)

    @property
    def output_names(self) -> list[str]:
        """Of the raw scores. Where every target has two classes, only the second has one."""
        if self.names is not None:
            return list(self.names)
        targets, names = self.columns.classes, self.columns.target_names or []
        # The columns of y need not be outputs: a survival model's are an event and a time.
        if len(names) != (n_targets := len(targets) or self.n_outputs):
            names = [f"y{k}" for k in range(n_targets)]
        if not targets:
            return list(names) if self.n_outputs > 1 else ["y"]
        skipped = int(all(len(classes) == 2 for classes in targets))
        return [
            f"{names[target]}={label}" if len(targets) > 1 else str(label)
            for target, classes in enumerate(targets)
            for label in classes.tolist()[skipped:]
        ]

    def sum_of_trees(self, backend: Backend, X: Matrix, start: np.ndarray | None = None) -> Array:
        """`start`, by default 0, plus the trees' values: (n_outputs, n_rows)."""
        xp = backend.xp
        sums = xp.zeros((self.n_outputs, X.shape[0]), dtype=xp.float64, device=backend.device)
        if start is not None:
            sums[...] = backend.from_host(start[:, None])
        self.trees.add(backend, X, sums, 0, self.trees.n_trees)
        return sums
