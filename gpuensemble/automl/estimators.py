"""AutoEnsembleClassifier and AutoEnsembleRegressor."""

import warnings
from collections.abc import Iterable
from types import SimpleNamespace
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from gpuensemble.aliases import Array, ArrayLike, Seed, TableLike
from gpuensemble.automl.deadline import Deadline
from gpuensemble.automl.fitting import fit_stack, make_candidates
from gpuensemble.automl.member import MemberClassifier, MemberRegressor
from gpuensemble.automl.portfolio import PORTFOLIO, choose_entries
from gpuensemble.automl.search import Candidate, Search
from gpuensemble.automl.table import TableReader, host_backend
from gpuensemble.automl.task import Task, affordable_rows, make_task
from gpuensemble.backends import choose_backend
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.jobs import count_threads
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Classifier, Regressor, all_or_nothing
from gpuensemble.base.log_probabilities import logarithm
from gpuensemble.base.progress import Callbacks, Progress
from gpuensemble.boosting.parameters import SPLITTER, EvalMetric
from gpuensemble.data.groups import read_group_ids
from gpuensemble.data.labels import labels_at
from gpuensemble.data.matrix import row_chunks
from gpuensemble.stacking.folds import CrossValidation
from gpuensemble.stacking.stack import Stack

DEFAULT_SECONDS = 60.0

VALID = {
    "time_limit": valid.POSITIVE | valid.NONE | valid.one_of("auto"),
    "n_members": valid.NONE | valid.integer(1, len(PORTFOLIO)),
    "cv": valid.NONE
    | valid.integer(2)
    | SPLITTER
    | valid.Valid(
        "a list of (train, test) rows", lambda x: isinstance(x, Iterable) and not isinstance(x, str)
    ),
    "random_state": valid.RANDOM_STATE,
    "n_jobs": valid.N_JOBS,
}
DOC = f"""
Parameters
----------
time_limit : float, None or "auto"
    The seconds that the fit may take. It ends sooner if all members are done. "auto" is
    {DEFAULT_SECONDS:g}, or beside `n_members` None, which sets no limit. Compiling kernels on a new
    installation does not count.
n_members : int or None
    Try only the first so many of the {len(PORTFOLIO)} members of the portfolio. Without a time
    limit, the same `random_state` then gives the same model.
eval_metric : str, scorer, callable, CustomMetric, list or dict of those, or None
    As for a booster. The members' weights are chosen by the last, and the leaderboard has all.
    None means the log loss or the root mean squared error.
cv : int, splitter, list of (train, test) rows or None
    The folds. None takes up to five stratified ones, and fewer where time is short.
random_state : int, RandomState, Generator or None
    Seeds the folds and the members.
device : {{"auto", "cpu", "cuda", "cuda:N"}}
    Where boosters and forests are fitted; "auto" is where `X` lives. All else runs on the CPU.
verbose : bool or int
    Whether to show a progress bar of the members, with the ensemble's metrics so far.
callbacks : list of callables
    Each is called with a `gpuensemble.Report` when a member is complete or dropped. If one
    returns True, the fit ends and keeps the members that it has.
y : array-like of shape (n_samples,)
    The class labels or numeric targets.

Attributes
----------
leaderboard_ : dict of str to list
    A table of the members, best first: ``pandas.DataFrame(model.leaderboard_)``. It has their
    out-of-fold metrics, `weight`, `fit_time` in seconds, and `status`.
best_score_ : float
    The ensemble's last metric on the held-out rows. Those also stopped the members and chose
    their weights, so it is a little optimistic.
feature_importances_ : ndarray of shape (n_features,)
    The weighted mean of the members' importances. A derived feature's goes to its columns.
stack_ : StackingClassifier or StackingRegressor
    The members with a weight, and their weighted mean. It takes `X` as numbers.
"""


