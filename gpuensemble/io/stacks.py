"""The fitted state of stacks and of their combiners."""

from typing import TYPE_CHECKING, Any

from sklearn.utils import Bunch

from gpuensemble.base import parameters as valid
from gpuensemble.io.fields import LARGEST, Fields, Record
from gpuensemble.io.members import check_labels, check_member
from gpuensemble.stacking.combiners.base import Scaler
from gpuensemble.stacking.members import Member, Model, Reader
from gpuensemble.stacking.named import DROP

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer

OF_STACKS = {
    *("_members", "_needs_dense", "_passed", "_widths"),
    *("estimators_", "final_estimator_", "named_estimators_", "stack_method_"),
}
OF_SUPER_LEARNERS = {"weights_"}
OF_FEATURE_WEIGHTED = {"_scaler", "coef_", "intercept_"}
OF_DYNAMIC_SELECTION = {"_scaler", "_references", "_costs", "_counts"}

# A stack calls the method that a file names, so no other may pass.
_METHODS = "predict", "predict_proba", "decision_function"
_SCALER = "low", "high", "mean", "spread"


def write_stack(model: Any, writer: "Writer") -> Record:
    by_member = zip(model._members.items(), model._widths, strict=True)
    return {
        "names": list(model.named_estimators_),
        "members": [_write_member(name, one, width, writer) for (name, one), width in by_member],
        "refit": not isinstance(model.estimators_[0], list),
        "passed": [int(column) for column in model._passed],
        "dense": model._needs_dense,
        "final": writer.member(model.final_estimator_),
    }


def _write_member(name: str, member: Member, width: int, writer: "Writer") -> Record:
    reader = member.reader
    return {
        "name": name,
        "method": reader.method,
        "width": width,
        "votes": reader.votes,
        "as_probabilities": reader.as_probabilities,
        "prefit": reader.is_prefit,
        "models": [
            {"estimator": writer.member(one.estimator), "columns": one.columns}
            for one in member.models
        ],
    }


def read_stack(model: Any, fields: Fields) -> None:
    n_features = getattr(model, "n_features_in_", None)
    classes = model._classes_by_output() if hasattr(model, "classes_") else []
    records, refit = fields.records("members", least=1), fields.flag("refit")
    model._members = {
        one.raw("name", str): _read_member(one, classes, n_features) for one in records
    }
    model._widths = [one.integer("width", 1) for one in records]
    names, model._passed = fields.raw("names", list), fields.raw("passed", list)
    fields.require(
        set(map(type, names)) == {str}
        and len(model._members) == len(records)
        and model._members.keys() <= set(names),
        "the members' names are bad",
    )
    is_within = (type(c) is int and 0 <= c < (n_features or 0) for c in model._passed)
    fields.require(all(is_within), "passed has columns that X lacks")
    fields.require(model._encoding.is_plain, "a stack has no levels or clocks")
    fitted = {
        name: member.models[0].estimator if refit else [one.estimator for one in member.models]
        for name, member in model._members.items()
    }
    model.estimators_ = list(fitted.values())
    model.named_estimators_ = Bunch(**{name: fitted.get(name, DROP) for name in names})
    model.stack_method_ = [member.reader.method for member in model._members.values()]
    model._needs_dense, model.final_estimator_ = fields.flag("dense"), fields.value("final")
    check_member(fields, model.final_estimator_, "fit", sum(model._widths) + len(model._passed))
    taught = (member for member in model._members.values() if not member.reader.is_prefit)
    estimators = [one.estimator for member in taught for one in member.models]
    check_labels(fields, [*estimators, model.final_estimator_], _indices(classes))


def _indices(classes: list[Any]) -> range:
    """The labels that a stack teaches. A booster knows 0 and 1 in each of several outputs."""
    return range(len(classes[0]) if len(classes) == 1 else 2)


def _read_member(fields: Fields, classes: list[Any], n_features: int | None) -> Member:
    reader = Reader(
        name=f"member {fields.raw('name')!r}",
        method=fields.choice("method", _METHODS),
        classes=classes,
        votes=fields.flag("votes"),
        as_probabilities=fields.flag("as_probabilities"),
        is_prefit=fields.flag("prefit"),
    )
    models = []
    for one in fields.records("models", least=1):
        estimator, columns = one.value("estimator"), None
        if one.has("columns"):
            columns = one.indices("columns", (None,), (n_features or LARGEST) - 1)
        check_member(one, estimator, reader.method, n_features if columns is None else len(columns))
        models.append(Model(estimator, columns))
    return Member(reader, models)


def _n_passed(model: Any, fields: Fields, n_members: int) -> int:
    """The columns of a combiner's X that are not its members' predictions."""
    classes = getattr(model, "classes_", ())
    n_passed = model.n_features_in_ - n_members * (len(classes) if len(classes) > 2 else 1)
    is_sound = n_members > 0 and n_passed >= 0 and not isinstance(classes, list)
    fields.require(
        is_sound and not model._encoding.categories, "the members do not fit the columns"
    )
    return n_passed


def _write_scaler(scaler: Scaler) -> Record:
    return {name: getattr(scaler, name)[:, 0] for name in _SCALER}


def _read_scaler(fields: Fields, size: int) -> Scaler:
    parts = fields.record("scaler")
    return Scaler(**{name: parts.array(name, "f8", (size,))[:, None] for name in _SCALER})


def write_super_learner(model: Any, writer: "Writer") -> Record:
    return {"weights": model.weights_}


def read_super_learner(model: Any, fields: Fields) -> None:
    model.weights_ = fields.array("weights", "f8", (None,))
    fields.require(_n_passed(model, fields, len(model.weights_)) == 0, "weights is too short")


def write_feature_weighted(model: Any, writer: "Writer") -> Record:
    scaler, intercept = _write_scaler(model._scaler), getattr(model, "intercept_", None)
    return {"scaler": scaler, "coefficients": model.coef_, "intercept": intercept}


def read_feature_weighted(model: Any, fields: Fields) -> None:
    model.coef_ = fields.array("coefficients", "f8", (None, None))
    n_passed = _n_passed(model, fields, len(model.coef_))
    fields.require(model.coef_.shape[1] == 1 + n_passed, "coefficients has a bad shape")
    model._scaler = _read_scaler(fields, n_passed)
    if not hasattr(model, "classes_"):
        model.intercept_ = fields.array("intercept", "f8", (1 + n_passed,))


def _check_selected(model: Any) -> None:
    valid.check_parameters(model, {"n_selected": valid.integer(1, len(model._costs))})


def write_dynamic_selection(model: Any, writer: "Writer") -> Record:
    _check_selected(model)
    return {
        "scaler": _write_scaler(model._scaler),
        "references": model._references,
        "costs": model._costs,
        "counts": model._counts,
    }


def read_dynamic_selection(model: Any, fields: Fields) -> None:
    model._costs = fields.array("costs", "i8", (None, None))
    n_members, n_references = model._costs.shape
    fields.require(n_references > 0, "costs is empty")
    _check_selected(model)
    n_predictions = n_members * max(len(getattr(model, "classes_", ())), 1)
    size = _n_passed(model, fields, n_members) or n_predictions
    model._counts = fields.array("counts", "i8", (n_references,))
    model._references = fields.array("references", "f8", (size, n_references))
    model._scaler = _read_scaler(fields, size)
