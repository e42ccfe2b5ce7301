"""The records of single trees, forests, bagging and AdaBoost."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Estimator
from gpuensemble.base.foreign import ForeignMembers
from gpuensemble.forest import IsolationForest, parameters
from gpuensemble.forest.members import IMPORTED, MemberBatch, TreeMembers
from gpuensemble.forest.meta import MetaEnsemble, is_grown
from gpuensemble.forest.trees import BaseDecisionTree
from gpuensemble.io.fields import LARGEST, Fields, Record, Writer
from gpuensemble.io.trees import read_trees, write_trees
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.tree_arrays import TreeArrays
from gpuensemble.model.trees import LEAF_SAMPLES
from gpuensemble.tree.sampling import ColumnSample, RowSample

LARGEST_TOTAL_WEIGHT = 2**62


def is_fitted(model: Estimator) -> bool:
    has_columns = hasattr(model, "n_features_in_") or hasattr(model, "final_estimator_")
    return has_columns and hasattr(model, "state_")


def check_member(
    fields: Fields, member: EstimatorLike, method: str, n_features: int, labels: Iterable | None
) -> None:
    """Of another library's estimator, only the method can be checked. 0 features stand for any."""
    if not fields.reader.is_file:
        return
    fields.require(hasattr(member, method), f"the estimator has no {method}")
    if isinstance(member, Estimator):
        own = member.columns_
        fits = is_fitted(member) and len({n_features, own.n_features} - {0}) < 2
        fields.require(fits, "the estimator is not fitted to these columns")
        are_known = (set(labels or ()).issuperset(classes.tolist()) for classes in own.classes)
        fields.require(
            labels is None or all(are_known), "an estimator has classes that the ensemble lacks"
        )


def _read_outputs(model: EstimatorLike, fields: Fields) -> Outputs:
    n_classes = tuple(map(len, model.columns_.classes))
    n_outputs = 1 if isinstance(model, IsolationForest) else fields.integer("n_outputs", 1)
    fields.require(len(n_classes) in (0, n_outputs), "n_outputs does not match the classes")
    return Outputs(n_outputs, n_classes)


def write_tree(model: BaseDecisionTree, writer: Writer) -> Record:
    trees, criterion = model.state_.trees, model.state_.criterion
    record = {"n_outputs": trees.outputs.n_outputs, "criterion": criterion}
    return record | {"trees": write_trees(trees, writer, None)}


def read_tree(model: BaseDecisionTree, fields: Fields) -> None:
    trees = read_trees(fields.record("trees"), model, _read_outputs(model, fields))
    fields.require(len(trees) == 1, "there is more than one tree")
    model.state_ = TreeArrays(trees, model.n_features_in_, fields.raw("criterion", str))


def write_members(model: EstimatorLike, writer: Writer) -> Record:
    members, batches = model.state_
    has_trees = isinstance(members, TreeMembers)
    record = {
        "n_outputs": members.outputs.n_outputs,
        "n_members": len(members),
        "votes": members.votes,
        "batches": [_write_batch(batch, has_trees, writer) for batch in batches],
    }
    if has_trees:
        return record | {"trees": write_trees(members.table, writer, model.n_jobs)}
    pairs = zip(members.estimators, members.columns or [None] * len(members), strict=True)
    others = [{"estimator": writer.value(member), "columns": own} for member, own in pairs]
    return record | {"others": {"n_jobs": writer.value(members.n_jobs), "members": others}}


def read_bagging(model: EstimatorLike, fields: Fields) -> None:
    # The members know the classes by their indices.
    indices = [np.arange(len(labels)) for labels in model.columns_.classes]
    members, batches = _read_members(model, fields, indices, None)
    fields.require(batches and getattr(model, "max_samples_", 1) > 0, "there are no samples")
    if hasattr(model, "predict_quantiles") and members.outputs.n_outputs == 1:
        n_samples = model.tree_ensemble_.trees.leaves.samples.shape[1]
        is_imported = batches[0].device == IMPORTED
        fields.require(n_samples == LEAF_SAMPLES or is_imported, "the leaves lack their samples")


def read_adaboost(model: EstimatorLike, fields: Fields) -> None:
    classes, n_rounds = list(model.columns_.classes), len(model.estimator_weights_)
    weights = np.array(model.estimator_weights_[: fields.integer("n_members", 1, n_rounds)])
    fields.require((weights > 0.0).all() and weights.max() < 1e300, "a member's weight is bad")
    members, _ = _read_members(model, fields, classes, weights if classes else None)
    is_sound = len(members) == len(weights) and members.outputs.n_outputs == 1
    fields.require(is_sound, "n_members or n_outputs is wrong")


