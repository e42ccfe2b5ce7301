"""The fitted state of single trees, forests, bagging and AdaBoost."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.forest import parameters
from gpuensemble.forest.members import MemberBatch, TreeMembers
from gpuensemble.forest.meta import MetaEnsemble, is_grown
from gpuensemble.forest.quantiles import LEAF_SAMPLES
from gpuensemble.io.fields import Fields, Record
from gpuensemble.io.member_batches import read_lots, write_lot
from gpuensemble.io.members import check_labels, check_member, read_n_jobs
from gpuensemble.io.tables import read_forest, write_table
from gpuensemble.model.forest_table import ForestTable
from gpuensemble.model.tree_arrays import TreeArrays

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer

_SHARED = {"_members", "_outputs", "device_", "n_classes_", "n_outputs_"}
_OF_ENSEMBLES = _SHARED | {"_is_foreign", "_member_batches", "estimator_"}
OF_TREES = _SHARED | {"max_features_", "tree_"}
OF_BAGS = _OF_ENSEMBLES | {"oob_score_", "oob_scores_", "oob_decision_function_", "oob_prediction_"}
OF_ISOLATION = _OF_ENSEMBLES | {"max_samples_", "offset_"}
OF_ADABOOST = _OF_ENSEMBLES | {"estimator_errors_", "estimator_weights_", "sample_weights_"}


def _write_target(model: Any) -> Record:
    return {"device": model.device_, "n_outputs": model._outputs.n_outputs}


def _read_target(model: Any, fields: Fields) -> list[np.ndarray]:
    classes = model._classes_by_output() if hasattr(model, "classes_") else []
    n_outputs = fields.integer("n_outputs", 1)
    fields.require(len(classes) in (0, n_outputs), "n_outputs does not match the classes")
    model._describe(n_outputs, classes)
    model.device_ = fields.raw("device", str)
    return classes


def write_tree(model: Any, writer: "Writer") -> Record:
    return _write_target(model) | {
        "trees": write_table(model._members, None),
        "criterion": model.tree_.criterion,
        "max_features": model.max_features_,
    }


def read_tree(model: Any, fields: Fields) -> None:
    _read_target(model, fields)
    model._members = table = read_forest(fields.record("trees"), model, model._outputs)
    fields.require(table.n_trees == 1, "there is more than one tree")
    model.max_features_ = fields.integer("max_features", 1, model.n_features_in_)
    model.tree_ = TreeArrays(table, model.n_features_in_, fields.raw("criterion", str))


def write_bag(model: Any, writer: "Writer") -> Record:
    out_of_bag = None
    if hasattr(model, "oob_score_"):
        out_of_bag = {
            "score": writer.value(model.oob_score_),
            "scores": model.oob_scores_,
            "answers": getattr(model, _out_of_bag_answers(model)),
        }
    members = _write_members(model, model._member_batches, writer)
    return _write_target(model) | members | {"out_of_bag": out_of_bag}


def read_bag(model: Any, fields: Fields) -> None:
    # The members know the classes by their indices.
    indices = [np.arange(len(labels)) for labels in _read_target(model, fields)]
    model._member_batches = _read_members(model, fields, indices, None)
    fields.require(model._member_batches, "lots is empty")
    model.estimator_ = model._member_batches[-1].template
    if model._n_leaf_samples and model.n_outputs_ == 1:
        n_samples = model._members.table.leaves.samples.shape[1]
        fields.require(n_samples == LEAF_SAMPLES, "the leaves lack their samples")
    if fields.has("out_of_bag"):
        parts = fields.record("out_of_bag")
        model.oob_score_ = parts.value("score")
        model.oob_scores_ = parts.array("scores", "f8", (len(model._members),))
        setattr(model, _out_of_bag_answers(model), parts.array("answers", "f8", None))


def _out_of_bag_answers(model: Any) -> str:
    return "oob_decision_function_" if hasattr(model, "classes_") else "oob_prediction_"


def write_isolation(model: Any, writer: "Writer") -> Record:
    own = {"max_samples": model.max_samples_, "offset": writer.value(model.offset_)}
    return {"device": model.device_} | _write_members(model, model._member_batches, writer) | own


def read_isolation(model: Any, fields: Fields) -> None:
    model._member_batches = _read_members(model, fields, [], None)
    model.estimator_, model.device_ = model._member_batches[-1].template, fields.raw("device", str)
    model.max_samples_ = fields.integer("max_samples", 1)
    model.offset_ = fields.value("offset", float)


def write_adaboost(model: Any, writer: "Writer") -> Record:
    return (
        _write_target(model)
        | _write_members(model, [] if model._is_foreign else model._members.batches, writer)
        | {
            "template": writer.member(model.estimator_),
            "n_members": len(model._members),
            "weights": model.estimator_weights_,
            "errors": model.estimator_errors_,
            "sample_weights": getattr(model, "sample_weights_", None),
        }
    )


def read_adaboost(model: Any, fields: Fields) -> None:
    classes = _read_target(model, fields)
    model.estimator_weights_ = weights = fields.array("weights", "f8", (None,))
    n_members = fields.integer("n_members", 1, len(weights))
    says = weights[:n_members].copy()
    fields.require((says > 0.0).all() and says.max() < 1e300, "a member's weight is bad")
    _read_members(model, fields, classes, says if classes else None)
    is_sound = len(model._members) == n_members and model.n_outputs_ == 1
    fields.require(is_sound, "n_members or n_outputs is wrong")
    model.estimator_ = fields.value("template")
    model.estimator_errors_ = fields.array("errors", "f8", weights.shape)
    if fields.has("sample_weights"):
        model.sample_weights_ = fields.array("sample_weights", "f8", (n_members, None))


def _write_members(model: Any, lots: list[MemberBatch], writer: "Writer") -> Record:
    members, trees, others = model._members, None, None
    if isinstance(members, TreeMembers):
        trees = write_table(members.table, model.n_jobs)
    else:
        columns = members.columns or [None] * len(members)
        others = {
            "n_jobs": writer.value(members.n_jobs),
            "members": [
                {"estimator": writer.member(member), "columns": own}
                for member, own in zip(members.estimators, columns, strict=True)
            ],
        }
    lot_records = [write_lot(lot, trees is not None, writer) for lot in lots]
    return {"votes": members.votes, "lots": lot_records, "trees": trees, "others": others}


def _read_members(
    model: Any, fields: Fields, classes: list[np.ndarray], factors: np.ndarray | None
) -> list[MemberBatch]:
    is_foreign, votes, outputs = fields.has("others"), fields.flag("votes"), model._outputs
    if isinstance(model, MetaEnsemble):
        model._is_foreign = is_foreign
    if is_foreign:
        fields.require(isinstance(model, MetaEnsemble) and len(classes) < 2, "others is not null")
        parts, labels = fields.record("others"), classes[0] if classes else None
        method = "predict_proba" if classes and not votes else "predict"
        estimators, columns = _read_others(parts, model.n_features_in_, method)
        check_labels(parts, estimators, [] if labels is None else labels.tolist())
        lots = read_lots(fields, model, None)
        fields.require(bool(columns) == bool(lots), "only members of lots have columns")
        n_jobs = read_n_jobs(parts)
        model._members = ForeignMembers(
            estimators, outputs, labels, votes, n_jobs, columns, factors
        )
    else:
        fields.require(classes or not votes, "regression trees cannot vote")
        table = read_forest(fields.record("trees"), model, outputs)
        lots = read_lots(fields, model, table.nodes)
        fields.require(all(_describes(lot.template, table) for lot in lots), "a template is bad")
        model._members = TreeMembers(table, lots, classes, votes, factors)
    n_planned = lots[-1].numbers.stop if lots else 0
    is_planned = n_planned == len(model._members) or (is_foreign and not lots)
    fields.require(is_planned, "the lots do not add up to the members")
    return lots


def _read_others(
    fields: Fields, n_features: int, method: str
) -> tuple[list[Any], list[np.ndarray] | None]:
    estimators, columns = [], []
    records = fields.records("members", least=1)
    for one in records:
        if records[0].has("columns"):
            columns.append(one.indices("columns", (None,), n_features - 1))
        estimators.append(one.value("estimator"))
        check_member(one, estimators[-1], method, len(columns[-1]) if columns else n_features)
    return estimators, columns or None


def _describes(template: Any, table: ForestTable) -> bool:
    """Whether `estimators_` can be made from it."""
    return (
        is_grown(template)
        and not hasattr(template, "n_features_in_")
        and hasattr(template, "predict_proba") == bool(table.outputs.n_classes)
        and parameters.TREE["max_features"].holds(template.max_features)
    )
