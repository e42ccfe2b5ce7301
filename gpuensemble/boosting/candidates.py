"""The settings that a fit may try, each with its bins. A whole number of rounds has just one."""

from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.record import IS_CATEGORICAL
from gpuensemble.boosting import auto, grids
from gpuensemble.boosting.categories import CategoryColumns
from gpuensemble.boosting.loop import Task
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.settings import Settings
from gpuensemble.data.binning import byte_columns, find_bins
from gpuensemble.data.categories.encoder import Coding
from gpuensemble.data.dataset import Dataset
from gpuensemble.objectives.base import BaseLoss


class Candidate(NamedTuple):
    task: Task
    settings: Settings


def settings_for(
    given: dict[str, Any], plain: dict[str, Any] | None, loss: BaseLoss, data: Dataset
) -> list[Settings]:
    """The distinct ways to fill in what the user has not `given`: by `plain`, or for a search."""
    if plain is None:
        n_rows, n_features = data.features.shape
        weight = data.weights.total(n_rows) / n_rows
        defaults = auto.candidates(n_rows, n_features, loss, data.n_copies, weight)
    else:
        defaults = [plain]
    if given["max_leaf_nodes"] is not None:
        given = {"max_depth": None} | given
    if "max_depth" in given:
        given = {"start_depth": None} | given
    start_depth = given.get("start_depth") or 0
    if start_depth > (given.get("max_depth") or start_depth):
        raise ValueError(f"start_depth must be at most max_depth; got {start_depth}.")
    distinct: list[Settings] = []
    for default in defaults:
        max_depth = default["max_depth"] and max(default["max_depth"], start_depth)
        if (settings := Settings(**default | {"max_depth": max_depth} | given)) not in distinct:
            distinct.append(settings)
    return distinct


def with_bins(
    all_settings: list[Settings],
    data: Dataset,
    coding: Coding,
    backend: Backend,
    loss: BaseLoss,
    feature_metadata: np.ndarray,
    seed: int,
    earlier: Model | None,
) -> list[Candidate]:
    """The arguments from `backend` on are those of a `Task`."""
    is_categorical, tasks = feature_metadata[:, IS_CATEGORICAL] != 0, {}
    for max_bins in dict.fromkeys(settings.max_bins for settings in all_settings):
        is_staggered = max_bins == "staggered"
        n_bins = grids.MAX_BINS if is_staggered else int(max_bins)
        bins = find_bins(backend, data.features, data.weights, n_bins, is_categorical)
        edges = grids.staggered(bins, is_categorical) if is_staggered else byte_columns(bins)
        edges, categories = CategoryColumns.added(edges, coding)
        tasks[max_bins] = Task(
            backend, loss, edges, is_staggered, feature_metadata, categories, seed, earlier
        )
    return [Candidate(tasks[settings.max_bins], settings) for settings in all_settings]
