"""Structs whose fields every backend reads and writes by name."""

import inspect
from typing import ClassVar

import numpy as np


class Struct:
    """A subclass annotates its fields as `int`, `float` or `Annotated[list[int], length]`.

    Uncompiled rules work on its instances, and kernels on arrays of its `dtype`, with 8 bytes for
    each number. For all of them, `nodes[i]` refers to a struct and does not copy it.
    """

    dtype: ClassVar[np.dtype]
    _lengths: ClassVar[dict[str, int]]

    def __init_subclass__(cls) -> None:
        kinds = inspect.get_annotations(cls)
        cls._lengths = {n: k.__metadata__[0] for n, k in kinds.items() if k not in (int, float)}
        fields = [
            (name, "f8" if kind is float else "i8", cls._lengths.get(name, ()))
            for name, kind in kinds.items()
        ]
        cls.dtype = np.dtype(fields, align=True)

    def __init__(self, **fields: object) -> None:
        for name, length in self._lengths.items():
            setattr(self, name, [0] * length)
        for name, value in fields.items():
            setattr(self, name, value)
