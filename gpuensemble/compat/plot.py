"""The plots that both libraries have. matplotlib is imported when one is drawn."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpuensemble.extras import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DECORATIONS = "title", "xlabel", "ylabel", "xlim", "ylim"


def decorated_axes(ax: "Axes | None", options: dict[str, Any]) -> "Axes":
    """Axes with the size, labels, limits and grid among the options, which it takes out."""
    with needs_extra("plot", "Plotting"):
        from matplotlib import pyplot

    size = {name: options.pop(name, None) for name in ("figsize", "dpi")}
    ax = ax or pyplot.subplots(layout="constrained", **size)[1]
    ax.grid(options.pop("grid", True))
    decorations = {name: options.pop(name, None) for name in DECORATIONS}
    ax.set(**{name: value for name, value in decorations.items() if value is not None})
    return ax


def importance_bars(
    scores: Mapping[str, float],
    ax: "Axes | None",
    max_num_features: int | None,
    values_format: str,
    options: dict[str, Any],
) -> "Axes":
    from gpuensemble.plot.canvas import as_written

    if not scores:
        raise ValueError("The model has no splits, so no feature has an importance.")
    options = {"title": "Feature importance", "ylabel": "Features", "height": 0.2, **options}
    ax, names = decorated_axes(ax, options), sorted(scores, key=scores.__getitem__)
    names = names[-(max_num_features or len(names)) :]
    bars = ax.barh(range(len(names)), [scores[name] for name in names], **options)
    ax.bar_label(bars, [values_format.format(v=scores[name]) for name in names], padding=2)
    ax.set_yticks(range(len(names)), names)
    as_written(*ax.get_yticklabels())
    return ax
