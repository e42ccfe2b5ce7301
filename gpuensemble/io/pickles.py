"""Pickling and copying estimators.

A pickle holds an estimator's record, as a file does, and its other attributes. Parameters,
members and all else that may be code stay Python objects there, which pickle itself stores.
"""

import copy
import copyreg
import io
from collections.abc import Callable

import numpy as np
from sklearn.base import BaseEstimator

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base.estimator import Estimator
from gpuensemble.io import ensembles, estimators, legacy, versions
from gpuensemble.io.fields import Fields, Reader, Record, RefusedError, Writer

# The only key of the state that skops stores, for which MLflow asks by default.
FILE = "gpuensemble_file"


def register(
    unpickle: Callable[..., object], save: Callable[..., None], load: Callable[..., object]
) -> None:
    """Give `Estimator` its methods of pickling, which need packages that lie above its own."""

    def reduce(model: Estimator) -> tuple[object, ...]:
        kind, state = _public_base(type(model)), _own_state(model)
        contents: Record = {"attributes": state}
        if kind is not None and isinstance(state, dict):
            record, others = estimators.write(estimators.with_attributes(kind, state), Writer())
            contents = {"version": versions.newest(), "record": record, "attributes": others}
        target = estimators.tag_of(type(model)) or type(model)
        return unpickle, (target,), contents, None, None, unpickle

    def reduce_helper(helper: object) -> tuple[Callable[..., object], tuple[str, Record]]:
        fields = helper._asdict() if hasattr(helper, "_asdict") else vars(helper)
        return unpickle, (type(helper).__name__, fields)

    def get_state(model: Estimator) -> Record:
        """Pickle and copy never ask this of a fitted model. skops does, and gets it as a file."""
        if type(model) not in estimators.KINDS.values() or not ensembles.is_fitted(model):
            return BaseEstimator.__getstate__(model)
        save(model, file := io.BytesIO())
        return {FILE: np.frombuffer(file.getvalue(), np.uint8)}

    def set_state(model: Estimator, state: Record) -> None:
        if FILE not in state:
            _set_state(model, state)
        elif type(loaded := load(io.BytesIO(state[FILE].tobytes()))) is type(model):
            model.__dict__ = loaded.__dict__
        else:
            raise ValueError(f"The state of a {type(model).__name__} holds another estimator.")

    states = {"reduce": reduce, "getstate": get_state, "setstate": set_state}
    for name, method in (states | {"copy": _copy, "deepcopy": _copy}).items():
        setattr(Estimator, f"__{name}__", method)
    for helper in legacy.HELPERS.values():
        copyreg.pickle(helper, reduce_helper)


def restore(target: EstimatorLike, contents: Record) -> object:
    if isinstance(target, str) and target in legacy.HELPERS:
        return legacy.HELPERS[target](**contents)
    if isinstance(target, str | type):
        kind: EstimatorLike = (
            estimators.kinds_like(target)[target] if isinstance(target, str) else target
        )
        return kind.__new__(kind)
    target.__setstate__(_attributes(contents) if "record" in contents else contents["attributes"])
    return target


def _attributes(contents: Record) -> Record:
    record = contents["record"]
    try:
        versions.upgraded({"objects": [record]}, versions.checked(contents["version"]))
        return estimators.read(Fields(record, Reader(), "record"), contents["attributes"]).__dict__
    except RefusedError as error:
        raise ValueError(f"The pickle {error}") from None


def _own_state(model: EstimatorLike) -> Record:
    """Its attributes, or what a subclass makes of them."""
    is_exact = type(model) in estimators.KINDS.values()
    return BaseEstimator.__getstate__(model) if is_exact else model.__getstate__()


def _public_base(kind: type) -> EstimatorLike | None:
    return next(filter(estimators.tag_of, kind.__mro__), None)


def _set_state(model: Estimator, state: Record) -> None:
    """Release 0.2.0 pickled an estimator's attributes, and those arrive here."""
    if (kind := _public_base(type(model))) is not None:
        if legacy.is_old(state):
            state = _attributes(legacy.contents(kind.__name__, state))
        state = estimators.defaults_of(kind) | state
    super(Estimator, model).__setstate__(state)


def _copy(model: Estimator, memo: dict[int, object] | None = None) -> Estimator:
    """A shallow copy, or with a memo a deep one. Neither needs a record."""
    twin, state = type(model).__new__(type(model)), _own_state(model)
    if memo is not None:
        memo[id(model)] = twin
    twin.__setstate__(copy.copy(state) if memo is None else copy.deepcopy(state, memo))
    return twin
