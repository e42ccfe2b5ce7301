"""Fitting a `Booster`, or one for each fold in step, with a look at the metrics every round."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

import gpuensemble
from gpuensemble.aliases import EstimatorLike
from gpuensemble.base.progress import Report
from gpuensemble.boosting import CustomMetric
from gpuensemble.compat.booster import BaseBooster, as_offset
from gpuensemble.compat.data import Data, on_host
from gpuensemble.compat.objectives import LINKS, GivenDerivatives, Pair, quantile
from gpuensemble.compat.parameters import Parameters, Plan, weigh
from gpuensemble.objectives.tweedie import LOW_QUANTILE, loss_divisor

# A user's functions, of the predictions or raw scores and the data.
CustomObjective = Callable[[np.ndarray, Data], Pair]
CustomMetrics = Callable[[np.ndarray, Data], Iterable[tuple[str, float, bool]]]
# Which of the boosters has a loss, if not the regressor.
KINDS: dict[str | None, str] = {
    "log_loss": "Classifier",
    **dict.fromkeys(["ndcg", "map", "pairwise"], "Ranker"),
    **dict.fromkeys(["cox", "aft"], "Survival"),
}


class EvalResult(NamedTuple):
    """A metric's value on a validation set after a round."""

    dataset_name: str
    metric_name: str
    metric_value: float
    maximize: bool


class Run(NamedTuple):
    booster: BaseBooster
    train: Data
    evals: Sequence[tuple[Data, str]]
    objective: CustomObjective | None
    metrics: CustomMetrics | None


def boost(
    runs: Sequence[Run],
    n_rounds: int,
    before: Callable[[int], bool],
    after: Callable[[int, list[list[EvalResult]]], bool],
) -> None:
    """Add rounds to each run's booster. True from either function ends them all."""
    if n_rounds < 1:
        raise ValueError(f"The number of boosting rounds must be at least 1; got {n_rounds}.")
    runs[0].booster._table.check(runs[0].booster.params)
    results: list[list[EvalResult]] = [[] for _ in runs]
    done, is_over = 0, before(0)

    def end_round() -> None:
        nonlocal done, is_over
        done += 1
        is_over = after(done - 1, results) or done == n_rounds or before(done)

    def complete(number: int, wait: Callable[[], None]) -> None:
        booster = runs[number].booster

        def on_round(own: list[EvalResult]) -> bool:
            results[number], params = own, booster.params
            booster._n_rounds += 1
            wait()
            return is_over or (booster.params is not params and _needs_new_fit(booster, params))

        while not is_over:  # again whenever a callback has changed another parameter than the rate
            _fit(runs[number], n_rounds - done, on_round)

    if len(runs) == 1:
        complete(0, end_round)
    else:
        _take_turns(len(runs), complete, end_round)


def _needs_new_fit(booster: BaseBooster, before: Parameters) -> bool:
    changed = {name for name, value in booster.params.items() if value is not before.get(name)}
    return not changed <= set(booster._table.names["learning_rate"].split())


def _take_turns(
    count: int, work: Callable[[int, Callable[[], None]], None], action: Callable[[], None]
) -> None:
    """Run each `work(number, wait)`, one at a time. `action` runs whenever all of them wait."""
    turn, barrier = threading.Lock(), threading.Barrier(count, action)

    def wait() -> None:
        turn.release()
        try:
            barrier.wait()
        finally:
            turn.acquire()

    def run(number: int) -> None:
        try:
            with turn:
                work(number, wait)
        except threading.BrokenBarrierError:  # another's error, which is raised below
            pass
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        try:
            list(pool.map(run, range(count)))
        finally:
            barrier.abort()


