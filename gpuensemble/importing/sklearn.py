"""scikit-learn's trees and their ensembles."""

import inspect
from collections.abc import Callable, Sequence

import numpy as np
from sklearn import dummy, ensemble, tree
from sklearn.base import is_classifier

from gpuensemble import adaboost, bagging, forest
from gpuensemble.aliases import EstimatorLike
from gpuensemble.data.encoding import PLAIN
from gpuensemble.forest.isolation import with_path_lengths
from gpuensemble.forest.members import IMPORTED, MemberBatch, TreeMembers
from gpuensemble.importing.boosters import Booster, Objective, Wrapper, make_booster
from gpuensemble.importing.categories import codes_in
from gpuensemble.importing.trees import SourceTree, UnsupportedError, last_rounding_to, make_table
from gpuensemble.model.ensemble import Columns
from gpuensemble.model.outputs import Outputs
from gpuensemble.model.structure import add_up, by_node, layers_of
from gpuensemble.model.tree_arrays import TreeArrays
from gpuensemble.model.trees import Leaves, Trees
from gpuensemble.tree.sampling import ColumnSample, RowSample

_TREES = tree.DecisionTreeClassifier, tree.DecisionTreeRegressor
# A tree's weight is an integer of about this many bits.
WEIGHT_BITS = 52
# Parameters that say nothing about the fitted trees, or mean something else here.
_NOT_COPIED = {"estimator", "n_jobs", "verbose", "warm_start"}
_LINKS = {"poisson": "exp", "gamma": "exp", "log_loss": "sigmoid", "exponential": "sigmoid"}


def converter_of(model: EstimatorLike) -> Callable[[EstimatorLike], EstimatorLike]:
    converters = {
        _TREES: _single_tree,
        (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor): _boosting,
        (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor): _hist,
        tuple(getattr(ensemble, name) for name in _ENSEMBLES): _members,
    }
    kind = type(model)
    for kinds, converter in converters.items():
        if isinstance(model, kinds):
            for name in ("predict", "predict_proba", "decision_function"):
                if not getattr(kind, name, tree.export_text).__module__.startswith("sklearn."):
                    raise TypeError(f"{kind.__name__} has a {name} of its own, which is code.")
            return converter
    raise TypeError(
        f"Of scikit-learn's models, import_model takes trees and their ensembles; got "
        f"{kind.__name__}. Of a pipeline or a search, pass the fitted estimator inside."
    )


_ENSEMBLES = {
    name: getattr(package, name)
    for package in (adaboost, bagging, forest)
    for name in package.__all__
    if hasattr(ensemble, name)
}


def _columns(model: EstimatorLike) -> Columns:
    classes = getattr(model, "classes_", [])
    by_output = list(map(np.array, classes if isinstance(classes, list) else [classes]))
    names = getattr(model, "feature_names_in_", None)
    return Columns(
        int(model.n_features_in_), None if names is None else list(names), classes=by_output
    )


def _source_tree(
    arrays: EstimatorLike, value: np.ndarray, features: np.ndarray | None = None
) -> SourceTree:
    """Of a `tree_`, whose input is rounded to float32. `features` are those that it was given."""
    left, right, threshold = arrays.children_left, arrays.children_right, arrays.threshold
    with np.errstate(over="ignore", under="ignore"):
        single = threshold.astype(np.float32)
        single = np.where(single > threshold, np.nextafter(single, np.float32(-np.inf)), single)
    feature = arrays.feature if features is None else features[np.maximum(arrays.feature, 0)]
    loss = (cover := arrays.weighted_n_node_samples) * arrays.impurity
    tests = feature, last_rounding_to(single), arrays.missing_go_to_left
    return SourceTree(left, right, *tests, value, cover, loss - loss[left] - loss[right])


def _objective(model: EstimatorLike, n_outputs: int) -> Objective:
    if not isinstance(loss := model.loss, str):
        raise UnsupportedError("its loss is an object, whose link is code.")
    link = "softmax" if n_outputs > 1 else _LINKS.get(loss, "identity")
    given = getattr(model, "alpha", None) or getattr(model, "quantile", None)
    names = {"quantile": ["quantile"], "huber": ["huber_quantile"]}.get(loss, [])
    options = {name: float(given or 0.0) for name in names}
    return Objective(link, loss, options=options, scale=2.0 if loss == "exponential" else 1.0)


