"""What the stages of a forest take of a memory budget. A test holds fits to these figures."""

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.memory import MemoryNeeds
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.memory import reading_needs
from gpuensemble.forest.pilot import pilot_bytes
from gpuensemble.model.outputs import Outputs

# In bytes a row. What is held, also for bootstraps by class and for "balanced_subsample":
ROW_BYTES, OUTPUT_BYTES, WEIGHT_BYTES, BY_CLASS_BYTES = 24, 20, 32, 88
# And while an output's statistics are made, copies are found, and rows are scored out of bag:
STATISTICS_BYTES, COPIES_BYTES, OUT_OF_BAG_BYTES, SCORE_BYTES = 56, 128, 96, 64


def within_limit(
    backend: Backend,
    data: Dataset,
    encoding: Encoding,
    outputs: Outputs,
    by_class: bool = False,
    out_of_bag: bool = False,
    has_bootstrap: bool = False,
    has_pilot: bool = False,
) -> Dataset:
    """Refuse a limit that is too low, or else leave the features the budget for their bins."""
    if data.features.budget.limit is None:
        return data
    n_rows, n_outputs, shape = data.n_rows, outputs.n_outputs, data.features.shape
    held = ROW_BYTES + OUTPUT_BYTES * n_outputs
    held += WEIGHT_BYTES * data.is_weighted + BY_CLASS_BYTES * by_class
    stages = [
        reading_needs(data, encoding)._replace(held=0),  # the encoder is dropped after one use
        MemoryNeeds(n_rows * held, extra=n_rows * STATISTICS_BYTES * n_outputs),
        MemoryNeeds(extra=has_bootstrap * n_rows * COPIES_BYTES),
        MemoryNeeds(extra=has_pilot * pilot_bytes(data)),
        MemoryNeeds(extra=out_of_bag * n_rows * (OUT_OF_BAG_BYTES + SCORE_BYTES * outputs.width)),
    ]
    least = backend.least_memory(shape, n_outputs, "forest")
    most = backend.least_memory(shape, sum(outputs.n_classes) or n_outputs, "any forest")
    budget = data.features.budget.reserve(stages, least, most)
    return data._replace(features=data.features.with_budget(budget))
