"""Reading another library's parameters, and the plan of a fit that comes of them."""

import ast
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gpuensemble.base.parameters import draw_seed
from gpuensemble.compat.objectives import Objective
from gpuensemble.data.binning import MAX_BINS

Parameters: TypeAlias = dict[str, Any]
T = TypeVar("T")


class Table(NamedTuple):
    """All the parameters of a library. Names and aliases are separated by spaces."""

    library: str
    names: Mapping[str, str]  # of those that are translated, by our name
    defaults: Parameters  # of those, if not None
    refused: Mapping[str, tuple[object, ...]]  # but for these values
    approximated: Mapping[str, tuple[object, ...]]  # tune what gpuensemble does in its own way
    harmless: str  # cannot change the model

    def read(self, params: Parameters) -> Parameters:
        """The translated parameters, by our names."""
        return {
            ours: next(
                (params[name] for name in names.split() if params.get(name) is not None),
                self.defaults.get(ours),
            )
            for ours, names in self.names.items()
        }

    def check(self, params: Parameters) -> None:
        """Refuse, or warn of, all that `read` leaves out and that may matter."""
        given = {name: value for name, value in params.items() if value is not None}
        for name in " ".join([*self.names.values(), self.harmless]).split():
            given.pop(name, None)
        for setting, choices in _take_unusual(given, self.refused):
            hint = f" It takes {' or '.join(map(repr, choices))}." if choices else ""
            raise ValueError(f"gpuensemble does not support {self.library}'s {setting}.{hint}")
        for setting, _ in _take_unusual(given, self.approximated):
            warnings.warn(
                f"{setting} has no effect, since gpuensemble bins and splits in its own way. The "
                f"model may differ from {self.library}'s.",
                stacklevel=3,
            )
        if given:
            warnings.warn(
                f"{self.library} has no parameters {sorted(given)}, so they have no effect.",
                stacklevel=3,
            )

    def choose(self, kind: str, name: str, choices: Mapping[str, T]) -> T:
        if name not in choices:
            raise ValueError(
                f"gpuensemble does not support the {kind} {name!r}. Of {self.library}'s, it has "
                f"{', '.join(choices)}."
            )
        return choices[name]


def _take_unusual(
    given: Parameters, usual: Mapping[str, tuple[object, ...]]
) -> Iterable[tuple[str, tuple[object, ...]]]:
    for names, choices in usual.items():
        for name in given.keys() & names.split():
            value = given.pop(name)
            if np.size(value) and (np.ndim(value) or from_text(value) not in choices):
                yield f"{name}={value!r}", choices


class Plan(NamedTuple):
    objective: Objective
    parameters: Parameters  # ours, but with penalties on the other library's scale
    target: np.ndarray  # the labels, with a column for each raw score if there are several
    weights: np.ndarray | None  # of the training rows, with any weights of the classes
    initial_score: np.ndarray


SHARED = (
    "learning_rate",
    "min_child_weight",
    "reg_lambda",
    "reg_alpha",
    "gamma",
    "subsample",
    "colsample_bytree",
    "colsample_bynode",
)


def tree_parameters(given: Parameters) -> Parameters:
    """Those that mean the same in both libraries. Like them, it takes numbers as text."""
    n_bins, seed = int(given["max_bins"]), given["random_state"]
    is_generator = isinstance(seed, np.random.RandomState | np.random.Generator)
    return {name: float(given[name]) for name in SHARED} | {
        "max_depth": max(int(given["max_depth"]), 0) or None,
        "max_delta_step": max(float(given["max_delta_step"] or 0), 0) or np.inf,
        # Ours count the bin of missing values. One more than 256 would double the cost.
        "max_bins": n_bins if n_bins == 256 else min(n_bins + 1, MAX_BINS),
        "random_state": draw_seed(seed) if is_generator else int(seed) % 2**32,
        "n_jobs": int(given["n_jobs"] or 0) or None,
        "device": str(given["device"] or "auto").replace("gpu", "cuda"),
    }


def from_text(value: Any) -> Any:
    """What text such as "true" or "(1,0,-1)" spells, and anything else as it is."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value.capitalize() or "None")
    except (ValueError, SyntaxError):
        return value


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def weigh(weights: np.ndarray | None, factors: np.ndarray) -> np.ndarray:
    return factors if weights is None else weights * factors
