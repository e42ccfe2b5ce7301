"""Every hook into scikit-learn that is not public. pyproject.toml bounds its version for these."""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn import config_context
from sklearn.metrics import get_scorer

from gpuensemble.aliases import ArrayLike, EstimatorLike

# What `set_output` and `set_fit_request` and its like leave on an estimator.
SETTINGS = _OUTPUT, _REQUESTS = "_sklearn_output_config", "_metadata_request"
_ROUTED = "fit", "predict", "predict_proba", "predict_log_proba", "decision_function", "score"
Scorer = type(get_scorer("r2"))  # what `make_scorer` returns


def scorer_parts(scorer: EstimatorLike) -> tuple[Callable[..., float], dict[str, object]]:
    """The arguments of `make_scorer`."""
    own = {"greater_is_better": scorer._sign > 0, "response_method": scorer._response_method}
    return scorer._score_func, own | scorer._kwargs


def get_settings(model: EstimatorLike) -> dict[str, object]:
    own = vars(model)
    by_method = {m: getattr(own[_REQUESTS], m).requests for m in _ROUTED if _REQUESTS in own}
    requests = {method: dict(sorted(asked.items())) for method, asked in by_method.items() if asked}
    return {"output": own.get(_OUTPUT, {}).get("transform"), "requests": requests}


def set_settings(model: EstimatorLike, output: str | None, requests: dict[str, dict]) -> None:
    if output is not None:
        model.set_output(transform=output)
    for method, asked in requests.items():
        with config_context(enable_metadata_routing=True):
            getattr(model, f"set_{method}_request")(**asked)


class RecursivePartialDependence:
    """`sklearn.inspection.partial_dependence` calls this on what it takes for a regression tree."""

    def _partial_dependence(self, grid: np.ndarray, features: list[int]) -> np.ndarray:
        raise NotImplementedError

    def _compute_partial_dependence_recursion(
        self, grid: ArrayLike, features: ArrayLike
    ) -> np.ndarray:
        return self._partial_dependence(np.asarray(grid), list(features))


class LayeredDiagram:
    """Draws an estimator's HTML representation as rows of named estimators."""

    def _diagram_rows(self) -> list[list[tuple[str, EstimatorLike]]]:
        raise NotImplementedError

    def _sk_visual_block_(self) -> object:
        from sklearn.utils._repr_html.estimator import _VisualBlock

        block = partial(_VisualBlock, dash_wrapped=False)
        rows = (zip(*row, strict=True) for row in self._diagram_rows())
        return block("serial", [block("parallel", parts, names=names) for names, parts in rows])
