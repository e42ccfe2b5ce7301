"""A fitted estimator of ours with what another library keeps beside the trees."""

import base64
import copy
import io
import json
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import IO, Any, ClassVar, Self, cast

import numpy as np
import safer
from sklearn.exceptions import NotFittedError

import gpuensemble
from gpuensemble.aliases import EstimatorLike, TableLike
from gpuensemble.compat.data import Data, as_floats, on_host
from gpuensemble.compat.metrics import Metric
from gpuensemble.compat.objectives import LINKS
from gpuensemble.compat.parameters import Parameters, Plan, Table
from gpuensemble.data.frames import column_names, is_frame
from gpuensemble.importing import import_model

File = str | PathLike[str]

# A file is a JSON object with this key first, for the version of its layout.
MARK, VERSION = "gpuensemble_booster", 1


class BaseBooster:
    _table: ClassVar[Table]
    # The attributes that a file holds beside the estimator.
    _saved: ClassVar[tuple[str, ...]] = ("params", "feature_names", "_link", "_units", "_step")

    def __init__(self, params: Parameters) -> None:
        self.params = params
        self.feature_names: list[str] | None = None
        self._estimator: EstimatorLike = None
        self._n_rounds = 0
        self._step = 1  # the estimator's rounds for each of the library's, in an imported model
        self._link = "identity"  # turns the estimator's predictions into the objective's
        self._units = [1.0, 1.0]  # of the estimator's gains and covers
        self._last_slice: tuple[range, EstimatorLike] | None = None

    def _plan(self, train: Data, is_custom: bool) -> Plan:
        raise NotImplementedError

    def _metrics(self) -> dict[str, Metric]:
        raise NotImplementedError

    def _features(self, X: TableLike) -> TableLike:
        """X as the estimator takes it. An imported one reads it as the library does already."""
        return X if self._is_imported else self._mark_missing(X)

    def _mark_missing(self, X: TableLike) -> TableLike:
        raise NotImplementedError

    @property
    def _is_imported(self) -> bool:
        return self._estimator is not None and self._estimator._encoding.conventions is not None

    def _learn_features(self, train: Data) -> None:
        self.feature_names = train.feature_names

    def _describe_import(self, model: bytes, estimator: EstimatorLike) -> None:
        """Set what the file holds beside the trees."""
        raise NotImplementedError

    def _import(self, model: bytes) -> None:
        """Take a model that the library itself has written."""
        estimator = import_model(model, rounds="all")
        self._describe_import(model, estimator)
        if self.params.get("num_class") == 2 and len(estimator.state_.baseline) == 1:
            self._step *= 2
        self._keep(estimator)
        if hasattr(estimator, "feature_names_in_"):
            self.feature_names = estimator.feature_names_in_.tolist()

    @property
    def estimator(self) -> EstimatorLike:
        """The fitted estimator of gpuensemble's, for its inspection, plots and export."""
        if self._estimator is None:
            raise NotFittedError(
                "A Booster has no model until training has ended or one is loaded."
            )
        return self._estimator

    def _keep(self, estimator: EstimatorLike) -> None:
        self._estimator, self._last_slice = estimator, None
        self._n_rounds = estimator.n_estimators_ // self._step

    def _update_parameters(self, changes: Parameters) -> None:
        """`params` becomes another object only if it differs, which is what a fit looks for."""
        if not all(np.array_equal(self.params.get(name, ()), new) for name, new in changes.items()):
            self.params = self.params | changes

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_slice": None}

    def _slice(self, start: int, stop: int) -> EstimatorLike:
        rounds, estimator = range(start * self._step, stop * self._step), self.estimator
        if rounds == range(estimator.n_estimators_):
            return estimator
        if (last := self._last_slice) is None or last[0] != rounds:
            last = self._last_slice = rounds, estimator.slice_rounds(rounds.start, rounds.stop)
        return last[1]

    def _cut(self, start: int, stop: int) -> Self:
        part = copy.copy(self)
        part._keep(self._slice(start, stop))
        return part

    @property
    def _baseline(self) -> np.ndarray:
        return self.estimator.state_.baseline

    def _predict(
        self, X: TableLike, kind: str, start: int, stop: int, margin: np.ndarray | None = None
    ) -> np.ndarray:
        """The "value", "margin", "leaves", "contributions" or "interactions" of those rounds.

        `margin` takes the place of the baseline. Contributions end in that of the baseline, and
        have their outputs on the second axis.
        """
        estimator, X = self._slice(start, stop), self._features(X)
        offset = None if margin is None else as_offset(margin, self._baseline, X.shape[0])
        if is_frame(X) == hasattr(estimator, "feature_names_in_"):
            result = _ANSWERS[kind](estimator, X, offset)
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
                result = _ANSWERS[kind](estimator, X, offset)
        if kind != "value":
            return result
        # An imported softmax of two classes has become a single raw score.
        is_pair = result.ndim == 1 and self.params.get("num_class") == 2
        return np.column_stack([1 - result, result]) if is_pair else LINKS[self._link](result)

    def _by_position(self, X: TableLike) -> TableLike:
        """A frame with other names than the fit's as one that is read by position."""
        names = getattr(self.estimator, "feature_names_in_", None)
        if names is None or self._is_imported or not is_frame(X) or X.shape[1] != len(names):
            return X
        return X if set(column_names(X)) == set(names) else X.to_numpy()

    def _split_totals(self, stop: int) -> dict[str, np.ndarray]:
        """Each feature's number of splits, and their total gain and cover."""
        estimator = self._slice(0, stop)
        trees = estimator.state_.trees
        is_split, (cover, gain) = ~trees.nodes.is_leaf, trees.cover_and_gain()
        feature, n_features = trees.nodes.feature[is_split], estimator.n_features_in_
        return {
            "split": np.bincount(feature, minlength=n_features),
            "gain": np.bincount(feature, gain[is_split], n_features) * self._units[0],
            "cover": np.bincount(feature, cover[is_split], n_features) * self._units[1],
        }

    def _dumps(self) -> str:
        with warnings.catch_warnings(), io.BytesIO() as file:
            warnings.simplefilter("ignore")  # that a custom objective is left out, as usual
            gpuensemble.save(self.estimator, file)
            model = base64.b64encode(file.getvalue()).decode()
        state = {name: getattr(self, name) for name in self._saved}
        document = {MARK: VERSION, "library": self._table.library, "state": state, "model": model}
        return json.dumps(document, default=_as_json)

    def _save(self, path: File) -> None:
        text = self._dumps()
        with cast(IO[str], safer.open(Path(path), "w", temp_file=True)) as file:
            file.write(text)

    def _load(self, source: File | bytes | bytearray) -> None:
        content = source if isinstance(source, bytes | bytearray) else Path(source).read_bytes()
        params = self.params
        self.__init__()  # type: ignore[misc]
        if not content.startswith(b'{"%s"' % MARK.encode()):
            self._import(bytes(content))
        else:
            try:
                document = json.loads(content)
                if (document[MARK], document["library"]) != (VERSION, self._table.library):
                    raise ValueError(f"it is {document['library']}'s, version {document[MARK]}")
                vars(self).update({name: document["state"][name] for name in self._saved})
                model = base64.b64decode(document["model"], validate=True)
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"This Booster cannot read the model: {error}") from error
            self._keep(gpuensemble.load(io.BytesIO(model)))
        self.params = self.params | params


