"""The `TreeEnsemble` of a model that can be exported."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np

from gpuensemble.aliases import EstimatorLike
from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.base import parameters as valid
from gpuensemble.inspection.models import ensemble_of
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.links import IDENTITY

PREDICTION_METHODS = "predict", "predict_proba", "decision_function", "score_samples"


def exported(model: EstimatorLike, raw: bool) -> TreeEnsemble:
    """With the link's scale moved into the scores, or under `raw` without a link."""
    ensemble = ensemble_of(model)
    valid.check_argument("raw", raw, valid.BOOLEAN)
    if raw and ensemble.is_median:
        raise ValueError("AdaBoostRegressor takes a median of its trees: it has no raw scores.")
    if raw:
        return replace(ensemble, link=IDENTITY, xgboost_objective=None)
    for name in PREDICTION_METHODS:
        owner = next((x for x in (model, *type(model).__mro__) if name in vars(x)), TreeEnsemble)
        if owner is model or not owner.__module__.startswith("gpuensemble."):
            raise ValueError(
                f"This {type(model).__name__} has a {name} of its own, which is Python code that "
                "no format can hold. Export with raw=True, and finish the predictions yourself."
            )
    link, baseline = ensemble.link, ensemble.baseline * ensemble.link.scale
    if getattr(model, "max_samples_", None) == 1:  # such an isolation forest scores all rows alike
        baseline = np.log([0.5])
    is_median, scale = ensemble.is_median and len(ensemble.trees) > 1, ensemble.scale * link.scale
    link = replace(link, scale=1.0)
    return replace(ensemble, baseline=baseline, scale=scale, link=link, is_median=is_median)


def check_link(ensemble: TreeEnsemble, target: str, links: Collection[str]) -> None:
    """Refuse what a format that can only add trees, and has those links, cannot compute."""
    if ensemble.is_median:
        raise ValueError(
            f"AdaBoostRegressor takes a weighted median of its trees, and {target} can only add "
            "trees. Use to_onnx."
        )
    if (link := ensemble.link).name == "sort" and link.name not in links:
        raise ValueError(
            f"A model of several quantiles sorts them in each row, and {target} cannot sort. Use "
            "to_onnx or XGBoost 3.4, or export with raw=True and sort the predictions."
        )
    if link.name not in links:
        raise ValueError(
            f"{link.name} is Python code, which {target} cannot hold. Export with raw=True, and "
            f"apply it to the predictions{'' if link.inverse is None else ', or use to_onnx'}."
        )


def each_tree(nodes: Nodes) -> Iterator[tuple[slice, Nodes]]:
    """Where each tree stands in the table, and its nodes."""
    for number, own in enumerate(starmap(slice, pairwise(nodes.start.tolist()))):
        yield own, nodes.slice(range(number, number + 1))


def leaf_values(nodes: Nodes) -> np.ndarray:
    """What each node adds to the sum, which at a split is 0: (n_nodes, width)."""
    return nodes.value[nodes.value_row] * nodes.is_leaf[:, None]
