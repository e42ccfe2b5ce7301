"""The only way into `gpuensemble.distributed`, which is imported once a Dask collection arrives."""

from importlib import import_module
from types import ModuleType

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.data.frames import is_dask
from gpuensemble.extras import needs_extra


def dask_module(name: str) -> ModuleType:
    """Import "fit" or "predict" from `gpuensemble.distributed`."""
    with needs_extra("dask", "A Dask collection"):
        return import_module(f"gpuensemble.distributed.{name}")


def predict_for_score(
    model: EstimatorLike,
    method: str,
    X: TableLike,
    y: ArrayLike,
    sample_weight: ArrayLike,
    offset: ArrayLike = None,
    **more: ArrayLike,
) -> tuple[Array, ...]:
    """Call a method that answers row by row. Return its result and the vectors, in memory."""
    vectors = {"y": y, "sample_weight": sample_weight, **more}
    if is_dask(X):
        return dask_module("predict").collect(model, method, X, offset, vectors)
    keywords = {} if offset is None else {"offset": offset}
    return getattr(model, method)(X, **keywords), *vectors.values()
