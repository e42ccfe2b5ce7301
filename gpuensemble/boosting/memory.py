"""What a streamed fit holds for each row beside its bins, so that the bins get what is left.

The figures are in bytes a row, from tracing fits. A test holds them to that.
"""

import math

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS
from gpuensemble.boosting.grids import N_GRIDS
from gpuensemble.boosting.hold_out import HoldOut
from gpuensemble.data.categories.effects import MOST_SLOPES
from gpuensemble.data.categories.pooling import FEW_CATEGORIES
from gpuensemble.data.categories.responses import MOST_RESPONSES
from gpuensemble.data.examples import Examples
from gpuensemble.data.streams.memory import (
    encoder_bytes,
    has_limit,
    preparation_bytes,
    set_aside,
    with_limit,
)
from gpuensemble.data.streams.stream import Stream
from gpuensemble.objectives.base import BaseLoss

WORD = 8
# For each raw score.
METRIC_BYTES = 72
# The rows' numbers and masks, and the sorts that choose them.
HOLD_OUT_BYTES = 12
CHOOSING_BYTES = 32
# Finding copies, in a table that has equal rows.
COPIES_BYTES = 96


def within_limit(
    backend: Backend,
    data: Examples,
    loss: BaseLoss,
    hold_out: HoldOut | None,
    n_validation: int,
    max_bins: int | str,
) -> Examples:
    """Refuse a limit that is too low, or else leave X what is for its bins.

    `n_validation` counts the rows of X_val. The folds of a search share what is left.
    """
    if not has_limit(data.X):
        return data
    n_rows, n_outputs = data.X.shape[0], loss.n_outputs
    n_columns = _most_columns(data.X, n_outputs, max_bins)
    given = WORD * (data.target.shape[1] + 2 * data.is_weighted + (data.groups is not None))
    held = given + WORD * n_outputs + encoder_bytes(data.X) + loss.bytes_per_row
    n_bytes = n_rows * held + n_validation * (n_columns + given + METRIC_BYTES * n_outputs)
    peak = preparation_bytes(data.X, data.target.shape[1], data.is_weighted)
    if hold_out is not None:
        held_out = hold_out.share
        n_bytes += n_rows * (HOLD_OUT_BYTES + given + int(held_out * METRIC_BYTES * n_outputs))
        n_bytes += held_out_bytes(backend, (int(held_out * n_rows) + 1, n_columns))
        peak += CHOOSING_BYTES
    if hold_out is not None or data.X.layout.encoding.categories:
        peak = max(peak, given + COPIES_BYTES)
    least = backend.least_memory((n_rows, n_columns), n_outputs, "boosting")
    n_folds = 1 if hold_out is None else hold_out.n_folds
    # The folds take turns, so each has the use of the same buffers for moving bins.
    shared = backend.least_memory((0, 0), 0, "validation")
    n_bytes = n_folds * n_bytes - (n_folds - 1) * shared
    X = set_aside(data.X, n_bytes, n_folds * (least - shared) + shared, n_rows * peak)
    return data._replace(X=with_limit(X, ((X.budget.limit or 0) - shared) // n_folds + shared))


def _most_columns(X: Stream, n_outputs: int, max_bins: int | str) -> int:
    """Of bins. A refusal comes before they are found, and the limit that it names must do."""
    n_rows, n_features = X.shape
    each = N_GRIDS if isinstance(max_bins, str) else 1
    if not isinstance(max_bins, str) and max_bins > N_BINS:
        each = math.ceil(min(max_bins, n_rows) / (LAST_BIN - 1))
    # Beside its sets, a categorical feature has a column for the order of each of its effects.
    n_effects = min(max(n_outputs, 2), MOST_RESPONSES) + MOST_SLOPES
    counts = (len(levels.names) for levels in X.layout.encoding.categories.values())
    return n_features * each + sum(n_effects if n > FEW_CATEGORIES else 1 for n in counts)


def held_out_bytes(backend: Backend, shape: tuple[int, int]) -> int:
    """The limit for the bins of rows that are held out, given the rows and the columns of bins."""
    return backend.least_memory(shape, 0, "validation") + 4 * WORD * shape[0]
