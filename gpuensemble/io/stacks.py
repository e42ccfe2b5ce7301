"""The records of stacks and of their combiners."""

from collections.abc import Sequence

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid
from gpuensemble.io.ensembles import check_member
from gpuensemble.io.fields import LARGEST, Fields, Record, Writer
from gpuensemble.stacking.combiners.base import Scaler
from gpuensemble.stacking.combiners.dynamic_selection import Competence
from gpuensemble.stacking.members import FittedModel, PredictionReader, StackMember
from gpuensemble.stacking.stack import Stack, StackState

# A stack calls the method that a file names, so no other may pass.
_METHODS = "predict", "predict_proba", "decision_function"


def write_stack(model: Stack, writer: Writer) -> Record:
    state = model.state_
    members = [
        {"name": name, "method": reader.method, "width": width, "votes": reader.votes}
        | {"as_probabilities": reader.as_probabilities, "prefit": reader.is_prefit}
        | {"models": [{"estimator": writer.value(x.estimator), "columns": x.columns} for x in fits]}
        for (name, (reader, fits)), width in zip(state.members.items(), state.widths, strict=True)
    ]
    record = {"names": state.names, "members": members, "refit": state.refit}
    return record | {"passed": list(map(int, state.passed)), "dense": state.needs_dense}


def read_stack(model: Stack, fields: Fields) -> None:
    n_features, classes = model.columns_.n_features, list(model.columns_.classes)
    # The labels that a stack teaches. A booster knows 0 and 1 in each of several outputs.
    labels = range(len(classes[0]) if len(classes) == 1 else 2)
    records, names = fields.records("members", least=1), fields.raw("names", list)
    members = {x.raw("name", str): _read_member(x, classes, labels, n_features) for x in records}
    widths, passed = [one.integer("width", 1) for one in records], fields.raw("passed", list)
    is_sound = set(map(type, names)) == {str} and len(members.keys() & set(names)) == len(records)
    fields.require(is_sound, "the members' names are bad")
    is_within = (type(column) is int and 0 <= column < n_features for column in passed)
    fields.require(all(is_within), "passed has columns that X lacks")
    fields.require(model.columns_.encoding.is_plain, "a stack has no categories or datetimes")
    check_member(fields, model.final_estimator_, "fit", sum(widths) + len(passed), labels)
    flags = fields.flag("refit"), fields.flag("dense")
    model.state_ = StackState(members, widths, passed, names, *flags)


def _read_member(
    fields: Fields, classes: list[np.ndarray], labels: Sequence[int], n_features: int
) -> StackMember:
    name, method = f"member {fields.raw('name')!r}", fields.choice("method", _METHODS)
    flags = map(fields.flag, ("votes", "as_probabilities", "prefit"))
    member = StackMember(PredictionReader(name, method, classes, *flags), [])
    for one in fields.records("models", least=1):
        estimator, columns, width = one.value("estimator"), None, n_features
        if one.has("columns"):
            width = len(columns := one.indices("columns", (None,), (n_features or LARGEST) - 1))
        check_member(one, estimator, method, width, None if member.reader.is_prefit else labels)
        member.models.append(FittedModel(estimator, columns))
    return member


def write_combiner(model: EstimatorLike, writer: Writer) -> Record:
    if (state := model.state_) is None:
        return {}
    record = state._asdict() if isinstance(state, Competence) else {"scaler": state}
    if writer.is_file and isinstance(state, Competence):
        valid.check_argument("n_selected", model.n_selected, valid.integer(1, len(state.costs)))
    return record | {"scaler": {name: x[:, 0] for name, x in record["scaler"]._asdict().items()}}


def read_combiner(model: EstimatorLike, fields: Fields) -> None:
    columns, classes = model.columns_, getattr(model, "classes_", ())
    is_local, is_linear = hasattr(model, "n_selected"), hasattr(model, "alpha")
    if is_local:
        by_member = fields.array("costs", "i8", (None, None))
    else:
        by_member = model.coef_ if is_linear else model.weights_
    # The columns of X that are not the members' predictions.
    n_passed = columns.n_features - len(by_member) * (len(classes) if len(classes) > 2 else 1)
    is_plain = len(columns.classes) < 2 and not columns.encoding.categories
    is_sound = (
        by_member.size and is_plain and (n_passed >= 0 if is_local or is_linear else not n_passed)
    )
    fields.require(is_sound, "the members do not fit the columns")

    def scaler(size: int) -> Scaler:
        parts = fields.record("scaler")
        return Scaler(*(parts.array(name, "f8", (size,))[:, None] for name in Scaler._fields))

    if is_linear:
        sizes = {by_member.shape[1], 1 + n_passed if len(classes) else len(model.intercept_)}
        fields.require(sizes == {1 + n_passed}, "coefficients or intercept has a bad shape")
        model.state_ = scaler(n_passed)
    elif is_local:
        (n_members, n_rows), width = by_member.shape, max(len(classes), 1)
        fields.require(model.n_selected <= n_members, "n_selected is more than the members")
        references = fields.array("references", "f8", (n_passed or n_members * width, n_rows))
        counts = fields.array("counts", "i8", (n_rows,))
        model.state_ = Competence(scaler(len(references)), references, counts, by_member)
