"""What a stack reports of its members' out-of-fold predictions."""

import math
from collections.abc import Sequence

import numpy as np
from sklearn.base import is_classifier

from gpuensemble.aliases import Array
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.ops import to_int
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Estimator
from gpuensemble.base.metrics import accuracy, r_squared
from gpuensemble.data.weights import Weights, read_weights
from gpuensemble.stacking.members import FitData, StackMember
from gpuensemble.stacking.tables import on_host, table_backend, take


class OutOfFoldResults(Estimator):
    _members: dict[str, StackMember]
    _widths: list[int]
    # Deep trees and nearest neighbours predict other rows' targets, so these are never stored.
    _oof_predictions: Array | None

    def _record_out_of_fold(
        self,
        columns: Sequence[Array],
        data: FitData,
        weights: Array | None,
        covered: np.ndarray | None,
        n_rows: int,
    ) -> None:
        """`columns` has each member's predictions for the `covered` rows of `data`."""
        y, rows = take(data.y.values, covered), take(data.columns, covered)
        with (backend := table_backend(y)).active():
            xp = backend.xp
            weights = read_weights(take(weights, covered), "sample_weight", len(rows), backend)[0]
            self.oof_scores_ = {
                name: _score(backend, member, own, xp.reshape(y, (len(rows), -1)), weights)
                for (name, member), own in zip(self._members.items(), columns, strict=True)
            }
            predictions = xp.concat(columns, axis=1)
            if len(rows) < n_rows:
                source = np.full(n_rows, len(rows))
                source[rows] = np.arange(len(rows))
                missing = xp.full_like(predictions[:1, :], math.nan)
                predictions = take(xp.concat([predictions, missing]), source)
        self._oof_predictions = predictions

    @property
    def oof_predictions_(self) -> Array:
        """The members' out-of-fold predictions for the rows of the fit, on the device of its X."""
        self._check_fitted()
        if self._oof_predictions is None:
            raise AttributeError(
                "A stack that was saved or pickled has no out-of-fold predictions, as "
                "they describe the training rows. Take them from the stack that was fitted."
            )
        return self._oof_predictions

    def oof_table(self, kind: str = "scores") -> dict[str, np.ndarray]:
        """Tabulate the out-of-fold results: ``pandas.DataFrame(stack.oof_table())``.

        Parameters
        ----------
        kind : {"scores", "predictions"}, default="scores"
            "scores" has a row for each member, with its `member`, `method` and `score`.
            "predictions" is `oof_predictions_`. Its columns are named by member, and where one has
            several, ``<member>__<class or number>``.

        Returns
        -------
        table : dict of str to ndarray
            The columns by name, on the host.
        """
        valid.check_argument("kind", kind, valid.one_of("scores", "predictions"))
        self._check_fitted()
        if kind == "scores":
            return {
                "member": np.array(list(self._members)),
                "method": np.array([member.reader.method for member in self._members.values()]),
                "score": np.array(list(self.oof_scores_.values())),
            }
        names = []
        for (name, member), width in zip(self._members.items(), self._widths, strict=True):
            by_class = _has_class_columns(member, width)
            labels = member.reader.classes[0].tolist() if by_class else range(width)
            names += [f"{name}__{label}" for label in labels] if width > 1 else [name] * width
        return dict(zip(names, on_host(self.oof_predictions_).T.copy(), strict=True))


def _has_class_columns(member: StackMember, width: int) -> bool:
    classes = member.reader.classes
    if len(classes) != 1 or len(classes[0]) != width:
        return False
    # Three classes make three pairs, so the width does not tell one-versus-one margins.
    return member.reader.method != "decision_function" or not _is_one_versus_one(member)


def _is_one_versus_one(member: StackMember) -> bool:
    parameters = member.models[0].estimator.get_params().items()
    return any(k.endswith("decision_function_shape") and v == "ovo" for k, v in parameters)


def _score(
    backend: Backend, member: StackMember, columns: Array, y: Array, weights: Weights
) -> float:
    """R², or the accuracy of the most probable class. NaN if the columns do not tell it."""
    xp, reader, width = backend.xp, member.reader, columns.shape[1]
    if not reader.classes:
        is_known = width == 1 and xp.all(xp.isfinite(columns))
        return r_squared(columns, y, weights) if is_known else math.nan
    if not is_classifier(member.models[0].estimator) or xp.any(xp.isnan(columns)):
        return math.nan
    if _has_class_columns(member, width):
        return accuracy(xp.argmax(columns, axis=1, keepdims=True), y, weights)
    if reader.votes and not reader.as_probabilities:
        return accuracy(to_int(columns), y, weights)
    # What is left has a column for each binary output. A constant output need not have one.
    n_classes = np.array([len(classes) for classes in reader.classes])
    outputs = np.flatnonzero((n_classes > 1) | (width == len(n_classes)))
    if width != len(outputs) or n_classes.max() > 2:
        return math.nan
    is_positive = columns > (0.0 if reader.method == "decision_function" else 0.5)
    predicted = to_int(is_positive) * backend.from_host(n_classes[outputs] - 1)
    return accuracy(predicted, xp.take(y, backend.from_host(outputs), axis=1), weights)
