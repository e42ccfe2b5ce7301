"""An estimator's record: its parameters, its columns, and what its family adds.

A new parameter needs nothing here, nor does a new class in one of the families.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import NamedTuple

from sklearn.base import ClassifierMixin

from gpuensemble import adaboost, automl, bagging, boosting, forest, stacking
from gpuensemble.aliases import EstimatorLike
from gpuensemble.automl.estimators import AutoEnsemble
from gpuensemble.automl.member import Member, MemberClassifier, MemberRegressor
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Estimator
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.forest.bag import BaseBagging
from gpuensemble.forest.meta import MetaEnsemble
from gpuensemble.forest.trees import BaseDecisionTree
from gpuensemble.io import automl as auto
from gpuensemble.io import boosters, ensembles, stacks
from gpuensemble.io.columns import read_columns, write_columns
from gpuensemble.io.fields import Fields, Record, RefusedError, Shape, Writer
from gpuensemble.stacking.combiners.base import Combiner
from gpuensemble.stacking.stack import Stack

# By their names, which belong to the format as they do to the API.
KINDS: dict[str, EstimatorLike] = {
    name: kind
    for package in (adaboost, automl, bagging, boosting, forest, stacking)
    for name in package.__all__
    if isinstance(kind := getattr(package, name), type) and issubclass(kind, Estimator)
} | {kind.__name__: kind for kind in (MemberClassifier, MemberRegressor)}
# Begins the names of the classes of `gpuensemble.sklearn`, which is imported only for those.
SKLEARN = "sklearn."


@cache
def _sklearn_kinds() -> dict[str, EstimatorLike]:
    package = importlib.import_module("gpuensemble.sklearn")
    kinds = {SKLEARN + name: getattr(package, name) for name in package.__all__}
    return {tag: kind for tag, kind in kinds.items() if issubclass(kind, Estimator)}


def kinds_like(tag: str) -> dict[str, EstimatorLike]:
    """The classes among which that name would be."""
    return _sklearn_kinds() if tag.startswith(SKLEARN) else KINDS


def tag_of(kind: type) -> str | None:
    """The name of a public class in the format; None for any other."""
    tag = SKLEARN * kind.__module__.startswith("gpuensemble.sklearn") + kind.__name__
    return tag if kinds_like(tag).get(tag) is kind else None


# The public fitted attributes that `state_` does not give: each one's field, and its type or, for
# an array of float64, its shape. Those that a model may lack have a field that ends in "?".
Attributes = dict[str, tuple[str, type | UnionType | Shape | None]]


class Family(NamedTuple):
    write: Callable[[EstimatorLike, Writer], Record]  # of `state_`
    read: Callable[[EstimatorLike, Fields], None]  # once the columns and attributes are set
    attributes: Attributes


_DEVICE: Attributes = {"device_": ("device", str)}
_BOOSTER: Attributes = _DEVICE | {
    "auto_parameters_": ("auto_parameters", dict),
    "best_score_": ("best_score?", float | None),
    "evals_result_": ("evals_result", dict),
    "search_learning_rate_": ("search_learning_rate?", float | None),
}
_SKLEARN_BOOSTER: Attributes = _BOOSTER | {
    "train_score_": ("reported_train_score", (None,)),
    "validation_score_": ("validation_score?", (None,)),
    "do_early_stopping_": ("do_early_stopping?", bool),
    "init_estimator_": ("init_estimator?", object),
    "max_features_": ("max_features?", int),
    "node_statistics_": ("node_statistics?", (None, 2)),
    "oob_improvement_": ("oob_improvement?", (None,)),
    "oob_scores_": ("oob_scores?", (None,)),
    "oob_score_": ("oob_score?", float),
}
_TREE: Attributes = _DEVICE | {"max_features_": ("max_features", int)}
_ISOLATION: Attributes = _DEVICE | {
    "max_samples_": ("max_samples", int),
    "offset_": ("offset", float),
}
_BAGGING: Attributes = _DEVICE | {
    "oob_score_": ("oob_score?", object),
    "oob_scores_": ("oob_scores?", (None,)),
    "oob_decision_function_": ("oob_decision_function?", None),
    "oob_prediction_": ("oob_prediction?", None),
}
_ADABOOST: Attributes = _DEVICE | {
    "estimator_": ("template", object),
    "estimator_weights_": ("weights", (None,)),
    "estimator_errors_": ("errors", (None,)),
    "sample_weights_": ("sample_weights?", (None, None)),
}
_STACK: Attributes = {"final_estimator_": ("final", object), "oof_scores_": ("oof_scores?", dict)}
_COMBINER: Attributes = {
    "weights_": ("weights?", (None,)),
    "coef_": ("coefficients?", (None, None)),
    "intercept_": ("intercept?", (None,)),
}
_AUTO_ENSEMBLE: Attributes = {
    "leaderboard_": ("leaderboard", dict),
    "best_score_": ("best_score", float),
}
# The first that an estimator is an instance of.
FAMILIES: dict[type, Family] = {
    GradientBoosting: Family(boosters.write, boosters.read, _BOOSTER),
    BaseDecisionTree: Family(ensembles.write_tree, ensembles.read_tree, _TREE),
    forest.IsolationForest: Family(ensembles.write_members, ensembles.read_bagging, _ISOLATION),
    BaseBagging: Family(ensembles.write_members, ensembles.read_bagging, _BAGGING),
    Stack: Family(stacks.write_stack, stacks.read_stack, _STACK),
    Combiner: Family(stacks.write_combiner, stacks.read_combiner, _COMBINER),
    MetaEnsemble: Family(ensembles.write_members, ensembles.read_adaboost, _ADABOOST),
    AutoEnsemble: Family(auto.write_ensemble, auto.read_ensemble, _AUTO_ENSEMBLE),
    Member: Family(auto.write_member, auto.read_member, {"penalty_": ("penalty?", float)}),
    automl.DerivedFeatures: Family(auto.write_derived, auto.read_derived, {}),
}

# The parameters that a fitted model reads. The others are judged by the next fit.
_IN_USE = {
    "handle_unknown": valid.HANDLE_UNKNOWN,
    "n_jobs": valid.N_JOBS,
    "n_members": valid.NONE | valid.integer(1),
    "n_neighbors": valid.integer(1),
    "n_selected": valid.integer(1),
}


@cache
def parameters_of(kind: EstimatorLike) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind).parameters


@cache
def defaults_of(kind: EstimatorLike) -> Record:
    parameters = parameters_of(kind).values()
    return {one.name: one.default for one in parameters if one.default is not one.empty}


def with_attributes(kind: EstimatorLike, attributes: Record) -> EstimatorLike:
    model = kind.__new__(kind)
    model.__dict__.update(defaults_of(kind), **attributes)
    return model


def _family(model: Estimator) -> Family:
    if isinstance(model, GradientBoosting) and type(model) not in KINDS.values():
        return FAMILIES[GradientBoosting]._replace(attributes=_SKLEARN_BOOSTER)
    return next(family for kind, family in FAMILIES.items() if isinstance(model, kind))


def _check_in_use(model: Estimator) -> None:
    valid.check_parameters(model, {k: v for k, v in _IN_USE.items() if k in vars(model)})


def write(model: EstimatorLike, writer: Writer) -> tuple[Record, Record]:
    """The record of one of the `KINDS`, and the attributes that it does not hold."""
    kind: EstimatorLike = type(model)
    tag, family, others = tag_of(kind), _family(model), dict(vars(model))
    names = sorted(parameters_of(kind).keys() & others.keys())
    parameters = {name: writer.parameter(others.pop(name), f"{tag}.{name}") for name in names}
    record = {"type": tag, "parameters": parameters, "fitted": None}
    if not ensembles.is_fitted(model):
        return record, others
    record["fitted"] = fitted = write_columns(model.columns_, writer) | family.write(model, writer)
    # Setting the two on a blank estimator shows which attributes they stand for.
    blank = kind.__new__(kind)
    blank.columns_ = model.columns_
    covered = set(vars(blank))
    blank.state_ = model.state_
    if writer.is_file:
        _check_in_use(model)
        covered |= vars(blank).keys()
        for name, (field, of_type) in family.attributes.items():
            if (value := others.pop(name, None)) is not None:
                is_array = isinstance(of_type, tuple | None)
                fitted[field.rstrip("?")] = value if is_array else writer.value(value)
    else:  # pickle takes the public attributes as they are, since users may have changed them
        covered |= {name for name in vars(blank) if name[0] == "_"} | {"state_", "tree_"}
    return record, {name: value for name, value in others.items() if name not in covered}


def read(fields: Fields, attributes: Record) -> EstimatorLike:
    """`attributes` are those that a pickle holds beside the record."""
    kinds = kinds_like(fields.raw("type", str))
    kind, given = kinds[fields.choice("type", kinds)], fields.raw("parameters", dict)
    if unknown := sorted(given.keys() - parameters_of(kind)):
        raise RefusedError(
            f"is newer than this release of gpuensemble, whose {kind.__name__} has no parameter "
            f"{unknown[0][:100]!r}. Upgrade."
        )
    parameters = {name: fields.reader.value(value) for name, value in given.items()}
    model = with_attributes(kind, parameters | attributes)
    fields.require(vars(model).keys() >= parameters_of(kind).keys(), "a parameter is missing")
    if not fields.has("fitted"):
        return model
    fitted, family = fields.record("fitted"), _family(model)
    model.columns_ = columns = read_columns(fitted)
    if fields.reader.is_file:
        _check_in_use(model)
        fitted.require(columns.n_features or isinstance(model, Stack), "there are no features")
        is_classifier = isinstance(model, ClassifierMixin)
        fitted.require(bool(columns.classes) == is_classifier, "classes does not fit the estimator")
        for name, (field, of_type) in family.attributes.items():
            if field[-1] == "?" and not fitted.has(field := field[:-1]):
                if isinstance(of_type, UnionType):
                    setattr(model, name, None)
            elif isinstance(of_type, tuple | None):
                setattr(model, name, fitted.array(field, "f8", of_type))
            else:
                setattr(model, name, fitted.value(field, of_type))
    family.read(model, fitted)
    model.__dict__.update(attributes)
    return model