def _fit(run: Run, n_rounds: int, on_round: Callable[[list[EvalResult]], bool]) -> None:
    booster, train, earlier = run.booster, run.train, run.booster._estimator
    for data in [train, *(data for data, _ in run.evals)]:
        data.check()
    if earlier is None:
        booster._learn_features(train)
    elif isinstance(getattr(earlier, "classes_", None), np.ndarray):
        train = _with_every_class(train, len(earlier.classes_))
    plan = booster._plan(train, run.objective is not None)
    objective, n_outputs = plan.objective, plan.target[0].size
    is_ours = run.objective is None and _has_our_loss(run, plan)
    estimator = _estimator(run, plan, is_ours)
    booster._link = "identity" if is_ours else objective.link
    baseline = np.full(n_outputs, plan.initial_score) if earlier is None else booster._baseline
    has_offsets = any(data.offset is not None for data in [train, *(data for data, _ in run.evals)])

    def arguments(data: Data, weights: np.ndarray | None) -> Parameters:
        n_rows, y, offset = len(data.label), objective.encode(data.label), None
        if n_outputs > y[0].size and not is_ours:
            y = plan.target if data is train else np.zeros((n_rows, n_outputs))
        if has_offsets:
            margin = np.tile(baseline, n_rows) if data.offset is None else data.offset
            offset = as_offset(margin, baseline, n_rows)
        given = {"X": booster._features(data.data), "y": y, "sample_weight": weights}
        if is_ours and KINDS.get(objective.loss) == "Ranker":
            given["groups"] = np.zeros(n_rows, int) if data.group is None else data.queries
        return given | {"offset": offset}

    weights, weight_factor = _scaled_weights(None if run.objective else plan.weights)
    parameters, booster._units = _rescaled(plan, is_ours, weight_factor)
    watch = _Watch(run, plan, KINDS.get(objective.loss) if is_ours else None)
    first = booster.params

    def schedule(this_round: int) -> float:
        if booster.params is first:
            return 1.0
        rate = float(booster._table.read(booster.params)["learning_rate"])
        return rate / plan.parameters["learning_rate"]

    estimator.set_params(
        **parameters,
        learning_rate_schedule=schedule,
        initial_score=baseline.tolist(),
        n_estimators=booster._n_rounds + n_rounds,
        warm_start=earlier is not None,
        eval_metric=watch.eval_metric,
        callbacks=[lambda report: on_round(watch.results(report))],
    )
    training = arguments(train, weights)
    # A row of weight 0 would be dropped, but a user's metric expects all the rows.
    sets = [
        arguments(data, None if (own := data.row_weights) is None else own + 1e-200)
        for data, _ in run.evals
    ]
    estimator.fit(**training, eval_set=sets or None)
    estimator.set_params(
        learning_rate_schedule=None, eval_metric=None, callbacks=None, warm_start=False
    )
    if not is_ours:
        estimator.set_params(loss=GivenDerivatives())
    booster._keep(estimator)


def _with_every_class(data: Data, n_classes: int) -> Data:
    """With a row of next to no weight for each class that has none, as a warm start needs."""
    absent, n_rows = np.setdiff1d(np.arange(n_classes), data.label), len(data.label)
    if not len(absent) or data.label.min() < 0 or (data.label % 1).any():
        return data
    padded = data._take(np.arange(n_rows + len(absent)) % n_rows)
    padded.label[n_rows:] = absent
    return padded.set_weight(
        weigh(padded.weight, np.where(np.arange(len(padded.label)) < n_rows, 1, 1e-12))
    )


def _has_our_loss(run: Run, plan: Plan) -> bool:
    """Our classifiers need rows of every class, and take no probabilities for labels."""
    objective, earlier = plan.objective, run.booster._estimator
    if objective.loss != "log_loss":
        return objective.loss is not None
    if earlier is not None:
        return hasattr(earlier, "classes_")
    labels = [run.train.label, *(data.label for data, _ in run.evals)]
    means = np.average(plan.target, axis=0, weights=plan.weights)
    if objective.link == "softmax":
        return len(means) > 2 and bool(means.all())
    return all(((y == 0) | (y == 1)).all() for y in labels) and bool(np.all(means % 1))


def _estimator(run: Run, plan: Plan, is_ours: bool) -> EstimatorLike:
    objective, train, target, weights = plan.objective, run.train, plan.target, plan.weights
    if weights is not None:  # the estimator drops the other rows
        target, weights = target[weights > 0], weights[weights > 0]

    def derivatives(raw: np.ndarray) -> Pair:
        if run.objective is not None:
            return run.objective(raw, train)
        assert objective.derivatives is not None
        return objective.derivatives(raw, target, weights)

    name = KINDS.get(objective.loss, "Regressor") if is_ours else "Regressor"
    kind = getattr(gpuensemble, f"GradientBoosting{name}")
    earlier = run.booster._estimator
    if earlier is not None and (type(earlier) is not kind or run.booster._step > 1):
        raise ValueError("gpuensemble cannot train that model further under this objective.")
    estimator = kind() if earlier is None else earlier.slice_rounds(0, earlier.n_estimators_)
    if is_ours:
        return estimator.set_params(loss=objective.loss, **objective.options)
    return estimator.set_params(loss=GivenDerivatives(derivatives))


