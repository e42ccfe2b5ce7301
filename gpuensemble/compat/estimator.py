"""The base of the other libraries' scikit-learn estimators."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets

from gpuensemble.aliases import ArrayLike
from gpuensemble.compat.booster import BaseBooster
from gpuensemble.compat.data import on_host
from gpuensemble.compat.parameters import Parameters


class PeerEstimator(BaseEstimator):
    """An estimator that also takes, as keywords, any parameter of the library's `train`."""

    _Booster: BaseBooster
    _keywords: tuple[str, ...] = ()

    def _keep_parameters(self, arguments: Parameters) -> None:
        """Store the `locals()` of `__init__`."""
        del arguments["self"]
        keywords = arguments.pop("kwargs")
        self.__dict__.update(arguments)
        self.set_params(**keywords)

    def get_params(self, deep: bool = True) -> Parameters:
        """The parameters, with any further keywords."""
        return {
            name: getattr(self, name) for name in _names(cast(type, type(self))) + self._keywords
        }

    def set_params(self, **params: object) -> Self:
        """Set parameters, or further keywords."""
        if new := tuple(name for name in params if name not in self.get_params()):
            self._keywords += new
        self.__dict__.update(params)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_Booster" in vars(self)

    def _fitted_booster(self) -> BaseBooster:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._Booster

    @property
    def n_features_in_(self) -> int:
        """The number of features."""
        return self._fitted_booster().estimator.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features, if the fit had any."""
        if (names := self._fitted_booster().feature_names) is None:
            raise AttributeError("feature_names_in_ needs a fit to features with names.")
        return np.array(names, dtype=object)


@cache
def _names(kind: type) -> tuple[str, ...]:
    """Of the parameters of a class and its bases, to which it passes its keywords."""
    found = (
        parameter.name
        for base in kind.__mro__[:-1]
        if "__init__" in vars(base)
        for parameter in list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    )
    return tuple(sorted(set(found)))


def classes_of(y: ArrayLike) -> np.ndarray:
    if y is None:
        raise ValueError("A classifier requires y to be passed, but the target y is None.")
    y = on_host(y)
    classes = np.array(sorted(set(y.flat)), object) if y.dtype == object else np.unique(y)
    check_classification_targets(classes[:20])
    return classes


def class_indices(y: ArrayLike, classes: np.ndarray) -> np.ndarray:
    y = on_host(y)
    indices = np.minimum(np.searchsorted(classes, y), len(classes) - 1)
    if (is_unknown := classes[indices] != y).any():
        raise ValueError(f"There are labels that y lacks: {np.unique(y[is_unknown]).tolist()}.")
    return indices


def both_columns(p: np.ndarray) -> np.ndarray:
    return np.column_stack([1 - p, p]) if p.ndim == 1 else p


def entry(by_set: Sequence[ArrayLike] | Mapping[int, ArrayLike] | None, number: int) -> ArrayLike:
    """A validation set's entry in an argument such as `eval_sample_weight`, or None."""
    if by_set is None:
        return None
    return (by_set if isinstance(by_set, Mapping) else dict(enumerate(by_set))).get(number)
