"""A fitted booster's predictions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

import numpy as np

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import FEW_ROWS, Backend
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.base import parameters as valid
from gpuensemble.base.by_rows import by_rows
from gpuensemble.base.dask import predict_for_score
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Estimator
from gpuensemble.boosting.model import Checkpoint, start_scores
from gpuensemble.data.arrays import check_shape
from gpuensemble.data.columns import FLOATS
from gpuensemble.data.dataset import read_offset
from gpuensemble.data.frames import warn_if_misaligned
from gpuensemble.data.sparse import small_as_dense
from gpuensemble.model.ensemble import TreeEnsemble
from gpuensemble.model.trees import Trees
from gpuensemble.objectives.base import BaseLoss

# Turns raw scores into what a method returns.
Finish = Callable[[Backend, Array], Array]


class BoostedTrees(Estimator):
    """The methods of a fitted booster."""

    n_estimators_: int
    _model: Checkpoint

    @property
    def tree_ensemble_(self) -> TreeEnsemble:
        """The fitted trees, with their baseline and link."""
        columns, model, loss = self.columns_, self._model, self._model.loss
        return TreeEnsemble(
            model.trees,
            model.baseline,
            model.link,
            columns=columns,
            names=loss.output_names if model.keeps_axis or not loss.predicts_quantiles else None,
            keeps_axis=model.keeps_axis,
            xgboost_objective=loss.xgboost_objective,
        )

    @property
    def _trees(self) -> Trees:
        return self._model.trees

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of the total gain."""
        self._check_fitted()
        return self._trees.importances(self.n_features_in_)

    @document()
    @by_rows
    def apply(self, X: TableLike) -> Array:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        leaves : array of shape (n_samples, n_estimators_)
            The node numbers, with a last axis if there are several raw scores.
        """
        backend, matrix = self._prepare(X)
        n_trees = len(self._model.round_trees)
        with backend.active():
            leaves = self._trees.predictor(backend).leaves(backend, matrix, 0, n_trees)
            if self._model.loss.n_outputs > 1:
                shape = matrix.shape[0], self.n_estimators_, self._model.loss.n_outputs
                leaves = backend.xp.reshape(leaves, shape)
            return like(leaves, X)

    def slice_rounds(self, start: int, stop: int) -> Self:
        """Make a model of only some of the rounds. It starts from the same constant.

        Any linear start goes with round 0.

        Parameters
        ----------
        start : int
            The first round to keep, counted from 0.
        stop : int
            The round after the last to keep.

        Returns
        -------
        estimator
            A fitted copy.
        """
        model = self.state_
        valid.check_argument("start", start, valid.integer(0, model.n_rounds - 1))
        valid.check_argument("stop", stop, valid.integer(start + 1, model.n_rounds))
        numbers = range(start * model.n_outputs, stop * model.n_outputs)
        trees = model.trees.select([numbers] if start else [numbers, model.start_trees])
        part = object.__new__(type(self))
        part.__dict__.update(vars(self))
        part.state_ = replace(model, trees=trees, train_score=model.train_score[start:stop])
        return part

    def _raw_scores(self, backend: Backend, X: Matrix, offset: ArrayLike = None) -> Array:
        offset = _read_offset(backend, self._model.loss, offset, X.shape[0])
        return self._model.raw_scores(backend, X, offset)

    def _as_few_rows(self, X: TableLike) -> np.ndarray | None:
        """X for `FewRows`, if it is a few rows in which `_prepare` would find no fault."""
        if type(X) is dict and hasattr(self, "n_features_in_"):
            rows = self._read_cells(X)
            return rows if rows is not None and len(rows) <= FEW_ROWS else None
        if type(X) is not np.ndarray and (
            self._encoding.conventions or (X := small_as_dense(X)) is None
        ):
            return None
        is_few = (
            X.dtype in FLOATS
            and X.ndim == 2
            and 0 < len(X) <= FEW_ROWS
            and X.shape[1] == self.__dict__.get("n_features_in_")
            and "feature_names_in_" not in self.__dict__
            and self._encoding.is_plain
            and X.flags.aligned
        )
        return X if is_few else None

    def _answer(self, X: TableLike, offset: ArrayLike, finish: Finish) -> Array:
        if offset is None and (rows := self._as_few_rows(X)) is not None:
            few = self._model.trees.few_rows
            return finish(few.backend, few.scores(rows, self._model.baseline))
        backend, matrix = self._prepare(X)
        with backend.active():
            return like(finish(backend, self._raw_scores(backend, matrix, offset)), X)

    def _judge(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike,
        offset: ArrayLike,
        measure: Callable[..., float],
    ) -> float:
        """`measure(backend, raw scores, y, sample_weight)`."""
        warn_if_misaligned(X, {"y": y, "sample_weight": sample_weight, "offset": offset})
        raw, y, sample_weight = predict_for_score(self, "_raw_columns", X, y, sample_weight, offset)
        check_shape(raw.shape, "X", fitting=False)
        with (backend := backend_of(raw, self.n_jobs)).active():
            return measure(backend, raw.T, y, sample_weight)

    def _raw_columns(self, X: TableLike, offset: ArrayLike = None) -> Array:
        backend, matrix = self._prepare(X)
        with backend.active():
            return self._raw_scores(backend, matrix, offset).T

    def _answer_by_round(self, X: TableLike, offset: ArrayLike, finish: Finish) -> Iterator[Array]:
        backend, matrix = self._prepare(X)
        loss, baseline, trees = self._model.loss, self._model.baseline, self._model.trees
        with backend.active():
            offset = _read_offset(backend, loss, offset, matrix.shape[0])
            raw = start_scores(backend, baseline, matrix.shape[0], offset)
            if first := self._model.start_trees:
                linear = backend.xp.zeros_like(raw)
                trees.add(backend, matrix, linear, first.start, first.stop)
        rounds = trees.add_in_turn(backend, matrix, raw, loss.n_outputs)
        for done in range(1, self.n_estimators_ + 1):
            with backend.active():
                next(rounds)
                scores = backend.xp.asarray(raw, copy=True)
                if first and done == self.n_estimators_:  # in the order of `predict`, to the bit
                    trees.add(backend, matrix, scores, first.start, first.stop)
                elif first:
                    scores += linear
                answer = like(finish(backend, scores), X)
            yield answer


def _read_offset(
    backend: Backend, loss: BaseLoss, offset: ArrayLike, n_rows: int, name: str = "offset"
) -> Array | None:
    # The softmax would cancel an offset that all classes share.
    return read_offset(backend, offset, name, n_rows, loss.n_outputs, not loss.is_softmax)
