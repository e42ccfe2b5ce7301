"""LightGBM's parameters, objectives and metrics as ours."""

import copy
import math
from collections.abc import Mapping
from functools import partial
from typing import TypeVar

import numpy as np
from sklearn.metrics import r2_score

from gpuensemble.base import peer_names
from gpuensemble.compat import metrics as m
from gpuensemble.compat import objectives as o
from gpuensemble.compat.data import Data
from gpuensemble.compat.metrics import Metric
from gpuensemble.compat.objectives import Objective, Pair, Weights
from gpuensemble.compat.parameters import (
    Parameters,
    Plan,
    Table,
    as_list,
    from_text,
    tree_parameters,
    weigh,
)

T = TypeVar("T")

OTHERS = (
    "num_class num_classes",
    "is_unbalance unbalance unbalanced_sets",
    "eval_at map_at ndcg_at map_eval_at ndcg_eval_at",
    "bagging_seed bagging_fraction_seed",
    "feature_fraction_seed",
    "scale_pos_weight",
    "alpha",
    "fair_c",
    "label_gain",
    "poisson_max_delta_step",
    "lambdarank_truncation_level",
    "boost_from_average",
    "zero_as_missing",
    "first_metric_only",
    "early_stopping_min_delta",
)
TABLE = Table(
    "LightGBM",
    peer_names.LIGHTGBM | {names.split()[0]: names for names in OTHERS},
    defaults={
        "loss": "regression",
        "learning_rate": 0.1,
        "max_depth": -1,
        "max_leaf_nodes": 31,
        "min_samples_leaf": 20,
        "min_child_weight": 1e-3,
        "reg_lambda": 0,
        "reg_alpha": 0,
        "gamma": 0,
        "subsample": 1,
        "subsample_freq": 0,
        "colsample_bytree": 1,
        "colsample_bynode": 1,
        "max_bins": 255,
        "tweedie_power": 1.5,
        "verbose": 1,
        "random_state": 0,
        "num_class": 1,
        "eval_at": (1, 2, 3, 4, 5),
        "bagging_seed": 0,
        "feature_fraction_seed": 0,
        "scale_pos_weight": 1,
        "alpha": 0.9,
        "fair_c": 1,
        "poisson_max_delta_step": 0.7,
        "lambdarank_truncation_level": 30,
        "boost_from_average": True,
        "early_stopping_min_delta": 0.0,
    },
    refused={
        "boosting boost boosting_type": ("gbdt", "gbrt"),
        "data_sample_strategy": ("bagging",),
        "linear_tree linear_trees extra_trees extra_tree reg_sqrt bagging_by_query": (False,),
        "use_missing lambdarank_norm": (True,),
        "path_smooth monotone_penalty mc_penalty ms_penalty monotone_splits_penalty "
        "cegb_penalty_split lambdarank_position_bias_regularization": (0,),
        "sigmoid multi_error_top_k num_machines num_machine pos_bagging_fraction pos_bagging "
        "pos_sub_row pos_subsample neg_bagging_fraction neg_bagging neg_sub_row neg_subsample": (
            1,
        ),
        "max_bin_by_feature feature_contri fc fp feature_contrib feature_penalty "
        "cegb_penalty_feature_lazy cegb_penalty_feature_coupled forcedbins_filename fs "
        "forcedsplits_filename forced_splits forced_splits_file forced_splits_filename "
        "ignore_column ignore_feature blacklist": (),
    },
    approximated={
        "cat_l2 cat_smooth": (10,),
        "max_cat_threshold": (32,),
        "max_cat_to_onehot": (4,),
        "min_data_per_group": (100,),
        "min_data_in_bin": (3,),
        "bin_construct_sample_cnt subsample_for_bin": (200_000,),
        "monotone_constraints_method mc_method monotone_constraining_method": ("basic",),
        "use_quantized_grad": (False,),
    },
    harmless="task silent deterministic force_col_wise force_row_wise histogram_pool_size "
    "hist_pool_size tree_learner tree tree_type tree_learner_type top_k topk feature_pre_filter "
    "is_enable_sparse sparse is_sparse enable_sparse enable_bundle bundle is_enable_bundle "
    "two_round save_binary header metric_freq output_freq is_provide_training_metric train_metric "
    "training_metric is_training_metric data_random_seed data_seed drop_seed extra_seed "
    "objective_seed gpu_platform_id gpu_device_id gpu_use_dp num_gpu drop_rate rate_drop max_drop "
    "skip_drop uniform_drop xgboost_dart_mode top_rate other_rate linear_lambda cegb_tradeoff "
    "num_grad_quant_bins quant_train_renew_leaf stochastic_rounding refit_decay_rate "
    "saved_feature_importance_type predict_disable_shape_check",
)
# Aliases of objectives and of their metrics, after the metric's name.
SQUARED = "l2 regression regression_l2 mean_squared_error mse"
ROOT = "rmse l2_root root_mean_squared_error"
ABSOLUTE = "l1 regression_l1 mean_absolute_error mae"
RELATIVE = "mape mean_absolute_percentage_error"
ENTROPY = "cross_entropy xentropy"
ONE_VS_ALL = "multiclassova multiclass_ova ova ovr"
NONE = "none null custom na"


