"""Callbacks for `train`, `cv` and the estimators."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Model: TypeAlias = Any  # a Booster, or in `cv` those of all folds
# By data set and metric, the value after each round; in `cv`, the folds' mean and deviation.
EvalsLog: TypeAlias = dict[str, dict[str, list[Any]]]


class TrainingCallback:
    """The base of callbacks. During training, the model cannot yet predict or be saved."""

    def before_training(self, model: Model) -> Model:
        """Return the model to train."""
        return model

    def after_training(self, model: Model) -> Model:
        """Return the model that training results in."""
        return model

    def before_iteration(self, model: Model, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to end training before this round."""
        return False

    def after_iteration(self, model: Model, epoch: int, evals_log: EvalsLog) -> bool:
        """Return True to end training after this round."""
        return False

    EvalsLog = EvalsLog  # which callbacks name in their annotations


class EarlyStopping(TrainingCallback):
    """Stop after `rounds` without improvement, by default of the last metric on the last data.

    The arguments are those of `xgboost.callback.EarlyStopping`.
    """

    def __init__(
        self,
        *,
        rounds: int,
        metric_name: str | None = None,
        data_name: str | None = None,
        maximize: bool | None = None,
        save_best: bool = False,
        min_delta: float = 0.0,
    ) -> None:
        if min_delta < 0:
            raise ValueError(f"min_delta must not be negative; got {min_delta}.")
        self.rounds, self.metric_name, self.data_name = rounds, metric_name, data_name
        self.maximize, self.save_best, self.min_delta = maximize, save_best, min_delta

    def before_training(self, model: Model) -> Model:
        self._earlier_rounds = model.num_boosted_rounds()
        self._lowest, self._best_epoch = math.inf, 0
        return model

    def after_iteration(self, model: Model, epoch: int, evals_log: EvalsLog) -> bool:
        if not evals_log:
            raise ValueError("Early stopping needs at least one validation set and one metric.")
        metrics = evals_log.get(self.data_name or list(evals_log)[-1], {})
        name = self.metric_name or next(reversed(metrics), "")
        if name not in metrics:
            raise ValueError(
                f"Early stopping cannot find data_name={self.data_name!r} and metric_name="
                f"{self.metric_name!r} among { ({k: list(v) for k, v in evals_log.items()}) }."
            )
        score, maximize = _mean(metrics[name][-1]), self.maximize
        if maximize is None:
            maximize = name != "mape" and name.startswith(("auc", "pre", "map", "ndcg"))
        badness = -score if maximize else score
        if epoch == 0 or badness < self._lowest - self.min_delta:
            self._lowest, self._best_epoch = badness, epoch
            model.set_attr(best_score=score, best_iteration=self._earlier_rounds + epoch)
        return epoch - self._best_epoch >= self.rounds

    def after_training(self, model: Model) -> Model:
        if not self.save_best:
            return model
        best = model[: model.best_iteration + 1]
        best.set_attr(**model.attributes())
        return best


class EvaluationMonitor(TrainingCallback):
    """Print the metrics every `period` rounds, and after the last."""

    def __init__(
        self,
        rank: int = 0,
        period: int = 1,
        show_stdv: bool = False,
        logger: Callable[[str], None] = print,
    ) -> None:
        self.period, self.show_stdv, self.logger = period, show_stdv, logger
        self._unprinted: str | None = None

    def after_iteration(self, model: Model, epoch: int, evals_log: EvalsLog) -> bool:
        line = f"[{epoch}]"
        for data_name, metrics in evals_log.items():
            for name, values in metrics.items():
                line += f"\t{data_name}-{name}:{_mean(values[-1]):.5f}"
                if self.show_stdv and isinstance(values[-1], tuple):
                    line += f"+{values[-1][1]:.5f}"
        self._unprinted = line if evals_log else None
        if epoch % self.period == 0:
            self.after_training(model)
        return False

    def after_training(self, model: Model) -> Model:
        if self._unprinted is not None:
            self.logger(self._unprinted)
        self._unprinted = None
        return model


class LearningRateScheduler(TrainingCallback):
    """Set the next round's learning rate from a list, or a function of the round's number."""

    def __init__(self, learning_rates: Callable[[int], float] | Sequence[float]) -> None:
        self.learning_rates = learning_rates

    def after_iteration(self, model: Model, epoch: int, evals_log: EvalsLog) -> bool:
        rates = self.learning_rates
        model.set_param("learning_rate", rates(epoch) if callable(rates) else rates[epoch])
        return False


def _mean(score: float | tuple[float, float]) -> float:
    return score[0] if isinstance(score, tuple) else score
