"""Estimators that also fit to rows that are not in memory at once.

The code that reads such rows is imported only when they come.
"""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from gpuensemble.aliases import ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends import backend_of, outgrows_gpu
from gpuensemble.backends.protocol import memory
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.dask import dask_module
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Estimator, Fit
from gpuensemble.data.frames import is_dask, is_frame, is_sparse_frame
from gpuensemble.data.matrix import Features, Source, as_features

if TYPE_CHECKING:
    from gpuensemble.data.streams.scan import OpenStream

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


def takes_dask(fit: Fit) -> Fit:
    """For a `Streaming` estimator: if X is a Dask collection, `fit` gets a `Source` instead."""
    signature = inspect.signature(fit)

    @wraps(fit)
    def dispatch(self: EstimatorLike, X: TableLike, *args: object, **kwargs: object) -> object:
        if type(X) is np.ndarray or not is_dask(X):
            return fit(self, X, *args, **kwargs)
        if not self._fits_on_dask:
            self._refuse_dask(X, "X", "fit")
        if self.memory_limit is not None or self.temp_folder is not None:
            raise ValueError(
                "memory_limit and temp_folder do not apply to a Dask collection, whose workers "
                "have limits and folders of their own. Leave them unset."
            )
        given = signature.bind(self, X, *args, **kwargs).arguments
        with dask_module("fit").on_cluster(given) as arguments:
            return fit(**arguments)

    return cast(Fit, dispatch)


class Streaming(Estimator):
    """An estimator whose `fit` also takes a `Source` for X."""

    # An estimator without these parameters has their defaults.
    memory_limit: float | str | None = None
    temp_folder: str | os.PathLike[str] | None = None
    _fits_on_dask = True

    @document()
    def fit_batches(
        self, make_batches: Callable[[], Iterable[TableLike]], **arguments: ArrayLike
    ) -> Self:
        """Fit to rows that come in batches. The model is the one that `fit` gives for all at once.

        Parameters
        ----------
        make_batches : callable
            Returns a fresh iterable of ``(X, y)`` or ``(X, y, sample_weight)``, as arrays or
            frames. It is called several times, and must give the same batches each time.
        **arguments : dict
            The further arguments of `fit`.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        from gpuensemble.data.streams.sources import of_batches

        needs_y = self.__sklearn_tags__().target_tags.required
        return self.fit(of_batches(make_batches, needs_y), None, **arguments)

    def _read_training_rows(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike, goes_on: bool
    ) -> tuple[Features, ArrayLike, ArrayLike]:
        """As `_read_training_features`, with the targets and weights, which batches bring."""
        valid.check_parameters(self, VALID)
        if not self._is_streamed(X):
            return as_features(self._read_training_features(X, y, goes_on)), y, sample_weight
        if goes_on:
            self._check_same_categorical()
        features, own_y, own_weights, header = self._open_stream(X, "X", is_known=goes_on)
        if own_weights is not None and sample_weight is not None:
            raise ValueError("The batches have weights, so sample_weight cannot be passed as well.")
        y = y if own_y is None else own_y
        if not goes_on:
            self._note_columns(header, features.shape[1], features.parts[0].schema.encoding, y)
        return features, y, own_weights if sample_weight is None else sample_weight

    def _read_validation_features(self, X_val: TableLike) -> Features:
        if isinstance(X_val, Source):
            return self._open_stream(X_val, "X_val", is_known=True).features
        return as_features(self._read_features(X_val, "X_val"))

    def _is_streamed(self, X: TableLike) -> bool:
        # A mapped file of one block is read at once anyway.
        is_mapped = isinstance(X, np.memmap) and X.nbytes > memory.BLOCK_BYTES
        if isinstance(X, Source) or is_mapped or self.memory_limit is not None:
            return True
        is_table = X.ndim == 2 if isinstance(X, np.ndarray) else is_frame(X)
        return is_table and outgrows_gpu(self._device, X.shape) and not is_sparse_frame(X)

    def _open_stream(self, X: TableLike, name: str, is_known: bool) -> "OpenStream":
        """Scan a source or a table. If its schema `is_known`, it must be that of the fit."""
        from gpuensemble.data.streams import reading, scan, sources

        budget = self._budget
        source = X if isinstance(X, sources.BatchSource) else sources.of_table(X, budget)
        if not is_known:
            return scan.open_stream(source, budget, self.n_jobs, self._categorical_features)
        known = reading.Schema(
            self._column_labels, self.n_features_in_, self._encoding, name == "X"
        )
        opened = scan.open_stream(source, budget, self.n_jobs, None, known)
        self._match_columns(np.empty((1, 1)) if opened.header is None else opened.header, name)
        return opened

    @property
    def _budget(self) -> memory.MemoryBudget:
        limit = int(_as_bytes(self.memory_limit)) if self.memory_limit else None
        return memory.MemoryBudget(limit, os.fspath(self.temp_folder) if self.temp_folder else None)


def as_table(X: TableLike, features: Features) -> TableLike:
    """Return the X of a fit for a splitter: as given, or for a source a matrix of its shape."""
    return features.placeholder if isinstance(X, Source) else X


def home_of(X: TableLike, features: Features) -> Backend:
    """Return the backend on which the user holds X, and on which their metrics get arrays."""
    return backend_of(X if type(X) is np.ndarray else features.placeholder)


def _as_bytes(size: float | str) -> float | str:
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(size)):
        return size
    number, prefix, is_binary = match.groups()
    return float(number) * (1024 if is_binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
