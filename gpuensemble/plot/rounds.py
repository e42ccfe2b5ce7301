"""How a fit went, round by round or member by member."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from sklearn.base import is_classifier

from gpuensemble.aliases import ArrayLike, EstimatorLike, TableLike
from gpuensemble.base import parameters as valid
from gpuensemble.base.parameters import check_argument
from gpuensemble.boosting.search import SEARCH_STRIDE
from gpuensemble.plot.canvas import GREY, add_legend, as_written, attribute, axes_or_new


def _axes_by(unit: str, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax)
    ax.set_xlabel(unit)
    ax.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )
    return ax


def _curve(
    ax: Axes, values: ArrayLike, first: float = 1, stride: float = 1, **style: Any
) -> Line2D:
    style = {"marker": "o" if len(values) == 1 else None, **style}
    return ax.plot(first + stride * np.arange(len(values)), values, **style)[0]


def training_curves(
    model: EstimatorLike, *, metric: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a booster's training loss, and a metric on each of its validation sets.

    A metric that is not the loss has its own scale, on the right. A search takes longer steps than
    the final fit, so both are then drawn against rounds times learning rate.

    Parameters
    ----------
    model : estimator
        A fitted gradient boosting model.
    metric : str, default=None
        A metric of `evals_result_`; by default the one that decides stopping.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.training_curves(model)  # doctest: +SKIP
    """
    results = attribute(model, "evals_result_", "a gradient boosting model")
    kind = next(reversed(results), None)
    history = results.get(kind, {})
    check_argument("metric", metric, valid.NONE | valid.one_of(*history) if history else valid.NONE)
    step, search_step = 1.0, model.search_learning_rate_
    if search_step is None:
        ax = _axes_by("round", ax)
        history = {} if kind == "search" else history  # of 0.2.0, which did not note its steps
    else:
        ax, step = axes_or_new(ax), model.auto_parameters_.get("learning_rate", search_step)
        ax.set_xlabel("rounds \N{MULTIPLICATION SIGN} learning rate")
    metric = metric or next(reversed(history), None)
    loss = model.state_.loss
    as_metric = type(loss).loss_as_metric if metric == loss.metric else None
    losses = model.train_score_ if as_metric is None else as_metric(model.train_score_)
    lines = [_curve(ax, losses, step, step, color="C0", label="training")]
    ax.set_ylabel("training loss" if as_metric is None else f"{metric}")
    top = ax
    if history:
        if as_metric is None:
            top = ax.twinx()
            top.spines["top"].set_visible(False)
            ax.yaxis.label.set_color("C0")
            color = "C1" if len(results) == 1 else ax.xaxis.label.get_color()
            as_written(top.set_ylabel(f"validation {metric}", color=color))
        if search_step is not None:
            label, stride = "held out in the search", SEARCH_STRIDE * search_step
            lines.append(_curve(top, history[metric], stride, stride, color="C1", label=label))
        for i, (name, own) in enumerate(results.items() if search_step is None else (), 1):
            # After a warm start, only the later rounds may have been measured.
            first = max(model.n_estimators_ - len(own[metric]), 0) + 1
            lines.append(_curve(top, own[metric], first, color=f"C{i}", label=name))
        label = f"{model.n_estimators_} rounds kept"
        lines.append(ax.axvline(model.n_estimators_ * step, color=GREY, linestyle=":", label=label))
    # The search for the best place sees the lines of only one of two twins.
    place = "best" if top is ax else "upper center"
    add_legend(top, lines, loc=place, frameon=True, edgecolor="none")
    return ax