def _by_alias(table: Mapping[str, T]) -> dict[str, tuple[str, T]]:
    """Each alias's main name, and value."""
    return {alias: (names.split()[0], x) for names, x in table.items() for alias in names.split()}


def _huber(delta: float, raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    return np.clip(raw - y, -delta, delta), np.ones_like(raw)


def _fair(c: float, raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    damping = c / (abs(raw - y) + c)
    return (raw - y) * damping, damping * damping


def _gain(given: Parameters) -> o.Gain:
    return list(map(float, as_list(from_text(given["label_gain"])))) or "exponential"


def objective_of(given: Parameters) -> Objective:
    alpha, n_classes = float(given["alpha"]), int(given["num_class"])
    median = partial(o.quantile, 0.5)

    def log_link(metric: str, power: float, factor: float = 1.0) -> Objective:
        return Objective(metric, "exp", "tweedie", None, {"tweedie_power": power}, factor)

    objectives = {
        f"{SQUARED} {ROOT}": Objective("l2", loss="squared_error"),
        ABSOLUTE: Objective("l1", loss="absolute_error", start=median),
        RELATIVE: Objective("mape", loss="absolute_error", start=median),
        "huber": Objective("huber", derivatives=partial(_huber, alpha)),
        "fair": Objective("fair", derivatives=partial(_fair, float(given["fair_c"]))),
        "quantile": Objective(
            "quantile",
            loss="quantile",
            options={"quantile": alpha},
            start=partial(o.quantile, alpha),
        ),
        "poisson": log_link("poisson", 1.0, math.exp(float(given["poisson_max_delta_step"]))),
        "gamma": log_link("gamma", 2.0),
        "tweedie": log_link("tweedie", float(given["tweedie_power"])),
        "binary": Objective("binary_logloss", "sigmoid", "log_loss", o.logistic),
        ENTROPY: Objective("cross_entropy", "sigmoid", "log_loss", o.logistic),
        "multiclass softmax": Objective(
            "multi_logloss",
            "softmax",
            "log_loss",
            o.multinomial,
            hessian_factor=n_classes / max(n_classes - 1, 1) / 2,
        ),
        ONE_VS_ALL: Objective("multi_logloss", "sigmoid", derivatives=o.logistic),
        "lambdarank": o.ranking(
            "ndcg", "ndcg", int(given["lambdarank_truncation_level"]), _gain(given)
        ),
        NONE: Objective("none", start=o.zeros),
    }
    return TABLE.choose("objective", given["loss"].lower(), _by_alias(objectives))[1]


def plan_of(given: Parameters, train: Data, is_custom: bool) -> Plan:
    objective, y, weights = objective_of(given), train.label, train.weight
    n_classes, factor = int(given["num_class"]), float(given["scale_pos_weight"])
    is_unbalanced = from_text(given["is_unbalance"])
    if y.ndim > 1:
        raise ValueError(f"LightGBM takes a single column of labels; got shape {y.shape}.")
    if objective.metric == "none" and not is_custom:
        raise ValueError(f"objective={given['loss']!r} needs a function in its place.")
    if objective.metric == "multi_logloss" or (is_custom and n_classes > 1):
        y = o.one_hot(y, n_classes)
    elif n_classes > 1:
        raise ValueError(f"num_class={n_classes} is for the multiclass objectives.")
    elif objective.metric == "binary_logloss":
        y = y > 0
    elif objective.metric == "cross_entropy" and not 0 <= y.min() <= y.max() <= 1:
        raise ValueError(f"The labels of {given['loss']} must be between 0 and 1.")
    elif objective.metric == "ndcg" and train.group is None:
        raise ValueError("Ranking needs group: the number of rows of each query.")
    elif objective.metric == "mape":
        weights = weigh(weights, 1 / np.maximum(abs(y), 1))
    from_average = from_text(given["boost_from_average"]) and train.offset is None
    start = objective.initial_score(y, weights) if from_average else o.zeros(y, weights)
    if given["loss"] in ONE_VS_ALL.split() and (is_unbalanced or factor != 1):
        raise ValueError("gpuensemble does not support weights of classes under multiclassova.")
    if given["loss"] == "binary" and (is_unbalanced or factor != 1):
        if is_unbalanced and factor != 1:
            raise ValueError("Set either is_unbalance or scale_pos_weight, not both.")
        counts = np.maximum(np.bincount(y > 0, minlength=2), 1)
        factors = counts.max() / counts if is_unbalanced else [1.0, factor]
        weights = weigh(weights, np.where(y > 0, factors[1], factors[0]))
    parameters = _tree_parameters(given, train)
    if objective.metric == "l1":  # whose gradients are twice ours
        parameters["reg_alpha"] /= 2
        parameters["gamma"] /= 4
    return Plan(objective, parameters, y, weights, start)


def _tree_parameters(given: Parameters, train: Data) -> Parameters:
    parameters, n_features = tree_parameters(given), train.data.shape[1]
    n_leaves, period = int(given["max_leaf_nodes"]), int(given["subsample_freq"])
    is_limit = n_leaves < 2 ** (parameters["max_depth"] or math.inf)
    for name in "colsample_bytree", "colsample_bynode":  # it rounds to the nearest column
        if 0 < parameters[name] < 1:
            n_drawn = max(int(n_features * parameters[name] + 0.5), 1)
            parameters[name], n_features = n_drawn / n_features, n_drawn
    groups = [train.positions(group) for group in as_list(from_text(given["interaction_cst"]))]
    if groups and len(set().union(*groups)) < train.data.shape[1]:
        raise ValueError(
            "gpuensemble does not support interaction_constraints that leave out features. "
            "LightGBM never uses those, so drop them from the data."
        )
    seeds = parameters["random_state"], given["bagging_seed"], given["feature_fraction_seed"]
    return parameters | {
        "max_leaf_nodes": n_leaves if is_limit else None,
        "min_samples_leaf": max(int(given["min_samples_leaf"]), 1),
        "count_by_hessian": True,
        "subsample": parameters["subsample"] if period > 0 else 1.0,
        "subsample_freq": period if period > 0 and parameters["subsample"] < 1 else 1,
        "monotonic_cst": as_list(from_text(given["monotonic_cst"])) or None,
        "interaction_cst": groups or None,
        "random_state": sum(map(int, seeds)) % 2**32,
    }


def metric_names(metric: object) -> list[str]:
    listed = sorted(metric) if isinstance(metric, set) else as_list(metric)
    return [name.strip().lower() for names in listed for name in names.split(",") if name]


def metrics_of(given: Parameters) -> dict[str, Metric]:
    alpha, c = float(given["alpha"]), float(given["fair_c"])

    def huber(p: np.ndarray, y: np.ndarray) -> np.ndarray:
        inner = np.minimum(abs(p - y), alpha)
        return inner * (abs(p - y) - inner / 2)

    half_deviance = m.mean_of(m.gamma_half_deviance)
    table = {
        SQUARED: m.MSE,
        ROOT: m.RMSE,
        ABSOLUTE: m.MAE,
        RELATIVE: Metric(m.mean_of(lambda p, y: abs(p - y) / np.maximum(abs(y), 1))),
        "r2": Metric(lambda p, data: r2_score(data.label, p, sample_weight=data.weight), True),
        "quantile": m.pinball(alpha),
        "huber": Metric(m.mean_of(huber)),
        "fair": Metric(m.mean_of(lambda p, y: c * (abs(p - y) - c * np.log1p(abs(p - y) / c)))),
        "poisson": Metric(m.mean_of(lambda p, y: p - y * m.log(p))),
        "gamma": m.GAMMA_LIKELIHOOD,
        "gamma_deviance": Metric(lambda p, data: 2 * half_deviance(p, data) * _total(data)),
        "tweedie": m.tweedie(float(given["tweedie_power"])),
        "binary_logloss binary": _of_signs(m.LOG_LOSS),
        ENTROPY: m.LOG_LOSS,
        "binary_error": _of_signs(m.ERROR),
        "auc": m.AUC,
        "average_precision": m.AVERAGE_PRECISION,
        f"multi_logloss multiclass softmax {ONE_VS_ALL}": m.MULTI_LOG_LOSS,
        "multi_error": m.MULTI_ERROR,
        "ndcg lambdarank": None,
        "map mean_average_precision": None,
        NONE: None,
    }
    metrics = {}
    for alias in metric_names(given["eval_metric"]) or [given["loss"].lower()]:
        # LightGBM passes over the names that other libraries give to metrics.
        if alias in ("logloss", "error", "mlogloss", "merror", "accuracy", "f1", "rmsle"):
            continue
        name, metric = TABLE.choose("metric", alias, _by_alias(table))
        if metric is not None:
            metrics[name] = metric
        elif name != "none":
            for k in sorted(as_list(from_text(given["eval_at"]))):
                metrics[f"{name}@{k}"] = m.by_query(name, int(k), _gain(given))
    return metrics


def _of_signs(metric: Metric) -> Metric:
    """Any positive label is of class 1."""
    return metric._replace(
        function=lambda p, data: metric.function(p, copy.copy(data).set_label(data.label > 0))
    )


def _total(data: Data) -> float:
    return len(data.label) if data.weight is None else data.weight.sum()
