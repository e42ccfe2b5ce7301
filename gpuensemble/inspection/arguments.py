"""Checks of a function's arguments, in the words of the estimators' checks."""

from types import SimpleNamespace
from typing import Any

from gpuensemble.base.parameters import Valid, check_parameters


def check_argument(name: str, value: Any, values: Valid) -> None:
    check_parameters(SimpleNamespace(**{name: value}), {name: values})
