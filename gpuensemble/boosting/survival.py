"""Gradient boosting for times to an event, of which some are censored."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar, cast

import numpy as np
from sklearn.utils import Tags

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.elementary import log
from gpuensemble.base import parameters as valid
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.boosting import auto, parameters
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.boosting.hold_out import Folds, HoldOut
from gpuensemble.boosting.loop import Plan, make_booster
from gpuensemble.boosting.model import Checkpoint, start_scores
from gpuensemble.boosting.settings import LARGEST_COUNT, Settings
from gpuensemble.boosting.stopping import Sets, StoppingRule
from gpuensemble.boosting.training import FitResult
from gpuensemble.boosting.validation import ValidationSet
from gpuensemble.data.arrays import Columns, as_array, on_host
from gpuensemble.data.censoring import FORMATS, Times, as_days, read_times
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.matrix import Features
from gpuensemble.objectives.aft import AcceleratedFailureTime
from gpuensemble.objectives.base import LOSSES, BaseLoss
from gpuensemble.objectives.concordance import concordance
from gpuensemble.objectives.survival import SurvivalLoss

# A table with few events is as noisy as one with this many rows for each.
ROWS_PER_EVENT = 4
# The pilot fit that estimates the scale has stages of a few rounds, until the scale settles.
PILOT_STAGES, PILOT_ROUNDS, SETTLED = 8, 4, 0.95


@document(parameters.DOC)
@parameters.constructor
class GradientBoostingSurvival(GradientBoosting):
    """Histogram gradient boosting for the time to an event, which may be censored.

    `y` has two columns or fields: whether the event was seen and the time, as in scikit-survival,
    or for loss="aft" the bounds between which it came. The metrics are "loss" and "concordance".

    Parameters
    ----------
    loss : {"cox", "aft"}
        Cox's proportional hazards, with Breslow's rule for tied times, or an accelerated failure
        time model, in which the logarithm of the time is the raw score plus an error.
    aft_distribution : {"normal", "logistic", "extreme"} or None
        That error's distribution, under which times are log-normal, log-logistic or Weibull. None
        means "normal".
    aft_scale : float or None
        That error's scale. None estimates it, from what a short pilot fit leaves unexplained.
    y_format : {"auto", "event_time", "time_event", "bounds"}
        What the columns of `y` are. Bounds are equal for an exact time, the upper is infinite for a
        right-censored one, and the lower is 0 for a left-censored one. "auto" goes by the dtypes
        and the values, and refuses columns that could be read in several ways.

    Attributes
    ----------
    event_times_ : ndarray of shape (n_times,)
        Where `predict_survival_function` takes its curves by default: the training rows' times of
        events, thinned out if they are many.
    aft_scale_ : float or None
        The scale of the errors under loss="aft".

    Examples
    --------
    >>> from gpuensemble import GradientBoostingSurvival
    >>> X, y = [[x] for x in range(20)], [(x % 4 > 0, 30.0 - x) for x in range(20)]
    >>> model = GradientBoostingSurvival(n_estimators=20).fit(X, y)
    >>> model.predict_survival_function([[2], [17]], times=[20]).round(1).tolist()
    [[0.8], [0.0]]
    """

    _valid: ClassVar = {"loss": valid.one_of("cox", "aft"), "y_format": valid.one_of(*FORMATS)}
    _tasks = ("survival",)
    _fits_on_dask = False  # a risk set spans all workers

    loss: str = "cox"
    aft_distribution: str | None = None
    aft_scale: float | None = None
    y_format: str = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    @property
    def _loss(self) -> SurvivalLoss:
        return cast(SurvivalLoss, self.state_.loss)

    @property
    def event_times_(self) -> np.ndarray:
        """The times at which survival curves are taken by default."""
        return self._loss.times.copy()

    @property
    def aft_scale_(self) -> float | None:
        """The scale of the errors, as given or estimated; None under loss="cox"."""
        return getattr(self._loss, "scale", None)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.y_format == "bounds" and self.loss != "aft":
            raise ValueError(f"y_format='bounds' is for loss='aft'; got loss={self.loss!r}.")

    def _times(self, y: ArrayLike, name: str, is_fitting: bool = True) -> Columns:
        is_aft = (self.loss if is_fitting else self._loss.name) == "aft"
        takes_zero = not (is_aft and is_fitting)
        return read_times(y, name, self.y_format, takes_bounds=is_aft, takes_zero=takes_zero)

    def _read(
        self, backend: Backend, X: Features, y: ArrayLike, weights: ArrayLike, goes_on: bool
    ) -> Dataset:
        return read_dataset(backend, X, self._times(y, "y"), weights)

    def _read_validation(
        self, backend: Backend, loss: BaseLoss, training: Dataset, rows: ValidationSet
    ) -> Dataset:
        rows = rows._replace(y=self._times(rows.y, "y_val"))
        return super()._read_validation(backend, loss, training, rows)

    def _choose_loss(self, data: Dataset, earlier: Checkpoint | None) -> BaseLoss:
        kind = LOSSES["survival"][self.loss]
        options = {} if earlier is None else {"aft_scale": self.aft_scale_ or 1.0}
        options |= {k: v for k in kind.options if (v := getattr(self, k)) is not None}
        loss = kind.create(1, options)
        if earlier is not None and not loss.is_like(earlier.loss):
            raise ValueError("warm_start needs the loss of the earlier fit, and its options.")
        return loss

    def _hold_out(
        self, backend: Backend, loss: BaseLoss, data: Dataset, *for_splitter: ArrayLike
    ) -> HoldOut:
        hold_out = _EventsHoldOut(*super()._hold_out(backend, loss, data, *for_splitter))
        if hold_out.chosen is not None or self.validation_fraction != "auto":
            return hold_out
        n_events = int(backend.xp.count_nonzero(Times.of(data.target).event))
        n_events = max(auto.n_distinct(n_events, data.n_copies), 2)
        n_units = ROWS_PER_EVENT * n_events
        fraction = max(hold_out.fraction, auto.validation_fraction(n_units), 1 / n_events)
        n_folds = auto.n_folds(max(n_units, data.n_rows // ROWS_PER_EVENT), 1)
        n_folds = min(max(hold_out.n_folds, n_folds), int(1 / fraction))
        has_folds = self._is_auto and not hold_out.is_last
        return hold_out._replace(fraction=fraction, n_folds=n_folds if has_folds else 1)

    def _train(
        self,
        plans: list[Plan],
        stopping: StoppingRule,
        data: Dataset,
        validation: Sets,
        hold_out: HoldOut | None,
    ) -> FitResult:
        if self.loss == "aft" and self.aft_scale is None and plans[0].earlier is None:
            estimated = _with_estimated_scale(plans[-1], data)
            estimated.initial_score = plans[0].loss.initial_score
            plans = [plan._replace(loss=estimated) for plan in plans]
        result = super()._train(plans, stopping, data, validation, hold_out)
        plan, model = result.plan, result.model
        if hold_out is not None and result.encoding is not None:  # its codes are the first fold's
            data = hold_out.divide(plan, data, *hold_out.folds(plan, data)[0])[1]

        def raw_scores() -> Array:
            raw = start_scores(plan.backend, model.baseline, data.n_rows, data.offset)
            data.features.add_scores(plan.backend, model.add, raw, range(model.trees.n_trees))
            return raw

        loss = cast(SurvivalLoss, plan.loss).fitted(plan.backend, data, raw_scores, model.n_rounds)
        return result._replace(model=replace(model, loss=loss))

    def _keep(self, result: FitResult, earlier: Checkpoint | None) -> None:
        super()._keep(result, earlier)
        if self.loss == "aft" and self.aft_scale is None:
            self.auto_parameters_["aft_scale"] = self.aft_scale_

    def _values(self, backend: Backend, raw: Array) -> Array:
        return self._model.link(backend, raw)[0, :]

    @document(parameters.DOC)
    @by_rows
    def predict(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Predict a risk under loss="cox", and a time under loss="aft".

        Returns
        -------
        array of shape (n_samples,)
            The exponential of the raw score. A risk is a hazard ratio: higher means sooner. A time
            is the median, or under "extreme" errors the Weibull scale: higher means later.
        """
        return self._answer(X, offset, self._values)

    @document(parameters.DOC)
    def staged_predict(self, X: TableLike, *, offset: ArrayLike = None) -> Iterator[Array]:
        """Predict the risks or times after each round.

        Yields
        ------
        array of shape (n_samples,)
            What `predict` gives for the rounds so far.
        """
        return self._answer_by_round(X, offset, self._values)

    @document(parameters.DOC)
    @by_rows
    def predict_survival_function(
        self, X: TableLike, times: ArrayLike = None, *, offset: ArrayLike = None
    ) -> Array:
        """Predict the probability that the event has not come by each time.

        Parameters
        ----------
        times : float or array-like of shape (n_times,)
            In the unit of `y` and in any order. None means `event_times_`.

        Returns
        -------
        array of shape (n_samples, n_times)
            A curve for each row. Under loss="cox" it steps down at the training rows' events, by
            Breslow's estimate, and is level after the last.
        """
        loss = self._loss
        if getattr(loss, "n_rounds", self.n_estimators_) != self.n_estimators_:
            raise ValueError(
                "The baseline hazard is that of all the rounds, so a slice of them has no survival "
                "curves. Fit the model with that many rounds."
            )
        times = loss.times if times is None else on_host(as_array(times, "times"))
        times = as_days(np.atleast_1d(times), "times")
        if times.ndim != 1 or len(times) == 0 or not (times >= 0.0).all():
            raise ValueError("times must be one or a list of times, none missing or negative.")
        return self._answer(X, offset, partial(loss.survival, times=times))

    @document(parameters.DOC)
    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        offset: ArrayLike = None,
    ) -> float:
        """Compute Harrell's concordance index.

        Parameters
        ----------
        y : array-like of shape (n_samples, 2) or structured array
            The events and times, or the bounds, as for `fit`.

        Returns
        -------
        float
            Of the pairs of rows whose order is known, the fraction that the model orders rightly:
            0.5 by chance. A pair weighs the product of its weights, and tied predictions get half.
        """

        def measure(backend: Backend, raw: Array, y: ArrayLike, weights: ArrayLike) -> float:
            data = read_dataset(backend, raw.T, self._times(y, "y", is_fitting=False), weights)
            return concordance(backend, self._loss, data)(data.X.T)()

        self._check_fitted()
        return self._judge(X, y, sample_weight, offset, measure)


