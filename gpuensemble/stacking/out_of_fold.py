"""The stack's first layer: each member predicts the rows that it was not fitted to."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from gpuensemble.aliases import Array, EstimatorLike
from gpuensemble.backends.jobs import within_reason
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base.progress import Progress
from gpuensemble.data.folds import Fold
from gpuensemble.stacking.members import (
    FitArguments,
    FitData,
    FittedModel,
    PredictionReader,
    StackMember,
    fit_model,
)
from gpuensemble.stacking.tables import table_backend


class MemberSpec(NamedTuple):
    """How to fit a member."""

    reader: PredictionReader
    template: EstimatorLike
    arguments: FitArguments


class Coverage:
    """The rows that some fold holds out."""

    def __init__(self, folds: list[Fold], n_rows: int) -> None:
        self._folds = folds
        counts = np.bincount(np.concatenate([fold.test for fold in folds]), minlength=n_rows)
        self.rows = np.flatnonzero(counts)
        self._counts, self._number = counts[self.rows], np.cumsum(counts > 0) - 1

    def mean(self, backend: Backend, by_fold: list[Array]) -> Array:
        """For each of those rows, the mean of its folds' scores."""
        xp = backend.xp
        shape = len(self.rows), by_fold[0].shape[1]
        total = xp.zeros(shape, dtype=xp.float64, device=backend.device)
        for fold, scores in zip(self._folds, by_fold, strict=True):
            # The standard cannot scatter: each row takes its own score, or a row of zeros.
            source = np.zeros(len(self.rows), dtype=np.int64)
            source[self._number[fold.test]] = np.arange(1, len(fold.test) + 1)
            padded = xp.concat([xp.zeros_like(scores[:1, :]), scores])
            total += xp.take(padded, backend.from_host(source), axis=0)
        return total / backend.from_host(self._counts[:, None].astype(np.float64))


def fit_members(
    specs: list[MemberSpec],
    data: FitData,
    folds: list[Fold],
    coverage: Coverage,
    refit: bool,
    n_jobs: int | None,
    progress: Progress,
) -> Iterator[tuple[StackMember, Array]]:
    """Each member with its columns for the covered rows. None is begun after `progress` ends."""
    backend = table_backend(data.X.values)
    steps: list[Fold | None] = [*folds, None] if refit else [*folds]

    def jobs() -> Iterator[object]:
        for spec in specs:
            if progress.is_over:
                return
            yield from (delayed(fit_fold)(spec, data, fold, refit) for fold in steps)

    progress.start(len(specs) * len(steps), "fit")
    # Device memory belongs to this process.
    sharing = None if backend.name == "cpu" else "sharedmem"
    models, by_fold = [], []
    n_jobs = n_jobs and within_reason(n_jobs)
    results = Parallel(n_jobs, require=sharing, return_as="generator")(jobs())
    for number, (model, scores) in enumerate(results):
        models += [] if model is None else [model]
        by_fold += [] if scores is None else [scores]
        progress.advance()
        member, step = divmod(number, len(steps))
        if step == len(steps) - 1:
            reader = specs[member].reader
            with backend.active():
                columns = reader.finish(backend, coverage.mean(backend, by_fold))
            yield StackMember(reader, models), columns
            models, by_fold = [], []


def fit_fold(
    spec: MemberSpec, data: FitData, fold: Fold | None, refit: bool
) -> tuple[FittedModel | None, Array | None]:
    """The model if the stack keeps it, and its scores for the held-out rows if there are any."""
    try:
        model = fit_model(spec.template, data, spec.arguments, fold and fold.train)
        if fold is None:
            return model, None
        return None if refit else model, spec.reader.scores(model, data.X, fold.test)
    except Exception as error:
        error.add_note(f"This happened in the stack's {spec.reader.name}.")
        raise
