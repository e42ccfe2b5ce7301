"""Pickles of release 0.2.0, which named private classes and held their attributes.

Pickle finds a stand-in for each class that is gone, which only keeps what it is given. An
estimator's stand-ins then become a record of format version 1. The names here are that release's.
"""

import math
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import repeat
from types import ModuleType, SimpleNamespace

import numpy as np

from gpuensemble.base.progress import Report
from gpuensemble.io.code import Absent, AbsentLoss
from gpuensemble.io.estimators import KINDS, parameters_of
from gpuensemble.io.fields import Record
from gpuensemble.io.values import Value
from gpuensemble.model.outputs import Outputs
from gpuensemble.objectives.custom import CustomLoss, CustomMetric

# Beside estimators, the classes of ours that a parameter or a callback may hold.
HELPERS: dict[str, type] = {c.__name__: c for c in (Absent, AbsentLoss, CustomMetric, Report)}

_MODULES = """adaboost.estimators bagging.estimators base.foreign base.progress boosting.classifier
boosting.custom boosting.losses boosting.model boosting.regressor data.encoding forest.classifiers
forest.isolation forest.members forest.regressors forest.trees io.code stacking.combiners.base
stacking.combiners.dynamic_selection stacking.combiners.feature_weighted stacking.estimators
stacking.combiners.super_learner stacking.members tree.forest_outputs tree.forest_table
tree.sampling tree.table tree.view"""
MODULES = {f"gpuensemble.{name}" for name in _MODULES.split()}
# The classes that were pickled by their arguments, and those that were by their attributes.
_TUPLES = "Blend Clock ColumnSample Levels Lot Member Model Outputs Reader RowSample Scaler"
_TUPLES += " TreeMembers TreeArrays"
_OBJECTS = "Encoding ForeignMembers ForestTable TreeTable"
_LOSSES = {
    **{"SquaredError": "squared_error", "AbsoluteError": "absolute_error", "Huber": "huber"},
    **{"Quantile": "quantile", "Deviance": "tweedie", "BinaryLogLoss": "log_loss"},
    **{"Exponential": "exponential", "MulticlassLogLoss": "softmax", "GivenLoss": "custom"},
}


class _Arguments(tuple):
    def __new__(cls, *arguments: object) -> "_Arguments":
        return super().__new__(cls, arguments)


