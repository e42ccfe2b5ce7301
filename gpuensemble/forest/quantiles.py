"""Meinshausen's quantile regression forests, from a few targets that each leaf keeps."""

from weakref import WeakKeyDictionary

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.data.matrix import row_chunks
from gpuensemble.model.trees import LEAF_SAMPLES, Trees
from gpuensemble.tree.forest_grower import JUST_BELOW

# For each table, `_targets_by_node` by the name of the backend.
_on_devices: WeakKeyDictionary[Trees, dict[str, list[Array]]] = WeakKeyDictionary()


def predict_quantiles(backend: Backend, table: Trees, X: Array, quantiles: ArrayLike) -> Array:
    """Every tree has the same weight, divided equally among the targets of the row's leaf."""
    xp, q = backend.xp, _read_quantiles(quantiles)
    if len(table.leaves.samples) and not table.leaves.samples.size:
        raise ValueError(
            "predict_quantiles needs the leaves' targets, which an imported model lacks."
        )
    n_samples = LEAF_SAMPLES if len(table.leaves.samples) else 1
    n_targets = table.n_trees * n_samples
    ranks = np.maximum(np.ceil(q.ravel() * JUST_BELOW * n_targets).astype(np.int64) - 1, 0)
    copies = _on_devices.setdefault(table, {})
    if backend.name not in copies:
        arrays = list(map(backend.from_host, _targets_by_node(table)))
        backend.to_host(arrays[-1][:1])  # they must have arrived before another thread finds them
        copies[backend.name] = arrays
    roots, first, targets = copies[backend.name]
    samples, chosen = xp.arange(n_samples, device=backend.device), backend.from_host(ranks)
    predictions = []
    for rows in row_chunks(backend, X, n_targets):
        leaves = table.predictor(backend).leaves(backend, rows, 0, table.n_trees)
        at = xp.take(first, xp.reshape(leaves + roots, (-1,)))[:, None]
        at = at + samples * to_int(at >= len(table.leaves.value))
        reached = xp.reshape(xp.take(targets, xp.reshape(at, (-1,))), (-1, n_targets))
        predictions.append(xp.take(xp.sort(reached, axis=1, stable=False), chosen, axis=1))
    return xp.reshape(xp.concat(predictions), (-1, *q.shape))


def _read_quantiles(quantiles: ArrayLike) -> np.ndarray:
    q = np.asarray(quantiles)
    is_numbers = q.dtype.kind in "iuf" and q.ndim <= 1 and q.size > 0
    if not is_numbers or not ((q >= 0) & (q <= 1)).all():
        raise ValueError(
            f"quantiles must be a number in [0, 1] or a list of them; got {quantiles}."
        )
    # By way of its digits, a float32 0.1 does not become 0.1000000015.
    return q.astype(str).astype(np.float64)


def _targets_by_node(table: Trees) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The roots, where each leaf's targets begin, and those: one if it is pure, else several."""
    nodes, (value, is_mixed, _, samples) = table.nodes, table.leaves
    first = np.arange(len(value))
    first[is_mixed] = len(value) + LEAF_SAMPLES * np.arange(len(samples))
    targets = np.concatenate([value[:, 0], samples.ravel()])
    return nodes.start[:-1], first[nodes.left * (nodes.feature == LEAF)], targets
