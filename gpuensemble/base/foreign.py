"""Members that are not grown by the engine: any scikit-learn estimator, fitted on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from gpuensemble.aliases import Array
from gpuensemble.backends.jobs import within_reason
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.data.arrays import as_host_table
from gpuensemble.data.examples import host_rows
from gpuensemble.data.frames import frame_columns, is_frame
from gpuensemble.data.labels import positions_among
from gpuensemble.model.outputs import Outputs
from gpuensemble.tree.sampling import member_seed

# Pairs of a row and a member from which threads pay for joblib's polling.
THREADS_WORTHWHILE = 50_000


def seeded_clone(estimator: Any, seed: int, number: int) -> Any:
    """The unfitted member of that number, with a seed wherever it has a `random_state`."""
    member = clone(estimator)
    names = sorted(n for n in member.get_params() if n.split("__")[-1] == "random_state")
    return member.set_params(**{n: member_seed(seed, number, i) for i, n in enumerate(names)})


def fit_to_repeats(member: Any, X: Any, y: np.ndarray, counts: np.ndarray) -> None:
    """Fit a member to a table that has each row that many times."""
    rows = np.repeat(np.arange(len(counts)), counts)
    member.fit(host_rows(X, rows), y[rows])


def take_columns(X: Any, columns: np.ndarray | None) -> Any:
    """Some columns of an array, a sparse matrix or a frame; all of them for None."""
    if columns is None or np.array_equal(columns, np.arange(X.shape[1])):
        return X
    if not is_frame(X):
        return X[:, columns]
    # Names that repeat are of no use, and estimators refuse them.
    distinct, places = np.unique(columns, return_inverse=True)
    if len(distinct) == len(columns):
        return frame_columns(X, columns)
    return np.asarray(frame_columns(X, distinct))[:, places]


@dataclass
class ForeignMembers:
    estimators: list[Any]
    outputs: Outputs
    labels: np.ndarray | None  # the classes as the members know them; None for regressors
    votes: bool  # whether a classifier's label counts, rather than its probabilities
    n_jobs: int | None
    columns: list[np.ndarray] | None = None  # each member's
    factors: np.ndarray | None = None  # on each member's scores

    def __len__(self) -> int:
        return len(self.estimators)

    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        members = range(first, stop)
        method = "predict" if self.labels is None or self.votes else "predict_proba"
        for member, answer in zip(members, self.answers(method, X, members), strict=True):
            scores = self._as_scores(self.estimators[member], np.asarray(answer))
            raw += backend.from_host(
                scores * (1.0 if self.factors is None else self.factors[member])
            )

    def answers(self, method: str, X: Array, members: range) -> Iterator[Any]:
        """What a method of each member returns for its columns of X, in order."""
        X = as_host_table(X)

        def ask(member: int) -> Any:
            columns = None if self.columns is None else self.columns[member]
            return getattr(self.estimators[member], method)(take_columns(X, columns))

        if len(members) == 1 or len(members) * X.shape[0] < THREADS_WORTHWHILE:
            return map(ask, members)
        n_jobs = within_reason(self.n_jobs or -1)
        threads = Parallel(n_jobs, require="sharedmem", return_as="generator")
        return threads(map(delayed(ask), members))

    def _as_scores(self, estimator: Any, answer: np.ndarray) -> np.ndarray:
        if self.labels is None:
            return answer.astype(np.float64).reshape(len(answer), -1).T
        if self.votes:
            return self.outputs.one_hot(np.searchsorted(self.labels, answer.reshape(-1, 1))).T
        # A member knows only the classes that its sample held.
        shares = np.zeros((len(self.labels), len(answer)))
        shares[positions_among(estimator.classes_, self.labels)] = answer.T
        return shares[1:] if self.outputs.is_binary else shares
