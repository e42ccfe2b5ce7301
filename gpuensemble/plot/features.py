"""What the features count for."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import PercentFormatter

from gpuensemble.base import parameters as valid
from gpuensemble.base.parameters import check_argument
from gpuensemble.inspection.results import Importances, ShapValues, on_host
from gpuensemble.plot.canvas import GREY, add_legend, as_written, axes_or_new, name_rows

# The fraction of its row that a feature's bars or dots may fill.
ROW_FILL = 0.8
SWARM_BINS = 100
# Without a pale middle, which would pass for the grey of a missing value.
LOW_TO_HIGH = "#1e88e5", "#9b4dca", "#f0284b"


def importances(
    results: Importances | Sequence[Importances] | Mapping[str, Importances],
    *,
    max_features: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot bars for the most important features, with the deviation over any repeats.

    Parameters
    ----------
    results : Importances, or a list or dict of them
        Several stand side by side, named by their keys or kinds, as fractions of their own totals.
    max_features : int, default=15
        How many of the most important features to show.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.importances(inspection.feature_importances(model))  # doctest: +SKIP
    """
    check_argument("max_features", max_features, valid.integer(1))
    given = list(results.values()) if isinstance(results, Mapping) else results
    parts = list(given) if isinstance(given, Sequence) else [given]
    if not parts or not all(isinstance(part, Importances) for part in parts):
        raise TypeError("results must be Importances from gpuensemble.inspection, or some of them.")
    names = parts[0].feature_names
    if any(part.feature_names != names for part in parts):
        raise ValueError("The results must be for the same features, in the same order.")
    labels = list(results) if isinstance(results, Mapping) else [part.kind for part in parts]
    totals = [(np.abs(part.values).sum() or 1.0) if len(parts) > 1 else 1.0 for part in parts]
    fractions = np.array([part.values / total for part, total in zip(parts, totals, strict=True)])
    shown = np.argsort(-fractions.mean(axis=0), kind="stable")[:max_features]

    ax = axes_or_new(ax, height=1.2 + len(shown) * (0.18 + 0.09 * len(parts)))
    height, bars = ROW_FILL / len(parts), []
    for i, (part, total, label) in enumerate(zip(parts, totals, labels, strict=True)):
        rows = np.arange(len(shown)) + (i + 0.5) * height - ROW_FILL / 2
        error = None if part.std is None else part.std[shown] / total
        style = {"linewidth": 0.8, "ecolor": "0.2"}
        bars.append(ax.barh(rows, fractions[i, shown], height, xerr=error, error_kw=style))
        bars[-1].set_label(f"{label}")
    name_rows(ax, [names[feature] for feature in shown])
    ax.grid(axis="x", color="0.9")
    ax.set_axisbelow(True)
    if len(parts) == 1:
        as_written(ax.set_xlabel(f"{labels[0]} importance"))
    else:
        ax.set_xlabel("share of the total importance")
        ax.xaxis.set_major_formatter(PercentFormatter(1.0))
        add_legend(ax, bars, loc="lower right")
    return ax


def shap_summary(
    explanation: ShapValues,
    *,
    output: int | str | None = None,
    max_features: int = 15,
    max_rows: int = 2000,
    ax: Axes | None = None,
) -> Axes:
    """Plot a dot for each row and feature at its SHAP value, coloured by the feature's rank.

    Parameters
    ----------
    explanation : ShapValues
        From `inspection.shap_values`. Missing values and categories are grey.
    output : int or str, default=None
        The position or name of one of several outputs.
    max_features : int, default=15
        How many of the most important features to show.
    max_rows : int, default=2000
        The most rows to draw, evenly spaced.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.shap_summary(inspection.shap_values(model, X))  # doctest: +SKIP
    """
    if not isinstance(explanation, ShapValues):
        raise TypeError("explanation must be the result of gpuensemble.inspection.shap_values.")
    check_argument("max_features", max_features, valid.integer(1))
    check_argument("max_rows", max_rows, valid.integer(1))
    values, data = on_host(explanation.values), on_host(explanation.data)
    values = values.sum(axis=2) if explanation.has_interactions else values
    outputs = explanation.output_names
    choices = valid.integer(0, len(outputs) - 1) | valid.one_of(*outputs)
    check_argument("output", output, choices if len(outputs) > 1 else choices | valid.NONE)
    position = outputs.index(output) if isinstance(output, str) else output or 0
    values = values.reshape(*data.shape, -1)[:, :, position]
    shown = np.argsort(-np.abs(values).mean(axis=0), kind="stable")[:max_features]
    n_drawn = min(max_rows, len(values))
    rows = np.arange(n_drawn) * len(values) // n_drawn

    ax = axes_or_new(ax, 7.0, 1.4 + 0.36 * len(shown))
    colours = LinearSegmentedColormap.from_list("rank", LOW_TO_HIGH).with_extremes(bad=GREY)
    ax.axvline(0.0, color="0.8", linewidth=0.8, zorder=0)
    span = np.ptp(values[np.ix_(rows, shown)]) or 1.0
    for row, feature in enumerate(shown):
        x, ranks = values[rows, feature], _ranks(data[rows, feature])
        if feature in explanation.levels:
            ranks[:] = np.nan
        ax.scatter(x, row + _swarm(x / span), s=10, c=colours(ranks), linewidths=0)
    name_rows(ax, [explanation.feature_names[feature] for feature in shown])
    as_written(ax.set_xlabel(f"SHAP value ({outputs[position]})"))
    bar = ax.figure.colorbar(ScalarMappable(cmap=colours), ax=ax, aspect=40, label="feature value")
    bar.set_ticks([0, 1], labels=["low", "high"])
    return ax


def _ranks(x: np.ndarray) -> np.ndarray:
    """From 0 for the lowest value to 1 for the highest; NaN for NaN."""
    known = np.sort(x[~np.isnan(x)])
    ranks = np.searchsorted(known, x) + np.searchsorted(known, x, side="right")
    ranks = np.where(np.isnan(x), np.nan, ranks)
    if len(known) == 0 or known[0] == known[-1]:
        return ranks * 0.0 + 0.5
    return (ranks - np.nanmin(ranks)) / (np.nanmax(ranks) - np.nanmin(ranks))


def _swarm(x: np.ndarray) -> np.ndarray:
    """Offsets that pile dots of about the same x up and down in turn. x spans at most 1."""
    bins = np.round(x * SWARM_BINS)
    order = np.argsort(bins, kind="stable")
    height = np.empty(len(x), dtype=np.int64)
    height[order] = np.arange(len(x)) - np.searchsorted(bins[order], bins[order])
    offsets = (height + 1) // 2 * np.where(height % 2, 1, -1)
    return offsets * (ROW_FILL / 2 / max(np.abs(offsets).max(), 4))
