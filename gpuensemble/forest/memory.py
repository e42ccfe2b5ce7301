"""What a streamed fit holds for each row beside its bins, so that the bins get what is left.

The figures are in bytes a row, from tracing fits. A test holds them to that.
"""

from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.examples import Examples
from gpuensemble.data.streams.memory import has_limit, preparation_bytes, set_aside
from gpuensemble.forest.pilot import pilot_bytes
from gpuensemble.model.outputs import Outputs

ROW_BYTES = 24
OUTPUT_BYTES = 20
WEIGHT_BYTES = 32
# For bootstraps by class and for "balanced_subsample".
BY_CLASS_BYTES = 88
# While the statistics are made, and while rows are scored out of bag.
PEAK_OUTPUT_BYTES = 56
OUT_OF_BAG_BYTES = 96
OUT_OF_BAG_SCORE_BYTES = 64
# While the copies among the rows are found.
COPIES_BYTES = 128


def within_limit(
    backend: Backend,
    data: Examples,
    outputs: Outputs,
    by_class: bool,
    out_of_bag: bool,
    has_bootstrap: bool = False,
    has_pilot: bool = False,
) -> Examples:
    """Refuse a limit that is too low, or else leave X what is for its bins."""
    if not has_limit(data.X):
        return data
    n_rows, n_outputs = data.X.shape[0], outputs.n_outputs
    held = ROW_BYTES + OUTPUT_BYTES * n_outputs
    held += WEIGHT_BYTES * data.is_weighted + BY_CLASS_BYTES * by_class
    peak = preparation_bytes(data.X, n_outputs, data.is_weighted)
    peak = max(peak, held + PEAK_OUTPUT_BYTES * n_outputs)
    if has_bootstrap:
        peak = max(peak, held + COPIES_BYTES)
    if has_pilot:
        peak = max(peak, held + pilot_bytes(data) // n_rows + 1)
    if out_of_bag:
        peak = max(peak, held + OUT_OF_BAG_BYTES + OUT_OF_BAG_SCORE_BYTES * outputs.width)
    least = backend.least_memory(data.X.shape, n_outputs, "forest")
    most = backend.least_memory(data.X.shape, sum(outputs.n_classes) or n_outputs, "any forest")
    return data._replace(X=set_aside(data.X, n_rows * held, least, n_rows * peak, most))
