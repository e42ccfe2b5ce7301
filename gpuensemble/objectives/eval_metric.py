"""From the parameter `eval_metric` to metrics."""

from collections.abc import Callable
from functools import partial

from gpuensemble.aliases import Array, EstimatorLike
from gpuensemble.backends import move
from gpuensemble.backends.protocol.backend import Backend, Deferred
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import parameters as valid
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss, by_row
from gpuensemble.objectives.custom import CustomMetric
from gpuensemble.objectives.metrics import METRICS, Measure, Metric, default_metric, named_metric


def _custom(
    function: Callable[..., float], home: Backend, backend: Backend, loss: BaseLoss, data: Dataset
) -> Measure:
    xp, weights = backend.xp, data.weights
    y = to_int(data.target) if data.target.dtype == xp.float32 else data.target

    def measure(raw: Array) -> Deferred[float]:
        # Copies, since the function may keep or change them.
        pair = [move(xp.asarray(by_row(x), copy=True), home) for x in (y, loss.link(backend, raw))]
        keywords = {}
        if weights.values is not None or weights.repeats is not None:
            keywords["sample_weight"] = move(weights.times(xp.ones_like(raw[0, :])), home)
        return lambda: float(function(*pair, **keywords))

    return measure


def choose_metrics(estimator: EstimatorLike, loss: BaseLoss, home: Backend) -> dict[str, Metric]:
    """Those of `eval_metric`, by name. `home` is where the user's arrays live."""

    def named(name: str) -> Metric | None:
        return default_metric(loss) if name == loss.metric else named_metric(loss.task, name)

    names = [name + "[@k]" * own.takes_cutoff for name, own in METRICS[loss.task].items()]
    listed = ", ".join(map(repr, dict.fromkeys([*names, loss.metric])))
    one = valid.Valid(listed, lambda x: isinstance(x, str) and named(x) is not None) | valid.Valid(
        "CustomMetric(function, greater_is_better=...)", lambda x: isinstance(x, CustomMetric)
    )
    several = valid.Valid(
        "a list of those",
        lambda x: isinstance(x, list | tuple) and len(x) > 0 and all(map(one.holds, x)),
    )
    valid.check_parameters(estimator, {"eval_metric": one | several | valid.NONE})
    chosen, metrics = estimator.eval_metric or loss.metric, {}
    for given in chosen if isinstance(chosen, list | tuple) else [chosen]:
        if isinstance(given, str):
            name, found = given, named(given)
        else:
            name = given.name or getattr(given.function, "__name__", "custom")
            found = Metric(partial(_custom, given.function, home), given.greater_is_better)
        if name in metrics:
            raise ValueError(f"eval_metric has two metrics named {name!r}.")
        metrics[name] = found
    return metrics
