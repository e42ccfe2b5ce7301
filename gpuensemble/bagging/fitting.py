"""Fitting clones of any estimator on the host, in parallel where that pays."""

import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from gpuensemble.aliases import ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends.jobs import within_reason
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base.foreign import fit_to_repeats, seeded_clone, take_columns, take_metadata
from gpuensemble.base.progress import Progress
from gpuensemble.data.dataset import Dataset
from gpuensemble.forest.members import MemberBatch
from gpuensemble.tree.sampling import RowSampler

# About what it costs to start worker processes that import scikit-learn.
START_SECONDS = 2.0


def fit_members(
    backend: Backend,
    data: Dataset,
    batch: MemberBatch,
    n_jobs: int | None,
    progress: Progress,
    metadata: Mapping[str, ArrayLike],
) -> list[EstimatorLike]:
    """The members in order, as many as `progress` allows. Classifiers learn class indices."""
    # Cancelling joblib's work kills its processes, so it is given no more and left to finish.
    wanted = takewhile(lambda _: not progress.is_over, batch.numbers)
    fit = partial(_fit, take_metadata(dict(metadata), data.n_given, data.kept_on_host()))
    fitted, members = [], _members(backend, data, batch, wanted, n_jobs, fit)
    progress.start(len(batch.numbers), "member")
    try:
        for member in members:
            if not progress.is_over:
                fitted.append(member)
                progress.advance()
    finally:
        # joblib warns of the work that an interrupt cancels.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            members.close()
    return fitted


def _members(
    backend: Backend,
    data: Dataset,
    batch: MemberBatch,
    numbers: Iterator[int],
    n_jobs: int | None,
    fit: Callable[..., EstimatorLike],
) -> Generator[EstimatorLike, None, None]:
    y = data.y.astype(np.int64) if data.classes else data.y
    y = y[:, 0] if y.shape[1] == 1 else y
    is_weighted = batch.rows.is_whole and data.weights.as_integers() is not None
    if is_weighted and not has_fit_parameter(batch.template, "sample_weight"):
        raise ValueError(
            f"{type(batch.template).__name__} takes no sample_weight, so the weights can act only "
            "through the drawing of rows: set bootstrap=True."
        )
    sampler = RowSampler(backend, batch.rows)

    def arguments(number: int) -> tuple[Any, ...]:
        own = range(number, number + 1)
        counts = sampler.counts(own)[0]
        weights = data.weights.times(counts.astype(np.float64)) if is_weighted else counts
        member = seeded_clone(batch.template, batch.columns.seed, number)
        return member, data.X, y, weights, batch.columns.of(own)[0]

    if n_jobs is None:
        # The second fit tells the time, as the first may load libraries.
        for number in islice(numbers, 2):
            began = time.perf_counter()
            yield fit(*arguments(number))
        n_jobs = -1 if (time.perf_counter() - began) * len(batch.numbers[2:]) > START_SECONDS else 1
    yield from Parallel(within_reason(n_jobs), return_as="generator")(
        delayed(fit)(*arguments(n)) for n in numbers
    )


def _fit(
    metadata: dict[str, ArrayLike],
    member: EstimatorLike,
    X: TableLike,
    y: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
) -> EstimatorLike:
    X = take_columns(X, columns)
    if has_fit_parameter(member, "sample_weight"):
        member.fit(X, y, sample_weight=weights, **metadata)
    else:
        fit_to_repeats(member, X, y, weights, **metadata)
    return member
