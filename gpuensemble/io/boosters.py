"""The fitted state of gradient boosting."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.boosting import auto
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.parameters import SHIFTS, VALID
from gpuensemble.io.code import AbsentLoss, name_of
from gpuensemble.io.fields import Fields, Record
from gpuensemble.io.tables import read_boosted, write_table
from gpuensemble.objectives import BaseLoss, load_loss, task_of
from gpuensemble.objectives.custom import has_inverse_link

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer

ATTRIBUTES = {
    *("_model", "_has_level_axis", "auto_parameters_", "best_iteration_", "device_"),
    *("evals_result_", "n_estimators_", "search_learning_rate_", "train_score_"),
}
_CHOSEN = {name: VALID[name] for name in auto.PLAIN} | {"quantile_shift": SHIFTS}


def write(model: Any, writer: "Writer") -> Record:
    fitted: Model = model._model
    if not _is_finite(fitted):
        raise ValueError("The model cannot be saved: its fit diverged, to infinity or NaN.")
    return {
        "device": model.device_,
        "loss": _write_loss(fitted.loss),
        "baseline": fitted.baseline,
        "trees": write_table(fitted.trees, model.n_jobs),
        "train_score": fitted.train_score,
        "seed": fitted.seed,
        "last_loss_parameters": fitted.loss_parameters,
        "has_quantile_axis": getattr(model, "_has_level_axis", False),
        "auto_parameters": writer.value(model.auto_parameters_),
        "search_learning_rate": model.search_learning_rate_,
        "evals_result": writer.value(model.evals_result_),
    }


def _is_finite(fitted: Model) -> bool:
    """A warm start hands these to kernels that search for quantiles, which NaN would not end."""
    parts = (
        fitted.baseline,
        fitted.trees.nodes.value,
        fitted.loss.parameters,
        fitted.loss_parameters,
    )
    return all(np.isfinite(part).all() for part in parts)


def _write_loss(loss: BaseLoss) -> Record:
    record: Record = loss.state()
    if loss.custom is not None:
        record["name"] = name = name_of(loss.custom)
        if has_inverse_link(loss.custom):
            raise TypeError(
                f"The model cannot be saved: it predicts through {name}.inverse_link, and a file "
                "holds no code. Fit without that method and apply it to the predictions, or use "
                "pickle."
            )
    return record


def read(model: Any, fields: Fields) -> None:
    loss = _read_loss(model, fields.record("loss"))
    each = (loss.n_outputs,)
    trees = read_boosted(fields.record("trees"), model, loss.n_outputs)
    score = fields.array("train_score", "f8", (None,))
    fields.require(trees.n_trees == len(score) * loss.n_outputs, "the trees are not whole rounds")
    model._model = Model(
        loss=loss,
        baseline=fields.array("baseline", "f8", each),
        trees=trees,
        train_score=score,
        seed=fields.integer("seed", 0, DRAW_RANGE - 1),
        loss_parameters=fields.array("last_loss_parameters", "f8", each),
    )
    fields.require(_is_finite(model._model), "a value is not finite")
    is_same = np.array_equal(loss.parameters, model._model.loss_parameters)
    fields.require(is_same or loss.adapts_parameters, "last_loss_parameters is bad")
    if not hasattr(model, "classes_"):
        model._has_level_axis = fields.flag("has_quantile_axis")
        fields.require(loss.predicts_quantiles or not model._has_level_axis, "loss is bad")
    model.auto_parameters_ = fields.value("auto_parameters", dict)
    for name, value in model.auto_parameters_.items():
        is_sound = name in _CHOSEN and _CHOSEN[name].holds(value) and value != "auto"
        fields.require(is_sound, "auto_parameters is bad")
    model.evals_result_ = fields.value("evals_result", dict)
    model.search_learning_rate_ = None
    if fields.has("search_learning_rate"):
        model.search_learning_rate_ = rate = fields.raw("search_learning_rate", float)
        fields.require(0.0 < rate < np.inf, "search_learning_rate is bad")
    model.train_score_, model.device_ = score, fields.raw("device", str)
    model.n_estimators_, model.best_iteration_ = len(score), len(score) - 1


def _read_loss(model: Any, fields: Fields) -> BaseLoss:
    parameters = fields.array("parameters", "f8", (None,))
    classes = model._classes_by_output() if hasattr(model, "classes_") else []
    state = {"kind": fields.raw("kind", str), "parameters": parameters}
    if fields.has("quantile"):
        state["quantile"] = fields.raw("quantile", float)
    custom = AbsentLoss(fields.raw("name", str)) if fields.has("name") else None
    n_outputs = len(classes[0]) if task_of(classes) == "multiclass" else len(classes)
    fields.require(n_outputs in (0, len(parameters)), "no loss fits the classes")
    return load_loss(task_of(classes), state, custom)
