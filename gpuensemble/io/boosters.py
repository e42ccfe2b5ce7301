"""The record of a booster's `Checkpoint`."""

import numpy as np

from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.boosting import GradientBoostingRanker, GradientBoostingSurvival, auto
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.boosting.parameters import SHIFTS, VALID
from gpuensemble.io.code import AbsentLoss, name_of
from gpuensemble.io.fields import Fields, Record, Writer
from gpuensemble.io.trees import read_trees, write_trees
from gpuensemble.objectives import BaseLoss, load_loss, task_of
from gpuensemble.objectives.aft import SCALES
from gpuensemble.objectives.custom import has_inverse_link

_CHOSEN = {name: VALID[name] for name in auto.PLAIN} | {
    "quantile_shift": SHIFTS,
    "aft_scale": SCALES,
}
# Of the boosters whose task does not follow from their classes.
_TASKS = {GradientBoostingRanker: "ranking", GradientBoostingSurvival: "survival"}
_VECTORS = "times", "hazards"  # that a loss may have beside its parameters


def write(model: GradientBoosting, writer: Writer) -> Record:
    state, custom = model.state_, model.state_.loss.custom
    loss = state.loss.state()
    if custom is not None:
        loss |= {"name": name_of(custom)} if writer.is_file else {"custom": custom}
    if writer.is_file and not _is_finite(state):
        raise ValueError("The model cannot be saved: its fit diverged, to infinity or NaN.")
    if writer.is_file and custom is not None and has_inverse_link(custom):
        raise TypeError(
            f"The model cannot be saved: it predicts through {loss['name']}.inverse_link, and a "
            "file holds no code. Fit without that method and apply it to the predictions, or use "
            "pickle."
        )
    return {
        "loss": loss,
        "baseline": state.baseline,
        "trees": write_trees(state.trees, writer, model.n_jobs),
        "train_score": state.train_score,
        "seed": state.seed,
        "last_loss_parameters": state.loss_parameters,
        "has_quantile_axis": state.keeps_axis,
    }


def _is_finite(state: Checkpoint) -> bool:
    """A warm start hands these to kernels that search for quantiles, which NaN would not end."""
    parts = state.baseline, state.trees.nodes.value, state.loss.parameters, state.loss_parameters
    return all(np.isfinite(part).all() for part in parts)


def read(model: GradientBoosting, fields: Fields) -> None:
    loss = _read_loss(model, fields.record("loss"))
    model.state_ = state = Checkpoint(
        read_trees(fields.record("trees"), model, loss.n_outputs),
        fields.array("baseline", "f8", (loss.n_outputs,)),
        keeps_axis=fields.flag("has_quantile_axis"),
        loss=loss,
        train_score=fields.array("train_score", "f8", (None,)),
        seed=fields.integer("seed", 0, DRAW_RANGE - 1),
        loss_parameters=fields.array("last_loss_parameters", "f8", (loss.n_outputs,)),
    )
    if not fields.reader.is_file:
        return
    n_more = len(state.trees) - len(state.round_trees)
    most = model.n_features_in_ if loss.takes_linear_start else 0
    fields.require(0 <= n_more <= most, "a round is not whole")
    fields.require(_is_finite(state), "a value is not finite")
    is_same = np.array_equal(loss.parameters, state.loss_parameters)
    fields.require(is_same or loss.adapts_parameters, "last_loss_parameters is bad")
    fields.require(loss.predicts_quantiles or not state.keeps_axis, "has_quantile_axis is bad")
    for name, value in model.auto_parameters_.items():
        is_sound = name in _CHOSEN and _CHOSEN[name].holds(value) and value != "auto"
        fields.require(is_sound, "auto_parameters is bad")
    rate = model.search_learning_rate_
    fields.require(rate is None or 0.0 < rate < np.inf, "search_learning_rate is bad")


def _read_loss(model: GradientBoosting, fields: Fields) -> BaseLoss:
    parameters, classes = fields.array("parameters", "f8", (None,)), model.columns_.classes
    n_outputs = len(classes[0]) if task_of(classes) == "multiclass" else len(classes)
    is_binary = all(len(labels) == 2 for labels in classes)
    is_sound = n_outputs in (0, len(parameters)) and (is_binary or len(classes) == 1 < n_outputs)
    fields.require(is_sound, "no loss fits the classes")
    custom = AbsentLoss(fields.raw("name", str)) if fields.has("name") else None
    if not fields.reader.is_file and fields.has("custom"):
        custom = fields.raw("custom")
    task = next((x for kind, x in _TASKS.items() if isinstance(model, kind)), task_of(classes))
    vectors = {name: fields.array(name, "f8", (None,)) for name in _VECTORS if fields.has(name)}
    return load_loss(task, fields.plain() | vectors | {"parameters": parameters}, custom)
