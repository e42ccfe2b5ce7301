"""Objects of other libraries, through skops.

Whatever the format has a record for is first taken out of them, such as one of our estimators at
the end of a pipeline. It is then checked on loading, and outlasts changes to its class.
"""

import copy
import importlib
import io
import zipfile
from collections.abc import Callable, Iterable
from enum import Enum
from types import FunctionType, ModuleType

import numpy as np
from narwhals.dependencies import get_pandas
from sklearn.metrics import get_scorer, get_scorer_names

from gpuensemble.base.estimator import Estimator
from gpuensemble.extras import needs_extra
from gpuensemble.io import randomness
from gpuensemble.io.code import name_of
from gpuensemble.io.fields import Fields, Record, Writer
from gpuensemble.io.values import Value

TAG = "skops"
# What stands in an archive for a value that was taken out, by how that is put back.
PLACEHOLDER, INDEX, SCORER = (f"gpuensemble-{kind}:" for kind in ("object", "index", "scorer"))
# Parts of ordinary pipelines, calibrators and searches that skops does not list. None has code that
# runs as it is built, indexes memory with its state, or calls a method that its state names.
HARMLESS = {
    *("builtins.object", "builtins.range", "numpy.dtype", "numpy.number"),
    "sklearn.calibration._CalibratedClassifier",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.calibration._TemperatureScaling",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.feature_selection._univariate_selection.chi2",
    "sklearn.feature_selection._univariate_selection.f_classif",
    "sklearn.feature_selection._univariate_selection.f_regression",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.utils._bunch.Bunch",
}


def type_names(trusted: Iterable[str | type]) -> set[str]:
    listed: list[Value]
    listed = list(trusted) if np.iterable(trusted) and not isinstance(trusted, str) else [None]
    if not all(isinstance(item, str) or hasattr(item, "__name__") for item in listed):
        raise TypeError(f"trusted must be a list of types or their names; got {trusted!r}.")
    return {x if isinstance(x, str) else f"{x.__module__}.{x.__name__}" for x in listed}


def _skops(purpose: str) -> ModuleType:
    with needs_extra("skops", purpose):
        import skops.io
    return skops.io


def write(thing: Value, writer: Writer, must_equal: bool) -> tuple[Record, list[str]]:
    """A record, and the types in it that skops does not trust.

    `must_equal` is for a category or a label, which is looked up by equality.
    """
    name, inside = name_of(thing), []
    skops = _skops(f"Saving {name}")

    def take_out(part: Value) -> Value:
        if isinstance(part, Estimator) or randomness.is_known(part):
            prefix = PLACEHOLDER
        elif (pandas := get_pandas()) and type(part) is pandas.Index:  # as columns are often chosen
            prefix, part = INDEX, part.tolist()
        elif scorer := _scorer_name(part):
            prefix, part = SCORER, scorer
        else:
            return part
        inside.append(writer.value(part))
        return f"{prefix}{len(inside) - 1}"

    # skops cannot make a member of an enumeration, but it can name the class.
    is_enum = isinstance(thing, Enum)
    hollow = (type(thing), thing.value) if is_enum else _replaced(thing, take_out, {})
    try:
        archive = skops.dumps(hollow)
        needed = skops.get_untrusted_types(data=archive)
        twin = skops.loads(archive, trusted=needed)
    except Exception as error:
        raise TypeError(f"{name} cannot be saved, since skops fails on it: {error}") from error
    if ours := _ours(needed):
        raise TypeError(f"{name} cannot be saved: it holds {ours} where they cannot be reached.")
    if must_equal and twin != hollow:
        raise TypeError(f"A category or label of type {name} cannot be saved: no copy equals it.")
    data = np.frombuffer(archive, np.uint8)
    record = {"type": TAG, "class": name, "archive": data, "inside": inside, "enum": is_enum}
    return record, sorted(set(needed) - HARMLESS)


def _scorer_name(part: Value) -> str | None:
    """The name by which `get_scorer` makes one like it. A scorer's own state needs trust."""
    if type(part).__module__ != get_scorer.__module__ or isinstance(part, type | FunctionType):
        return None
    return next((name for name in get_scorer_names() if vars(get_scorer(name)) == vars(part)), None)


def _ours(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith("gpuensemble.")]


def read_archive(fields: Fields) -> tuple[bytes, list[str]]:
    """A record's archive, and the types in it that skops does not trust."""
    skops = _skops(f"Loading {fields.raw('class', str)}")
    archive = fields.array("archive", "u1", (None,)).tobytes()
    try:
        members = zipfile.ZipFile(io.BytesIO(archive)).infolist()
        is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        if not is_stored or sum(member.file_size for member in members) > len(archive):
            raise ValueError("its members are compressed, or overlap")
        needed = skops.get_untrusted_types(data=archive)
    except Exception as error:
        raise ValueError(f"a skops archive is bad: {error!r}") from error
    fields.require(not _ours(needed), "the archive holds gpuensemble's own types")
    return archive, sorted(set(needed) - HARMLESS)


def read(fields: Fields, archive: bytes, trusted: set[str]) -> Value:
    inside = {str(i): part for i, part in enumerate(fields.value("inside", list))}

    def put_back(part: Value) -> Value:
        if type(part) is not str or (number := part.rpartition(":")[2]) not in inside:
            return part
        prefix, value = part.removesuffix(number), inside[number]
        if prefix == INDEX:
            fields.require(type(value) is list, "an index is not a list")
            return importlib.import_module("pandas").Index(value)
        return value if prefix == PLACEHOLDER else get_scorer(value) if prefix == SCORER else part

    try:
        thing = _skops("Loading").loads(archive, trusted=sorted(trusted | HARMLESS))
    except (ImportError, Warning):
        raise
    except Exception as error:
        raise ValueError(f"skops cannot read {fields.raw('class')}: {error!r}") from error
    if fields.flag("enum"):
        fields.require(issubclass(thing[0], Enum), "the archive holds no enumeration")
        return thing[0](thing[1])
    return _replaced(thing, put_back, {}) if inside else thing


def _is_pandas(thing: Value) -> bool:
    """Its objects need their own indexes to be built."""
    return type(thing).__module__.partition(".")[0] == "pandas"


def _replaced(thing: Value, replace: Callable[[Value], Value], seen: dict[int, Value]) -> Value:
    """The object with some parts replaced, at any depth. Only what holds those is copied."""
    if id(thing) in seen:
        return seen[id(thing)][1]
    # The entry keeps the object alive, so that no other takes its id.
    seen[id(thing)] = thing, (result := replace(thing))
    if result is not thing:
        return result
    is_objects = isinstance(thing, np.ndarray) and thing.dtype == object
    parts: Value = {}
    if isinstance(thing, dict):
        parts = thing
    elif isinstance(thing, list | tuple) or is_objects:
        parts = dict(np.ndenumerate(thing) if is_objects else enumerate(thing))
    elif not isinstance(thing, type | ModuleType | FunctionType) and not _is_pandas(thing):
        parts = getattr(thing, "__dict__", {})
    after = {key: _replaced(part, replace, seen) for key, part in parts.items()}
    if not (changed := {key: part for key, part in after.items() if part is not parts[key]}):
        return thing
    if isinstance(thing, tuple):
        result = getattr(thing, "_make", tuple)(after.values())
    else:
        result = copy.copy(thing)
        holder: Value = result if isinstance(thing, dict | list | np.ndarray) else vars(result)
        for key, part in changed.items():
            holder[key] = part
    seen[id(thing)] = thing, result
    return result
