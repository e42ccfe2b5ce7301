"""Whether the order that a column's type gives to many categories says anything of the targets.

Thresholds join neighbours, and there are fewer bins than a thousand categories. That is right where
neighbours are alike. Where they are not, as in an enum of shops, the column does better unordered.
"""

import math
from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.data.categories.sums import Categories
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import CategoryEncoding, Encoding

# Thresholds single out any of this many categories.
FEW_CATEGORIES = 32
# An order is dropped if neighbours differ by that many standard errors more than noise explains,
# and by that share of the variance between all categories.
SIGNIFICANCE = 3.0
ROUGH_SHARE = 0.1
# Targets in [-1, 1] are summed as multiples of its inverse, which is exact on every device.
SCALE = 2.0**30


def settle_orders(
    backend: Backend, data: Dataset, encoding: Encoding, constrained: Container[int] = ()
) -> Encoding:
    """Give ordered categories their ranks, or take their order away, unless a fit has done so."""
    settled = {}
    for feature, column in encoding.categories.items():
        if column.is_ordered and column.numbers is None:
            n = len(column.names)
            is_open = n > FEW_CATEGORIES and feature not in constrained and data.target.shape[0] > 0
            is_rough = is_open and _is_rough(backend, data, feature, n)
            make = CategoryEncoding if is_rough else CategoryEncoding.ordered
            settled[feature] = make(column.names)
    return replace(encoding, categories={**encoding.categories, **settled}) if settled else encoding


def _is_rough(backend: Backend, data: Dataset, feature: int, n: int) -> bool:
    """Von Neumann's test by successive differences, on the categories' mean targets."""
    column = Categories(backend, to_int(data.features.categorical(backend, feature)), n, None)

    def sums(x: Array) -> np.ndarray:
        return column.totals(to_int(x * SCALE)) / SCALE

    sizes = column.counts().astype(np.float64)
    is_present = sizes > 0
    sizes = sizes[is_present]
    k, n_rows = len(sizes), math.fsum(sizes)
    if k <= FEW_CATEGORIES or n_rows - k <= FEW_CATEGORIES:
        return False
    precisions = 1.0 / (1.0 / sizes[1:] + 1.0 / sizes[:-1])  # of the differences of neighbours
    noise = steps = between = 0.0
    for x in _outputs(backend, data):
        totals = sums(x)[is_present]
        explained = math.fsum(totals * totals / sizes)
        noise += (math.fsum(sums(x * x)) - explained) / (n_rows - k)
        steps += math.fsum(np.square(np.diff(totals / sizes)) * precisions) / (k - 1)
        between += (explained - math.fsum(totals) ** 2 / n_rows) / (k - 1)
    rough_variance = (steps - noise) * (k - 1) / (2.0 * math.fsum(precisions))
    variance = (between - noise) * k / n_rows
    is_significant = steps > noise * (1.0 + SIGNIFICANCE * math.sqrt(3 / k + 2 / (n_rows - k)))
    return is_significant and rough_variance > ROUGH_SHARE * variance


def _outputs(backend: Backend, data: Dataset) -> Iterator[Array]:
    """Yield each class's indicator, or each target centred and scaled into [-1, 1]."""
    for output in range(data.target.shape[0]):
        target = data.target[output, :]
        if data.classes:
            n_classes = len(data.classes[output])
            yield from (to_float(target == float(c)) for c in range(n_classes == 2, n_classes))
        else:
            centred = target - data.weights.mean(target)
            yield centred / (float(backend.xp.max(abs(centred))) or 1.0)
