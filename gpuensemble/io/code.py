"""What stands in a loaded model for the user's code, which no file holds."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn

from gpuensemble.objectives.custom import CustomLoss

_METRICS = "sklearn.metrics."


@dataclass(frozen=True)
class Absent:
    """A function or a splitter by its name. Using it says how to put the real one back."""

    name: str

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            f"{self.name} is code, so it was not saved with this model. Give it to set_params "
            "before fitting again."
        )

    split = __call__


class AbsentLoss(Absent, CustomLoss):
    value = gradient = hessian = Absent.__call__


def name_of(thing: object) -> str:
    if isinstance(thing, Absent):
        return thing.name
    named: Any = thing if hasattr(thing, "__qualname__") else type(thing)
    if (named.__module__ or "").startswith(_METRICS) and _metric(named.__name__) is thing:
        return _METRICS + named.__name__
    return f"{named.__module__}.{named.__qualname__}"


def code_named(name: str) -> object:
    """Only scikit-learn's own metrics are looked up."""
    return (name.startswith(_METRICS) and _metric(name.removeprefix(_METRICS))) or Absent(name)


def _metric(name: str) -> FunctionType | None:
    from sklearn import metrics

    found = getattr(metrics, name) if name in metrics.__all__ else None
    return found if isinstance(found, FunctionType) else None