def _scaled_weights(weights: np.ndarray | None) -> tuple[np.ndarray | None, float]:
    """Weights that our boosters neither scale up nor take for counts of rows, and their factor."""
    if weights is None or (weights == 1).all() or not (weights > 0).any():
        return weights, 1.0
    factor = (1 + 2.0**-20) / weights[weights > 0].mean()
    return weights * factor, float(factor)


def _rescaled(plan: Plan, is_ours: bool, weight_factor: float) -> tuple[Parameters, list[float]]:
    """The parameters for our gradients and Hessians, and the units of our gains and covers."""
    objective, parameters = plan.objective, dict(plan.parameters)
    scale, ratio = (
        weight_factor * (objective.loss_factor if is_ours else 1),
        objective.hessian_factor,
    )
    is_divided = is_ours and objective.loss == "tweedie"
    factor = scale / _log_link_divisor(plan) if is_divided else scale
    for name, unit in {
        "learning_rate": 1 / ratio,
        "max_delta_step": ratio,
        "reg_lambda": factor / ratio,
        "min_child_weight": factor / ratio,
        "reg_alpha": factor,
        "gamma": factor * ratio,
    }.items():
        parameters[name] *= unit
    return parameters, [1 / (scale * ratio), ratio / scale]


def _log_link_divisor(plan: Plan) -> float:
    y = plan.target.reshape(len(plan.target), -1)
    weights = np.ones(len(y)) if plan.weights is None else plan.weights
    if not (y > 0).any(axis=0).all():  # the estimator will say so
        return 1.0
    lows = [quantile(LOW_QUANTILE, column, weights * (column > 0)) for column in y.T]
    power = plan.objective.options["tweedie_power"]
    return loss_divisor(np.average(y, axis=0, weights=weights), np.array(lows), power)


class _Watch:
    """Has the estimator measure the metrics that it can, and takes its predictions for the rest."""

    def __init__(self, run: Run, plan: Plan, kind: str | None) -> None:
        self.run = run
        self.metrics = run.booster._metrics() if run.evals else {}
        wanted, kinds = [metric.ours or "" for metric in self.metrics.values()], []
        if kind == "Classifier":
            kinds = ["log_loss", "error"]
            kinds += ["auc", "average_precision"] if plan.objective.link == "sigmoid" else []
        elif kind == "Ranker":
            kinds = ["ndcg", "map"]
        elif (
            not kind
            and run.booster._link == "identity"
            and plan.target.shape == run.train.label.shape
        ):
            kinds = ["rmse", "mae"]
        self.ours = {name for name in wanted if name.partition("@")[0] in kinds}
        self.predictions: list[np.ndarray] = []
        chosen: list[str | CustomMetric] = [*sorted(self.ours)]
        if run.metrics or not chosen or not self.ours.issuperset(wanted):
            chosen.append(CustomMetric(self._take, greater_is_better=False))
        self.eval_metric = chosen if run.evals else None

    def _take(self, y: np.ndarray, prediction: np.ndarray, **weights: np.ndarray) -> float:
        self.predictions.append(on_host(prediction))
        return 0.0

    def results(self, report: Report) -> list[EvalResult]:
        run, results = self.run, []
        # A continued fit also measures the earlier model.
        taken = self.predictions[-len(run.evals) :]
        for number, (data, set_name) in enumerate(run.evals):
            prediction = LINKS[run.booster._link](taken[number]) if taken else np.empty(0)
            for name, metric in self.metrics.items():
                if metric.ours in self.ours:
                    value = report.metrics[f"validation_{number}-{metric.ours}"] ** metric.power
                else:
                    value = metric.function(prediction, data)
                results.append(EvalResult(set_name, name, value, metric.maximize))
            if run.metrics:
                given = taken[number] if run.objective else prediction
                results += [EvalResult(set_name, *found) for found in run.metrics(given, data)]
        self.predictions.clear()
        return results


def shuffled_folds(n: int, n_folds: int, shuffle: bool, seed: int) -> list[Pair]:
    """The training and test rows of each fold, as both libraries draw them."""
    order = np.random.RandomState(seed).permutation(n) if shuffle else np.arange(n)
    return [(np.setdiff1d(order, test), test) for test in np.array_split(order, n_folds)]
