"""Numpydoc entries that several classes or methods share."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import TypeVar

Documented = TypeVar("Documented", bound=Callable[..., object])

COMMON = """
Parameters
----------
X : array-like, data frame or sparse matrix of shape (n_samples, n_features)
    The features, on the host or a GPU. NaN is missing; infinity is a value. A fitted model also
    takes a dict as one row, or a list of dicts.
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The class labels or numeric targets.
sample_weight : array-like of shape (n_samples,)
    Non-negative weights. A row of weight 0 is dropped.
categorical_features : list of int, of str or of bool
    The columns whose values are unordered categories. A frame's category columns are
    categorical anyway, and so is text that does not spell numbers or times.
handle_unknown : {"missing", "error"}
    Whether prediction takes a category that `fit` did not see for a missing value, or raises a
    ValueError. It may be set on a fitted model.
random_state : int, RandomState or Generator
    Seeds every random draw. An integer gives the same model on every device.
n_jobs : int
    The number of CPU threads. None and -1 take all the cores that the process may use.
device : {"auto", "cpu", "cuda", "cuda:N"}
    Where to fit; "auto" is where `X` lives. The model is the same everywhere. A named GPU also
    predicts for many host rows.
verbose : bool or int
    Whether to show a progress bar, with the current metrics.
callbacks : list of callables
    Each is called with a `gpuensemble.Report` after every step of the fit. If one returns
    True, the fit ends and keeps what it has.
time_limit : float
    Seconds after which the fit ends with its current step, and keeps what it has. Compiling
    kernels does not count.
memory_limit : int or str
    The memory that a fit may take on its device, in bytes or like "8GB". `X` is then read in
    blocks, and the bins that do not fit wait on disk, or for a GPU on the host.
temp_folder : str or path
    Where a fit under a memory limit puts its temporary files. None means the system's place.

Attributes
----------
n_features_in_ : int
    The number of features seen by `fit`.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Their names, if `X` was a data frame whose column names are all strings.
categories_ : dict
    The categories of each categorical feature, by its index.
"""

_HEADING = re.compile(r"^([A-Z][A-Za-z ]*)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\**(\w+).*(?:\n+ .*)*)", re.MULTILINE)


def document(*shared: str) -> Callable[[Documented], Documented]:
    """Complete the docstring of an estimator class or of a method from shared numpydoc texts.

    Parameters are listed in the order of the signature, with its defaults. Each entry is taken
    from the docstring itself, else from the last of `shared` that has it, else from `COMMON`.
    A class also gets all the Attributes of those texts.
    """

    def complete(target: Documented) -> Documented:
        if target.__doc__ is None:  # python -OO
            return target
        summary, own = _split(target.__doc__)
        texts = COMMON, *shared, target.__doc__
        known = {name: entry for text in texts for name, entry in _entries(text, "Parameters")}
        parameters = [
            _with_default(known[name], parameter.default)
            for name, parameter in inspect.signature(target).parameters.items()
            if name in known
        ]
        attributes: dict[str, str] = {}
        for text in reversed(texts if isinstance(target, type) else ()):
            for name, entry in _entries(text, "Attributes"):
                attributes.setdefault(name, entry)
        filled = {"Parameters": "\n".join(parameters), "Attributes": "\n".join(attributes.values())}
        sections = filled | {name: body for name, body in own.items() if name not in filled}
        parts = [f"{name}\n{'-' * len(name)}\n{body}" for name, body in sections.items() if body]
        target.__doc__ = "\n\n".join([summary, *parts])
        return target

    return complete


@cache
def _split(text: str) -> tuple[str, dict[str, str]]:
    """The text before the first heading, and the sections by their headings."""
    summary, *rest = (part.strip("\n") for part in _HEADING.split(inspect.cleandoc(text)))
    return summary, dict(zip(rest[::2], rest[1::2], strict=True))


@cache
def _entries(text: str, section: str) -> list[tuple[str, str]]:
    return [(name, entry) for entry, name in _ENTRY.findall(_split(text)[1].get(section, ""))]


def _with_default(entry: str, default: object) -> str:
    header, newline, description = entry.partition("\n")
    if default is inspect.Parameter.empty or "default=" in header:
        return entry
    shown = f'"{default}"' if isinstance(default, str) else repr(default)
    return f"{header}, default={shown}{newline}{description}"
