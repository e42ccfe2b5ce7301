"""What the stages of boosting take of a memory budget. A test holds fits to these figures."""

import math

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.memory import MemoryNeeds
from gpuensemble.backends.rules.splits import LAST_BIN, N_BINS
from gpuensemble.boosting.grids import N_GRIDS
from gpuensemble.boosting.hold_out import HoldOut, held_out_bytes
from gpuensemble.data.categories.effects import MOST_SLOPES
from gpuensemble.data.categories.pooling import FEW_CATEGORIES
from gpuensemble.data.categories.responses import MOST_RESPONSES
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.memory import reading_needs
from gpuensemble.objectives.base import BaseLoss

# In bytes a row: for each raw score's metrics; for the indices and masks of a hold-out, and the
# sorts that choose them; and for finding copies in a table that has equal rows.
METRIC_BYTES, HOLD_OUT_BYTES, SORT_BYTES, COPIES_BYTES = 72, 12, 32, 96


def within_limit(
    backend: Backend,
    data: Dataset,
    encoding: Encoding,
    loss: BaseLoss,
    hold_out: HoldOut | None,
    n_validation: int,
    max_bins: int | str,
) -> Dataset:
    """Refuse a limit that is too low, or else leave the features the budget for their bins."""
    n_rows, n_outputs = data.n_rows, loss.n_outputs
    n_columns = _most_columns(data, encoding, n_outputs, max_bins)
    given = 8 * (data.target.shape[0] + 2 * data.is_weighted + (data.groups is not None))
    stages = [
        reading := reading_needs(data, encoding),
        MemoryNeeds(n_rows * (given + 8 * n_outputs + loss.bytes_per_row)),
        MemoryNeeds(n_validation * (n_columns + given + METRIC_BYTES * n_outputs)),
    ]
    if hold_out is not None:
        held = n_rows * (HOLD_OUT_BYTES + given + int(hold_out.fraction * METRIC_BYTES * n_outputs))
        held += held_out_bytes(backend, (int(hold_out.fraction * n_rows) + 1, n_columns))
        stages.append(MemoryNeeds(held, early=reading.early + n_rows * SORT_BYTES))
    if hold_out is not None or encoding.categories:
        stages.append(MemoryNeeds(early=n_rows * (given + COPIES_BYTES)))
    budget = data.features.budget.reserve(
        stages,
        least=backend.least_memory((n_rows, n_columns), n_outputs, "boosting"),
        n_folds=1 if hold_out is None else hold_out.n_folds,
        shared=backend.least_memory((0, 0), 0, "validation"),
    )
    return data._replace(features=data.features.with_budget(budget))


def _most_columns(data: Dataset, encoding: Encoding, n_outputs: int, max_bins: int | str) -> int:
    """Bound the columns of bins. A refusal comes before they are found, and names a limit."""
    each = N_GRIDS if isinstance(max_bins, str) else 1
    if not isinstance(max_bins, str) and max_bins > N_BINS:
        each = math.ceil(min(max_bins, data.n_rows) / (LAST_BIN - 1))
    # Beside its sets, a categorical feature has a column for the order of each of its effects.
    n_effects = min(max(n_outputs, 2), MOST_RESPONSES) + MOST_SLOPES
    counts = (len(column.names) for column in encoding.categories.values())
    n_added = sum(n_effects if n > FEW_CATEGORIES else 1 for n in counts)
    return data.features.shape[1] * each + n_added
