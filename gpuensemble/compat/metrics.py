"""Other libraries' metrics. Where a booster has one built in, it measures that in its kernels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from gpuensemble.compat.data import Data
from gpuensemble.compat.objectives import TINY, Gain

Function = Callable[[np.ndarray, Data], float]  # of the predictions


class Metric(NamedTuple):
    function: Function
    maximize: bool = False
    ours: str | None = None  # the `eval_metric` of which it is that power
    power: int = 1


def mean_of(terms: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Function:
    """The weighted mean of `terms(prediction, label)`."""

    def mean(prediction: np.ndarray, data: Data) -> float:
        label = data.label[:, None] if prediction.ndim > data.label.ndim else data.label
        return float(np.mean(np.average(terms(prediction, label), 0, data.row_weights)))

    return mean


def root_of(function: Function) -> Function:
    return lambda prediction, data: function(prediction, data) ** 0.5


def log(x: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(x, TINY))


def error_at(threshold: float) -> Function:
    return mean_of(lambda p, y: np.where(p > threshold, 1 - y, y))


def pinball(q: float | np.ndarray) -> Metric:
    return Metric(mean_of(lambda p, y: np.maximum(q * (y - p), (q - 1) * (y - p))))


def tweedie(power: float) -> Metric:
    a, b = 1 - power, 2 - power
    return Metric(mean_of(lambda p, y: p**b / b - y * p**a / a))


def gamma_half_deviance(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    return y / p - log(y / p) - 1


def of_scores(score: Callable[..., float], average: str) -> Function:
    """One of scikit-learn's scores of a ranking, with each class against the rest."""

    def function(p: np.ndarray, data: Data) -> float:
        y = data.label[:, None] == np.arange(p.shape[1]) if p.ndim > data.label.ndim else data.label
        kind = average if p.ndim > data.label.ndim else "macro"
        return float(score(y > 0, p, sample_weight=data.row_weights, average=kind))

    return function


def by_query(kind: str, k: int | None, gain: Gain, if_empty: float = 1.0) -> Metric:
    """The mean "ndcg", "map" or "pre" (precision) of each query's first k rows."""

    def gain_of(y: np.ndarray) -> np.ndarray:
        if isinstance(gain, str):
            return y if gain == "linear" else 2**y - 1
        return np.take(gain, y.astype(int))

    def function(p: np.ndarray, data: Data) -> float:
        sizes = np.array([len(p)]) if data.group is None else data.group
        query, starts = np.repeat(np.arange(len(sizes)), sizes), np.cumsum(sizes) - sizes
        rank = np.arange(1, len(p) + 1) - starts[query]
        y, is_top = data.label[np.lexsort((-p, query))], rank <= (k or len(p))
        if kind == "ndcg":
            ideal, discount = (
                data.label[np.lexsort((-data.label, query))],
                is_top / np.log2(rank + 1),
            )
            terms, best = gain_of(y) * discount, gain_of(ideal) * discount
        elif kind == "map":
            hits = np.cumulative_sum(y > 0, include_initial=True)
            terms = (y > 0) * is_top * (hits[1:] - hits[starts][query]) / rank
            best = is_top & (rank <= np.bincount(query, y > 0)[query])
        else:
            terms, best = y * is_top, is_top
        sums, most = np.bincount(query, terms), np.bincount(query, best)
        scores = np.divide(sums, most, out=np.full(len(sums), if_empty), where=most > 0)
        weights = None if data.row_weights is None else np.bincount(query, data.row_weights) / sizes
        return float(np.average(scores, weights=weights))

    return Metric(function, True, (f"{kind}@{k}" if k else kind) if if_empty == 1 else None)


MSE = Metric(mean_of(lambda p, y: (p - y) ** 2), ours="rmse", power=2)
RMSE = Metric(root_of(MSE.function), ours="rmse")
MAE = Metric(mean_of(lambda p, y: abs(p - y)), ours="mae")
LOG_LOSS = Metric(mean_of(lambda p, y: -y * log(p) - (1 - y) * log(1 - p)), ours="log_loss")
ERROR = Metric(error_at(0.5), ours="error")
MULTI_LOG_LOSS = Metric(
    mean_of(lambda p, y: -log(np.take_along_axis(p, y.astype(int), axis=1))), ours="log_loss"
)
MULTI_ERROR = Metric(mean_of(lambda p, y: p.argmax(axis=1, keepdims=True) != y), ours="error")
AUC = Metric(of_scores(roc_auc_score, "weighted"), True, "auc")
AVERAGE_PRECISION = Metric(of_scores(average_precision_score, "macro"), True, "average_precision")
GAMMA_LIKELIHOOD = Metric(mean_of(lambda p, y: y / p + log(p)))
