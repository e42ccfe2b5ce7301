"""What a model of two features predicts across their plane."""

from collections.abc import Sequence
from itertools import islice

import narwhals.stable.v2 as nw
import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.lines import Line2D
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from gpuensemble.aliases import ArrayLike, EstimatorLike, TableLike
from gpuensemble.base import parameters as valid
from gpuensemble.base import prediction
from gpuensemble.base.estimator import Estimator
from gpuensemble.base.parameters import check_argument
from gpuensemble.data.arrays import as_array, as_host_table, as_vector
from gpuensemble.data.frames import column_names, is_frame
from gpuensemble.data.labels import positions_among
from gpuensemble.inspection.results import on_host
from gpuensemble.plot.canvas import add_legend, as_written

MARGIN = 0.06
DOT_AREA, LEAST_DOT_AREA = 14.0, 2.5
MOST_IN_LEGEND = 10
PANELS_ACROSS = 4

_ROUNDS = valid.NONE | valid.Valid(
    "a list of round numbers from 1 up",
    lambda x: np.ndim(x) == 1 and len(x) > 0 and all(map(valid.integer(1).holds, x)),
)


def decision_boundary(
    model: EstimatorLike,
    X: TableLike,
    y: ArrayLike | None = None,
    *,
    rounds: Sequence[int] | None = None,
    resolution: int = 200,
    ax: Axes | Sequence[Axes] | None = None,
) -> Axes | np.ndarray:
    """Plot the predictions over the range of X's two columns, under its rows.

    If AdaBoost kept the weights of as many rows as X has, X is taken for the training rows, and
    each dot's area is its weight in that round.

    Parameters
    ----------
    model : estimator
        Any fitted classifier or regressor of two numeric features.
    X : array-like or data frame of shape (n_samples, 2)
        The rows to draw.
    y : array-like of shape (n_samples,), default=None
        Their targets, which colour them.
    rounds : list of int, default=None
        Draws a panel for the model after each of these rounds. It needs `staged_predict`.
    resolution : int, default=200
        The number of grid points along each side.
    ax : matplotlib Axes, or with `rounds` a list of them, default=None
        Where to draw; by default on a new figure.

    Returns
    -------
    ax : matplotlib Axes, or with `rounds` an array of them
        The axes that were drawn on.

    Examples
    --------
    >>> plot.decision_boundary(model, X, y, rounds=[1, 10])  # doctest: +SKIP
    """
    check_is_fitted(model)
    check_argument("rounds", rounds, _ROUNDS)
    check_argument("resolution", resolution, valid.integer(2))
    X = as_host_table(X)
    if is_frame(X) and isinstance(model, Estimator):
        X = prediction.match_columns(model, X)
    points = _read_points(model, X)
    sides = [_side(column, resolution) for column in points.T]
    grid = np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 2)
    names = column_names(X) if is_frame(X) else ["x0", "x1"]
    if hasattr(model, "feature_names_in_") and is_frame(X):
        columns = dict(zip(names, grid.T, strict=True))
        grid = nw.from_dict(columns, backend=nw.get_native_namespace(X)).to_native()
    stages = [model.predict(grid)] if rounds is None else _stages(model, grid, rounds)
    surfaces = [_as_numbers(model, stage, "A prediction", resolution**2) for stage in stages]
    truth = None if y is None else _as_numbers(model, y, "y", len(points))
    colours, scale = _palette(model, surfaces if truth is None else [*surfaces, truth])

    panels = _panels(ax, len(surfaces))
    for i, (panel, surface) in enumerate(zip(panels, surfaces, strict=True)):
        field = panel.imshow(
            surface.reshape(resolution, resolution),
            cmap=colours,
            norm=scale,
            alpha=0.3 if is_classifier(model) else 0.8,
            origin="lower",
            aspect="auto",
            interpolation="nearest",
            extent=(sides[0][0], sides[0][-1], sides[1][0], sides[1][-1]),
        )
        areas = DOT_AREA * _relative_weights(
            model, len(points), None if rounds is None else rounds[i]
        )
        areas = np.maximum(areas, LEAST_DOT_AREA)
        fill = "0.3" if truth is None else colours(scale(truth))
        panel.scatter(*points.T, s=areas, c=fill, edgecolors="white", linewidths=0.3)
        as_written(panel.set_xlabel(f"{names[0]}"), panel.set_ylabel(f"{names[1]}"))
        if rounds is not None:
            panel.set_title(f"round {rounds[i]}")
    if not is_classifier(model):
        panels[-1].figure.colorbar(field, ax=panels[-1], label="prediction")
    elif len(model.classes_) <= MOST_IN_LEGEND:
        dots = [
            Line2D([], [], marker="o", linestyle="", color=colours(i), label=f"{label}")
            for i, label in enumerate(model.classes_)
        ]
        add_legend(panels[-1], dots, loc="upper left", bbox_to_anchor=(1.0, 1.0), handletextpad=0.1)
    return panels[0] if rounds is None else panels


