"""XGBoost's parameters, objectives and metrics as ours."""

import math
import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
from scipy.special import gammaln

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
from gpuensemble.xgboost import survival

OTHERS = (
    "num_class scale_pos_weight grow_policy tree_method huber_slope disable_default_eval_metric "
    "lambdarank_num_pair_per_sample ndcg_exp_gain"
)
TABLE = Table(
    "XGBoost",
    peer_names.XGBOOST | {name: name for name in OTHERS.split()},
    defaults={
        "loss": "reg:squarederror",
        "learning_rate": 0.3,
        "max_depth": 6,
        "max_leaf_nodes": 0,
        "min_child_weight": 1,
        "reg_lambda": 1,
        "reg_alpha": 0,
        "gamma": 0,
        "subsample": 1,
        "colsample_bytree": 1,
        "colsample_bylevel": 1,
        "colsample_bynode": 1,
        "max_bins": 256,
        "tweedie_power": 1.5,
        "aft_distribution": "normal",
        "aft_scale": 1,
        "random_state": 0,
        "num_class": 0,
        "scale_pos_weight": 1,
        "huber_slope": 1,
        "ndcg_exp_gain": True,
        "lambdarank_num_pair_per_sample": 32,
    },
    refused={
        "booster": ("gbtree",),
        "rate_drop one_drop skip_drop": (0,),
        "num_parallel_tree": (1,),
        "sampling_method": ("uniform",),
        "multi_strategy": ("one_output_per_tree",),
        "process_type": ("default",),
        "updater feature_weights": (),
        "lambdarank_pair_method": ("topk",),
        "lambdarank_unbiased": (False,),
        "lambdarank_normalization lambdarank_score_normalization": (True,),
    },
    approximated={"max_cat_to_onehot": (4,), "max_cat_threshold": (64,)},
    harmless="silent validate_parameters predictor use_label_encoder enable_categorical gpu_id "
    "sample_type normalize_type refresh_leaf seed_per_iteration fail_on_invalid_gpu_id use_rmm "
    "max_cached_hist_node sparse_threshold lambdarank_bias_norm",
)
# The width of the quantile loss's rounded corner, in units of `_error_scale`.
CORNER = 0.04


