"""Checks of the estimators inside an estimator."""

from collections.abc import Iterable
from typing import Any

from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Classifier, Estimator
from gpuensemble.io.fields import Fields


def is_fitted(model: Estimator) -> bool:
    return hasattr(model, "n_features_in_") or hasattr(model, "final_estimator_")


def check_member(fields: Fields, member: Any, method: str, n_features: int | None) -> None:
    """Of another library's estimator, only the method can be checked."""
    fields.require(hasattr(member, method), f"the estimator has no {method}")
    if isinstance(member, Estimator):
        fits = n_features is None or getattr(member, "n_features_in_", n_features) == n_features
        fields.require(is_fitted(member) and fits, "the estimator is not fitted to these columns")


def check_labels(fields: Fields, members: Iterable[Any], labels: Iterable[Any]) -> None:
    """That our classifiers among them answer only with labels that their ensemble can look up."""
    known = set(labels)
    for member in {id(member): member for member in members}.values():
        if isinstance(member, Classifier):
            are_known = (known.issuperset(one.tolist()) for one in member._classes_by_output())
            fields.require(all(are_known), "an estimator has classes that the ensemble lacks")


def read_n_jobs(fields: Fields) -> int | None:
    n_jobs = fields.value("n_jobs")
    fields.require(valid.N_JOBS.holds(n_jobs), "n_jobs is bad")
    return n_jobs
