"""Saving, loading and pickling models, in the format that docs/format.md describes."""

import warnings
from collections.abc import Iterable

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid
from gpuensemble.io import container, legacy, pickles
from gpuensemble.io.container import File
from gpuensemble.io.document import FileReader, FileWriter
from gpuensemble.io.foreign import type_names
from gpuensemble.io.versions import upgraded

__all__ = ["load", "save"]


def save(model: EstimatorLike, path: File, *, trusted: Iterable[str | type] = ()) -> None:
    """Write a fitted model to one file. If that fails, an older file at `path` stays whole.

    A file holds no code. A warning names each function that is left out, such as a callback; a
    model that cannot predict without one is refused.

    Parameters
    ----------
    model : estimator
        A fitted estimator of gpuensemble, or one of scikit-learn around it, such as a `Pipeline`
        or a `CalibratedClassifierCV`. Parts from other libraries need the "skops" extra.
    path : str, path-like or binary file object
        The file to write or replace. An object is written from its position, and left open.
    trusted : list of types or their names, default=()
        What `load` will be given. A warning names any other type that it will need.

    Examples
    --------
    >>> save(model, "model.gem")  # doctest: +SKIP
    """
    writer = FileWriter(type_names(trusted))
    tensors = writer.tensors_of(model)
    for message in writer.warnings():
        warnings.warn(message, stacklevel=2)
    container.write(path, tensors)


def load(
    path: File, *, trusted: Iterable[str | type] = (), allow_skops: bool = True
) -> EstimatorLike:
    """Read a model that `save` wrote, in this release or an earlier one.

    A file that is truncated, altered, foreign or newer gets a ValueError that says which.

    Parameters
    ----------
    path : str, path-like or binary file object
        The file to read. An object is read from its position to its end, and left open.
    trusted : list of types or their names, default=()
        Types that members from other libraries may hold, beyond those that skops trusts. Loading
        imports them and does not check their state, so name them only if you trust the source.
    allow_skops : bool, default=True
        If False, a file with members from other libraries is refused before any is read. All else
        in a file is checked, so this suits one from an unknown source.

    Returns
    -------
    model : estimator
        The fitted estimator.

    Examples
    --------
    >>> model = load("model.gem")  # doctest: +SKIP
    """
    valid.check_argument("allow_skops", allow_skops, valid.BOOLEAN)
    names = type_names(trusted)
    version, document, tensors = container.read(path)
    with container.refusing(container.name_of_file(path)):
        return FileReader(tensors, names, allow_skops).model_of(upgraded(document, version))


def unpickle(target: object, contents: dict[str, object] | None = None) -> object:
    """The only name of this package in a pickle, so it must never move.

    Pickle calls it with a class or its name to make an estimator, and then with that estimator
    and its contents to fill it. Two steps let the contents refer back to the estimator.
    """
    return pickles.restore(target, contents or {})


pickles.register(unpickle, save, load)
legacy.register()
