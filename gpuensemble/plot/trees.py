"""One tree, as boxes and lines."""

import textwrap
import unicodedata

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid
from gpuensemble.base.parameters import check_argument
from gpuensemble.inspection import NodeTable, tree_table
from gpuensemble.plot.canvas import GREY, as_written, axes_or_new

FONT_POINTS = 9.0
POINTS_PER_INCH = 72.0
# A new figure's largest width and height in inches. Beyond that, the text shrinks.
LARGEST_FIGURE = 60.0
LINE_LENGTH = 20
MOST_OUTPUTS = 3
# In font sizes: a letter's width, a line's height, and the gaps around a box.
LETTER, LINE, SIDE_GAP, DEPTH_GAP = 0.6, 1.25, 2.0, 3.6


def tree(
    model: EstimatorLike, index: int = 0, *, max_depth: int | None = 3, ax: Axes | None = None
) -> Axes:
    """Plot one tree. Rows that meet a condition go left.

    Parameters
    ----------
    model : estimator or NodeTable
        What `inspection.tree_table` takes, or its result.
    index : int, default=0
        The tree's number, as in `inspection.tree_table`.
    max_depth : int or None, default=3
        The depth below which a dashed box stands for the branches.
    ax : matplotlib Axes, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes
        The axes that were drawn on.

    Examples
    --------
    >>> plot.tree(model, 0, max_depth=2)  # doctest: +SKIP
    """
    check_argument("max_depth", max_depth, valid.NONE | valid.integer(0))
    if isinstance(model, NodeTable) and index != 0:
        raise ValueError("index has no meaning for a NodeTable, which is one tree.")
    table = model if isinstance(model, NodeTable) else tree_table(model, index)
    depth = table.depth
    is_shown = depth <= (depth.max() if max_depth is None else max_depth)
    is_end = is_shown & ((table.left < 0) | (depth == depth[is_shown].max()))
    nodes, x = np.flatnonzero(is_shown).tolist(), _positions(table, is_shown, is_end)
    texts = [_describe(table, node, is_end[node]) for node in nodes]

    n_across, n_down = is_end.sum(), depth[is_shown].max() + 1
    widest = max(_length(line) for lines in texts for line in lines)
    cell = LETTER * widest + SIDE_GAP, LINE * max(map(len, texts)) + DEPTH_GAP
    needed = np.multiply(cell, (n_across, n_down)) / POINTS_PER_INCH  # inches per point of font
    ax = axes_or_new(ax, *np.clip(needed * FONT_POINTS + 0.2, 2.0, LARGEST_FIGURE))
    ax.set(xlim=(-0.5, n_across - 0.5), ylim=(n_down - 0.5, -0.5))
    ax.set_axis_off()
    figure = ax.figure.figure  # the whole one, if the axes are in a subfigure
    if (layout := figure.get_layout_engine()) is not None:
        layout.execute(figure)
    size = max(min(FONT_POINTS, *np.divide(ax.bbox.size, figure.dpi * needed)), 1.0)

    fills = iter(_fills(table.value[is_end]))
    for node, lines in zip(nodes, texts, strict=True):
        box = {"boxstyle": "round,pad=0.45", "facecolor": "white", "edgecolor": GREY}
        if is_end[node]:
            box |= {"facecolor": next(fills), "linestyle": "-" if table.left[node] < 0 else "--"}
        else:
            _branch(ax, table, x, node, size)
        place = x[node], depth[node]
        label = ax.text(*place, "\n".join(lines), size=size, ha="center", va="center", bbox=box)
        label.set_in_layout(False)
        as_written(label)
    return ax


def _positions(table: NodeTable, is_shown: np.ndarray, is_end: np.ndarray) -> np.ndarray:
    """The ends stand at 0, 1, ... from the left, and a split midway between its children."""
    splits = np.flatnonzero(is_shown & ~is_end)
    n_ends, x = is_end.astype(np.int64), np.zeros(len(is_end))
    for node in splits[::-1]:
        n_ends[node] = n_ends[table.left[node]] + n_ends[table.right[node]]
    for node in splits:
        x[table.left[node]], x[table.right[node]] = x[node], x[node] + n_ends[table.left[node]]
    for node in splits[::-1]:
        x[node] = (x[table.left[node]] + x[table.right[node]]) / 2
    return x


def _branch(ax: Axes, table: NodeTable, x: np.ndarray, node: int, size: float) -> None:
    y = table.depth[node]
    for child, answer in (table.left[node], "yes"), (table.right[node], "no"):
        width = 0.6 + 4.0 * table.cover[child] / table.cover[0]
        ax.plot([x[node], x[child]], [y, y + 1], color="0.7", linewidth=width, zorder=1)
        if node == 0:
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
            middle = (x[node] + x[child]) / 2
            ax.text(middle, y + 0.5, answer, size=size, ha="center", va="center", bbox=backing)


def _describe(table: NodeTable, node: int, is_end: bool) -> list[str]:
    if is_end:
        values, names = table.value[node], table.output_names
        largest = np.sort(np.argsort(-values, kind="stable")[:MOST_OUTPUTS])
        lines = [f"{names[i]}: {_number(values[i])}" for i in largest]
    else:
        test = f"{table.condition[node]}".removesuffix(" or missing")
        # A comparison stays on the line of its bound.
        lines = [" ≤\N{NO-BREAK SPACE}".join(test.rsplit(" <= ", 1))]
        lines += ["or missing"] if table.missing_left[node] else []
    wrapper = textwrap.TextWrapper(LINE_LENGTH, break_long_words=False, break_on_hyphens=False)
    wrapped = [part for line in lines for part in wrapper.wrap(line)]
    return [*wrapped, f"cover {_number(table.cover[node])}"]


def _number(x: float) -> str:
    return f"{x:,.0f}" if 100 <= abs(x) < 1e9 else f"{x:.3g}"


def _length(line: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in line)


def _fills(values: np.ndarray) -> np.ndarray:
    """Pale colours: blue to red for one value; for several, a hue for the largest."""
    if values.shape[1] == 1:
        spread = np.ptp(values) or np.inf
        colours = colormaps["coolwarm"](
            0.5 + (values[:, 0] - values.min() - np.ptp(values) / 2) / spread
        )
    else:
        colours = colormaps["tab10"](values.argmax(axis=1) % 10)
    return 0.6 + 0.4 * colours
