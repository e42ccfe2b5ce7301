"""The steps of an estimator's `predict`, one at a time, for inspection and export."""

import copy

from gpuensemble.aliases import Array, EstimatorLike, TableLike
from gpuensemble.backends import prediction_backend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix


def match_columns(model: EstimatorLike, X: TableLike) -> TableLike:
    """A frame with just the columns of the fit, in their order; anything else as it is."""
    return model._match_columns(X, "X")


def read(model: EstimatorLike, X: TableLike, name: str = "X", fitting: bool = False) -> Matrix:
    """X as the trees see it, or if `fitting` with each category as its position."""
    return model._read_features(X, name, fitting)


def prepare(model: EstimatorLike, X: TableLike) -> tuple[Backend, Matrix]:
    """The backend that predicts, and X."""
    return model._prepare(X)


def shap_backend(model: EstimatorLike, X: Matrix, gpu_rows: int, n_trees: int) -> Backend:
    """The backend that explains X. From `gpu_rows` host rows on, that is the model's GPU."""
    return prediction_backend(model._device, X, model.n_jobs, gpu_rows, ("shap", n_trees))


def scores(model: EstimatorLike, backend: Backend, X: Matrix) -> Array:
    """A booster's raw scores, or the members' mean scores: (n_outputs, n_rows)."""
    return (getattr(model, "_raw_scores", None) or model._mean_scores)(backend, X)


def with_scores(model: EstimatorLike, backend: Backend, given: Array) -> EstimatorLike:
    """A copy of the model that takes these for its `scores`, whatever X it gets."""
    twin = copy.copy(model)
    twin._prepare = lambda X: (backend, given.T)
    twin._raw_scores = twin._mean_scores = lambda *_: given
    twin._as_few_rows = lambda X: None
    return twin
