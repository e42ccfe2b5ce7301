"""The version of the format, and the steps from each older one to the next.

Any change to what `save` writes takes a new version, even a new parameter or a new default. Add
a step that rewrites a document of the version before, and a folder of files under tests/saved.
The readers then need to know only the newest version.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]

# STEPS[i] takes a document from version i + 1 to i + 2. It may add and remove tensors.
STEPS: list[Callable[[Any, Tensors], Any]] = []


def newest() -> int:
    return len(STEPS) + 1


def upgraded(document: Any, tensors: Tensors, version: int) -> Any:
    for step in STEPS[version - 1 :]:
        document = step(document, tensors)
    return document
