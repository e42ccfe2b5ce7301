"""Fits to rows that are not in memory at once."""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Self, cast

import numpy as np

from gpuensemble.backends import outgrows_gpu
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.backends.protocol.pages import Budget
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Estimator, Fit
from gpuensemble.data.frames import is_dask, is_frame, is_sparse_frame
from gpuensemble.data.streams import sources
from gpuensemble.data.streams.reading import Layout
from gpuensemble.data.streams.sources import LocalSource, Source
from gpuensemble.data.streams.survey import Opened, open_stream
from gpuensemble.distributed.source import ClusterSource, on_cluster

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]*)?)\s*([kmgt])(i?)b\s*", re.IGNORECASE)

VALID = {
    "memory_limit": valid.NONE
    | valid.Valid(
        'a number of bytes or a size such as "8GB" or "512MiB"',
        lambda x: valid.number("[)", 1, math.inf).holds(_as_bytes(x)),
    ),
    "temp_folder": valid.NONE
    | valid.Valid(
        "a folder that exists", lambda x: isinstance(x, str | os.PathLike) and os.path.isdir(x)
    ),
}
DOC = """memory_limit : int, str or None, default=None
        The memory that a fit may take on its device, in bytes or like "8GB". `X` is then read in
        blocks, and the bins that do not fit wait on disk, or for a GPU on the host.
    temp_folder : path or None, default=None
        Where such a fit puts its temporary files; by default the system's place."""


def takes_dask(fit: Fit) -> Fit:
    """For a `Streaming` estimator: if X is a Dask collection, `fit` gets a source in its place."""
    signature = inspect.signature(fit)

    @wraps(fit)
    def here_or_on_cluster(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dask(X):
            return fit(self, X, *args, **kwargs)
        if self.memory_limit is not None or self.temp_folder is not None:
            raise ValueError(
                "memory_limit and temp_folder do not apply to a Dask collection, whose workers "
                "have limits and folders of their own. Leave them unset."
            )
        with on_cluster(signature.bind(self, X, *args, **kwargs).arguments) as arguments:
            return fit(**arguments)

    return cast(Fit, here_or_on_cluster)


class Streaming(Estimator):
    """An estimator whose `fit` also takes a `Stream` for X."""

    # An estimator without these parameters has their defaults.
    memory_limit: Any = None
    temp_folder: Any = None

    def fit_batches(self, make_batches: Callable[[], Iterable[Any]], **arguments: Any) -> Self:
        """Fit to rows that come in batches. The model is the one that `fit` gives for all at once.

        Parameters
        ----------
        make_batches : callable
            Returns a fresh iterable of ``(X, y)`` or ``(X, y, sample_weight)``, as arrays or
            frames. It is called several times, and must give the same batches each time.
        **arguments
            The further arguments of `fit`.
        """
        needs_y = self.__sklearn_tags__().target_tags.required
        return self.fit(sources.of_batches(make_batches, needs_y), None, **arguments)

    def _read_training_rows(
        self, X: Any, y: Any, sample_weight: Any, goes_on: bool
    ) -> tuple[Matrix, Any, Any]:
        """As `_read_training_features`, with the targets and weights, which batches bring."""
        valid.check_parameters(self, VALID)
        source = self._source_of(X, y, sample_weight)
        if source is None:
            return self._read_training_features(X, y, goes_on), y, sample_weight
        if goes_on:
            self._check_same_categorical()
            opened = self._open_like_before(source, "X", fitting=True)
        else:
            opened = self._open(source, self._categorical_features)
        if opened.sample_weight is not None and sample_weight is not None:
            raise ValueError("The batches have weights, so sample_weight cannot be passed as well.")
        y = y if opened.y is None else opened.y
        if not goes_on:
            self._note_columns(opened.header, opened.X.shape[1], opened.X.layout.encoding, y)
        return opened.X, y, opened.sample_weight if sample_weight is None else sample_weight

    def _source_of(self, X: Any, y: Any, sample_weight: Any) -> Source | None:
        """Where the rows are to be streamed from, if they are."""
        if isinstance(X, LocalSource | ClusterSource):
            return X
        # A mapped file of one block is read at once anyway.
        is_mapped = isinstance(X, np.memmap) and X.nbytes > sources.BLOCK_BYTES
        if is_mapped or self.memory_limit is not None or self._outgrows_gpu(X):
            return sources.of_table(X, self._budget)
        return None

    def _outgrows_gpu(self, X: Any) -> bool:
        is_table = (isinstance(X, np.ndarray) and X.ndim == 2) or is_frame(X)
        return is_table and outgrows_gpu(self._device, X.shape) and not is_sparse_frame(X)

    def _open(self, source: Source, marks: Any, known: Layout | None = None) -> Opened:
        n_jobs = 1 if isinstance(source, ClusterSource) else self.n_jobs  # a run for each thread
        return open_stream(source, self._budget, n_jobs, marks, known)

    def _open_like_before(self, source: Source, name: str, fitting: bool) -> Opened:
        """A source whose columns are those of the fit."""
        known = Layout(self._column_labels, self.n_features_in_, self._encoding, fitting)
        opened = self._open(source, None, known)
        self._match_columns(np.empty((1, 1)) if opened.header is None else opened.header, name)
        return opened

    @property
    def _budget(self) -> Budget:
        limit, folder = self.memory_limit, self.temp_folder
        return Budget(limit and int(_as_bytes(limit)), folder and os.fspath(folder))


def _as_bytes(size: Any) -> Any:
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(size)):
        return size
    number, prefix, is_binary = match.groups()
    return float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
