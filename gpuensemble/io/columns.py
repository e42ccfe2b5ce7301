"""What a model knows of the columns of X and of y."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.backends.rules.splits import LAST_BIN
from gpuensemble.data.columns import DURATIONS, MOMENTS
from gpuensemble.data.encoding import CategoryEncoding, DatetimeEncoding, Encoding
from gpuensemble.data.text.format import TextFormat
from gpuensemble.io.fields import Fields, Record
from gpuensemble.io.values import as_set

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer

ATTRIBUTES = {
    "n_features_in_",
    "feature_names_in_",
    "_frame_labels",
    "_encoding",
    "_categorical_mask",
    "classes_",
}

_CLOCKS = {"dates": MOMENTS, "durations": DURATIONS}
_CLOCK_TAGS = {kind: tag for tag, kind in _CLOCKS.items()}


def write_columns(model: Any, writer: "Writer") -> Record:
    names, classes = (getattr(model, name, None) for name in ("feature_names_in_", "classes_"))
    encoding = model._encoding
    return {
        "n_features": getattr(model, "n_features_in_", None),
        "feature_names": None if names is None else names.tolist(),
        "labels": model._frame_labels,
        "marked": writer.value(model._categorical_mask),
        "levels": [_write_levels(f, levels, writer) for f, levels in encoding.categories.items()],
        "clocks": [
            {"feature": feature, "kind": _CLOCK_TAGS[clock.kind], "origin": clock.origin}
            for feature, clock in encoding.datetimes.items()
        ],
        "formats": [
            {"feature": feature, **one._asdict(), "na_values": list(one.na_values)}
            for feature, one in encoding.formats.items()
        ],
        "classes": writer.value(classes),
    }


def _write_levels(feature: int, levels: CategoryEncoding, writer: "Writer") -> Record:
    return {
        "feature": feature,
        "names": writer.value(levels.names),
        "numbers": levels.numbers,
        "by_set": levels.is_native,
        "ordered": levels.is_ordered,
    }


def read_columns(model: Any, fields: Fields, has_classes: bool) -> None:
    n_features = 0
    if fields.has("n_features"):
        model.n_features_in_ = n_features = fields.integer("n_features", 0)
    if fields.has("feature_names"):
        names = fields.raw("feature_names", list)
        is_sound = len(names) == n_features and set(map(type, names)) <= {str}
        fields.require(is_sound, "feature_names does not have a name for each feature")
        model.feature_names_in_ = np.array(names, dtype=object)
    if fields.has("labels"):
        model._frame_labels = labels = fields.raw("labels", list)
        is_sound = len(labels) == n_features and set(map(type, labels)) <= {str, int}
        fields.require(is_sound, "labels does not have a label for each feature")
    model._categorical_mask = fields.value("marked", list | None)
    levels, clocks = {}, {}
    for one in fields.records("levels"):
        levels[one.integer("feature", 0, n_features - 1)] = _read_levels(one)
    for one in fields.records("clocks"):
        origin = one.integer("origin", -(2**62), 2**62)
        feature = one.integer("feature", 0, n_features - 1)
        clocks[feature] = DatetimeEncoding(_CLOCKS[one.choice("kind", _CLOCKS)], origin)
    fields.require(levels.keys().isdisjoint(clocks), "a feature has both levels and a clock")
    formats = {
        one.integer("feature", 0, n_features - 1): _read_format(one)
        for one in (fields.records("formats") if fields.has("formats") else ())
    }
    model._encoding = Encoding(levels, clocks, formats)
    fields.require(fields.has("classes") == has_classes, "classes does not fit the estimator")
    if has_classes:
        model.classes_ = classes = fields.value("classes", np.ndarray | list)
        fields.require(not isinstance(classes, list) or len(classes) > 1, "classes is too short")
        for labels in model._classes_by_output():
            is_sound = isinstance(labels, np.ndarray) and labels.ndim == 1 and len(labels) > 0
            fields.require(
                is_sound and len(as_set(labels.tolist())) == len(labels), "classes is bad"
            )


def _read_format(fields: Fields) -> TextFormat:
    na_values = fields.raw("na_values", list)
    fields.require(set(map(type, na_values)) <= {str}, "na_values are not texts")
    day_first = fields.flag("day_first") if fields.has("day_first") else None
    decimal = fields.choice("decimal", ("", ".", ","))
    unit, is_discrete = fields.raw("unit", str), fields.flag("is_discrete")
    return TextFormat(decimal, unit, day_first, tuple(na_values), is_discrete)


def _read_levels(fields: Fields) -> CategoryEncoding:
    names, is_native = fields.value("names", list), fields.flag("by_set")
    fields.require(len(as_set(names)) == len(names), "names repeat")
    numbers = fields.array("numbers", "f4", (len(names) + 1,))
    if is_native:
        are_codes = np.isnan(numbers) | np.isin(numbers, np.arange(LAST_BIN))
        fields.require(are_codes.all(), "numbers cannot index a set")
    is_ordered = fields.has("ordered") and fields.flag("ordered")
    return CategoryEncoding(names, numbers, is_native, is_ordered=is_ordered)