def _squared_log_error(raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    shifted = np.maximum(raw + 1, 1e-6)
    error = np.log(shifted) - np.log1p(y)
    return error / shifted, np.maximum((1 - error) / shifted**2, 1e-6)


def _pseudo_huber(slope: float, raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    root = np.sqrt(1 + ((raw - y) / slope) ** 2)
    return (raw - y) / root, 1 / (root * root * root)


def _hinge(raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    is_inside = (2 * y - 1) * raw < 1
    return (1 - 2 * y) * is_inside, np.maximum(is_inside, o.TINY)


def _error_scale(error: np.ndarray, weights: Weights) -> np.ndarray:
    return np.maximum(np.average(np.sqrt(abs(error)), axis=0, weights=weights) ** 2, o.TINY)


def _absolute_error(raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    error = raw - y
    hessian = 1 / np.sqrt(1 + (error / _error_scale(error, weights)) ** 2)
    return error * hessian, hessian


def _pinball(q: np.ndarray, raw: np.ndarray, y: np.ndarray, weights: Weights) -> Pair:
    scale = _error_scale(raw - y, weights)
    x = (raw - y) / (CORNER * scale)
    slope = np.tanh(x)
    secant = np.divide(slope, x, out=np.ones_like(x), where=x != 0)
    return scale * (slope + 1 - 2 * q) / 2, np.maximum(secant, 3e-4) / (2 * CORNER)


def _quantiles(given: Parameters) -> np.ndarray:
    return np.array(as_list(from_text(given["quantile"])), dtype=np.float64)


def _centred_log_priors(y: np.ndarray, weights: Weights) -> np.ndarray:
    logs = np.log(np.average(y, axis=0, weights=weights) + 1e-6)
    return logs - logs.mean()


def _poisson_step(given: Parameters) -> float:
    return 0.7 if given["max_delta_step"] is None else float(given["max_delta_step"])


def _gain(given: Parameters) -> o.Gain:
    return "exponential" if from_text(given["ndcg_exp_gain"]) else "linear"


def objective_of(given: Parameters) -> Objective:
    q, power = _quantiles(given), float(given["tweedie_power"])
    top = int(given["lambdarank_num_pair_per_sample"])
    squared = Objective("rmse", "identity", "squared_error", o.squared_error)
    softmax = Objective("mlogloss", "softmax", "log_loss", o.multinomial, start=_centred_log_priors)

    def log_link(metric: str, power: float, factor: float = 1.0) -> Objective:
        return Objective(metric, "exp", "tweedie", None, {"tweedie_power": power}, factor)

    def stepped(objective: Objective, from_mean: bool = False) -> Objective:
        """Starting one Newton step from 0, or from the mean."""
        return objective._replace(
            start=lambda y, w: objective.newton_step(from_mean * np.average(y, 0, w), y, w)
        )

    def quantiles(y: np.ndarray, weights: Weights) -> np.ndarray:
        columns = y.reshape(len(y), -1).T
        return np.array(
            [o.quantile(*pair, weights, "weibull") for pair in zip(q, columns, strict=False)]
        )

    pseudo_huber = partial(_pseudo_huber, float(given["huber_slope"]))
    objectives = {
        "reg:squarederror": squared,
        "reg:linear": squared,
        "reg:squaredlogerror": stepped(Objective("rmsle", derivatives=_squared_log_error)),
        "reg:pseudohubererror": stepped(Objective("mphe", derivatives=pseudo_huber)),
        "reg:absoluteerror": stepped(Objective("mae", derivatives=_absolute_error), True),
        "reg:quantileerror": Objective(
            "quantile", "sort", derivatives=partial(_pinball, q), start=quantiles
        ),
        "reg:logistic": Objective("rmse", "sigmoid", "log_loss", o.logistic),
        "binary:logistic": Objective("logloss", "sigmoid", "log_loss", o.logistic),
        "binary:logitraw": Objective("logloss", derivatives=o.logistic),
        "binary:hinge": stepped(Objective("error", "step", derivatives=_hinge)),
        "multi:softprob": softmax,
        "multi:softmax": softmax,
        "count:poisson": log_link("poisson-nloglik", 1.0, math.exp(_poisson_step(given))),
        "reg:gamma": log_link("gamma-deviance", 2.0),
        "reg:tweedie": log_link(f"tweedie-nloglik@{power:g}", power),
        "rank:ndcg": o.ranking(f"ndcg@{top}", "ndcg", top, _gain(given), 2),
        "rank:map": o.ranking(f"map@{top}", "map", top, _gain(given), 2),
        "rank:pairwise": o.ranking(f"ndcg@{top}", "pairwise", top, _gain(given), 2),
        "survival:cox": survival.COX,
        "survival:aft": survival.aft(given["aft_distribution"], float(given["aft_scale"])),
    }
    return TABLE.choose("objective", given["loss"], objectives)


def plan_of(given: Parameters, train: Data, is_custom: bool) -> Plan:
    objective, y, weights = objective_of(given), train.label, train.row_weights
    name, n_classes = given["loss"], int(given["num_class"])
    if objective.link == "softmax" or (is_custom and n_classes > 1):
        y = o.one_hot(y, n_classes)
    elif n_classes > 1:
        raise ValueError(f"num_class={n_classes} is for multi:softprob and multi:softmax.")
    elif name == "survival:aft":
        if y.shape[1:] != (2,):
            raise ValueError("survival:aft needs label_lower_bound and label_upper_bound.")
        y = y[:, 0]
    elif name == "reg:quantileerror":
        q = _quantiles(given)
        if not len(q) or not ((q >= 0) & (q <= 1)).all():
            raise ValueError("reg:quantileerror needs a quantile_alpha between 0 and 1.")
        y = np.tile(y[:, None], len(q)) if len(q) > 1 else y
    elif objective.derivatives is o.logistic and not is_custom and not 0 <= y.min() <= y.max() <= 1:
        raise ValueError(f"The labels of {name} must be between 0 and 1.")
    if name.startswith("rank:") and weights is not None:
        weights = weights / train.weight.mean()
    factor = float(given["scale_pos_weight"])
    is_scaled = factor != 1 and objective.derivatives in (o.logistic, o.squared_error)
    if is_scaled and not is_custom:
        if y.ndim > 1:
            raise ValueError("gpuensemble does not support scale_pos_weight with several labels.")
        weights = weigh(weights, np.where(y == 1, factor, 1.0))
    if given["initial_score"] is not None or is_custom:
        base = from_text(0.5 if given["initial_score"] is None else given["initial_score"])
        start = np.asarray(base, dtype=np.float64)
        start = start if objective.link == "softmax" else objective.raw_score_of(start)
    else:
        start = (partial(objective.newton_step, 0) if is_scaled else objective.initial_score)(
            y, weights
        )
    parameters = _tree_parameters(given, train)
    if name == "count:poisson":
        parameters["max_delta_step"] = _poisson_step(given) or np.inf
    if is_custom:
        objective = objective._replace(hessian_factor=1.0)
    return Plan(objective, parameters, y, weights, start)


def _tree_parameters(given: Parameters, train: Data) -> Parameters:
    parameters, n_features = tree_parameters(given), train.data.shape[1]
    parameters["colsample_bylevel"] = float(given["colsample_bylevel"])
    methods = dict.fromkeys(["auto", "hist", "approx", "exact"], parameters["device"])
    method = given["tree_method"] or "auto"
    parameters["device"] = TABLE.choose("tree_method", method, methods | {"gpu_hist": "cuda"})
    if method in ("approx", "exact"):
        warnings.warn(f"tree_method={method!r} is replaced by 'hist'.", stacklevel=2)

    n_leaves, depth = int(given["max_leaf_nodes"]), parameters["max_depth"] or math.inf
    policies = {"depthwise": True, "lossguide": False}
    is_depthwise = TABLE.choose("grow_policy", given["grow_policy"] or "depthwise", policies)
    parameters["max_leaf_nodes"] = n_leaves if 0 < n_leaves < 2**depth else None
    if parameters["max_leaf_nodes"] and is_depthwise:
        parameters["max_depth"] = (n_leaves - 1).bit_length()
        warnings.warn(
            f"max_leaves={n_leaves} under grow_policy='depthwise' is replaced by the best "
            f"{n_leaves} leaves within depth {parameters['max_depth']}.",
            stacklevel=2,
        )

    directions = from_text(given["monotonic_cst"])
    if not isinstance(directions, Mapping):
        directions = dict(enumerate(as_list(directions)))
    parameters["monotonic_cst"] = (
        dict(zip(train.positions(directions), directions.values(), strict=True)) or None
    )
    groups = [train.positions(group) for group in as_list(from_text(given["interaction_cst"]))]
    unlisted = sorted(set(range(n_features)).difference(*groups)) if groups else []
    parameters["interaction_cst"] = groups + [[feature] for feature in unlisted] or None
    return parameters


def metrics_of(given: Parameters) -> dict[str, Metric]:
    names = as_list(given["eval_metric"])
    if not names and not from_text(given["disable_default_eval_metric"]):
        names = [objective_of(given).metric]
    return {name: _metric(name, given) for name in names}


def _without_queries(metric: Metric) -> Metric:
    def function(p: np.ndarray, data: Data) -> float:
        if data.group is not None:
            raise ValueError(
                "gpuensemble does not support auc and aucpr by query. Use ndcg or map."
            )
        return metric.function(p, data)

    return metric._replace(function=function)


def _metric(name: str, given: Parameters) -> Metric:
    kind, _, number = name.removesuffix("-").partition("@")
    slope, if_empty = float(given["huber_slope"]), 0.0 if name.endswith("-") else 1.0
    if kind in ("ndcg", "map", "pre"):
        return m.by_query(kind, int(number or 32 * (kind == "pre")) or None, _gain(given), if_empty)
    metrics = {
        "rmse": m.RMSE,
        "mae": m.MAE,
        "rmsle": Metric(m.root_of(m.mean_of(lambda p, y: (m.log(p + 1) - np.log1p(y)) ** 2))),
        "mape": Metric(m.mean_of(lambda p, y: abs((p - y) / y))),
        "mphe": Metric(m.mean_of(lambda p, y: slope * (np.hypot(slope, p - y) - slope))),
        "quantile": m.pinball(_quantiles(given)),
        "logloss": m.LOG_LOSS,
        "error": Metric(m.error_at(float(number))) if number else m.ERROR,
        "mlogloss": m.MULTI_LOG_LOSS,
        "merror": m.MULTI_ERROR,
        "auc": _without_queries(m.AUC),
        "aucpr": _without_queries(m.AVERAGE_PRECISION),
        "poisson-nloglik": Metric(m.mean_of(lambda p, y: gammaln(y + 1) + p - y * m.log(p))),
        "gamma-nloglik": m.GAMMA_LIKELIHOOD,
        "gamma-deviance": Metric(m.mean_of(lambda p, y: 2 * m.gamma_half_deviance(p, y))),
        "tweedie-nloglik": m.tweedie(float(number or given["tweedie_power"])),
        **survival.metrics(given["aft_distribution"], float(given["aft_scale"])),
    }
    return TABLE.choose("metric", kind, metrics)
