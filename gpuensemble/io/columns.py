"""The record of `Columns`."""

import numpy as np

from gpuensemble.data.columns import DATETIMES, DURATIONS
from gpuensemble.data.encoding import CategoryEncoding, Conventions, DatetimeEncoding, Encoding
from gpuensemble.data.text.format import TextFormat
from gpuensemble.io.fields import Fields, Record, Writer
from gpuensemble.io.values import as_set
from gpuensemble.model.ensemble import Columns

_TIME_KINDS = {"dates": DATETIMES, "durations": DURATIONS}
_TIME_TAGS = {kind: tag for tag, kind in _TIME_KINDS.items()}


def write_columns(columns: Columns, writer: Writer) -> Record:
    encoding, classes = columns.encoding, list(columns.classes)
    return {
        "n_features": columns.n_features or None,
        "feature_names": None if columns.names is None else list(columns.names),
        "labels": columns.labels,
        "categorical_features": writer.value(columns.categorical_features),
        "categories": [
            {"feature": feature, "names": writer.value(one.names), "numbers": one.numbers}
            | {"is_native": one.is_native, "ordered": one.is_ordered}
            | ({} if np.isnan(one.unseen) else {"unseen": int(one.unseen)})
            | {"identifiers": feature in encoding.identifiers}
            for feature, one in encoding.categories.items()
        ],
        "datetimes": [
            {"feature": feature, "kind": _TIME_TAGS[one.kind], "origin": one.origin}
            for feature, one in encoding.datetimes.items()
        ],
        "formats": [
            {"feature": feature, **one._asdict(), "na_values": list(one.na_values)}
            for feature, one in encoding.formats.items()
        ],
        "classes": writer.value(classes[0] if len(classes) == 1 else classes or None),
        "target_names": columns.target_names,
    } | _write_conventions(encoding.conventions, writer)


def _write_conventions(conventions: Conventions | None, writer: Writer) -> Record:
    if conventions is None:
        return {}
    library, missing, marked, unnamed, lists = conventions
    record = {
        "library": library,
        "missing": missing and np.array(missing),
        "marked": None if marked is None else np.array(marked, dtype=np.int64),
        "unnamed": np.array(unnamed, dtype=np.int64),
        "frame_categories": writer.value(lists),
    }
    return {"conventions": record}


def _read_conventions(fields: Fields, n_features: int) -> Conventions:
    def features(name: str) -> tuple[int, ...]:
        return tuple(fields.indices(name, (None,), n_features - 1).tolist())

    lists = fields.value("frame_categories", list | None)
    fields.require(all(type(one) is list for one in lists or ()), "frame_categories is bad")
    return Conventions(
        fields.choice("library", ("XGBoost", "LightGBM")),
        tuple(fields.array("missing", "f8", (2,)).tolist()) if fields.has("missing") else None,
        features("marked") if fields.has("marked") else None,
        features("unnamed"),
        lists,
    )


def read_columns(fields: Fields) -> Columns:
    n_features = fields.integer("n_features", 0) if fields.has("n_features") else 0

    def labels(name: str, types: set[type]) -> list | None:
        if not fields.has(name):
            return None
        found = fields.raw(name, list)
        is_sound = len(found) == n_features and set(map(type, found)) <= types
        fields.require(is_sound, f"{name} does not have one for each feature")
        return found

    def by_feature(name: str) -> dict[int, Fields]:
        records = fields.records(name) if fields.has(name) else []
        return {one.integer("feature", 0, n_features - 1): one for one in records}

    categories = {f: _read_categories(one) for f, one in by_feature("categories").items()}
    datetimes = {f: _read_datetimes(one) for f, one in by_feature("datetimes").items()}
    formats = {f: _read_format(one) for f, one in by_feature("formats").items()}
    fields.require(categories.keys().isdisjoint(datetimes), "a categorical feature holds times")
    given = fields.value("classes", np.ndarray | list | None)
    classes = [] if given is None else given if isinstance(given, list) else [given]
    fields.require(classes is not given or len(classes) > 1, "classes is too short")
    for one in classes if fields.reader.is_file else ():
        is_vector = isinstance(one, np.ndarray) and one.ndim == 1 and len(one) > 0
        fields.require(is_vector and len(as_set(one.tolist())) == len(one), "classes is bad")
    flagged = by_feature("categories").items()
    identifiers = frozenset(
        f for f, one in flagged if one.has("identifiers") and one.flag("identifiers")
    )
    targets = fields.raw("target_names", list) if fields.has("target_names") else None
    fields.require(set(map(type, targets or ())) <= {str}, "target_names are not texts")
    conventions = None
    if fields.has("conventions"):
        conventions = _read_conventions(fields.record("conventions"), n_features)
    return Columns(
        n_features,
        labels("feature_names", {str}),
        labels("labels", {str, int}),
        fields.value("categorical_features", list | None),
        Encoding(categories, datetimes, formats, identifiers, conventions),
        classes,
        targets,
    )


def _read_categories(fields: Fields) -> CategoryEncoding:
    names, is_native = fields.value("names", list), fields.flag("is_native")
    numbers = fields.array("numbers", "f4", (len(names) + 1,))
    if fields.reader.is_file:
        fields.require(len(as_set(names)) == len(names), "names repeat")
        are_bins = np.isnan(numbers) | ((numbers >= 0.0) & (numbers == np.floor(numbers)))
        fields.require(are_bins.all() or not is_native, "numbers cannot index a bitset")
    is_ordered = fields.has("ordered") and fields.flag("ordered")
    unseen = float(fields.integer("unseen", 0)) if fields.has("unseen") else np.nan
    return CategoryEncoding(names, numbers, is_native, is_ordered, unseen)


def _read_datetimes(fields: Fields) -> DatetimeEncoding:
    kind = _TIME_KINDS[fields.choice("kind", _TIME_KINDS)]
    return DatetimeEncoding(kind, fields.integer("origin", -(2**62), 2**62))


def _read_format(fields: Fields) -> TextFormat:
    na_values = fields.raw("na_values", list)
    fields.require(set(map(type, na_values)) <= {str}, "na_values are not texts")
    day_first = fields.flag("day_first") if fields.has("day_first") else None
    decimal = fields.choice("decimal", ("", ".", ","))
    unit, is_discrete = fields.raw("unit", str), fields.flag("is_discrete")
    return TextFormat(decimal, unit, day_first, tuple(na_values), is_discrete)
