"""Sums over each point's nearest references, by whole arrays."""

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend, References
from gpuensemble.backends.rules.ops import to_int

# Distances that are held at once.
CHUNK_PAIRS = 1 << 20


def neighbour_sums(backend: Backend, points: Array, references: References, wanted: int) -> Array:
    places, counts, amounts = map(backend.from_host, references)
    n_points, step, sums = points.shape[1], max(CHUNK_PAIRS // counts.shape[0], 1), []
    for begin in range(0, n_points, step):
        some = points[:, begin : min(begin + step, n_points)]
        sums.append(to_int(_are_near(backend, some, places, counts, wanted)) @ amounts.T)
    return backend.xp.concat(sums).T


def _are_near(backend: Backend, points: Array, places: Array, counts: Array, wanted: int) -> Array:
    """Whether a reference is among a point's neighbours: (n_points, n_references)."""
    xp = backend.xp
    distance = xp.zeros_like(points[0, :, None] - places[0, :])
    for axis in range(points.shape[0]):
        gap = points[axis, :, None] - places[axis, :]
        gap *= gap
        distance += gap
    nearest = xp.argsort(distance, axis=1, stable=False)[:, : min(wanted, counts.shape[0])]
    sizes = xp.reshape(xp.take(counts, xp.reshape(nearest, (-1,))), nearest.shape)
    n_short = xp.sum(to_int(xp.cumulative_sum(sizes, axis=1) < wanted), axis=1, keepdims=True)
    last = xp.take_along_axis(nearest, xp.minimum(n_short, nearest.shape[1] - 1), axis=1)
    return distance <= xp.take_along_axis(distance, last, axis=1)