def _find_class(module: str, name: str) -> type:
    if real := (KINDS | HELPERS | {"CustomLoss": CustomLoss}).get(name):
        return real
    if name in _TUPLES.split():
        return _Arguments
    if name in _LOSSES or name in _OBJECTS.split():
        return type(name, (), {})
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Importer:
    """Supplies the modules that are gone. Python asks it last, so it hides no real one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_class, module.__name__)


def register() -> None:
    sys.meta_path.append(importer := _Importer())
    for name in MODULES & sys.modules.keys():
        importer.exec_module(sys.modules[name])


def is_old(state: Record) -> bool:
    """Whether these are the attributes of a fitted estimator of that release."""
    members = state.get("_members")
    first = next(iter(members.values())) if isinstance(members, dict) else state.get("tree_")
    return "_marks" in state or isinstance(first, _Arguments)


def contents(tag: str, state: Record) -> Record:
    """What a pickle of format version 1 would hold."""
    state = dict(state)
    parameters = {name: state.pop(name) for name in parameters_of(KINDS[tag]) if name in state}
    encoding, names = state.pop("_encoding", None), state.get("feature_names_in_")
    levels, clocks = (getattr(encoding, name, {}) for name in ("levels", "clocks"))
    fitted = {
        "n_features": state.get("n_features_in_"),
        "feature_names": None if names is None else list(names),
        "marked": state.pop("_marks", None),
        "levels": [_named("feature names numbers by_set", (f, *x)) for f, x in levels.items()],
        "clocks": [_named("feature kind origin", (f, *x)) for f, x in clocks.items()],
        "classes": state.get("classes_"),
        "n_outputs": state.get("n_outputs_"),
    }
    for name in ("_outputs", "_is_foreign"):
        state.pop(name, None)
    family = _booster if "_model" in state else _stack if "_widths" in state else _ensemble
    fitted |= family(state) if "_members" in state or "_model" in state else _combiner(state)
    record = {"type": tag, "parameters": parameters, "fitted": fitted}
    return {"version": 1, "record": record, "attributes": state}


def _named(names: str, values: Value) -> Record:
    return dict(zip(names.split(), values, strict=False))


def _booster(state: Record) -> Record:
    fitted = _named(
        "loss baseline trees train_score seed last_loss_parameters", state.pop("_model")
    )
    loss, table = fitted["loss"], fitted["trees"]
    own = {"quantile" if name == "level" else name: value for name, value in vars(loss).items()}
    nodes = SimpleNamespace(**table.nodes)
    is_split = nodes.feature >= 0
    has_set = np.isin(nodes.feature, np.flatnonzero(nodes.is_categorical))
    sets = nodes.sets[nodes.threshold[has_set].astype(np.intp)]
    block = {
        "n_splits": np.diff(nodes.start) // 2,
        "is_split": is_split,
        "feature": nodes.feature[is_split],
        "threshold": nodes.threshold[is_split & ~has_set],
        "missing_left": nodes.missing_left[is_split],
        "gain": table.gain[is_split],
        "sets": (sets ^ -(sets[:, :1] & 1)).astype("<i8").view(np.uint8),
        "cover": table.cover,
        "value": nodes.value[nodes.left[~is_split]],
    }
    state["search_learning_rate_"] = state["best_score_"] = None
    return fitted | {
        "loss": own | {"kind": _LOSSES[type(loss).__name__]},
        "trees": {"is_categorical": nodes.is_categorical, "blocks": [block]},
        "has_quantile_axis": state.pop("_has_level_axis", False),
    }


def _ensemble(state: Record) -> Record:
    members, lots = state.pop("_members"), state.pop("_lots", [])
    if "tree_" in state:
        return {"trees": _forest(members), "criterion": state.pop("tree_")[2]}
    if type(members).__name__ == "ForeignMembers":
        pairs = zip(members.estimators, members.columns or repeat(None), strict=False)
        others = [_named("estimator columns", pair) for pair in pairs]
        fitted = {"others": {"n_jobs": members.n_jobs, "members": others}}
        votes, n_members = members.votes, len(others)
    else:
        table, lots, _, votes, _ = (
            members if type(members) is _Arguments else members.__reduce__()[1]
        )
        fitted, n_members = {"trees": _forest(table)}, lots[-1][0].stop
    records = [
        {"n_members": len(numbers), "template": template, "device": device}
        | {
            "rows": _named("seed n_rows n_draws replace chances order strata", rows)
            | {"kept": kept}
        }
        | {"columns": _named("seed n_features n_chosen replace", columns)}
        for numbers, template, rows, columns, kept, device, _ in lots
    ]
    return fitted | {"votes": votes, "lots": records, "n_members": n_members}


def _forest(table: Value) -> Record:
    block = {name: _unpacked(packed) for name, packed in table.arrays.items()}
    outputs, is_split, has_byte = Outputs(*table.outputs), block["feature"] >= 0, block["has_byte"]
    sets = np.zeros((len(has_byte), 32), dtype=np.int8)
    sets[:, : has_byte.shape[1]][has_byte] = block["set_bytes"]
    block |= {"n_splits": np.diff(block["start"]) // 2, "sets": sets.view(np.uint8)}
    block |= {"is_split": is_split, "feature": block["feature"][is_split]}
    if outputs.n_classes:
        row = np.repeat(np.arange(len(block["n_sums"])), block["n_sums"])
        cover = block["cover"][block["pure_class"] == outputs.n_shared]
        block["value"] = np.zeros((len(cover), outputs.width))
        block["value"][row, block["column"]] = block["sum"] / cover[row]
    shared = {name: block[name] for name in ("is_categorical", "units")}
    return shared | {"pure_value": outputs.pure_values(), "blocks": [block]}


def _unpacked(packed: Record) -> np.ndarray:
    if "bits" in packed:
        flat = np.unpackbits(packed["bits"], count=math.prod(packed["shape"]))
    else:
        flat = packed["entries"][packed.get("index", ...)]
    return np.array(flat, dtype=packed["dtype"]).reshape(packed["shape"])


def _stack(state: Record) -> Record:
    by_member = zip(state.pop("_members").items(), state.pop("_widths"), strict=True)
    members = [
        _named("name method classes votes as_probabilities prefit", reader)
        | {"name": name, "width": width, "models": [_named("estimator columns", m) for m in models]}
        for (name, (reader, models)), width in by_member
    ]
    fitted = {"names": list(state["named_estimators_"]), "members": members}
    fitted |= {"passed": state.pop("_passed"), "dense": state.pop("_needs_dense")}
    return fitted | {"refit": not isinstance(state["estimators_"][0], list)}


def _combiner(state: Record) -> Record:
    names = "_scaler", "_references", "_costs", "_counts"
    fitted = {name[1:]: state.pop(name) for name in names if name in state}
    if "scaler" in fitted:
        fitted["scaler"] = _named("low high mean spread", (x[:, 0] for x in fitted["scaler"]))
    return fitted
