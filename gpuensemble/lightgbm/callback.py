"""Callbacks for `train`, `cv` and the estimators. Any function of a `CallbackEnv` is one."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuensemble.compat.parameters import Parameters, as_list
from gpuensemble.compat.training import EvalResult

EvalsLog = dict[str, dict[str, list[float]]]


class CVResult(NamedTuple):
    """A metric's mean and standard deviation over the folds, after a round."""

    dataset_name: str
    metric_name: str
    metric_value: float
    maximize: bool
    metric_std_dev: float


Results = Sequence[EvalResult | CVResult]


@dataclass
class CallbackEnv:
    """The state of training. Until it ends, the model cannot predict or be saved."""

    model: Any  # a Booster or a CVBooster
    params: Parameters
    iteration: int
    begin_iteration: int
    end_iteration: int
    evaluation_result_list: Results


class EarlyStopException(Exception):
    """Raise it in a callback to end training, with the best round, from 0, and its results."""

    def __init__(self, best_iteration: int, best_score: Results) -> None:
        super().__init__(best_iteration, best_score)
        self.best_iteration, self.best_score = best_iteration, best_score


def _line(iteration: int, results: Results, show_stdv: bool = True) -> str:
    line = f"[{iteration + 1}]"
    for data_name, name, value, _, *deviation in results:
        line += f"\t{data_name}'s {name}: {value:g}"
        line += f" + {deviation[0]:g}" if deviation and show_stdv else ""
    return line


@dataclass(eq=False)
class log_evaluation:
    """Print the metrics every `period` rounds."""

    period: int = 1
    show_stdv: bool = True
    order = 10

    def __call__(self, env: CallbackEnv) -> None:
        if (
            self.period > 0
            and env.evaluation_result_list
            and (env.iteration + 1) % self.period == 0
        ):
            print(_line(env.iteration, env.evaluation_result_list, self.show_stdv))


@dataclass(eq=False)
class record_evaluation:
    """Fill a dict with the value after each round, by validation set and metric."""

    eval_result: EvalsLog
    order = 20

    def __call__(self, env: CallbackEnv) -> None:
        if env.iteration == env.begin_iteration:
            self.eval_result.clear()
        for data_name, name, value, _, *deviation in env.evaluation_result_list:
            own = self.eval_result.setdefault(data_name, {})
            keys = [f"{name}-mean", f"{name}-stdv"] if deviation else [name]
            for key, number in zip(keys, [value, *deviation], strict=True):
                own.setdefault(key, []).append(number)


class reset_parameter:
    """Set parameters before each round, from lists or from functions of the round's number."""

    order, before_iteration = 10, True

    def __init__(self, **kwargs: Sequence[float] | Callable[[int], float]) -> None:
        self.kwargs = kwargs

    def __call__(self, env: CallbackEnv) -> None:
        k, n_rounds = env.iteration - env.begin_iteration, env.end_iteration - env.begin_iteration
        if any(not callable(x) and len(x) != n_rounds for x in self.kwargs.values()):
            raise ValueError(f"reset_parameter needs a value for each of the {n_rounds} rounds.")
        changes = {name: x(k) if callable(x) else x[k] for name, x in self.kwargs.items()}
        env.model.reset_parameter(changes)
        env.params.update(changes)


@dataclass(eq=False)
class early_stopping:
    """Stop once any metric on any validation set has not improved for `stopping_rounds`.

    The arguments are those of `lightgbm.early_stopping`. The training set does not count.
    """

    stopping_rounds: int
    first_metric_only: bool = False
    verbose: bool = True
    min_delta: float | Sequence[float] = 0.0
    order = 30

    def __call__(self, env: CallbackEnv) -> None:
        if self.stopping_rounds <= 0:
            return
        results = env.evaluation_result_list
        if env.iteration == env.begin_iteration:
            self._begin(env)
        for index, delta in self._watched.items():
            _, name, value, maximize, *_ = results[index]
            badness = -value if maximize else value
            if index not in self._best or badness < self._best[index][0] - delta:
                self._best[index] = badness, env.iteration, results
            _, best, scores = self._best[index]
            has_stalled = env.iteration - best >= self.stopping_rounds
            if has_stalled or env.iteration == env.end_iteration - 1:
                if self.verbose:
                    reason = f"{name} has stalled" if has_stalled else "No metric has stalled"
                    print(f"{reason}. The best round:\n{_line(best, scores)}")
                raise EarlyStopException(best, scores)

    def _begin(self, env: CallbackEnv) -> None:
        results = env.evaluation_result_list
        if not results:
            raise ValueError("Early stopping needs at least one validation set and one metric.")
        names, deltas = list(dict.fromkeys(r[1] for r in results)), as_list(self.min_delta) or [0]
        if len(deltas) not in (1, len(names)) or not 0 <= min(deltas) < math.inf:
            raise ValueError("min_delta must be a number from 0 up, or one for each metric.")
        self._best: dict[int, tuple[float, int, Results]] = {}
        self._watched = {
            index: deltas[names.index(name) % len(deltas)]
            for index, (data_name, name, *_) in enumerate(results)
            if data_name != env.model._train_data_name
            and (name == names[0] or not self.first_metric_only)
        }
        if not self._watched:
            warnings.warn("Early stopping is off: it has only the training set.", stacklevel=2)
