"""The first passes over a source, which read its schema, targets, weights and categories."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.spill import mapped, release
from gpuensemble.data import frames
from gpuensemble.data.arrays import Columns, check_shape, join_columns, target_names
from gpuensemble.data.columns import Cell
from gpuensemble.data.features import EXACT_IN_SINGLE, count_columns
from gpuensemble.data.streams.features import StreamedFeatures
from gpuensemble.data.streams.reading import Fingerprint, RowBatch, Schema, StreamPart
from gpuensemble.data.streams.sample import Sampler
from gpuensemble.data.streams.schema import SchemaLearner
from gpuensemble.data.streams.sources import BatchSource

# A batch's label, and the columns of its y or of its weights.
LabelledColumns = tuple[str, list[np.ndarray]]


class OpenStream(NamedTuple):
    features: StreamedFeatures
    y: ArrayLike  # on the host, like the weights; None if the batches have none
    sample_weight: ArrayLike
    header: TableLike  # a frame with the columns of X; None if X is an array


class _PartScan:
    """What one pass finds in one part of a source."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.fingerprints: list[Fingerprint] = []
        self.sampler, self.is_double = Sampler(budget.block_bytes), False
        # Only the first pass finds these.
        self.targets: list[LabelledColumns] = []
        self.weights: list[LabelledColumns] = []
        self.header: TableLike = None

    def add(self, matrix: np.ndarray, fingerprint: Fingerprint) -> None:
        self.fingerprints.append(fingerprint)
        self.sampler.add(matrix)
        self.is_double |= matrix.dtype == np.float64


def open_stream(
    source: BatchSource,
    budget: MemoryBudget,
    n_jobs: int | None,
    categorical_features: ArrayLike,
    known: Schema | None = None,
) -> OpenStream:
    """Scan a source. Its schema is learned, unless it is `known` from an earlier fit."""
    first_pass = partial(_first_pass, categorical_features, known)
    scans, (learner, *others) = zip(*source.map(first_pass, [budget] * source.n_parts), strict=True)
    n_rows = sum(one.n_rows for scan in scans for one in scan.fingerprints)
    if n_rows == 0:
        raise ValueError("X has 0 sample(s) in all its batches, while a minimum of 1 is required.")
    while others:
        learner.merge(others.pop(0))
    if unsettled := learner.unsettled():
        learner.settle(source.map(partial(_count, learner.first), [unsettled] * source.n_parts))
    schema = known or learner.schema()
    check_shape((n_rows, schema.n_features), "X", schema.fitting)
    y = _join([scan.targets for scan in scans], "y")
    weights = _join([scan.weights for scan in scans], "sample_weight")
    header = next(scan.header for scan in scans if scan.fingerprints)

    categorical: Iterable[dict[int, np.ndarray]] = [{} for _ in scans]
    if schema.fitting and (schema.encoding.formats or not schema.encoding.is_plain):
        # Only now is it known how to read those columns.
        unread = [[one._replace(of_matrix=None) for one in scan.fingerprints] for scan in scans]
        parts = [StreamPart(schema, fingerprints, {}) for fingerprints in unread]
        scans, categorical = zip(*source.map(partial(_second_pass, budget), parts), strict=True)
    parts, sampler = [], Sampler(budget.block_bytes)
    for scan, columns in zip(scans, categorical, strict=True):
        parts.append(StreamPart(schema, scan.fingerprints, columns))
        sampler.merge(scan.sampler)
    dtype = np.dtype(np.float64 if any(scan.is_double for scan in scans) else np.float32)
    kind = source.features_type or StreamedFeatures
    features = kind(source, parts, dtype, n_jobs, sampler.sample(), budget)
    return OpenStream(features, y, weights, header)


def _first_pass(
    categorical_features: ArrayLike,
    known: Schema | None,
    batches: Iterable[RowBatch],
    budget: MemoryBudget,
) -> tuple[_PartScan, SchemaLearner]:
    scan, learner = _PartScan(budget), SchemaLearner(categorical_features)
    for batch in filter(RowBatch.has_rows, batches):
        matrix = learner.add(batch) if known is None else known.read(batch)
        targets, weights = batch.vectors(len(matrix))
        scan.add(matrix, Fingerprint.of(matrix, targets + weights))
        frames.warn_if_misaligned(batch.X, {"y": batch.y, "sample_weight": batch.sample_weight})
        # Copies, as the next batch may come in the same memory.
        scan.targets.append((batch.label, Columns(map(np.copy, targets), target_names(batch.y))))
        scan.weights.append((batch.label, [column.copy() for column in weights]))
        if scan.header is None and frames.is_frame(batch.X):
            scan.header = frames.frame_rows(batch.X, np.zeros(1, dtype=np.int64))
    return scan, learner


def _count(
    schema: Schema, batches: Iterable[RowBatch], features: list[int]
) -> dict[int, Counter[Cell]]:
    totals = {feature: Counter[Cell]() for feature in features}
    for batch in filter(RowBatch.has_rows, batches):
        for feature, counts in count_columns(schema.select(batch), features).items():
            totals[feature].update(counts)
    return totals


def _second_pass(
    budget: MemoryBudget, batches: Iterable[RowBatch], part: StreamPart
) -> tuple[_PartScan, dict[int, np.ndarray]]:
    """Scan under the final encoding, and collect the categorical columns."""
    scan, encodings, begin = _PartScan(budget), part.schema.encoding.categories, 0
    is_single = all(len(one.names) <= EXACT_IN_SINGLE for one in encodings.values())
    shape, dtype = (len(encodings), part.n_rows), np.float32 if is_single else np.float64
    is_small = 4 * math.prod(shape) <= budget.block_bytes
    columns = np.empty(shape, dtype) if is_small else mapped(shape, dtype, budget.folder)
    for matrix, fingerprint in part.read_again(batches):
        scan.add(matrix, fingerprint)
        for column, feature in zip(columns, encodings, strict=True):
            column[begin : begin + len(matrix)] = matrix[:, feature]
        begin += len(matrix)
        release(columns)
    return scan, dict(zip(encodings, columns, strict=True))


def _join(by_part: list[list[LabelledColumns]], name: str) -> ArrayLike:
    """Concatenate the batches' columns, and empty the lists to free them."""
    pieces = [piece for pieces in by_part for piece in pieces]
    for own in by_part:
        own.clear()
    first_label, first = pieces[0]
    for label, columns in pieces:
        if len(columns) != len(first):
            raise ValueError(
                f"{name} has {len(first) or 'no'} column(s) in {first_label}, "
                f"but {len(columns) or 'none'} in {label}."
            )
        for column, model in zip(columns, first, strict=True):
            # NumPy would spell numbers out to join them with text.
            kinds = {column.dtype.kind, model.dtype.kind}
            if kinds & set("UST") and kinds - set("UST") and "O" not in kinds:
                raise ValueError(
                    f"{name} has the dtype {model.dtype} in {first_label}, "
                    f"but {column.dtype} in {label}."
                )
    return join_columns([columns for _, columns in pieces])