class AutoEnsemble(TableReader):
    __metadata_request__fit: ClassVar = {"groups": True}

    time_limit: float | str | None
    n_members: int | None
    eval_metric: EvalMetric
    cv: CrossValidation
    verbose: int
    callbacks: Callbacks
    random_state: Seed
    device: str
    stack_: Stack

    def __init__(
        self,
        *,
        time_limit: float | str | None = "auto",
        n_members: int | None = None,
        eval_metric: EvalMetric = None,
        cv: CrossValidation = None,
        categorical_features: valid.CategoricalFeatures = None,
        handle_unknown: str = "missing",
        verbose: int = 0,
        callbacks: Callbacks = None,
        random_state: Seed = None,
        n_jobs: int | None = None,
        device: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @document(DOC)
    @all_or_nothing
    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Search for the ensemble. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        groups : array-like of shape (n_samples,)
            Labels such as a patient's, if the model is to predict for new ones. A group's rows stay
            on one side of every fold. So do copies of a row, unasked.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        valid.check_parameters(self, VALID)
        limit = self.time_limit
        if isinstance(limit, str):
            limit = DEFAULT_SECONDS if self.n_members is None else None
        deadline, n_threads = Deadline(limit), count_threads(self.n_jobs)
        watched = SimpleNamespace(verbose=self.verbose, callbacks=self.callbacks, time_limit=None)
        # A fit has a core of its own, and BLAS's sums would depend on the number of its threads.
        with Progress(watched) as progress, threadpool_limits(1, "blas"):
            matrix, seed = self._read_training_features(X, y), valid.draw_seed(self.random_state)
            device = choose_backend(self.device, matrix, 1).name
            data = self._read_dataset(matrix, y, sample_weight, isinstance(self, Classifier))
            del matrix
            groups = read_group_ids(groups, data.n_given, data.kept)
            if self.cv is None:
                data, groups = affordable_rows(data, groups, deadline.limit * n_threads, seed)
            task = make_task(self, data, groups)
            folds = task.folds(self.cv, X, y, seed)
            candidates = self._candidates(task, seed, device)
            if deadline.seconds_left() <= 0.0:
                message = "time_limit had passed when X was read, so the model has learned little."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            search = Search(task, candidates, folds, self.cv is None, deadline, n_threads)
            self.stack_, self.leaderboard_, self.best_score_ = fit_stack(task, search, progress)
        if data.classes:
            (self.classes_,) = data.classes
        return self

    def _candidates(self, task: Task, seed: int, device: str) -> list[Candidate]:
        shared = (MemberClassifier if task.data.classes else MemberRegressor)(
            categorical=self._schema.categorical,
            dates=list(self._schema.dates.items()),
            random_state=seed,
            n_jobs=self.n_jobs,
            device=device if device.startswith("cuda") else "cpu",
        )
        entries = choose_entries(self.n_members, issparse(task.rows.X), [*task.metrics][-1])
        return make_candidates(task, entries, shared)

    @property
    def state_(self) -> Stack:
        """The fitted stack. `gpuensemble.io` reads and sets it."""
        self._check_fitted()
        return self.stack_

    @state_.setter
    def state_(self, stack: Stack) -> None:
        self.stack_ = stack

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each of the user's columns' share of the members' importances."""
        by_member = [
            np.mean([model.state_.importances for model in models], axis=0)
            for models in self.state_.estimators_
        ]
        total = self.stack_.final_estimator_.weights_ @ np.array(by_member)
        return total / (total.sum() or 1.0)

    def _answer(self, method: str, X: TableLike) -> tuple[Backend, Array]:
        """Where X lives, and the stack's answer there."""
        matrix, call = self._read_matrix(X), getattr(self.stack_, method)
        chunks = row_chunks(host_backend(), matrix, min(matrix.shape[1], 1_000))
        with (home := self._home(X)).active():
            return home, home.from_host(np.concatenate(list(map(call, chunks))))


@document(DOC)
class AutoEnsembleClassifier(Classifier, AutoEnsemble):
    """The best weighted mean of boosters, forests, linear models and networks in a given time.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuensemble import AutoEnsembleClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = AutoEnsembleClassifier(n_members=3, random_state=0).fit(X, y)
    >>> model.predict(X[[0, 60, 120]])
    array([0, 1, 2])
    >>> sorted(model.leaderboard_["member"])
    ['booster', 'booster_derived', 'kernel_ridge']
    """

    def _class_indices(self, X: TableLike) -> Array:
        home, proba = self._answer("predict_proba", X)
        with home.active():
            return home.xp.argmax(proba, axis=1)

    @document()
    @by_rows
    def predict(self, X: TableLike) -> Array:
        """Predict the most probable class of each row.

        Returns
        -------
        y : array of shape (n_samples,)
            The labels, on the device of X. Strings come as a NumPy array.
        """
        indices = self._class_indices(X)
        with (home := self._home(X)).active():
            return like(labels_at(self.classes_, indices, home), X)

    @document()
    @by_rows
    def predict_proba(self, X: TableLike) -> Array:
        """Predict the probabilities of the classes.

        Returns
        -------
        proba : array of shape (n_samples, n_classes)
            In the order of `classes_`, on the device of X.
        """
        return like(self._answer("predict_proba", X)[1], X)

    @document()
    @by_rows
    def predict_log_proba(self, X: TableLike) -> Array:
        """Predict the logarithms of the probabilities.

        Returns
        -------
        log_proba : array of shape (n_samples, n_classes)
            In the order of `classes_`, on the device of X.
        """
        home, proba = self._answer("predict_proba", X)
        with home.active():
            return like(logarithm(home, proba), X)


@document(DOC)
class AutoEnsembleRegressor(Regressor, AutoEnsemble):
    """The best weighted mean of boosters, forests, linear models and networks in a given time.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from gpuensemble import AutoEnsembleRegressor
    >>> X, y = make_friedman1(400, noise=0.5, random_state=0)
    >>> model = AutoEnsembleRegressor(n_members=3, random_state=0).fit(X[:300], y[:300])
    >>> model.score(X[300:], y[300:]) > 0.9
    True
    """

    @document()
    @by_rows
    def predict(self, X: TableLike) -> Array:
        """Predict the target of each row.

        Returns
        -------
        y : array of shape (n_samples,)
            On the device of X.
        """
        return like(self._answer("predict", X)[1], X)