def _read_members(
    model: EstimatorLike, fields: Fields, classes: list[np.ndarray], factors: np.ndarray | None
) -> tuple[TreeMembers | ForeignMembers, list[MemberBatch]]:
    """Set the model's state, and return it."""
    votes, outputs = fields.flag("votes"), _read_outputs(model, fields)
    members: TreeMembers | ForeignMembers
    if fields.has("others"):
        fields.require(isinstance(model, MetaEnsemble) and len(classes) < 2, "others is not null")
        others, labels = fields.record("others"), classes[0] if classes else None
        method = "predict_proba" if classes and not votes else "predict"
        batches, estimators, columns = _read_batches(model, fields, None), [], []
        for one in others.records("members", least=1):
            if batches:
                columns.append(one.indices("columns", (None,), model.n_features_in_ - 1))
            estimators.append(one.value("estimator"))
            width = len(columns[-1]) if batches else model.n_features_in_
            check_member(one, estimators[-1], method, width, classes[0].tolist() if classes else [])
        fields.require(valid.N_JOBS.holds(n_jobs := others.value("n_jobs")), "n_jobs is bad")
        members = ForeignMembers(
            estimators, outputs, labels, votes, n_jobs, columns or None, factors
        )
    else:
        fields.require(classes or not votes, "regression trees cannot vote")
        trees = read_trees(fields.record("trees"), model, outputs)
        batches = _read_batches(model, fields, trees.nodes)
        are_sound = (_is_template(batch.template, bool(classes)) for batch in batches)
        fields.require(
            batches and (not fields.reader.is_file or all(are_sound)), "a template is bad"
        )
        members = TreeMembers(trees, batches, classes, votes, factors)
    n_members = batches[-1].numbers.stop if batches else len(members)
    fields.require(n_members == len(members), "the batches do not add up to the members")
    model.state_ = members, batches
    return members, batches


def _is_template(template: EstimatorLike, has_classes: bool) -> bool:
    """Whether `estimators_` can be made from it."""
    is_unfitted = is_grown(template) and not hasattr(template, "n_features_in_")
    is_same_task = is_unfitted and hasattr(template, "predict_proba") == has_classes
    return is_same_task and parameters.TREE["max_features"].holds(template.max_features)


def _write_batch(batch: MemberBatch, has_trees: bool, writer: Writer) -> Record:
    columns = {name: getattr(batch.columns, name) for name in ("seed", "n_chosen", "replace")}
    if has_trees and writer.is_file and _is_random(batch.columns):
        columns["drawn"] = _drawn(batch.columns, batch.numbers)
    rows = "seed", "n_rows", "n_draws", "replace", "weights", "order", "strata", "holds_out"
    return {
        "n_members": len(batch.numbers),
        "template": writer.value(batch.template),
        "device": batch.device,
        "rows": {name: getattr(batch.rows, name) for name in rows} | {"kept": batch.kept},
        "columns": columns,
    }


def _is_random(columns: ColumnSample) -> bool:
    return columns.replace or columns.n_chosen < columns.n_features


def _drawn(columns: ColumnSample, numbers: range) -> np.ndarray:
    drawn = np.zeros((len(numbers), columns.n_features), dtype=np.bool_)
    for row, number in zip(drawn, numbers, strict=True):
        row[columns.of(range(number, number + 1))[0]] = True
    return drawn


def _read_batches(model: EstimatorLike, fields: Fields, nodes: Nodes | None) -> list[MemberBatch]:
    batches, numbers, n_features = [], range(0), model.n_features_in_
    for one in fields.records("batches"):
        numbers = range(numbers.stop, numbers.stop + one.integer("n_members", 1))
        (rows, kept), part = _read_rows(one.record("rows")), one.record("columns")
        seed, n_chosen = _read_seed(part), part.integer("n_chosen", 1, n_features)
        columns = ColumnSample(seed, n_features, n_chosen, part.flag("replace"))
        if nodes is not None and fields.reader.is_file and _is_random(columns):
            _check_drawn(part, columns, numbers, nodes)
        origin = kept, one.raw("device", str), model.columns_.encoding
        batches.append(MemberBatch(numbers, one.value("template"), rows, columns, *origin))
    return batches


def _check_drawn(fields: Fields, columns: ColumnSample, numbers: range, nodes: Nodes) -> None:
    # Drawing again takes time by the feature. With this array, no small file can ask for much.
    drawn = fields.array("drawn", "b1", (len(numbers), columns.n_features))
    fields.require(np.array_equal(drawn, _drawn(columns, numbers)), "drawn is not the seed's")
    # Each of `estimators_` numbers its features among those that it drew.
    for is_drawn, bounds in zip(drawn, pairwise(nodes.start[numbers.start :]), strict=False):
        tested = nodes.feature[slice(*bounds)]
        fields.require(is_drawn[tested[tested != LEAF]].all(), "a tree tests what it did not draw")


def _read_seed(fields: Fields) -> int:
    return fields.integer("seed", 0, DRAW_RANGE - 1)


def _read_rows(fields: Fields) -> tuple[RowSample, np.ndarray | None]:
    n_rows, replace = fields.integer("n_rows", 1), fields.flag("replace")
    n_draws = fields.integer("n_draws", 1, LARGEST if replace else n_rows)
    highest = {"weights": LARGEST_TOTAL_WEIGHT, "order": n_rows - 1, "kept": LARGEST}
    weights, order, kept = (
        fields.indices(name, (n_rows,), high) if fields.has(name) else None
        for name, high in highest.items()
    )
    fields.require(kept is None or (np.diff(kept) > 0).all(), "kept does not ascend")
    fields.require(order is None or np.bincount(order).max() == 1, "order repeats a row")
    total, strata = n_rows, None
    if weights is not None:
        fields.require(0 < weights.sum(dtype=np.float64) <= LARGEST_TOTAL_WEIGHT, "weights is bad")
        total = int(weights.sum())
    if fields.has("strata"):
        strata = fields.indices("strata", (None, 3), max(total, n_draws))
        begin, end, draws = strata.T
        # Without weights a stratum is a range of rows, so it must have one to draw.
        is_within = (begin + (weights is None) <= end) & (end <= total)
        fields.require(is_within.all() and sum(draws.tolist()) == n_draws, "strata is bad")
    holds_out = fields.has("holds_out") and fields.flag("holds_out")
    sample = _read_seed(fields), n_rows, n_draws, replace, weights, order, strata, holds_out
    return RowSample(*sample), kept