def _read_points(model: EstimatorLike, X: TableLike) -> np.ndarray:
    if X.shape[1] != 2:
        raise ValueError(f"X must have two columns; it has {X.shape[1]}.")
    X = X.toarray() if hasattr(X, "toarray") else X
    if is_frame(X):
        frame = nw.from_native(X, eager_only=True)
        if not all(dtype.is_numeric() for dtype in frame.schema.values()):
            raise ValueError(f"X must hold numbers; its columns are {dict(frame.schema)}.")
        X = frame.select(nw.all().cast(nw.Float64)).to_numpy()
    if getattr(model, "categories_", None):
        raise ValueError("A boundary needs two numeric features, and the model has categories.")
    return X.astype(np.float64)


def _side(values: np.ndarray, resolution: int) -> np.ndarray:
    finite = values[np.isfinite(values)]
    if len(finite) == 0:
        raise ValueError("A column of X has no finite value.")
    margin = MARGIN * (np.ptp(finite) or abs(finite[0]) or 1.0)
    return np.linspace(finite.min() - margin, finite.max() + margin, resolution)


def _stages(model: EstimatorLike, grid: TableLike, rounds: Sequence[int]) -> list[ArrayLike]:
    if not hasattr(model, "staged_predict"):
        raise ValueError(f"rounds needs staged_predict, which {type(model).__name__} lacks.")
    wanted = {}
    for number, stage in enumerate(islice(model.staged_predict(grid), max(rounds)), start=1):
        if number in rounds:
            wanted[number] = stage
    if number < max(rounds):
        raise ValueError(f"rounds goes up to {max(rounds)}, but the model has {number}.")
    return [wanted[number] for number in rounds]


def _as_numbers(model: EstimatorLike, y: ArrayLike, name: str, n_rows: int) -> np.ndarray:
    """Values, or the positions of labels among the classes."""
    y = on_host(as_vector(as_array(y, name), name, n_rows))
    if not is_classifier(model):
        return y.astype(np.float64)
    positions = positions_among(y, model.classes_)
    if positions.min() < 0:
        raise ValueError(f"{name} has the label {y[positions.argmin()]}, which the model lacks.")
    return positions


def _palette(model: EstimatorLike, shown: list[np.ndarray]) -> tuple[Colormap, Normalize]:
    if not is_classifier(model):
        values = np.concatenate(shown)
        return colormaps["viridis"], Normalize(np.nanmin(values), np.nanmax(values))
    n_classes = len(model.classes_)
    colours = colormaps["turbo"].resampled(n_classes)
    if n_classes <= MOST_IN_LEGEND:
        colours = ListedColormap(colormaps["tab10"](np.arange(n_classes)))
    return colours, Normalize(-0.5, n_classes - 0.5)


def _panels(ax: Axes | Sequence[Axes] | None, count: int) -> np.ndarray:
    if ax is None:
        across, down = min(count, PANELS_ACROSS), -(-count // PANELS_ACROSS)
        size = (3.0 * across + 0.8, 3.0 * down) if count > 1 else (5.6, 4.4)
        figure = pyplot.figure(figsize=size, layout="constrained")
        ax = [figure.add_subplot(down, across, i + 1) for i in range(count)]
    panels = np.array(ax, dtype=object).ravel()
    if len(panels) != count:
        raise ValueError(f"ax must hold {count} axes, one for each panel; got {len(panels)}.")
    return panels


def _relative_weights(model: EstimatorLike, n_rows: int, number: int | None) -> np.ndarray | float:
    weights = getattr(model, "sample_weights_", None)
    if number is None or weights is None or weights.shape[1] != n_rows:
        return 1.0
    return weights[number - 1] * n_rows
