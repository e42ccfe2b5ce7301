"""The version of the format, and the steps from each older one to the next.

docs/format.md says which changes take a new version. A step rewrites an estimator's record of the
version before, from a file or a pickle, so the readers need to know only the newest.
"""

from collections.abc import Callable

from gpuensemble.io.fields import Record, RefusedError


def _rename(records: list[Record], **new_by_old: str) -> None:
    for record in records:
        record.update({new: record.pop(old) for old, new in new_by_old.items() if old in record})


def _to_version_2(record: Record) -> None:
    fitted = record.get("fitted") or {}
    predictions = "oob_prediction" if fitted.get("classes") is None else "oob_decision_function"
    out_of_bag = fitted.get("out_of_bag") or {}
    _rename([out_of_bag], score="oob_score", scores="oob_scores", answers=predictions)
    fitted.update(out_of_bag)
    _rename(fitted.get("levels", []), by_set="is_native")
    _rename([batch["rows"] for batch in fitted.get("lots", [])], chances="weights")
    _rename((fitted.get("trees") or {}).get("blocks", []), sets="bitsets")
    _rename([fitted], levels="categories", clocks="datetimes", lots="batches")
    _rename([fitted], marked="categorical_features")


# STEPS[i] takes a record from version i + 1 to i + 2, in place.
STEPS: list[Callable[[Record], None]] = [_to_version_2]


def newest() -> int:
    return len(STEPS) + 1


def checked(version: int) -> int:
    if version < 1:
        raise ValueError("the version is not positive")
    if version > newest():
        raise RefusedError(
            f"is newer than this release of gpuensemble: it has format version {version}, and "
            f"versions up to {newest()} can be read. Upgrade."
        )
    return version


def upgraded(document: Record, version: int) -> Record:
    for step in STEPS[version - 1 :]:
        for record in document["objects"]:
            step(record)
    return document
