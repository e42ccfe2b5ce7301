"""Every estimator's tag, and the record that all of them share."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from sklearn import config_context
from sklearn.base import ClassifierMixin

from gpuensemble import adaboost, bagging, boosting, forest, stacking
from gpuensemble.base import parameters as valid
from gpuensemble.io import boosters, columns, ensembles, stacks
from gpuensemble.io.code import name_of
from gpuensemble.io.container import RefusedError
from gpuensemble.io.fields import Fields, Record
from gpuensemble.io.members import is_fitted

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer


class Family(NamedTuple):
    write: Callable[[Any, "Writer"], Record]
    read: Callable[[Any, Fields], None]
    attributes: set[str]  # those that the two carry


_BOOSTER = Family(boosters.write, boosters.read, boosters.ATTRIBUTES)
_TREE = Family(ensembles.write_tree, ensembles.read_tree, ensembles.OF_TREES)
_BAG = Family(ensembles.write_bag, ensembles.read_bag, ensembles.OF_BAGS)
_ISOLATION = Family(ensembles.write_isolation, ensembles.read_isolation, ensembles.OF_ISOLATION)
_ADABOOST = Family(ensembles.write_adaboost, ensembles.read_adaboost, ensembles.OF_ADABOOST)
_STACK = Family(stacks.write_stack, stacks.read_stack, stacks.OF_STACKS)
_MEAN = Family(stacks.write_super_learner, stacks.read_super_learner, stacks.OF_SUPER_LEARNERS)
_LINEAR = Family(
    stacks.write_feature_weighted, stacks.read_feature_weighted, stacks.OF_FEATURE_WEIGHTED
)
_NEARBY = Family(
    stacks.write_dynamic_selection, stacks.read_dynamic_selection, stacks.OF_DYNAMIC_SELECTION
)

# The tags belong to the format: they stay when a class is renamed or moved.
KINDS: dict[str, tuple[Any, Family]] = {
    "AdaBoostClassifier": (adaboost.AdaBoostClassifier, _ADABOOST),
    "AdaBoostRegressor": (adaboost.AdaBoostRegressor, _ADABOOST),
    "BaggingClassifier": (bagging.BaggingClassifier, _BAG),
    "BaggingRegressor": (bagging.BaggingRegressor, _BAG),
    "DecisionTreeClassifier": (forest.DecisionTreeClassifier, _TREE),
    "DecisionTreeRegressor": (forest.DecisionTreeRegressor, _TREE),
    "DynamicSelectionClassifier": (stacking.DynamicSelectionClassifier, _NEARBY),
    "DynamicSelectionRegressor": (stacking.DynamicSelectionRegressor, _NEARBY),
    "ExtraTreesClassifier": (forest.ExtraTreesClassifier, _BAG),
    "ExtraTreesRegressor": (forest.ExtraTreesRegressor, _BAG),
    "FeatureWeightedClassifier": (stacking.FeatureWeightedClassifier, _LINEAR),
    "FeatureWeightedRegressor": (stacking.FeatureWeightedRegressor, _LINEAR),
    "GradientBoostingClassifier": (boosting.GradientBoostingClassifier, _BOOSTER),
    "GradientBoostingRegressor": (boosting.GradientBoostingRegressor, _BOOSTER),
    "IsolationForest": (forest.IsolationForest, _ISOLATION),
    "RandomForestClassifier": (forest.RandomForestClassifier, _BAG),
    "RandomForestRegressor": (forest.RandomForestRegressor, _BAG),
    "StackingClassifier": (stacking.StackingClassifier, _STACK),
    "StackingRegressor": (stacking.StackingRegressor, _STACK),
    "SuperLearnerClassifier": (stacking.SuperLearnerClassifier, _MEAN),
    "SuperLearnerRegressor": (stacking.SuperLearnerRegressor, _MEAN),
}
_TAGS = {kind: tag for tag, (kind, _) in KINDS.items()}

# What scikit-learn's set_output and set_*_request leave on an estimator.
_OUTPUT, _REQUESTS = "_sklearn_output_config", "_metadata_request"
_ROUTED = "fit", "predict", "predict_proba", "decision_function", "score"
# The parameters that a fitted model reads. The others are judged by the next fit.
_IN_USE = {
    "n_jobs": valid.N_JOBS,
    "n_members": valid.NONE | valid.integer(1),
    "n_neighbors": valid.integer(1),
    "n_selected": valid.integer(1),
}


def write_estimator(model: Any, writer: "Writer") -> Record:
    if type(model) not in _TAGS:
        raise TypeError(
            f"{name_of(model)} cannot be saved: a subclass is code, and a file holds none. Use "
            "gpuensemble's own class, or pickle."
        )
    tag, fitted = _TAGS[type(model)], None
    family, parameters = KINDS[tag][1], {name: getattr(model, name) for name in _names(tag)}
    if is_fitted(model):
        valid.check_parameters(model, _in_use(model))
        fitted = columns.write_columns(model, writer) | family.write(model, writer)
    carried = family.attributes | columns.ATTRIBUTES | {_OUTPUT, _REQUESTS}
    writer.left_out |= {
        f"{tag}.{name}" for name in vars(model).keys() - carried - parameters.keys()
    }
    return {
        "type": tag,
        "parameters": {
            name: writer.parameter(value, f"{tag}.{name}") for name, value in parameters.items()
        },
        "output": vars(model).get(_OUTPUT, {}).get("transform"),
        "requests": _requests(model),
        "fitted": fitted,
    }


@cache
def _names(tag: str) -> list[str]:
    """Of the parameters. `get_params` would look for them anew at every save."""
    return sorted(inspect.signature(KINDS[tag][0].__init__).parameters.keys() - {"self"})


def _requests(model: Any) -> Record:
    if _REQUESTS not in vars(model):
        return {}
    by_method = {method: getattr(vars(model)[_REQUESTS], method).requests for method in _ROUTED}
    return {method: dict(sorted(asked.items())) for method, asked in by_method.items() if asked}


def read_estimator(fields: Fields) -> Any:
    kind, family = KINDS[tag := fields.choice("type", KINDS)]
    parameters = fields.raw("parameters", dict)
    if unknown := sorted(parameters.keys() - _names(tag)):
        raise RefusedError(
            f"is newer than this release of gpuensemble, whose {tag} has no parameter "
            f"{unknown[0][:100]!r}. Upgrade."
        )
    model = kind(**{name: fields.reader.value(value) for name, value in parameters.items()})
    if fields.has("output"):
        model.set_output(transform=fields.raw("output", str))
    for method, asked in fields.raw("requests", dict).items():
        fields.require(method in _ROUTED, "requests has an unknown method")
        with config_context(enable_metadata_routing=True):
            getattr(model, f"set_{method}_request")(**asked)
    if fields.has("fitted"):
        state = fields.record("fitted")
        for name, values in _in_use(model).items():
            fields.require(values.holds(getattr(model, name)), f"{name} is not {values.text}")
        columns.read_columns(model, state, isinstance(model, ClassifierMixin))
        has_features = getattr(model, "n_features_in_", 0) > 0
        state.require(has_features or family is _STACK, "there are no features")
        family.read(model, state)
    return model


def _in_use(model: Any) -> dict[str, valid.Valid]:
    return {name: values for name, values in _IN_USE.items() if name in vars(model)}
