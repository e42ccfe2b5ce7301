"""Finding a fit's columns in a later frame, by their labels."""

from collections import Counter
from collections.abc import Collection, Hashable

import numpy as np

from gpuensemble.data import frames

Label = int | str
MOST_SHOWN = 20


def labels_of(frame: frames.Frame) -> list[Label]:
    """Whole numbers stay. Any other label, such as a tuple or a date, stands as its text."""
    return list(map(as_label, frames.column_names(frame)))


def are_comparable(given: list[Label], wanted: list[Label]) -> bool:
    """False if one frame has only the positions that pandas gives to the columns of an array."""
    are_positions = given == list(range(len(given))), wanted == list(range(len(wanted)))
    if not any(are_positions) or not set(map(str, given)).isdisjoint(map(str, wanted)):
        return True
    return not all(type(label) is str for label in (wanted if are_positions[0] else given))


def match(frame: frames.Frame, wanted: list[Label], name: str) -> frames.Frame:
    """Select the columns of those labels, in that order. 2021 matches "2021", as after a CSV."""
    labels = labels_of(frame)
    given, keys = list(map(str, labels)), list(map(str, wanted))
    if given == keys or not are_comparable(labels, wanted):
        return frame
    counts, wanted_counts = Counter(given), Counter(keys)
    check_none_missing(counts, keys, name)
    if repeated := [key for key, n in wanted_counts.items() if max(n, counts[key]) > 1]:
        raise ValueError(
            f"The columns of {name} cannot be matched by label, as several have the label "
            f"{repeated[0]!r}. Rename them."
        )
    place = {key: i for i, key in enumerate(given)}
    return frames.frame_columns(frame, np.array([place[key] for key in keys]))


def check_none_missing(given: Collection[str], wanted: list[str], name: str) -> None:
    if missing := [key for key in wanted if key not in given]:
        known = set(wanted)
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            + _listed("Feature names unseen at fit time", [k for k in given if k not in known])
            + _listed("Feature names seen at fit time, yet now missing", missing)
            + f"{name} lacks {len(missing)} of {len(wanted)} columns."
        )


def _listed(title: str, keys: list[str]) -> str:
    return "\n- ".join([f"{title}:", *keys[:MOST_SHOWN]]) + "\n" if keys else ""


def as_label(label: Hashable) -> Label:
    if type(label) is str or type(label) is int:
        return label
    if isinstance(label, tuple):
        return str(tuple(str(as_label(part)) for part in label))
    is_whole = isinstance(label, np.integer) or (isinstance(label, float) and label.is_integer())
    return int(label) if is_whole else str(label)  # type: ignore[call-overload]
