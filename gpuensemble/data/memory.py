"""What reading a streamed dataset takes of a memory budget."""

from gpuensemble.backends.protocol.memory import MemoryNeeds
from gpuensemble.data.categories.effects import MOST_FEATURES
from gpuensemble.data.categories.pooling import FEW_CATEGORIES
from gpuensemble.data.dataset import Dataset
from gpuensemble.data.encoding import Encoding

# In bytes a row, the most that reading targets and weights and numbering categories take.
TARGET_BYTES, WEIGHT_BYTES, CATEGORY_BYTES = 32, 48, 120


def reading_needs(data: Dataset, encoding: Encoding) -> MemoryNeeds:
    """What stays held is a `CategoryEncoder`: its categories, and the features with slopes."""
    (n_rows, n_features), n_targets = data.features.shape, max(data.target.shape[0], 1)
    counts = [len(column.names) for column in encoding.categories.values()]
    n_covariates = min(MOST_FEATURES * sum(n > FEW_CATEGORIES for n in counts), n_features)
    held = 4 * len(counts) + data.features.dtype.itemsize * n_covariates
    early = TARGET_BYTES * n_targets + WEIGHT_BYTES * data.is_weighted
    return MemoryNeeds(n_rows * held, n_rows * (early + CATEGORY_BYTES * bool(counts) + held))
