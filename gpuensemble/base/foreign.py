"""Ensemble members from other libraries: any scikit-learn estimator, fitted on the host."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends.jobs import within_reason
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.arrays import as_host_table, check_shape, has_no_rows
from gpuensemble.data.frames import frame_columns, is_frame
from gpuensemble.data.labels import positions_among
from gpuensemble.data.matrix import host_rows
from gpuensemble.model.outputs import Outputs
from gpuensemble.tree.sampling import member_seed

# Pairs of a row and a member from which threads pay for joblib's polling.
THREADS_WORTHWHILE = 50_000


def member_table(X: TableLike) -> TableLike:
    """`as_host_table`, but a CSC matrix stays one, and an array may have more axes."""
    if not (X.format == "csc" if issparse(X) else isinstance(X, np.ndarray) and X.ndim > 2):
        return as_host_table(X)
    check_shape(X.shape[:2], "X", fitting=False)
    return X


def seeded_clone(estimator: EstimatorLike, seed: int, number: int) -> EstimatorLike:
    """The unfitted member of that number, with a seed wherever it has a `random_state`."""
    member = clone(estimator)
    names = sorted(n for n in member.get_params() if n.split("__")[-1] == "random_state")
    return member.set_params(**{n: member_seed(seed, number, i) for i, n in enumerate(names)})


def fit_to_repeats(
    member: EstimatorLike, X: TableLike, y: np.ndarray, counts: np.ndarray, **metadata: ArrayLike
) -> None:
    """Fit a member to a table that has each row that many times."""
    rows = np.repeat(np.arange(len(counts)), counts)
    member.fit(host_rows(X, rows), y[rows], **take_metadata(metadata, len(counts), rows))


def empty_answer(method: str, classes: list[np.ndarray], n_outputs: int) -> np.ndarray:
    """What a method gives for no rows, which scikit-learn refuses. Labels are class indices."""
    width = n_outputs
    if len(classes) == 1 and method != "predict":
        width = 1 if method == "decision_function" and len(classes[0]) == 2 else len(classes[0])
    dtype = np.int64 if classes and method == "predict" else np.float64
    return np.empty((0, width) if width > 1 or method == "predict_proba" else 0, dtype)


def take_metadata(
    metadata: dict[str, ArrayLike], n_rows: int, rows: np.ndarray | None
) -> dict[str, ArrayLike]:
    """Those rows of the arguments that have an entry for each row; all of them for None."""
    return {
        name: np.asarray(value)[rows]
        if rows is not None and np.shape(value)[:1] == (n_rows,)
        else value
        for name, value in metadata.items()
    }


def take_columns(X: TableLike, columns: np.ndarray | None) -> TableLike:
    """Some columns of an array, a sparse matrix or a frame; all of them for None."""
    if columns is None or np.array_equal(columns, np.arange(X.shape[1])):
        return X
    if not is_frame(X):
        return X[:, columns]
    # Names that repeat are of no use, and estimators refuse them.
    distinct, inverse = np.unique(columns, return_inverse=True)
    if len(distinct) == len(columns):
        return frame_columns(X, columns)
    return np.asarray(frame_columns(X, distinct))[:, inverse]


@dataclass
class ForeignMembers:
    """Fitted estimators behind the `Members` protocol."""

    estimators: list[EstimatorLike]
    outputs: Outputs
    labels: np.ndarray | None  # the classes as the members know them; None for regressors
    votes: bool  # hard voting: whether labels are counted, rather than probabilities averaged
    n_jobs: int | None
    columns: list[np.ndarray] | None = None  # each member's
    factors: np.ndarray | None = None  # on each member's scores
    metadata: dict[str, ArrayLike] = field(default_factory=dict)  # for every call of a member

    def __len__(self) -> int:
        return len(self.estimators)

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        members = range(first, first if has_no_rows(X) else stop)
        method = "predict" if self.labels is None or self.votes else "predict_proba"
        for member, prediction in zip(members, self.call(method, X, members), strict=True):
            scores = self._as_scores(self.estimators[member], np.asarray(prediction))
            factor = 1.0 if self.factors is None else self.factors[member]
            raw += backend.from_host(scores * factor)

    def call(self, method: str, X: Array, members: range) -> Iterator[ArrayLike]:
        """What a method of each member returns for its columns of X, in order."""
        if has_no_rows(X):
            classes = [] if self.labels is None else [self.labels]
            return (empty_answer(method, classes, self.outputs.n_outputs) for _ in members)
        X = member_table(X)

        def call_one(member: int) -> ArrayLike:
            columns = None if self.columns is None else self.columns[member]
            return getattr(self.estimators[member], method)(
                take_columns(X, columns), **self.metadata
            )

        if len(members) == 1 or len(members) * X.shape[0] < THREADS_WORTHWHILE:
            return map(call_one, members)
        n_jobs = within_reason(self.n_jobs or -1)
        threads = Parallel(n_jobs, require="sharedmem", return_as="generator")
        return threads(map(delayed(call_one), members))

    def _as_scores(self, estimator: EstimatorLike, prediction: np.ndarray) -> np.ndarray:
        if self.labels is None:
            return prediction.astype(np.float64).reshape(len(prediction), -1).T
        if self.votes:
            return self.outputs.one_hot(np.searchsorted(self.labels, prediction.reshape(-1, 1))).T
        # A member knows only the classes that its sample held.
        proba = np.zeros((len(self.labels), len(prediction)))
        proba[positions_among(estimator.classes_, self.labels)] = prediction.T
        return proba[1:] if self.outputs.is_binary else proba
