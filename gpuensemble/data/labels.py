"""Class labels, to indices and back."""

import numpy as np

from gpuensemble.aliases import Array, ArrayLike
from gpuensemble.backends import is_device_dtype, move
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.arrays import as_vector
from gpuensemble.data.columns import is_missing

MAX_CLASSES = 4096


def read_labels(
    y: ArrayLike, name: str, n_rows: int, rows: Array | None, backend: Backend
) -> tuple[np.ndarray, Array]:
    """Return the sorted distinct labels of the given rows, and each row's index among them."""
    y = as_vector(y, name, n_rows)
    xp = backend.xp
    if not isinstance(y, np.ndarray) or is_device_dtype(y.dtype):
        y = move(y, backend)
    if isinstance(y, np.ndarray):
        classes, indices = _index_on_host(y, name)
        indices = backend.from_host(indices)
    else:
        # Booleans have no order in the standard, and a GPU may take a tiny float32 for 0.
        wider = xp.uint8 if y.dtype == xp.bool else xp.float64 if y.dtype == xp.float32 else y.dtype
        values = xp.astype(y, wider, copy=False)
        distinct = xp.sort(xp.unique_values(values))
        classes = backend.to_host(xp.astype(distinct, y.dtype))
        _check_classes(classes, name)
        indices = xp.searchsorted(distinct, values)
    if rows is not None:
        indices = xp.take(indices, rows)
        present = xp.sort(xp.unique_values(indices))
        classes, indices = classes[backend.to_host(present)], xp.searchsorted(present, indices)
    return classes, indices


def check_class_count(classes: np.ndarray, name: str) -> None:
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"{name} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. "
            "If it is a quantity, use a regressor."
        )


def require_two_classes(classes: np.ndarray) -> None:
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes.item(0)!r}; it needs at least two.")


def positions_among(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of each label in `classes`, or -1."""
    position = {label: i for i, label in enumerate(classes.tolist())}
    return np.array([position.get(label, -1) for label in labels.tolist()], dtype=np.int64)


def labels_at(classes: np.ndarray, indices: Array, backend: Backend) -> Array:
    """classes[indices], on the backend's device, but for text, times and long doubles."""
    if classes.dtype.kind in "biuf" and classes.dtype.char != "g":
        return backend.from_host(classes)[indices]
    return classes[backend.to_host(indices)]


def _index_on_host(y: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    if y.dtype.kind != "O":
        # With counts NumPy sorts, which for few distinct numbers is much faster than its hashing.
        found = np.unique(y, return_counts=True)[0] if y.dtype.kind in "biuf" else np.unique(y)
        classes = found.astype(y.dtype.newbyteorder("=") if y.dtype.kind != "T" else y.dtype)
        _check_classes(classes, name)
        return classes, np.searchsorted(classes, y)
    # Sorting a million Python objects takes seconds, and hashing them does not.
    distinct = set(y.tolist())
    if any(map(is_missing, distinct)):
        raise ValueError(f"{name} contains missing labels (None or NaN).")
    try:
        classes = np.fromiter(sorted(distinct), dtype=object)
    except TypeError:
        kinds = sorted({type(label).__name__ for label in distinct})
        raise ValueError(f"{name} mixes labels of types {kinds}.") from None
    _check_classes(np.array([c for c in classes if isinstance(c, float)]), name)
    return classes, positions_among(y, classes)


def _check_classes(classes: np.ndarray, name: str) -> None:
    kind = classes.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {classes.dtype}.")
    if kind in "fmM" and not np.isfinite(classes).all():
        raise ValueError(f"{name} contains NaN or infinity.")
    if kind == "f" and (classes != np.floor(classes)).any():
        raise ValueError(
            f"Unknown label type: continuous. {name} holds fractions, not classes; use a regressor."
        )
