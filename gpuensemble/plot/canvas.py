"""Axes, and users' names as plain text."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, pyplot
from matplotlib.axes import Axes
from matplotlib.text import Text
from sklearn.utils.validation import check_is_fitted

from gpuensemble.aliases import ArrayLike, EstimatorLike

GREY = "0.55"


def axes_or_new(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    if ax is None:
        _, ax = pyplot.subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def attribute(model: EstimatorLike, name: str, needed: str) -> ArrayLike:
    """What a fitted model recorded. `needed` says which models do."""
    check_is_fitted(model)
    if not hasattr(model, name):
        raise ValueError(f"This plot needs {needed}; this {type(model).__name__} has no {name}.")
    return getattr(model, name)


def as_written(*texts: Text) -> None:
    """Show texts as they are, without mathtext, and in any installed font that has their glyphs."""
    for text in texts:
        text.set_parse_math(False)
        text.set_usetex(False)
        font = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
        missing = [c for c in text.get_text() if c != "\n" and not font.get_char_index(ord(c))]
        spare = [family for family in map(_family_with, missing) if family]
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *spare])))


@cache
def _family_with(character: str) -> str | None:
    # matplotlib's Last Resort font has a placeholder for every character.
    for family in sorted(_families(), key=lambda name: ("Last Resort" in name, name)):
        if font_manager.get_font(_families()[family]).get_char_index(ord(character)):
            return family
    return None


@cache
def _families() -> dict[str, str]:
    """The file of each installed family's regular font."""
    regular = (
        f for f in font_manager.fontManager.ttflist if (f.style, f.weight) == ("normal", 400)
    )
    return {font.name: font.fname for font in regular}


def name_rows(ax: Axes, names: Sequence[str]) -> None:
    """Label rows 0, 1, ... from the top."""
    ax.set_yticks(np.arange(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    as_written(*ax.get_yticklabels())


def add_legend(ax: Axes, handles: Iterable[Any], **options: Any) -> None:
    """A legend of the handles' labels."""
    handles = list(handles)
    # matplotlib hides a label that starts with an underscore, so the texts are set afterwards.
    legend = ax.legend(handles, [" "] * len(handles), **{"frameon": False, **options})
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set_text(handle.get_label())
        as_written(text)
