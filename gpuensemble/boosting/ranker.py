"""Gradient boosting for the order of the rows within queries."""

from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_single
from gpuensemble.base import parameters as valid
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.dask import predict_for_score
from gpuensemble.base.docstrings import document
from gpuensemble.base.streaming import takes_dask
from gpuensemble.boosting import auto, parameters
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.boosting.hold_out import HoldOut
from gpuensemble.boosting.loop import Plan
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.boosting.stopping import Sets, StoppingRule
from gpuensemble.boosting.training import FitResult
from gpuensemble.boosting.validation import EvalSet, ValidationSet, gather_sets
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.data.matrix import Features
from gpuensemble.data.queries import Queries, require_groups, weights_by_row, with_queries
from gpuensemble.objectives.base import LOSSES, BaseLoss
from gpuensemble.objectives.ranking import GAIN, TRUNCATION, Gain
from gpuensemble.objectives.ranking_metrics import ranking_score

# A query's Hessians add up to about as much as this many rows' under a pointwise loss, whatever
# its size. So the longer the queries, the less the penalty that suits them.
ROWS_PER_QUERY = 10
MIN_CHILD_WEIGHT = 1e-3

DOC = """
Parameters
----------
y : array-like of shape (n_samples,)
    Each row's relevance to its query: 0 for none, and higher for more.
sample_weight : array-like of shape (n_samples,) or (n_queries,), or dict
    The weights of the queries: a dict or series by id, one for each in ascending order, or one
    for each row. A row's weight scales its gradient, and a metric weighs a query by the mean of
    its rows'. A row of weight 0 is dropped.
groups : array-like of shape (n_samples,)
    Each row's query id, of any type and in any order. It is required.
offset : array-like of shape (n_samples,)
    A known part of the scores, such as another ranker's. None means 0.
"""


