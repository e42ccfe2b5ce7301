"""Saving and loading models, in the format that docs/saving.md describes."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from gpuensemble.base import parameters as valid
from gpuensemble.io import container
from gpuensemble.io.atomic import replace_file
from gpuensemble.io.document import Reader, Writer
from gpuensemble.io.foreign import type_names
from gpuensemble.io.versions import upgraded

__all__ = ["load", "save"]


def save(model: Any, path: str | os.PathLike[str], *, trusted: Iterable[str | type] = ()) -> None:
    """Write a fitted model to one file. If that fails, an older file at `path` stays whole.

    A file holds no code. A warning names each function that is left out, such as a callback; a
    model that cannot predict without one is refused.

    Parameters
    ----------
    model : a fitted estimator of gpuensemble
        Members from other libraries need the "skops" extra.
    path : str or path-like
    trusted : list of types or their names, optional
        What `load` will be given. A warning names any other type that it will need.
    """
    path, writer = os.fsdecode(path), Writer(type_names(trusted))
    tensors = writer.tensors_of(model)
    for message in writer.warnings():
        warnings.warn(message, stacklevel=2)
    replace_file(path, container.pieces(tensors))


def load(
    path: str | os.PathLike[str], *, trusted: Iterable[str | type] = (), allow_skops: bool = True
) -> Any:
    """The model that `save` wrote, in this release or an earlier one.

    A file that is truncated, altered, foreign or newer gets a ValueError that says which.

    Parameters
    ----------
    path : str or path-like
    trusted : list of types or their names, optional
        Types that members from other libraries may hold, beyond those that skops trusts.
        Loading imports them and does not check their state, so name them only for a file whose
        source you trust.
    allow_skops : bool, default=True
        If False, a file with members from other libraries is refused before any is read. All else
        in a file is checked, so this suits one from an unknown source.
    """
    if not valid.BOOLEAN.holds(allow_skops):
        raise ValueError(f"allow_skops must be {valid.BOOLEAN.text}; got {allow_skops!r}.")
    path, names = os.fsdecode(path), type_names(trusted)
    version, tensors = container.read(path)
    with container.refusing(path):
        document = upgraded(container.parse(tensors.pop(container.DOCUMENT)), tensors, version)
        return Reader(tensors, names, allow_skops).model_of(document)