def _booster(
    model: EstimatorLike, trees: list[list[SourceTree]], baseline: np.ndarray, categories: dict
) -> EstimatorLike:
    columns, objective = _columns(model), _objective(model, len(baseline))
    source = Booster(trees, baseline, objective, columns, categories)
    booster = make_booster(source, Wrapper(getattr(model, "classes_", None)))
    names = "learning_rate", "max_depth", "max_leaf_nodes"
    return booster.set_params(**{name: getattr(model, name) for name in names})


def _boosting(model: EstimatorLike) -> EstimatorLike:
    def source_tree(arrays: EstimatorLike) -> SourceTree:
        source = _source_tree(arrays, arrays.value[:, 0] * model.learning_rate)
        return source._replace(gain=source.gain / source.cover[0])

    is_constant = isinstance(start := model.init_, dummy.DummyRegressor | str)
    if not is_constant and not (
        type(start) is dummy.DummyClassifier and start.strategy != "stratified"
    ):
        raise UnsupportedError(f"it starts from a {type(start).__name__}, not from a constant.")
    trees = [[source_tree(member.tree_) for member in own] for own in model.estimators_.T]
    # No public attribute has the initial raw scores.
    baseline = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0]
    return _booster(model, trees, baseline, {})


def _hist(model: EstimatorLike) -> EstimatorLike:
    """Its trees are private. They see the categorical features first, as ordinal codes."""
    features, categories = np.arange(model.n_features_in_), {}
    if model.is_categorical_ is not None:
        features = np.argsort(~model.is_categorical_, kind="stable")
        found = model._preprocessor.named_transformers_["encoder"].categories_
        for feature, names in zip(features.tolist(), found, strict=False):
            categories[feature] = [name for name in names.tolist() if name == name]

    def source_tree(predictor: EstimatorLike) -> SourceTree:
        nodes, bitsets = predictor.nodes, predictor.raw_left_cat_bitsets
        left = np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.int64))
        splits = np.flatnonzero(nodes["is_categorical"] & (left >= 0)).tolist()
        listed = {node: codes_in(bitsets[nodes["bitset_idx"][node]]) for node in splits}
        tests = features[nodes["feature_idx"]], nodes["num_threshold"], nodes["missing_go_to_left"]
        statistics = nodes["value"][:, None], nodes["count"], nodes["gain"]
        return SourceTree(left, nodes["right"].astype(np.int64), *tests, *statistics, listed)

    trees = [list(map(source_tree, own)) for own in zip(*model._predictors, strict=True)]
    return _booster(model, trees, model._baseline_prediction.ravel(), categories)


def _unfitted(kind: EstimatorLike, model: EstimatorLike) -> EstimatorLike:
    """Ours, with the parameters that both have."""
    given, names = model.get_params(deep=False), inspect.signature(kind).parameters
    own = {name: given[name] for name in given.keys() & names.keys() - _NOT_COPIED}
    if own.get("criterion") in ("friedman_mse", "deprecated"):
        del own["criterion"]
    return kind(**own)


def _template(member: EstimatorLike) -> EstimatorLike:
    if not isinstance(member, _TREES) or not type(member).__module__.startswith("sklearn."):
        raise UnsupportedError(f"its members are of type {type(member).__name__}, not trees.")
    kind = forest.DecisionTreeClassifier if is_classifier(member) else forest.DecisionTreeRegressor
    return _unfitted(kind, member)


def _single_tree(model: EstimatorLike) -> EstimatorLike:
    kind = forest.DecisionTreeClassifier if is_classifier(model) else forest.DecisionTreeRegressor
    ours = _unfitted(kind, model)
    ours.columns_ = columns = _columns(model)
    trees = _table([model], [None], columns.classes, columns.n_features)
    ours.state_ = TreeArrays(trees, columns.n_features, ours.criterion)
    ours.max_features_, ours.device_ = int(model.max_features_), IMPORTED
    return ours


