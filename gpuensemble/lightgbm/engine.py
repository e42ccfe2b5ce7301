"""`train` and `cv`."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator, GroupKFold, StratifiedKFold

from gpuensemble.compat.booster import File
from gpuensemble.compat.data import Data
from gpuensemble.compat.objectives import Pair
from gpuensemble.compat.parameters import Parameters, as_list, from_text
from gpuensemble.compat.training import EvalResult, Run, boost, shuffled_folds
from gpuensemble.lightgbm.basic import Booster, Dataset
from gpuensemble.lightgbm.callback import (
    CallbackEnv,
    CVResult,
    EarlyStopException,
    EvalsLog,
    Results,
    early_stopping,
    record_evaluation,
)
from gpuensemble.lightgbm.parameters import TABLE

Metric = Callable[[np.ndarray, Any], tuple[str, float, bool] | list[tuple[str, float, bool]]]
Callbacks = Sequence[Callable[[CallbackEnv], None]] | None


def train(
    params: Parameters,
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Dataset | Sequence[Dataset] | None = None,
    valid_names: str | Sequence[str] | None = None,
    feval: Metric | Sequence[Metric] | None = None,
    init_model: File | Booster | None = None,
    keep_training_booster: bool = False,
    callbacks: Callbacks = None,
) -> Booster:
    """Train a `Booster`. The arguments are those of `lightgbm.train`."""
    sets, names, evals = as_list(valid_sets), dict(enumerate(as_list(valid_names))), []
    if not all(isinstance(data, Dataset) for data in [train_set, *sets]):
        raise TypeError("train takes its data as gpuensemble.lightgbm.Dataset.")
    for k, data in enumerate(sets):
        evals.append((data, names.get(k, "training" if data is train_set else f"valid_{k}")))
    evals.sort(key=lambda pair: pair[0] is not train_set)
    run = _run(params, train_set, evals, feval, init_model)
    booster = run.booster
    assert isinstance(booster, Booster)
    booster._train_data_name = next((name for data, name in evals if data is train_set), "")
    booster.best_score = {}
    for data_name, name, value, *_ in _boost(booster, [run], num_boost_round, callbacks):
        booster.best_score.setdefault(data_name, {})[name] = value
    if not keep_training_booster:
        booster._keep(booster._slice(0, booster._stop(0, None)))
    return booster


class CVBooster:
    """The `boosters` of the folds. Calling a method of `Booster` gives a list of their answers."""

    _train_data_name = "train"

    def __init__(self) -> None:
        self.boosters: list[Booster] = []
        self.best_iteration = -1

    def __getattr__(self, name: str) -> Callable[..., list[object]]:
        if name.startswith("_") or not hasattr(Booster, name) or name == "save_model":
            raise AttributeError(f"CVBooster has no {name}. Use its boosters one by one.")
        return lambda *args, **kwargs: [getattr(b, name)(*args, **kwargs) for b in self.boosters]


def cv(
    params: Parameters,
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: BaseCrossValidator | Iterable[Pair] | None = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: Metric | Sequence[Metric] | None = None,
    init_model: File | Booster | None = None,
    fpreproc: Callable[..., tuple[Dataset, Dataset, Parameters]] | None = None,
    seed: int = 0,
    callbacks: Callbacks = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
) -> dict[str, Any]:
    """Cross-validate round by round. The arguments, folds and result are those of `lightgbm.cv`."""
    params = params | ({} if metrics is None else {"metric": metrics})
    if folds is None and TABLE.read(params)["loss"] == "lambdarank":
        folds = GroupKFold(nfold)
    elif folds is None and stratified:
        folds = StratifiedKFold(nfold, shuffle=shuffle, random_state=seed if shuffle else None)
    elif folds is None:
        folds = shuffled_folds(train_set.num_data(), nfold, shuffle, seed)
    if hasattr(folds, "split"):
        folds = folds.split(train_set.label, train_set.label, train_set.queries)
    model, runs, log = CVBooster(), [], EvalsLog()
    for train_rows, test_rows in folds:
        parts = train_set.subset(train_rows), train_set.subset(test_rows), dict(params)
        kept, held, own = fpreproc(*parts) if fpreproc else parts
        evals = [(kept, "train")] * eval_train_metric + [(held, "valid")]
        runs.append(_run(own, kept, evals, feval, init_model))
    model.boosters = [run.booster for run in runs if isinstance(run.booster, Booster)]
    _boost(model, runs, num_boost_round, [*(callbacks or ()), record_evaluation(log)])
    for booster in model.boosters:
        booster.best_iteration = model.best_iteration
    table: dict[str, Any] = {
        f"{data_name} {name}": values[: model.best_iteration or None]
        for data_name, own in log.items()
        for name, values in own.items()
    }
    return table | ({"cvbooster": model} if return_cvbooster else {})


def _run(
    params: Parameters,
    data: Dataset,
    evals: list[tuple[Dataset, str]],
    feval: Metric | Sequence[Metric] | None,
    earlier: File | Booster | None,
) -> Run:
    if isinstance(earlier, Booster):
        booster = earlier._cut(0, earlier._stop(0, None))
    else:
        booster = Booster(model_file=earlier)
    params, objective = data.params | params, TABLE.read(params)["loss"]
    booster.params = params | {"objective": "custom" if callable(objective) else objective}
    booster.params = {name: value for name, value in booster.params.items() if not callable(value)}

    def derivatives(raw: np.ndarray, data: Data) -> Pair:
        # Flat arrays go class by class.
        gradient, hessian = (np.asarray(x) for x in objective(raw, data))
        if gradient.shape == (raw.size,) == hessian.shape:
            return gradient.reshape(raw.shape, order="F"), hessian.reshape(raw.shape, order="F")
        return gradient, hessian

    def measure(prediction: np.ndarray, data: Data) -> Iterable[tuple[str, float, bool]]:
        for function in as_list(feval):
            found = function(prediction, data)
            yield from found if isinstance(found, list) else [found]

    custom = derivatives if callable(objective) else None
    return Run(booster, data, evals, custom, measure if feval else None)


def _boost(
    model: Booster | CVBooster, runs: list[Run], n_rounds: int, callbacks: Callbacks
) -> Results:
    """The results of the best round, or else the last."""
    params, begin = copy.copy(runs[0].booster.params), runs[0].booster._n_rounds
    given, callbacks = TABLE.read(params), list(callbacks or ())
    n_rounds = int(given["n_estimators"] or n_rounds)
    if patience := int(given["early_stopping_rounds"] or 0):
        first_only, delta = from_text(given["first_metric_only"]), given["early_stopping_min_delta"]
        callbacks.append(early_stopping(patience, first_only, int(given["verbose"]) > 0, delta))
    callbacks.sort(key=lambda callback: getattr(callback, "order", -1))
    results: Results = []
    model.best_iteration = 0

    def call(is_before: bool, k: int) -> bool:
        nonlocal results
        env = CallbackEnv(model, params, begin + k, begin, begin + n_rounds, results)
        try:
            for callback in callbacks:
                if getattr(callback, "before_iteration", False) == is_before:
                    callback(env)
        except EarlyStopException as stop:
            model.best_iteration, results = stop.best_iteration + 1, stop.best_score
            return True
        return False

    def after(k: int, by_run: list[list[EvalResult]]) -> bool:
        nonlocal results
        is_cv = isinstance(model, CVBooster)
        results = list(map(_over_folds, zip(*by_run, strict=True))) if is_cv else by_run[0]
        return call(False, k)

    boost(runs, n_rounds, lambda k: call(True, k), after)
    return results


def _over_folds(results: Sequence[EvalResult]) -> CVResult:
    values, (data_name, name, _, maximize) = [one.metric_value for one in results], results[0]
    return CVResult(data_name, name, float(np.mean(values)), maximize, float(np.std(values)))
