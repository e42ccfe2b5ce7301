"""The version of the format, and the steps from each older one to the next.

docs/saving.md says which changes take a new version. A step rewrites a document of the version
before, so the readers need to know only the newest.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]


def _unchanged(document: Any, tensors: Tensors) -> Any:
    """Version 2 only adds parameters and fields that may be absent."""
    return document


# STEPS[i] takes a document from version i + 1 to i + 2. It may add and remove tensors.
STEPS: list[Callable[[Any, Tensors], Any]] = [_unchanged]


def newest() -> int:
    return len(STEPS) + 1


def upgraded(document: Any, tensors: Tensors, version: int) -> Any:
    for step in STEPS[version - 1 :]:
        document = step(document, tensors)
    return document
