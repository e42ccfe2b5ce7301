"""The records of automatic ensembles, of their members, and of derived features."""

from itertools import pairwise

import numpy as np

from gpuensemble.automl.estimators import AutoEnsemble
from gpuensemble.automl.inputs import MEAN, RAMP, Inputs
from gpuensemble.automl.member import Member, MemberState
from gpuensemble.automl.network import ACTIVATIONS, Network
from gpuensemble.automl.recipes import FORMATS, Recipe
from gpuensemble.automl.transformer import DerivedFeatures
from gpuensemble.base.estimator import Estimator
from gpuensemble.io.ensembles import check_member
from gpuensemble.io.fields import Fields, Record, Writer
from gpuensemble.stacking import SuperLearnerClassifier, SuperLearnerRegressor
from gpuensemble.stacking.stack import Stack


def write_ensemble(model: AutoEnsemble, writer: Writer) -> Record:
    return {"stack": writer.value(model.state_)}


def read_ensemble(model: AutoEnsemble, fields: Fields) -> None:
    stack = fields.value("stack", Stack)
    _check_inner(model, fields, stack, model.n_features_in_)
    is_mean = isinstance(stack.final_estimator_, SuperLearnerClassifier | SuperLearnerRegressor)
    are_members = all(
        isinstance(own, list) and all(isinstance(one, Member) for one in own)
        for own in stack.estimators_
    )
    fields.require(is_mean and are_members, "the stack is not one of an automatic ensemble")
    model.state_ = stack


def _check_inner(model: Estimator, fields: Fields, inner: Estimator, n_features: int) -> None:
    n_classes = len(getattr(model, "classes_", ()))
    method = "predict_proba" if n_classes else "predict"
    check_member(fields, inner, method, n_features, range(n_classes))
    fields.require(len(getattr(inner, "classes_", ())) == n_classes, "a class is missing")


def write_derived(model: DerivedFeatures, writer: Writer) -> Record:
    return _write_recipes(model.state_)


def read_derived(model: DerivedFeatures, fields: Fields) -> None:
    model.state_ = _read_recipes(fields, model.n_features_in_)


def _write_recipes(recipes: list[Recipe]) -> Record:
    return {"derived": [one._asdict() | {"factor": np.array([one.factor])} for one in recipes]}


def _read_recipes(fields: Fields, n_features: int) -> list[Recipe]:
    recipes = []
    for n_columns, one in enumerate(fields.records("derived"), n_features):
        left, right = (one.integer(name, 0, n_columns - 1) for name in ("left", "right"))
        factor, keys = one.array("factor", "f8", (1,)).item(), one.array("keys", "f8", (None,))
        counts = one.array("counts", "f8", keys.shape)
        recipes.append(Recipe(one.choice("operation", FORMATS), left, right, factor, keys, counts))
    return recipes


def write_member(member: Member, writer: Writer) -> Record:
    recipes, model, importances = member.state_
    record = _write_recipes(recipes) | {"importances": importances}
    if not isinstance(model, Network):
        return record | {"estimator": writer.value(model)}
    network = {
        "inputs": model.inputs._asdict(),
        "layers": [{"weights": weights, "biases": biases} for weights, biases in model.layers],
        "activation": model.activation,
        "direct": model.direct,
        "target": np.array([model.centre, model.scale]),
    }
    return record | {"network": network}


def read_member(member: Member, fields: Fields) -> None:
    recipes = _read_recipes(fields, member.n_features_in_)
    n_columns = member.n_features_in_ + len(recipes)
    if fields.has("network"):
        n_scores = len(getattr(member, "classes_", ())) or 1
        model = _read_network(fields.record("network"), n_columns, n_scores)
    else:
        _check_inner(member, fields, model := fields.value("estimator", Estimator), n_columns)
    importances = fields.array("importances", "f8", (member.n_features_in_,))
    member.state_ = MemberState(recipes, model, importances)


def _read_network(fields: Fields, n_columns: int, n_scores: int) -> Network:
    inputs, records = _read_inputs(fields.record("inputs"), n_columns), fields.records("layers", 1)
    biases = [one.array("biases", "f8", (None,)) for one in records]
    sizes = [len(inputs.kinds), *map(len, biases)]
    fields.require(sizes[-1] == n_scores, "the last layer does not fit the classes")
    layers = [
        (one.array("weights", "f4", shape), own)
        for one, own, shape in zip(records, biases, pairwise(sizes), strict=True)
    ]
    direct = fields.array("direct", "f8", (sizes[0], n_scores)) if fields.has("direct") else None
    centre, scale = fields.array("target", "f8", (2,)).tolist()
    return Network(inputs, layers, fields.choice("activation", ACTIVATIONS), direct, centre, scale)


def _read_inputs(fields: Fields, n_columns: int) -> Inputs:
    kinds = fields.indices("kinds", (None,), MEAN)
    sources = fields.indices("sources", kinds.shape, n_columns - 1)
    low, high, centres, sizes = (fields.array(x, "f8", kinds.shape) for x in Inputs._fields[2:6])
    means = fields.array("means", "f8", (None,))
    is_sound = (low < high) & ((kinds == RAMP) | ((low >= 0) & (high <= len(means))))
    fields.require((np.diff(kinds) >= 0).all(), "kinds do not ascend")
    fields.require(is_sound[np.isin(kinds, (RAMP, MEAN))].all(), "an input has a bad range")
    return Inputs(kinds, sources, low, high, centres, sizes, means)
