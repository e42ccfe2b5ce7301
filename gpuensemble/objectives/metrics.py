"""The registry of validation metrics. Each of ours gives the same bits on every backend."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss

# Of one set's raw scores. The result is deferred, so that a round's metrics share one wait.
Measure = Callable[[Array], Deferred[float]]
# Of (backend, loss, data). It does what is the same in every round, and refuses unfit rows.
Prepare = Callable[..., Measure]
Function = TypeVar("Function", bound=Callable[..., Deferred[float]])


class Metric(NamedTuple):
    prepare: Prepare
    greater_is_better: bool = False
    # Whether, under a robust loss, an outlier adds the same to it whatever the model.
    is_linear: bool = False
    takes_cutoff: bool = False  # whether "name@10" passes it k=10
    # For a function that has to be tried first. Given (backend, loss, the deciding rows, whether
    # its direction matters), it returns the metric to use.
    resolve: Callable[[Backend, BaseLoss, Dataset, bool], "Metric"] | None = None

    @property
    def sign(self) -> float:
        """The factor that makes lower better."""
        return -1.0 if self.greater_is_better else 1.0


# By task, and then by the name that `eval_metric` takes.
METRICS: dict[str, dict[str, Metric]] = defaultdict(dict)


def prepared_metric(*tasks: str, **properties: Any) -> Callable[[Prepare], Prepare]:
    """Register a `Prepare`, under its own name, as a `Metric` of those tasks."""

    def register(prepare: Prepare) -> Prepare:
        for task in tasks:
            METRICS[task][prepare.__name__] = Metric(prepare, **properties)
        return prepare

    return register


def metric(*tasks: str, **properties: Any) -> Callable[[Function], Function]:
    """Likewise, a function of (backend, loss, raw, data) that has nothing to prepare."""

    def register(function: Function) -> Function:
        def prepare(backend: Backend, loss: BaseLoss, data: Dataset, **options: int) -> Measure:
            return lambda raw: function(backend, loss, raw, data, **options)

        prepare.__name__ = function.__name__
        prepared_metric(*tasks, **properties)(prepare)
        return function

    return register


def _mean_loss(backend: Backend, loss: BaseLoss, data: Dataset) -> Measure:
    return lambda raw: loss.deferred_mean(backend, raw, data)


MEAN_LOSS = Metric(_mean_loss, is_linear=True)


def best_classes(backend: Backend, loss: BaseLoss, raw: Array) -> Array:
    """The index of the likeliest class, with a row for each label."""
    if loss.is_softmax:
        return backend.xp.argmax(raw, axis=0)[None, :]
    if loss.link.name == "sigmoid":
        return to_int(raw > 0.0)
    return to_int(loss.link(backend, raw) > 0.5)


def default_metric(loss: BaseLoss) -> Metric:
    return named_metric(loss.task, loss.metric) or MEAN_LOSS


@cache
def named_metric(task: str, name: str) -> Metric | None:
    """A registered metric, perhaps with a cutoff."""
    stem, at, k = name.partition("@")
    found = METRICS[task].get(stem)
    if found is None or not at:
        return found
    if found.takes_cutoff and k.isdecimal() and int(k) > 0:
        return found._replace(prepare=partial(found.prepare, k=int(k)))
    return None