@document(parameters.DOC)
@parameters.constructor
class GradientBoostingRanker(GradientBoosting):
    """LambdaMART: histogram gradient boosting of scores that order the rows of each query.

    The metrics are "ndcg", "map" and "mrr", each with a cutoff if need be, as in "ndcg@5". The
    default `eval_metric` is "map" under that loss, and else "ndcg".

    Parameters
    ----------
    loss : {"ndcg", "map", "pairwise"}
        What weighs the logistic loss of a pair of rows: the change in NDCG or in average precision
        if the two were swapped, or nothing. For "map", any relevance above 0 is relevant.
    truncation_level : int
        A pair counts if one of its rows is among this many at the top of its query. A round
        takes time in proportion to that times the rows.
    gain : "exponential", "linear" or list of floats
        What a row adds to NDCG, as a loss or a metric: ``2**relevance - 1`` for relevances of at
        most 31, the relevance itself, or the list's entry for it.
    min_child_weight : float or "auto"
        The least sum of Hessians in a leaf. Plain: 0.001.
    reg_lambda : float or "auto"
        The L2 penalty on leaf values. Plain: 10 over the mean size of the queries, and at most 1.

    Attributes
    ----------
    train_score_ : ndarray of shape (n_estimators_,)
        After each round, 1 less the training rows' NDCG at the truncation level, their MAP, or
        for "pairwise" their mean rank correlation.

    Examples
    --------
    >>> from gpuensemble import GradientBoostingRanker
    >>> X, y, queries = [[1], [2], [3], [2], [3], [4]], [0, 1, 2, 0, 0, 1], list("aaabbb")
    >>> model = GradientBoostingRanker(n_estimators=20).fit(X, y, groups=queries)
    >>> model.score(X, y, groups=queries)
    1.0
    """

    _valid: ClassVar = {
        "loss": valid.one_of(*LOSSES["ranking"]),
        "truncation_level": TRUNCATION,
        "gain": GAIN,
    }
    _tasks = ("ranking",)
    __metadata_request__score: ClassVar = {"groups": True, "metric": UNUSED}

    loss: str = "ndcg"
    truncation_level: int = 30
    gain: Gain = "exponential"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.positive_only = True
        return tags

    @document(parameters.DOC, DOC)
    @takes_dask
    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        offset: ArrayLike = None,
        groups: ArrayLike = None,
        X_val: TableLike = None,
        y_val: ArrayLike = None,
        sample_weight_val: ArrayLike = None,
        offset_val: ArrayLike = None,
        groups_val: ArrayLike = None,
        eval_set: EvalSet = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X_val : array-like, data frame or sparse matrix of shape (n_val, n_features)
            Validation rows, on which `eval_metric` is measured after each round.
        y_val : array-like of shape (n_val,)
            Their relevances.
        sample_weight_val : array-like or dict
            Their weights, as in `sample_weight`.
        offset_val : array-like of shape (n_val,)
            Their offsets, which they need if the training rows have some.
        groups_val : array-like of shape (n_val,)
            Their query ids, which they need.
        eval_set : list or dict of dicts
            Several validation sets, each with the keys "X", "y", "groups" and perhaps
            "sample_weight" and "offset". `X_val` counts as the last. The last that is not the
            training `X` itself decides when to stop.

        Returns
        -------
        self
            The fitted estimator.
        """
        require_groups(groups, "fit needs groups")
        last = ValidationSet(X_val, y_val, sample_weight_val, offset_val, groups_val)
        sets = gather_sets(eval_set, last, offset is not None)
        for name, rows in sets.items():
            is_last = rows is last
            require_groups(
                rows.groups, "X_val needs groups_val" if is_last else f"{name} needs groups"
            )
            weights = weights_by_row(rows.sample_weight, rows.groups, "_val")
            sets[name] = rows._replace(sample_weight=weights)
        sample_weight = weights_by_row(sample_weight, groups)
        return super().fit(X, y, sample_weight, offset=offset, groups=groups, eval_set=sets or None)

    @document()
    def fit_batches(
        self, make_batches: Callable[[], Iterable[TableLike]], **arguments: ArrayLike
    ) -> Self:
        """Fit to rows that come in batches. The model is the one that `fit` gives for all at once.

        Parameters
        ----------
        make_batches : callable
            Returns a fresh iterable of ``(X, y, sample_weight, groups)``, in which the weights may
            be None. It is called several times, and must give the same batches each time. A query
            may be spread over several.
        **arguments : dict
            The further arguments of `fit`. If they have the `groups` of all rows, a batch is
            ``(X, y)`` or ``(X, y, sample_weight)``.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        if arguments.get("groups") is not None or not callable(make_batches):
            return super().fit_batches(make_batches, **arguments)
        from gpuensemble.data.streams.sources import groups_of_batches

        arguments["groups"] = groups_of_batches(make_batches())
        return super().fit_batches(lambda: (batch[:3] for batch in make_batches()), **arguments)

    def _read(
        self, backend: Backend, X: Features, y: ArrayLike, weights: ArrayLike, goes_on: bool
    ) -> Dataset:
        return read_dataset(backend, X, y, weights, multi_output=False)

    def _choose_loss(self, data: Dataset, earlier: Checkpoint | None) -> BaseLoss:
        loss = LOSSES["ranking"][self.loss].create(1, vars(self))
        if earlier is not None and not loss.is_like(earlier.loss):
            raise ValueError("warm_start needs the earlier fit's loss, truncation_level and gain.")
        return loss

    def _with_queries(
        self, backend: Backend, data: Dataset, groups: ArrayLike, name: str
    ) -> Dataset:
        return with_queries(backend, data, groups, name)

    def _group(
        self, backend: Backend, data: Dataset, groups: ArrayLike, holds_out: bool
    ) -> tuple[Dataset, np.ndarray | None]:
        """If just one query has something to rank, there is no other way than to divide it."""
        data = self._with_queries(backend, data, groups, "groups")
        if not self._finds_copies(holds_out):
            return data, None
        n_varied = backend.xp.count_nonzero(Queries(backend, data.queries).vary(data.target[0, :]))
        return super()._group(backend, data, groups if int(n_varied) > 1 else None, holds_out)

    def _hold_out(
        self, backend: Backend, loss: BaseLoss, data: Dataset, *for_splitter: ArrayLike
    ) -> HoldOut:
        """Both sides get their part of the queries that have something to rank."""
        hold_out, queries = (
            super()._hold_out(backend, loss, data, *for_splitter),
            Queries(backend, data.queries),
        )
        varies = queries.vary(data.target[0, :])
        if int(backend.xp.count_nonzero(varies)) < 2:
            return hold_out
        return hold_out._replace(strata=queries.by_row(queries.spread(to_single(varies))))

    def _defaults(self, loss: BaseLoss, data: Dataset) -> list[auto.Choices]:
        n_queries = int(backend_of(data.queries).xp.max(data.queries)) + 1
        factors = {
            "reg_lambda": min(ROWS_PER_QUERY * n_queries / data.n_rows, 1.0),
            "min_child_weight": MIN_CHILD_WEIGHT,
        }
        defaults = super()._defaults(loss, data)
        return [one | {name: one[name] * x for name, x in factors.items()} for one in defaults]

    def _train(
        self,
        plans: list[Plan],
        stopping: StoppingRule,
        data: Dataset,
        validation: Sets,
        hold_out: HoldOut | None,
    ) -> FitResult:
        """A ranking metric moves in jumps, so a search must not give up at its first dip."""
        stopping = stopping._replace(least_distance=auto.PLAIN_DISTANCE)
        return super()._train(plans, stopping, data, validation, hold_out)

    def _scores(self, backend: Backend, raw: Array) -> Array:
        return raw[0, :]

    @document(DOC)
    @by_rows
    def predict(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Compute the scores. Only their order within a query means anything: highest first.

        Returns
        -------
        array of shape (n_samples,)
            Float64 on the device of `X`.
        """
        return self._answer(X, offset, self._scores)

    @document(DOC)
    def staged_predict(self, X: TableLike, *, offset: ArrayLike = None) -> Iterator[Array]:
        """Compute the scores after each round.

        Yields
        ------
        array of shape (n_samples,)
            What `predict` gives for the rounds so far.
        """
        return self._answer_by_round(X, offset, self._scores)

    @document(DOC)
    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        offset: ArrayLike = None,
        groups: ArrayLike = None,
        metric: str | None = None,
    ) -> float:
        """Compute a metric's mean over the queries.

        Parameters
        ----------
        metric : str or None
            Such as "ndcg@5", "map" or "mrr". None means "ndcg@10", or under that loss "map".

        Returns
        -------
        float
            From 0 to 1, which is best. Equal scores count as the mean over all their orders.
        """
        by_row = {"y": y, "sample_weight": sample_weight, "groups": groups}
        warn_if_misaligned(X, by_row | {"offset": offset})
        raw, y, sample_weight, groups = predict_for_score(
            self, "_raw_columns", X, y, sample_weight, offset, groups=groups
        )
        with (backend := backend_of(raw, self.n_jobs)).active():
            loss = self._model.loss
            return ranking_score(backend, loss, metric, raw.T, y, sample_weight, groups)(raw.T)