def _members(model: EstimatorLike) -> EstimatorLike:
    kind = next(
        own for name, own in _ENSEMBLES.items() if isinstance(model, getattr(ensemble, name))
    )
    ours, members, columns = _unfitted(kind, model), model.estimators_, _columns(model)
    template = _template(members[0]).set_params(random_state=None)
    features = getattr(model, "estimators_features_", [None] * len(members))
    if kind is forest.IsolationForest and len(features[0]) == columns.n_features:
        features = [None] * len(members)  # they are then given in their own order
    is_adaboost = hasattr(model, "estimator_weights_")
    # Only AdaBoost's members know the classes by more than their indices.
    classes = [own if is_adaboost else np.arange(len(own)) for own in columns.classes]
    trees, factors = _table(members, features, classes, columns.n_features), None
    if kind is forest.IsolationForest:
        trees = with_path_lengths(Trees(*_without_targets(trees)))
        ours.max_samples_, ours.offset_ = int(model.max_samples_), float(model.offset_)
    elif hasattr(ours, "estimator"):
        ours.estimator = template
    if is_adaboost:
        weights, ours.estimator_ = model.estimator_weights_.copy(), template
        weights[0] = weights[0] or 1.0  # a lone member that was no better than chance
        ours.estimator_weights_, ours.estimator_errors_ = weights, model.estimator_errors_.copy()
        factors = weights[: len(members)] if classes else None
    draws = RowSample.whole(1), ColumnSample.whole(0, columns.n_features)
    batches = [MemberBatch(range(len(members)), template, *draws, None, IMPORTED, PLAIN)]
    ours.columns_, ours.device_ = columns, IMPORTED
    ours.state_ = TreeMembers(trees, batches, classes, factors is not None, factors), batches
    return ours


def _without_targets(trees: Trees) -> tuple:
    """An isolation forest's trees were fitted to random numbers, which mean nothing."""
    return trees.nodes, trees.cover, np.zeros_like(trees.gain), trees.n_rows, None, trees.units


def _leaf_values(
    member: EstimatorLike, classes: Sequence[np.ndarray], outputs: Outputs
) -> np.ndarray:
    value = member.tree_.value
    if not classes:
        return value[:, :, 0]
    parts, known = [], member.classes_ if outputs.n_outputs > 1 else [member.classes_]
    for output, (every, own) in enumerate(zip(classes, known, strict=True)):
        parts.append(np.zeros((len(value), len(every))))
        parts[-1][:, every.searchsorted(own)] = value[:, output, : len(own)]
    return np.hstack([part[:, int(outputs.is_binary) :] for part in parts])


def _table(
    members: Sequence[EstimatorLike],
    features: Sequence[np.ndarray | None],
    classes: Sequence[np.ndarray],
    n_features: int,
) -> Trees:
    """The trees as those that we grow by impurity."""
    outputs = Outputs(int(members[0].n_outputs_), tuple(map(len, classes)))
    sources = [
        _source_tree(member.tree_, _leaf_values(member, classes, outputs), own)
        for member, own in zip(members, features, strict=True)
    ]
    nodes, weight, gain, _, order = make_table(sources, n_features)
    n_rows, impurity = (
        np.concatenate([getattr(member.tree_, name) for member in members])[order]
        for name in ("n_node_samples", "impurity")
    )
    roots, is_leaf = nodes.start[:-1], nodes.is_leaf
    unit = np.ldexp(1.0, np.frexp(weight[roots])[1] - WEIGHT_BITS)
    unit[np.logical_and.reduceat(weight == np.rint(weight), roots) & (unit < 1.0)] = 1.0
    units = np.column_stack([unit, np.where(impurity[roots] > 0.0, impurity[roots], 1.0)])
    if classes:
        units[:, 1] = 1.0
    cover = np.maximum(np.rint(weight / by_node(nodes.start, unit)), 1.0).astype(np.int64)
    cover = add_up(layers_of(nodes), cover * is_leaf)
    gain_unit = by_node(nodes.start, units.prod(axis=1))

    leaves = Leaves.of(nodes.value)
    if n_shared := outputs.n_shared:
        shared, best = outputs.pure_values(), outputs.best(nodes.value.T)[:, 0]
        is_own = (nodes.value != shared[best]).any(axis=1)
        nodes.left[is_leaf] = np.where(is_own, n_shared + np.cumsum(is_own) - 1, best)
        leaves = Leaves.of(np.concatenate([shared, nodes.value[is_own]]))
    elif not classes:
        # The impurity of equal targets is 0 but for rounding.
        noise = 4 * np.finfo(float).eps * np.square(nodes.value).mean(axis=1)
        is_mixed = (n_rows[is_leaf] > 1) & (impurity[is_leaf] > noise)
        loss = (weight * impurity / gain_unit)[is_leaf][is_mixed].astype(np.float32)
        leaves = Leaves(nodes.value, is_mixed, loss, np.empty((len(loss), 0)))
    statistics = cover, (gain / gain_unit).astype(np.float32), n_rows.astype(np.int32)
    return Trees(nodes._replace(value=leaves.value), *statistics, leaves, units, outputs)
