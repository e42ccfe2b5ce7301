"""Summing rows into histograms."""

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.reductions import sum_by_key
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int

# Cells, of histograms or of rows, that are held at once.
BATCH_SIZE = 1 << 20


def sum_histograms(
    backend: Backend, bins: Array, n_bins: int, statistics: Array, node_of_row: Array, nodes: range
) -> Array:
    """From bins (n_columns, n_rows) and statistics (n_rows, 2): (n_nodes, n_columns, n_bins, 2)."""
    xp, (n_columns, n_rows) = backend.xp, bins.shape
    place, batch, parts = node_of_row - nodes.start, max(BATCH_SIZE // max(n_rows, 1), 1), []
    for begin in range(0, n_columns, batch):
        some = to_int(bins[begin : min(begin + batch, n_columns), :])
        width = some.shape[0] * n_bins
        firsts = xp.arange(0, width, n_bins, device=backend.device)[:, None]
        sums = sum_by_key(some + firsts + place * width, statistics, len(nodes) * width)
        parts.append(xp.reshape(sums, (len(nodes), -1, n_bins, 2)))
    return xp.concat(parts, axis=1)
