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
from gpuensemble.objectives import losses
from gpuensemble.objectives.custom import GivenLoss, has_inverse_link

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer

ATTRIBUTES = {
    *("_model", "_has_level_axis", "auto_parameters_", "best_iteration_", "device_"),
    *("evals_result_", "n_estimators_", "search_learning_rate_", "train_score_"),
}
_CHOSEN = {name: VALID[name] for name in auto.PLAIN} | {"quantile_shift": SHIFTS}

_OF_REGRESSORS: dict[str, Any] = {
    "squared_error": losses.SquaredError,
    "absolute_error": losses.AbsoluteError,
    "huber": losses.Huber,
    "quantile": losses.Quantile,
    "tweedie": losses.Deviance,
    "custom": GivenLoss,
}
_OF_TWO_CLASSES: dict[str, Any] = {
    "log_loss": losses.BinaryLogLoss,
    "exponential": losses.Exponential,
    "custom": GivenLoss,
}
_OF_MORE_CLASSES: dict[str, Any] = {"softmax": losses.MulticlassLogLoss, "custom": GivenLoss}
_TAGS = {kind: tag for tag, kind in (_OF_REGRESSORS | _OF_TWO_CLASSES | _OF_MORE_CLASSES).items()}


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


def _write_loss(loss: losses.BoostingLoss) -> Record:
    record: Record = {"kind": _TAGS[type(loss)], "parameters": loss.parameters}
    if isinstance(loss, losses.Huber):
        record["quantile"] = loss.level
    if isinstance(loss, GivenLoss):
        record["name"] = name = name_of(loss.custom)
        if loss.link is None and has_inverse_link(loss.custom):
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
    fields.require(is_same or isinstance(loss, losses.Huber), "last_loss_parameters is bad")
    if not hasattr(model, "classes_"):
        model._has_level_axis = fields.flag("has_quantile_axis")
        fields.require(type(loss) is losses.Quantile or not model._has_level_axis, "loss is bad")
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


def _read_loss(model: Any, fields: Fields) -> losses.BoostingLoss:
    parameters = fields.array("parameters", "f8", (None,))
    kinds, link, n_outputs = _OF_REGRESSORS, None, max(len(parameters), 1)
    if hasattr(model, "classes_"):
        sizes = list(map(len, model._classes_by_output()))
        if set(sizes) == {2}:
            kinds, link, n_outputs = _OF_TWO_CLASSES, losses.BinaryLogLoss, len(sizes)
        else:
            fields.require(len(sizes) == 1 and sizes[0] > 2, "no loss fits the classes")
            kinds, link, n_outputs = _OF_MORE_CLASSES, losses.MulticlassLogLoss, sizes[0]
    fields.require(len(parameters) == n_outputs, "parameters does not have one for each output")
    kind = kinds[fields.choice("kind", kinds)]
    if kind is losses.Huber:
        fields.require(0.0 < fields.raw("quantile", float) <= 1.0, "quantile is bad")
        return losses.Huber(n_outputs, fields.raw("quantile"))
    if issubclass(kind, losses.Quantile):
        fields.require(((parameters > 0.0) & (parameters < 1.0)).all(), "a quantile is bad")
    if kind is GivenLoss:
        absent = AbsentLoss(fields.raw("name", str))
        return GivenLoss(absent, n_outputs, link(np.zeros(n_outputs)) if link else None)
    return kind(parameters)
