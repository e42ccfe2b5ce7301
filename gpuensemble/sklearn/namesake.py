"""Tools such as `partial_dependence` and shap ask whether a model is of scikit-learn's class."""

from typing import TypeVar

import sklearn.ensemble

Kind = TypeVar("Kind", bound=type)


def namesake(kind: Kind) -> Kind:
    """Register a class as scikit-learn's of that name. It inherits a docstring if it has none."""
    kind.__doc__ = kind.__doc__ or kind.__bases__[-1].__doc__
    return getattr(sklearn.ensemble, kind.__name__).register(kind)
