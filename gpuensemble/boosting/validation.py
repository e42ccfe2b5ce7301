"""The validation sets among the arguments of `fit`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.data.frames import warn_if_misaligned

_Entry = Sequence[ArrayLike] | Mapping[str, ArrayLike]
EvalSet = Sequence[_Entry] | Mapping[str, _Entry] | None


class ValidationSet(NamedTuple):
    X: TableLike
    y: ArrayLike
    sample_weight: ArrayLike = None
    offset: ArrayLike = None
    groups: ArrayLike = None


def read_eval_set(eval_set: EvalSet) -> dict[str, ValidationSet]:
    """The sets by name. Those of a list are named as in XGBoost."""
    if isinstance(eval_set, tuple) and eval_set and not isinstance(eval_set[0], tuple):
        eval_set = [eval_set]  # a single one
    if isinstance(eval_set, list | tuple):
        eval_set = {f"validation_{i}": entry for i, entry in enumerate(eval_set)}
    if not isinstance(eval_set, Mapping):
        raise TypeError(f"eval_set must be a list or a dict; got {type(eval_set).__name__}.")
    if not all(isinstance(name, str) and name != "search" for name in eval_set):
        raise ValueError(f"eval_set's names must be text other than 'search'; got {[*eval_set]}.")
    return {name: _read_entry(name, entry) for name, entry in eval_set.items()}


def _read_entry(name: str, entry: _Entry) -> ValidationSet:
    fields = ValidationSet._fields
    if isinstance(entry, list | tuple) and len(entry) <= len(fields):
        entry = dict(zip(fields, entry, strict=False))
    is_named = isinstance(entry, Mapping) and entry.keys() <= set(fields)
    if not isinstance(entry, Mapping) or not is_named or any(entry.get(k) is None for k in "Xy"):
        raise ValueError(
            f"eval_set[{name!r}] must be (X, y), (X, y, sample_weight), (X, y, sample_weight, "
            "offset) or a dict with such keys."
        )
    warn_if_misaligned(entry["X"], entry)
    return ValidationSet(**entry)


def gather_sets(
    eval_set: EvalSet, last: ValidationSet, has_offset: bool
) -> dict[str, ValidationSet]:
    """Those of `eval_set`, and then the one of the arguments that end in "_val"."""
    sets = {} if eval_set is None else read_eval_set(eval_set)
    for name, rows in sets.items():
        if has_offset != (rows.offset is not None):
            raise ValueError(
                f"eval_set[{name!r}] must have an offset if, and only if, fit has one."
            )
    if (last.X is None) != (last.y is None):
        raise ValueError("X_val and y_val must be passed together.")
    if last.X is None:
        for name, value in last._asdict().items():
            if value is not None:
                raise ValueError(f"{name}_val needs validation rows: pass X_val and y_val to fit.")
        return sets
    if has_offset != (last.offset is not None):
        raise ValueError("With X_val, offset and offset_val must be passed together.")
    if "validation" in sets:
        raise ValueError("Beside X_val, no set of eval_set may be named 'validation'.")
    return sets | {"validation": last}