def out_of_bag(
    models: EstimatorLike | Mapping[str, EstimatorLike], *, ax: Axes | None = None
) -> Axes:
    """Plot the out-of-bag score after each member.

    Parameters
    ----------
    models : estimator, or a dict of them by label
        Forests or bagging models, fitted with `oob_score=True`.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.out_of_bag({"forest": forest, "bagging": bagging})  # doctest: +SKIP
    """
    named = models if isinstance(models, Mapping) else {"": models}
    needed = "a forest or bagging model that was fitted with oob_score=True"
    curves = {f"{label}": attribute(m, "oob_scores_", needed) for label, m in named.items()}
    if len(set(map(is_classifier, named.values()))) != 1:
        raise ValueError("models must hold either classifiers or regressors.")
    ax = _axes_by("members", ax)
    lines = [_curve(ax, scores, label=label) for label, scores in curves.items()]
    ax.set_ylabel(f"out-of-bag {'accuracy' if all(map(is_classifier, named.values())) else 'R²'}")
    if named is models:
        add_legend(ax, lines, loc="lower right")
    return ax


def _by_round(model: EstimatorLike, name: str) -> np.ndarray:
    """An AdaBoost model's record, without the rounds that never ran."""
    return attribute(model, name, "an AdaBoost model")[: len(model.estimators_)]


def adaboost_errors(
    model: EstimatorLike,
    data: Mapping[str, tuple[TableLike, ArrayLike]] | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot each AdaBoost member's weighted error, and the ensemble's error.

    The ensemble's error is its fraction of wrong labels, or 1 - R² for a regressor.

    Parameters
    ----------
    model : estimator
        A fitted AdaBoost model.
    data : dict of (X, y), default=None
        By label, the rows on which to measure the ensemble.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.adaboost_errors(model, {"test": (X_test, y_test)})  # doctest: +SKIP
    """
    errors = _by_round(model, "estimator_errors_")
    if not isinstance(data, Mapping | None):
        raise TypeError("data must map labels to pairs, such as {'test': (X_test, y_test)}.")
    curves = {
        f"ensemble, {label}": 1.0 - np.fromiter(model.staged_score(*pair), float)
        for label, pair in (data or {}).items()
    }
    ax = _axes_by("round", ax)
    lines = [_curve(ax, errors, color=GREY, linewidth=1.0, label="member, weighted")]
    lines += [_curve(ax, curve, label=label) for label, curve in curves.items()]
    ax.set_ylabel("error")
    ax.set_ylim(bottom=0.0)
    add_legend(ax, lines, loc="best")
    return ax


def member_weights(model: EstimatorLike, *, ax: Axes | None = None) -> Axes:
    """Plot the weight of each member of an AdaBoost model.

    Parameters
    ----------
    model : estimator
        A fitted AdaBoost model.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.member_weights(model)  # doctest: +SKIP
    """
    weights = _by_round(model, "estimator_weights_")
    ax = _axes_by("round", ax)
    ax.stairs(weights, np.arange(len(weights) + 1) + 0.5, fill=True)
    ax.set_ylabel("member weight")
    return ax


def sample_weights(model: EstimatorLike, *, max_rows: int = 200, ax: Axes | None = None) -> Axes:
    """Plot AdaBoost's weight on each row in each round, with the heaviest rows at the top.

    Parameters
    ----------
    model : estimator
        An AdaBoost model, fitted with `keep_sample_weights=True`.
    max_rows : int, default=200
        The most rows to draw, evenly spaced in that order. Rows of weight 0 are left out.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.sample_weights(model)  # doctest: +SKIP
    """
    check_argument("max_rows", max_rows, valid.integer(1))
    needed = "an AdaBoost model that was fitted with keep_sample_weights=True"
    weights = attribute(model, "sample_weights_", needed)
    weights = weights[:, weights[0] > 0.0]
    n_rounds, n_rows = weights.shape
    n_drawn = min(max_rows, n_rows)
    shown = np.argsort(-weights.mean(axis=0), kind="stable")[np.arange(n_drawn) * n_rows // n_drawn]
    relative = weights[:, shown].T * n_rows
    reach = max(relative.max(), 10.0)
    ax = _axes_by("round", ax)
    image = ax.imshow(
        relative,
        cmap="RdBu_r",
        norm=LogNorm(1.0 / reach, reach),
        aspect="auto",
        interpolation="nearest",
        extent=(0.5, n_rounds + 0.5, n_rows, 0),
    )
    ax.set_ylabel("rows, by mean weight")
    ax.figure.colorbar(image, ax=ax, label="weight / mean weight", extend="min", format="%g")
    return ax
