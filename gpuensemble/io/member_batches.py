"""How an ensemble's members drew their rows and columns."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuensemble.backends.protocol.predict import Nodes
from gpuensemble.backends.rules.sampling import DRAW_RANGE
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.forest.members import MemberBatch
from gpuensemble.io.fields import LARGEST, Fields, Record
from gpuensemble.tree.sampling import ColumnSample, RowSample

if TYPE_CHECKING:
    from gpuensemble.io.document import Writer

MOST_TICKETS = 2**62


def write_lot(lot: MemberBatch, has_trees: bool, writer: "Writer") -> Record:
    rows, columns = lot.rows, lot.columns
    return {
        "n_members": len(lot.numbers),
        "template": writer.member(lot.template),
        "device": lot.device,
        "rows": {
            "seed": rows.seed,
            "n_rows": rows.n_rows,
            "n_draws": rows.n_draws,
            "replace": rows.replace,
            "chances": rows.weights,
            "order": rows.order,
            "strata": rows.strata,
            "holds_out": rows.holds_out,
            "kept": lot.kept,
        },
        "columns": {
            "seed": columns.seed,
            "n_chosen": columns.n_chosen,
            "replace": columns.replace,
            "drawn": _drawn(columns, lot.numbers) if has_trees and _is_random(columns) else None,
        },
    }


def _is_random(columns: ColumnSample) -> bool:
    return columns.replace or columns.n_chosen < columns.n_features


def _drawn(columns: ColumnSample, numbers: range) -> np.ndarray:
    drawn = np.zeros((len(numbers), columns.n_features), dtype=np.bool_)
    for row, number in zip(drawn, numbers, strict=True):
        row[columns.of(range(number, number + 1))[0]] = True
    return drawn


def read_lots(fields: Fields, model: Any, trees: Nodes | None) -> list[MemberBatch]:
    lots, numbers = [], range(0)
    for one in fields.records("lots"):
        numbers = range(numbers.stop, numbers.stop + one.integer("n_members", 1))
        rows, kept = _read_rows(one.record("rows"))
        columns = _read_columns(one.record("columns"), model.n_features_in_, numbers, trees)
        origin = kept, one.raw("device", str), model._encoding
        lots.append(MemberBatch(numbers, one.value("template"), rows, columns, *origin))
    return lots


def _read_columns(
    fields: Fields, n_features: int, numbers: range, trees: Nodes | None
) -> ColumnSample:
    seed, n_chosen = _read_seed(fields), fields.integer("n_chosen", 1, n_features)
    columns = ColumnSample(seed, n_features, n_chosen, fields.flag("replace"))
    if trees is None or not _is_random(columns):
        return columns
    # Drawing again takes time by the feature. With this array, no small file can ask for much.
    drawn = fields.array("drawn", "b1", (len(numbers), n_features))
    fields.require(np.array_equal(drawn, _drawn(columns, numbers)), "drawn is not the seed's")
    # Each of `estimators_` numbers its features among those that it drew.
    for is_drawn, bounds in zip(drawn, pairwise(trees.start[numbers.start :]), strict=False):
        tested = trees.feature[slice(*bounds)]
        fields.require(is_drawn[tested[tested != LEAF]].all(), "a tree tests what it did not draw")
    return columns


def _read_seed(fields: Fields) -> int:
    return fields.integer("seed", 0, DRAW_RANGE - 1)


def _read_rows(fields: Fields) -> tuple[RowSample, np.ndarray | None]:
    n_rows, replace = fields.integer("n_rows", 1), fields.flag("replace")
    n_draws = fields.integer("n_draws", 1, LARGEST if replace else n_rows)
    highest = {"chances": MOST_TICKETS, "order": n_rows - 1, "kept": LARGEST}
    chances, order, kept = (
        fields.indices(name, (n_rows,), high) if fields.has(name) else None
        for name, high in highest.items()
    )
    fields.require(kept is None or (np.diff(kept) > 0).all(), "kept does not ascend")
    fields.require(order is None or np.bincount(order).max() == 1, "order repeats a row")
    n_tickets, strata = n_rows, None
    if chances is not None:
        fields.require(0 < chances.sum(dtype=np.float64) <= MOST_TICKETS, "chances is bad")
        n_tickets = int(chances.sum())
    if fields.has("strata"):
        strata = fields.indices("strata", (None, 3), max(n_tickets, n_draws))
        begin, end, draws = strata.T
        # Without chances a ticket is a row's place, so there must be one to draw.
        is_within = (begin + (chances is None) <= end) & (end <= n_tickets)
        is_sound = is_within.all() and sum(draws.tolist()) == n_draws
        fields.require(is_sound, "strata does not fit the rows")
    sample = RowSample(_read_seed(fields), n_rows, n_draws, replace, chances, order, strata)
    return sample._replace(holds_out=fields.has("holds_out") and fields.flag("holds_out")), kept
