"""Other libraries' names for our parameters: to translate them, and to answer them in errors."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache

# By our name. Where several aliases are given, the library takes the first.
XGBOOST = {
    "loss": "objective",
    "learning_rate": "learning_rate eta",
    "max_depth": "max_depth",
    "max_leaf_nodes": "max_leaves",
    "min_child_weight": "min_child_weight",
    "reg_lambda": "reg_lambda lambda",
    "reg_alpha": "reg_alpha alpha",
    "gamma": "min_split_loss gamma",
    "max_delta_step": "max_delta_step",
    "subsample": "subsample",
    "colsample_bytree": "colsample_bytree",
    "colsample_bylevel": "colsample_bylevel",
    "colsample_bynode": "colsample_bynode",
    "max_bins": "max_bin",
    "initial_score": "base_score",
    "monotonic_cst": "monotone_constraints",
    "interaction_cst": "interaction_constraints",
    "quantile": "quantile_alpha",
    "tweedie_power": "tweedie_variance_power",
    "aft_distribution": "aft_loss_distribution",
    "aft_scale": "aft_loss_distribution_scale",
    "eval_metric": "eval_metric",
    "verbose": "verbosity",
    "random_state": "seed random_state",
    "n_jobs": "nthread n_jobs",
    "device": "device",
}
LIGHTGBM = {
    "loss": "objective app loss application objective_type",
    "n_estimators": "num_iterations n_iter nrounds max_iter num_tree num_round num_trees "
    "num_rounds n_estimators num_iteration num_boost_round",
    "learning_rate": "learning_rate eta shrinkage_rate",
    "max_depth": "max_depth",
    "max_leaf_nodes": "num_leaves max_leaf num_leaf max_leaves max_leaf_nodes",
    "min_samples_leaf": "min_data_in_leaf min_data min_samples_leaf min_child_samples "
    "min_data_per_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf min_hessian min_sum_hessian min_child_weight "
    "min_sum_hessian_per_leaf",
    "reg_lambda": "lambda_l2 lambda reg_lambda l2_regularization",
    "reg_alpha": "lambda_l1 reg_alpha l1_regularization",
    "gamma": "min_gain_to_split min_split_gain",
    "max_delta_step": "max_delta_step max_leaf_output max_tree_output",
    "subsample": "bagging_fraction bagging sub_row subsample",
    "subsample_freq": "bagging_freq subsample_freq",
    "colsample_bytree": "feature_fraction sub_feature colsample_bytree",
    "colsample_bynode": "feature_fraction_bynode colsample_bynode sub_feature_bynode",
    "max_bins": "max_bin max_bins",
    "categorical_features": "categorical_feature cat_column cat_feature categorical_column "
    "categorical_features",
    "monotonic_cst": "monotone_constraints mc monotonic_cst monotone_constraint",
    "interaction_cst": "interaction_constraints",
    "tweedie_power": "tweedie_variance_power",
    "early_stopping_rounds": "early_stopping_round early_stopping n_iter_no_change "
    "early_stopping_rounds",
    "eval_metric": "metric metrics metric_types",
    "verbose": "verbosity verbose",
    "random_state": "seed random_seed random_state",
    "n_jobs": "num_threads n_jobs nthread nthreads num_thread",
    "device": "device_type device",
}
# The rest: of the estimators and their `fit`, and of scikit-learn and CatBoost.
OTHERS = {
    "n_estimators": "iterations",
    "max_depth": "depth",
    "reg_lambda": "l2_leaf_reg",
    "colsample_bynode": "max_features",
    "quantile": "alpha",
    "class_weight": "scale_pos_weight is_unbalance class_weights",
    "categorical_features": "enable_categorical cat_features feature_types",
    "eval_metric": "scoring feval custom_metric",
    "warm_start": "xgb_model init_model",
    "n_jobs": "thread_count",
    "eval_set": "evals valid_sets",
    "X_val": "eval_X",
    "y_val": "eval_y",
    "sample_weight_val": "sample_weight_eval_set eval_sample_weight",
    "offset": "base_margin init_score",
    "offset_val": "base_margin_eval_set eval_init_score",
    "groups": "qid group",
}
# Where ours does not take the same value.
USAGE = {
    "class_weight": 'class_weight={label: weight} or class_weight="balanced"',
    "warm_start": "warm_start=True",
    "groups": "groups=, with a label for each row,",
}
# Those that other libraries' `fit` takes under the name of our constructor's.
IN_FIT = "early_stopping_rounds", "eval_metric", "verbose", "callbacks"
_TABLES = XGBOOST, LIGHTGBM, OTHERS
_PAIRS = [(name, ours) for t in _TABLES for ours, names in t.items() for name in names.split()]
HINTS = {
    name: tuple(dict.fromkeys(ours for theirs, ours in _PAIRS if theirs == name))
    for name in {name for name, _ in _PAIRS}.difference(*_TABLES)
} | {name: (name,) for name in IN_FIT}


def refuse_peer_names(
    error: type[Exception],
    kind: type,
    names: Iterable[str],
    fit: Callable[..., object] | None = None,
) -> None:
    """Raise if the constructor, or else `fit`, lacks one of the names but has a counterpart."""
    accepted = _keywords(fit or kind.__init__)  # type: ignore[misc]
    for name in names:
        if name in HINTS and accepted is not None and name not in accepted:
            _raise_for(error, kind, name, fit is not None)


@cache
def _keywords(function: Callable[..., object]) -> frozenset[str] | None:
    """None if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return None if takes_any else frozenset(parameters)


def _raise_for(error: type[Exception], kind: type, name: str, is_fit: bool) -> None:
    for place, method in {"the constructor": "__init__", "fit": "fit"}.items():
        found = [ours for ours in HINTS[name] if ours in (_keywords(getattr(kind, method)) or ())]
        if found:
            usage = " or ".join(USAGE.get(ours, f"{ours}=") for ours in found)
            raise error(
                f"{kind.__name__}{'.fit' * is_fit} has no parameter {name!r}. Pass {usage} to "
                f"{place}. To keep another library's names, import its estimators from "
                "gpuensemble.xgboost, gpuensemble.lightgbm or gpuensemble.sklearn."
            )
