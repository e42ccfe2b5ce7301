"""The first passes over a source: its columns, its targets and weights, and its levels."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuensemble.backends.protocol.pages import Budget
from gpuensemble.backends.spill import mapped, release
from gpuensemble.data import frames
from gpuensemble.data.arrays import Columns, check_shape
from gpuensemble.data.features import EXACT_IN_SINGLE, count_columns
from gpuensemble.data.streams.reading import Layout, Print, Run, has_rows, vectors_of
from gpuensemble.data.streams.sample import Sample, Sampler
from gpuensemble.data.streams.schema import Schema
from gpuensemble.data.streams.sources import Batch, Source, block_bytes
from gpuensemble.data.streams.stream import Stream

# A batch's label, and the columns of its y or of its weights.
Piece = tuple[str, list[np.ndarray]]


class Opened(NamedTuple):
    X: Stream
    y: Any  # on the host, like the weights; None if the batches have none
    sample_weight: Any
    header: Any  # a frame with the columns of X; None if X is an array


class _Findings(NamedTuple):
    """Of one run."""

    prints: list[Print]
    sample: Sample | None  # None if the run has no rows
    is_double: bool


class _Survey(NamedTuple):
    findings: _Findings
    schema: Schema
    targets: list[Piece]
    weights: list[Piece]
    header: Any


def open_stream(
    source: Source, budget: Budget, n_jobs: int | None, marks: Any, known: Layout | None = None
) -> Opened:
    """`marks` is `categorical_features`, for a layout that is not `known` from an earlier fit."""
    surveys = list(source.map(partial(_survey, marks, known, budget), None))
    findings = [survey.findings for survey in surveys]
    n_rows = sum(one.n_rows for found in findings for one in found.prints)
    if n_rows == 0:
        raise ValueError("X has 0 sample(s) in all its batches, while a minimum of 1 is required.")
    schema = surveys[0].schema
    for later in [survey.schema for survey in surveys[1:]]:
        schema.add(later)
    if unsettled := schema.unsettled():
        schema.settle(source.map(partial(_count, schema.first, unsettled), None))
    layout = known or schema.layout()
    check_shape((n_rows, layout.n_features), "X", layout.fitting)
    y = _joined([piece for survey in surveys for piece in survey.targets], "y")
    weights = _joined([piece for survey in surveys for piece in survey.weights], "sample_weight")
    header = next(survey.header for survey in surveys if survey.findings.prints)
    del surveys

    runs = [Run(layout, found.prints, {}) for found in findings]
    if layout.fitting and (layout.encoding.formats or not layout.encoding.is_plain):
        # Only now is it known how to read those columns.
        runs = [
            run._replace(prints=[p._replace(of_matrix=None) for p in run.prints]) for run in runs
        ]
        findings, columns = zip(*source.map(partial(_gather, budget), runs), strict=True)
        runs = [
            Run(layout, found.prints, own) for found, own in zip(findings, columns, strict=True)
        ]
    sampler = Sampler(block_bytes(budget))
    for run, found in zip(runs, findings, strict=True):
        if found.sample is not None:
            sampler.add(found.sample, run.n_rows)
    dtype = np.dtype(np.float64 if any(found.is_double for found in findings) else np.float32)
    return Opened(Stream(source, runs, dtype, budget, n_jobs, sampler.sample()), y, weights, header)


class _Witness:
    """Collects a run's `_Findings`."""

    def __init__(self, budget: Budget) -> None:
        self.prints: list[Print] = []
        self.sampler, self.is_double = Sampler(block_bytes(budget)), False

    def see(self, matrix: np.ndarray, its_print: Print) -> None:
        self.prints.append(its_print)
        self.sampler.see(matrix)
        self.is_double |= matrix.dtype == np.float64

    def findings(self) -> _Findings:
        return _Findings(
            self.prints, self.sampler.sample() if self.prints else None, self.is_double
        )


def _survey(
    marks: Any, known: Layout | None, budget: Budget, batches: Iterable[Batch], _: None
) -> _Survey:
    witness, schema, header = _Witness(budget), Schema(marks), None
    all_targets, all_weights = [], []
    for batch in filter(has_rows, batches):
        matrix = schema.see(batch) if known is None else known.read(batch)
        targets, weights = vectors_of(batch, len(matrix))
        witness.see(matrix, Print.of(matrix, targets + weights))
        frames.warn_if_misaligned(batch.X, {"y": batch.y, "sample_weight": batch.sample_weight})
        # Copies, as the next batch may come in the same memory.
        all_targets.append((batch.label, [column.copy() for column in targets]))
        all_weights.append((batch.label, [column.copy() for column in weights]))
        if header is None and frames.is_frame(batch.X):
            header = frames.frame_rows(batch.X, np.zeros(1, dtype=np.int64))
    return _Survey(witness.findings(), schema, all_targets, all_weights, header)


def _count(
    layout: Any, features: list[int], batches: Iterable[Batch], _: None
) -> dict[int, Counter[Any]]:
    totals = {feature: Counter[Any]() for feature in features}
    for batch in filter(has_rows, batches):
        for feature, counts in count_columns(layout.columns_of(batch), features).items():
            totals[feature].update(counts)
    return totals


def _gather(
    budget: Budget, batches: Iterable[Batch], run: Run
) -> tuple[_Findings, dict[int, np.ndarray]]:
    """Also returns the categorical columns."""
    witness, levels, begin = _Witness(budget), run.layout.encoding.categories, 0
    is_single = all(len(one.names) <= EXACT_IN_SINGLE for one in levels.values())
    shape, dtype = (len(levels), run.n_rows), np.float32 if is_single else np.float64
    is_small = 4 * math.prod(shape) <= block_bytes(budget)
    columns = np.empty(shape, dtype) if is_small else mapped(shape, dtype, budget.folder)
    for matrix, its_print in run.read_again(batches):
        witness.see(matrix, its_print)
        for column, feature in zip(columns, levels, strict=True):
            column[begin : begin + len(matrix)] = matrix[:, feature]
        begin += len(matrix)
        release(columns)
    return witness.findings(), dict(zip(levels, columns, strict=True))


def _joined(pieces: list[Piece], name: str) -> Any:
    first_label, first = pieces[0]
    for label, columns in pieces:
        if len(columns) != len(first):
            raise ValueError(
                f"{name} has {len(first) or 'no'} column(s) in {first_label}, "
                f"but {len(columns) or 'none'} in {label}."
            )
        for column, model in zip(columns, first, strict=True):
            # NumPy would spell numbers out to join them with text.
            if {column.dtype.kind in "UST", model.dtype.kind in "UST"} == {True, False} and (
                "O" not in (column.dtype.kind, model.dtype.kind)
            ):
                raise ValueError(
                    f"{name} has the dtype {model.dtype} in {first_label}, "
                    f"but {column.dtype} in {label}."
                )
    joined = Columns(map(np.concatenate, zip(*(columns for _, columns in pieces), strict=True)))
    return joined if len(joined) > 1 else joined[0] if joined else None