class _EventsHoldOut(HoldOut):
    """Stratifying spreads the events evenly. This passes over a fold that has none on a side."""

    def folds(self, plan: Plan, data: Dataset) -> Folds:
        xp, has_event = plan.backend.xp, Times.of(data.target).event == 1.0
        for n_folds in self.n_folds, len(self.chosen or ()) or min(round(1 / self.fraction), 20):
            folds = HoldOut.folds(self._replace(n_folds=n_folds), plan, data)
            folds = [f for f in folds if all(xp.any(xp.take(has_event, side)) for side in f)]
            if folds:
                return folds[: self.n_folds]
        raise ValueError(
            f"y has {int(xp.count_nonzero(has_event))} event(s), and no hold-out has some on both "
            "sides. Hold out other or more rows, pass X_val and y_val to fit, or set n_estimators "
            "to a number, without early_stopping_rounds."
        )


def _with_estimated_scale(plan: Plan, data: Dataset) -> AcceleratedFailureTime:
    """Take the likeliest scale beside trees whose splits gain more than noise would.

    The scale of the times alone would count all that the features explain as noise, and that of the
    finished model's residuals all that it has memorised as signal.
    """
    backend, n_features = plan.backend, data.features.shape[1]
    loss = cast(AcceleratedFailureTime, plan.loss).without_features(backend, data)
    if (weights := data.weights).values is None:  # small whole weights count rows
        per_row = max(weights.total(data.n_rows) / data.n_rows - (LARGEST_COUNT - 1.0), 1.0)
    else:
        per_row = weights.mean(weights.values) * weights.scale
    # About the largest of a node's chi-squared gains, at a dozen independent thresholds a feature.
    noise = 2.0 * float(log(12.0 * n_features)) * per_row * data.n_copies
    usual: auto.Choices = {"max_leaf_nodes": None, "min_samples_leaf": 1, "reg_alpha": 0.0}
    usual |= {"colsample_bytree": 1.0, "colsample_bylevel": 1.0, "max_bins": plan.settings.max_bins}
    for _ in range(PILOT_STAGES):
        own: auto.Choices = {"learning_rate": 0.5, "gamma": noise * loss.scale * loss.scale}
        settings = Settings(**auto.PLAIN | usual | own)
        booster = make_booster(plan._replace(loss=loss, settings=settings), data)
        for _ in range(PILOT_ROUNDS):
            booster.add_round()
        data, before = data._replace(offset=booster.steps.raw), loss.scale
        booster.discard()
        loss = loss.with_scale(loss.likelihood(backend, data).best_scale(before, 0.0))
        if loss.scale > SETTLED * before:
            break
    return loss