def as_offset(margin: np.ndarray, baseline: np.ndarray, n_rows: int) -> np.ndarray:
    offset = margin.reshape(n_rows, -1) - baseline
    return offset[:, 0] if offset.shape[1] == 1 else offset


def _as_json(value: object) -> object:
    """A parameter's value, or None for code and random generators."""
    if isinstance(value, set | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else None


def _value(estimator: EstimatorLike, X: TableLike, offset: np.ndarray | None) -> np.ndarray:
    if not hasattr(estimator, "predict_proba"):
        return on_host(estimator.predict(X, offset=offset))
    p, classes = on_host(estimator.predict_proba(X, offset=offset)), estimator.classes_
    return p[:, 1] if not isinstance(classes, list) and len(classes) == 2 else p


def _margin(estimator: EstimatorLike, X: TableLike, offset: np.ndarray | None) -> np.ndarray:
    if hasattr(estimator, "decision_function"):
        return on_host(estimator.decision_function(X, offset=offset))
    if estimator.state_.link.name == "identity":
        return _value(estimator, X, offset)
    return as_floats(estimator._raw_columns(X, offset))


def _leaves(estimator: EstimatorLike, X: TableLike, offset: np.ndarray | None) -> np.ndarray:
    return on_host(estimator.apply(X)).reshape(X.shape[0], -1)


def _explain(function: str) -> Callable[..., np.ndarray]:
    def explain(estimator: EstimatorLike, X: TableLike, offset: np.ndarray | None) -> np.ndarray:
        result = getattr(gpuensemble.inspection, function)(estimator, X)
        values, base = on_host(result.values), on_host(result.base_values)
        values = np.moveaxis(values, -1, 1) if base.ndim == 2 else values
        n_axes = values.ndim - base.ndim
        values = np.pad(values, [(0, 0)] * base.ndim + [(0, 1)] * n_axes)
        values[np.s_[..., -1] if n_axes == 1 else np.s_[..., -1, -1]] = (
            base if offset is None else base + offset
        )
        return values

    return explain


_ANSWERS = {
    "value": _value,
    "margin": _margin,
    "leaves": _leaves,
    "contributions": _explain("shap_values"),
    "interactions": _explain("shap_interaction_values"),
}
