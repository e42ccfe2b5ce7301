"""Gradient boosting for quantities."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from sklearn.utils import Tags

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Regressor
from gpuensemble.boosting import parameters
from gpuensemble.boosting.estimator import GradientBoosting
from gpuensemble.boosting.model import Checkpoint, start_scores
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.matrix import Features
from gpuensemble.objectives.base import LOSSES, BaseLoss, by_row
from gpuensemble.objectives.custom import CustomLoss


@document(parameters.DOC)
@parameters.constructor
class GradientBoostingRegressor(Regressor, GradientBoosting):
    """Histogram gradient boosting for one or several numeric targets.

    The metrics are "rmse", "mse", "mae", "mape", "rmsle", "r2" and, where it is none of those nor
    Huber's, "loss".

    Parameters
    ----------
    loss : str or CustomLoss
        What to minimise: "squared_error", "absolute_error", "huber", "quantile", "poisson",
        "gamma" or "tweedie". The last three model the logarithm of the mean.
    quantile : float, ascending list of floats or None
        The quantiles of loss="quantile"; None means 0.5. A list predicts a column for each.
    quantile_shift : float, list of floats or "auto"
        What is added to each column of loss="quantile" after the fit. Beside n_estimators="auto",
        "auto" takes the shifts that calibrate the quantiles on held-out rows. Plain: 0.
    huber_quantile : float or None
        The fraction of the residuals that loss="huber" squares; None means 0.9.
    tweedie_power : float or None
        The power of loss="tweedie", from 1 to 2; None means 1.5.

    Examples
    --------
    >>> from gpuensemble import GradientBoostingRegressor
    >>> X, y = [[x] for x in range(20)], [0.0] * 10 + [10.0] * 10
    >>> model = GradientBoostingRegressor(n_estimators=5, learning_rate=1.0).fit(X, y)
    >>> model.predict([[2], [17]]).round(2).tolist()
    [0.0, 10.0]
    """

    _valid: ClassVar = {"quantile_shift": parameters.AUTO | parameters.SHIFTS}
    _tasks = ("regression",)

    loss: str | CustomLoss = "squared_error"
    quantile: float | Sequence[float] | None = None
    quantile_shift: float | list[float] | str = "auto"
    huber_quantile: float | None = None
    tweedie_power: float | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = not isinstance(self.quantile, list | tuple | np.ndarray)
        loss = LOSSES["regression"].get(str(self.loss), BaseLoss)
        tags.target_tags.positive_only = loss.needs_positive_target
        return tags

    def _read(
        self, backend: Backend, X: Features, y: ArrayLike, weights: ArrayLike, goes_on: bool
    ) -> Dataset:
        return read_dataset(backend, X, y, weights, labelled=False, multi_output=True)

    def _choose_loss(self, data: Dataset, earlier: Checkpoint | None) -> BaseLoss:
        loss = super()._choose_loss(data, earlier)
        if "quantile_shift" in self._given:
            self._check_shift(loss)
        return loss

    def _check_shift(self, loss: BaseLoss) -> None:
        if not loss.predicts_quantiles:
            raise ValueError(f"quantile_shift is for loss='quantile'; got loss={self.loss!r}.")
        if self.warm_start:
            raise ValueError(
                "quantile_shift belongs to a finished model, so it excludes warm_start."
            )
        if (
            isinstance(self.quantile_shift, list | tuple)
            and len(self.quantile_shift) != loss.n_outputs
        ):
            raise ValueError(
                f"quantile_shift has {len(self.quantile_shift)} entries, but the model predicts "
                f"{loss.n_outputs} column(s)."
            )

    def _values(self, backend: Backend, raw: Array) -> Array:
        values = self._model.loss.link(backend, raw)
        return values.T if self._model.keeps_axis else by_row(values)

    @document(parameters.DOC)
    @by_rows
    def predict(self, X: TableLike, *, offset: ArrayLike = None) -> Array:
        """Predict the targets.

        Returns
        -------
        array of shape (n_samples,) or (n_samples, n_outputs)
            Float64 on the device of `X`, with a column for each of several targets or quantiles.
        """
        return self._answer(X, offset, self._values)

    @document(parameters.DOC)
    def staged_predict(self, X: TableLike, *, offset: ArrayLike = None) -> Iterator[Array]:
        """Predict the targets after each round.

        Yields
        ------
        array of shape (n_samples,) or (n_samples, n_outputs)
            What `predict` gives for the rounds so far.
        """
        return self._answer_by_round(X, offset, self._values)

    @document(parameters.DOC)
    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        *,
        offset: ArrayLike = None,
    ) -> float:
        """Compute R², or for a list of quantiles D².

        Returns
        -------
        float
            The fraction of the squared error, or of the pinball loss, that the model explains.
        """

        def r_squared(backend: Backend, raw: Array, y: ArrayLike, weights: ArrayLike) -> float:
            return self._score(backend, self._values(backend, raw), y, weights)

        def d_squared(backend: Backend, raw: Array, y: ArrayLike, weights: ArrayLike) -> float:
            data = read_dataset(backend, raw.T, y, weights, multi_output=False)
            loss = self._model.loss
            baseline = loss.initial_scores(backend, data).baseline
            constant = start_scores(backend, baseline, data.n_rows, None)
            left, whole = (loss.deferred_mean(backend, x, data)() for x in (data.X.T, constant))
            return 1.0 - left / whole if whole else float(left == 0.0)

        self._check_fitted()
        measure = d_squared if self._model.keeps_axis else r_squared
        return self._judge(X, y, sample_weight, offset, measure)
