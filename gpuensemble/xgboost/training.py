"""`train` and `cv`."""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, cast

import numpy as np
from sklearn.model_selection import BaseCrossValidator, StratifiedKFold

from gpuensemble.compat.booster import File
from gpuensemble.compat.data import Data
from gpuensemble.compat.objectives import Pair
from gpuensemble.compat.parameters import Parameters, as_list
from gpuensemble.compat.training import CustomMetrics, EvalResult, Run, boost, shuffled_folds
from gpuensemble.xgboost.callback import (
    EarlyStopping,
    EvalsLog,
    EvaluationMonitor,
    Model,
    TrainingCallback,
)
from gpuensemble.xgboost.core import Booster, DMatrix, GivenParameters, as_dict

Objective = Callable[[np.ndarray, Any], Pair]
Metric = Callable[[np.ndarray, Any], tuple[str, float] | list[tuple[str, float]]]


def train(
    params: GivenParameters,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    evals: Iterable[tuple[DMatrix, str]] | None = None,
    obj: Objective | None = None,
    *,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: EvalsLog | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: File | Booster | bytearray | None = None,
    callbacks: Sequence[TrainingCallback] | None = None,
    custom_metric: Metric | None = None,
) -> Booster:
    """Train a `Booster`. The arguments are those of `xgboost.train`."""
    evals = list(evals or ())
    if not all(isinstance(data, DMatrix) for data in [dtrain, *(data for data, _ in evals)]):
        raise TypeError("train takes its data as gpuensemble.xgboost.DMatrix.")
    callbacks = _with_usual(callbacks, verbose_eval, False, early_stopping_rounds, maximize)
    booster = Booster(params, model_file=xgb_model)
    booster.set_attr(best_iteration=None, best_score=None)
    for callback in callbacks:
        booster = callback.before_training(booster)
    run = Run(booster, dtrain, evals, obj, _as_metrics(custom_metric, booster, obj))
    log = _boost(booster, [run], num_boost_round, callbacks)
    for callback in callbacks:
        booster = callback.after_training(booster)
    if evals_result is not None:
        evals_result.update(log)
    return booster


class _Fold:
    def __init__(self, bst: Booster, dtrain: DMatrix, dtest: DMatrix) -> None:
        self.bst, self.dtrain, self.dtest = bst, dtrain, dtest


class _Folds(Booster):
    """What callbacks get for a model in `cv`."""

    def __init__(self, cvfolds: list[_Fold]) -> None:
        self.cvfolds = cvfolds
        super().__init__()

    def _update_parameters(self, changes: Parameters) -> None:
        for fold in self.cvfolds:
            fold.bst.set_param(changes)


def cv(
    params: GivenParameters,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    nfold: int = 3,
    stratified: bool = False,
    folds: BaseCrossValidator | Iterable[Pair] | None = None,
    metrics: str | Sequence[str] = (),
    obj: Objective | None = None,
    *,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Callable[..., tuple[DMatrix, DMatrix, Parameters]] | None = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Sequence[TrainingCallback] | None = None,
    shuffle: bool = True,
    custom_metric: Metric | None = None,
) -> Any:
    """Cross-validate round by round. The arguments, folds and result are those of `xgboost.cv`."""
    params = as_dict(params) | ({"eval_metric": as_list(metrics)} if metrics else {})
    if folds is None and stratified:
        folds = StratifiedKFold(nfold, shuffle=True, random_state=seed)
    if folds is None and (queries := dtrain.queries) is not None:
        splits = shuffled_folds(queries[-1] + 1, nfold, shuffle, seed)
        folds = [[np.flatnonzero(np.isin(queries, side)) for side in split] for split in splits]
    elif folds is None:
        folds = shuffled_folds(dtrain.num_row(), nfold, shuffle, seed)
    elif hasattr(folds, "split"):
        folds = folds.split(dtrain.label, dtrain.label)
    packed, runs = _Folds([]), []
    for train_rows, test_rows in folds:
        parts = dtrain.slice(train_rows), dtrain.slice(test_rows), dict(params)
        kept, held, own = fpreproc(*parts) if fpreproc else parts
        booster, evals = Booster(own), [(kept, "train"), (held, "test")]
        packed.cvfolds.append(_Fold(booster, kept, held))
        runs.append(Run(booster, kept, evals, obj, _as_metrics(custom_metric, booster, obj)))
    callbacks = _with_usual(callbacks, verbose_eval, show_stdv, early_stopping_rounds, maximize)
    for callback in callbacks:
        callback.before_training(packed)
    log = _boost(packed, runs, num_boost_round, callbacks)
    for callback in callbacks:
        callback.after_training(packed)
    has_stopped = runs[0].booster._n_rounds < num_boost_round and hasattr(packed, "best_iteration")
    stop = packed.best_iteration + 1 if has_stopped else None
    table = {
        f"{data_name}-{name}-{statistic}": [pair[k] for pair in pairs[:stop]]
        for data_name, own in log.items()
        for name, pairs in own.items()
        for k, statistic in enumerate(["mean", "std"])
    }
    if not as_pandas:
        return table
    return import_module("pandas").DataFrame(table)


def _with_usual(
    callbacks: Sequence[TrainingCallback] | None,
    period: bool | int | None,
    show_stdv: bool,
    patience: int | None,
    maximize: bool | None,
) -> list[TrainingCallback]:
    callbacks = list(callbacks or ())
    if period:
        callbacks.append(EvaluationMonitor(period=int(period), show_stdv=show_stdv))
    if patience:
        callbacks.append(EarlyStopping(rounds=patience, maximize=maximize))
    return callbacks


def _as_metrics(
    function: Metric | None, booster: Booster, obj: Objective | None
) -> CustomMetrics | None:
    if function is None:
        return None
    takes_classes = obj is None and booster.params.get("objective") == "multi:softmax"

    def metrics(prediction: np.ndarray, data: Data) -> list[tuple[str, float, bool]]:
        found = function(prediction.argmax(axis=1) * 1.0 if takes_classes else prediction, data)
        pairs = cast(list[tuple[str, float]], found if isinstance(found, list) else [found])
        return [(name, float(value), False) for name, value in pairs]

    return metrics


def _boost(
    model: Model, runs: list[Run], n_rounds: int, callbacks: list[TrainingCallback]
) -> EvalsLog:
    log: EvalsLog = {}

    def before(epoch: int) -> bool:
        return any(callback.before_iteration(model, epoch, log) for callback in callbacks)

    def after(epoch: int, by_run: list[list[EvalResult]]) -> bool:
        for results in zip(*by_run, strict=True):
            values, (data_name, name, *_) = [one.metric_value for one in results], results[0]
            is_cv = isinstance(model, _Folds)
            value = (float(np.mean(values)), float(np.std(values))) if is_cv else values[0]
            log.setdefault(data_name, {}).setdefault(name, []).append(value)
        return any(callback.after_iteration(model, epoch, log) for callback in callbacks)

    boost(runs, n_rounds, before, after)
    return log
