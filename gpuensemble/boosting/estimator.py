"""What the two boosting estimators share."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.progress import Progress
from gpuensemble.base.streaming import Streaming, takes_dask
from gpuensemble.boosting import auto, parameters
from gpuensemble.boosting.candidates import Candidate, settings_for, with_bins
from gpuensemble.boosting.constraints import read_directions, read_groups
from gpuensemble.boosting.hold_out import HoldOut, split_by
from gpuensemble.boosting.memory import within_limit
from gpuensemble.boosting.model import Model
from gpuensemble.boosting.predict import BoostedTrees, _read_offset
from gpuensemble.boosting.search import search_and_fit
from gpuensemble.boosting.settings import Settings
from gpuensemble.boosting.training import Outcome, Stopping, train
from gpuensemble.data.categories.encoder import CategoryEncoder, Coding
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.copies import copies_in
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.dummies import DummyFeatures
from gpuensemble.data.encoding import PLAIN, Encoding
from gpuensemble.data.groups import read_group_ids, with_groups
from gpuensemble.data.matrix import Features, Source
from gpuensemble.objectives.base import LOSSES, BaseLoss, task_of
from gpuensemble.objectives.custom import CustomLoss, CustomLossAdapter
from gpuensemble.objectives.metrics import choose_metrics, default_metric


class GradientBoosting(BoostedTrees, Streaming):
    _valid: ClassVar[dict[str, valid.Valid]]  # of the parameters that only one of the two has
    _tasks: ClassVar[tuple[str, ...]]  # whose losses it takes
    # As for scikit-learn's splitters of groups: a fit is never worse for knowing them.
    __metadata_request__fit: ClassVar = {"groups": True}

    loss: Any
    n_estimators: Any
    max_leaf_nodes: int | None
    max_bins: Any
    learning_rate: Any
    max_depth: Any
    monotonic_cst: Any
    interaction_cst: Any
    early_stopping_rounds: int | None
    eval_metric: Any
    validation_fraction: Any
    validation_split: Any
    warm_start: bool
    random_state: Any
    device: str
    auto_parameters_: dict[str, Any]
    evals_result_: dict[str, dict[str, list[Any]]]
    search_learning_rate_: float | None = None
    _model: Model

    def _read(self, backend: Backend, X: Features, y: Any, weights: Any, goes_on: bool) -> Dataset:
        raise NotImplementedError

    def _weigh(self, backend: Backend, data: Dataset, training: Dataset) -> Dataset:
        """Training or validation rows with their final weights, given the training rows."""
        return data

    def _losses(self) -> list[type[BaseLoss]]:
        return [loss for task in self._tasks for loss in LOSSES[task].values()]

    def _valid_parameters(self) -> dict[str, valid.Valid]:
        losses = self._losses()
        names = valid.one_of(*dict.fromkeys(loss.name for loss in losses))
        options = {k: v | valid.NONE for loss in losses for k, v in loss.options.items()}
        return {"loss": names | parameters.CUSTOM_LOSS} | options | self._valid | parameters.VALID

    def _choose_loss(self, data: Dataset) -> BaseLoss:
        task, options = task_of(data.classes), {}
        n_outputs = len(data.classes[0]) if task == "multiclass" else data.y.shape[1]
        for loss in self._losses():
            for name in loss.options:
                if getattr(self, name) is not None:
                    if self.loss != loss.name:
                        raise ValueError(
                            f"{name} is for loss={loss.name!r}; got loss={self.loss!r}."
                        )
                    options[name] = getattr(self, name)
        if isinstance(self.loss, CustomLoss):
            return CustomLossAdapter(self.loss, task, n_outputs)
        if self.loss not in LOSSES[task]:
            (other,) = set(self._tasks) - {task}
            raise ValueError(
                f"Only {other} classification is supported by loss={self.loss!r}; "
                f"y has {len(data.classes[0])} classes."
            )
        return LOSSES[task][self.loss].create(n_outputs, **options)

    @all_or_nothing
    @takes_dask
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array or data frame of shape (n_rows, n_features)
            On the host or a GPU. NaN is missing; infinity is a value.
        y : array of shape (n_rows,) or (n_rows, n_targets)
            A classifier's columns, if it has several, are labels of 0 and 1.
        sample_weight : array of shape (n_rows,), optional
            A row of weight 0 is dropped, and whole weights count as repeated rows. Weights whose
            positive mean is below 1 are scaled up to it.
        offset : array of shape (n_rows,) or (n_rows, n_outputs), optional
            A known part of the raw scores, such as the logarithm of an exposure.
        groups : array of shape (n_rows,), optional
            Labels such as a patient's, if the model is to predict for new ones. A group's rows stay
            on one side wherever the fit divides its rows. So do copies of a row, unasked.
        X_val, y_val, sample_weight_val, offset_val : optional
            Rows on which `eval_metric` is measured after each round.
        """
        valid.check_parameters(self, self._valid_parameters())
        self._check_validation_arguments(X_val, y_val, sample_weight_val, offset, offset_val)
        earlier = self._earlier_model()
        with Progress(self) as progress:
            is_warm = earlier is not None
            features, y, sample_weight = self._read_training_rows(X, y, sample_weight, is_warm)
            backend = features.choose_backend(self.device, self.n_jobs)
            X = features.placeholder if isinstance(X, Source) else X  # for a splitter
            home = backend_of(X if type(X) is np.ndarray else features.placeholder)
            with backend.active():
                holds_out = self._stops and X_val is None
                features = self._place(backend, features, holds_out)
                given = self._read(backend, features, y, sample_weight, is_warm)
                loss = self._choose_loss(given)
                stopping = self._stopping(loss, home)
                data = self._weigh(backend, given, given)
                data, hold_out = self._divide(backend, loss, data, X, y, groups, holds_out)
                settings = self._settings(loss, data, earlier)
                data = self._within_limit(backend, loss, data, hold_out, y_val, settings)
                data = self._for_loss(backend, loss, data, offset, "")
                coding, encoder = self._encode(backend, loss, data)
                stopping = stopping._replace(hold_out=hold_out, encoder=encoder)
                validation = self._read_validation(
                    backend, loss, given, X_val, y_val, sample_weight_val, offset_val
                )
                del y, sample_weight, groups, features, given
                candidates = self._candidates(backend, loss, data, coding, earlier, settings)
                if self._is_auto:
                    outcome = search_and_fit(candidates, stopping, data, validation, progress)
                else:
                    outcome = train(*candidates[0], stopping, data, validation, progress)
                self._keep(outcome, earlier)
        self.device_ = data.features.device_name(backend)
        return self

    def _needs_copies(self, holds_out: bool) -> bool:
        """Whether the fit divides or counts its rows, and so must know which are copies."""
        return holds_out or self._is_auto or bool(self._encoding.categories)

    def _place(self, backend: Backend, features: Features, holds_out: bool) -> Features:
        return features if self._needs_copies(holds_out) else features.for_binning(backend)

    def _divide(
        self,
        backend: Backend,
        loss: BaseLoss,
        data: Dataset,
        X: TableLike,
        y: ArrayLike,
        groups: ArrayLike,
        holds_out: bool,
    ) -> tuple[Dataset, HoldOut | None]:
        """Find the rows that must stay together, and choose those to hold out."""
        if groups is not None:
            groups = read_group_ids(groups, data.n_given, data.kept_on_host())
        if self._needs_copies(holds_out):
            data = with_groups(backend, data, groups, copies_in(data))
        return data, self._hold_out(backend, loss, data, X, y, groups) if holds_out else None

    def _settings(self, loss: BaseLoss, data: Dataset, earlier: Model | None) -> list[Settings]:
        plain = auto.PLAIN | ({} if earlier is None else self.auto_parameters_)
        return settings_for(self._given, None if self._is_auto else plain, loss, data)

    def _within_limit(
        self,
        backend: Backend,
        loss: BaseLoss,
        data: Dataset,
        hold_out: HoldOut | None,
        y_val: ArrayLike,
        settings: list[Settings],
    ) -> Dataset:
        if self.memory_limit is None:
            return data
        n_validation = 0 if y_val is None else len(y_val)
        max_bins = settings[0].max_bins  # no other has more columns
        return within_limit(backend, data, self._encoding, loss, hold_out, n_validation, max_bins)

    def _encode(
        self, backend: Backend, loss: BaseLoss, data: Dataset
    ) -> tuple[Coding, CategoryEncoder | None]:
        """Write the codes of the categories into the features."""
        if not self._encoding.categories:
            return Coding(self._encoding, {}), None
        constrained = np.flatnonzero(self._directions()).tolist()
        encoding = settle_orders(backend, data, self._encoding, constrained)
        responses = loss.category_responses(backend, data)
        encoder = CategoryEncoder(backend, data, encoding, responses, "boosting")
        coding = encoder.encode(data.features)
        self._encoding = coding.encoding
        return coding, encoder

    def _read_validation(
        self,
        backend: Backend,
        loss: BaseLoss,
        training: Dataset,
        X: TableLike,
        y: ArrayLike,
        weights: ArrayLike,
        offset: ArrayLike,
    ) -> Dataset | None:
        if X is None:
            return None
        features = training.features.conform(backend, self._read_validation_features(X))
        data = read_dataset(backend, features, y, weights, like=training)
        return self._for_loss(backend, loss, self._weigh(backend, data, training), offset, "_val")

    def _learn_table(self, X: Any) -> tuple[Any, Encoding]:
        dummies = DummyFeatures.of(X) if self._categorical_features is None else None
        return super()._learn_table(X) if dummies is None else (dummies, PLAIN)

    @property
    def _is_auto(self) -> bool:
        return isinstance(self.n_estimators, str)

    @property
    def _stops(self) -> bool:
        """Whether validation rows decide the number of rounds."""
        return self._is_auto or self.early_stopping_rounds is not None

    def _check_validation_arguments(
        self, X_val: Any, y_val: Any, weights: Any, offset: Any, offset_val: Any
    ) -> None:
        has_rows = X_val is not None
        if has_rows != (y_val is not None):
            raise ValueError("X_val and y_val must be passed together.")
        for name, value in {"sample_weight_val": weights, "offset_val": offset_val}.items():
            if value is not None and not has_rows:
                raise ValueError(f"{name} needs validation rows: pass X_val and y_val to fit.")
        if has_rows and (offset is None) != (offset_val is None):
            raise ValueError("With X_val, offset and offset_val must be passed together.")
        stops = self._stops
        if self.eval_metric is not None and not (stops or has_rows):
            raise ValueError(
                "eval_metric needs validation rows: pass X_val and y_val to fit, set "
                "early_stopping_rounds, or leave n_estimators='auto'."
            )
        for name, default in {
            "validation_fraction": "auto",
            "validation_split": "stratified",
        }.items():
            if getattr(self, name) != default and (has_rows or not stops):
                raise ValueError(
                    f"{name} needs rows to be held out, which takes early_stopping_rounds or "
                    "n_estimators='auto', and no X_val."
                )
        if not isinstance(self.validation_split, str) and self.validation_fraction != "auto":
            raise ValueError("validation_fraction has no effect on a splitter. Leave it at 'auto'.")

    def _earlier_model(self) -> Model | None:
        if self.warm_start and self._is_auto:
            raise ValueError("warm_start needs a whole number for n_estimators; got 'auto'.")
        if not self.warm_start or not hasattr(self, "_model"):
            return None
        if self.n_estimators < self._model.n_rounds:
            raise ValueError(
                f"n_estimators must be at least the {self._model.n_rounds} rounds that the model "
                f"has, under warm_start; got {self.n_estimators}."
            )
        if self.n_estimators == self._model.n_rounds:
            warnings.warn("warm_start adds no round unless n_estimators is raised.", stacklevel=4)
        return self._model

    def _stopping(self, loss: BaseLoss, home: Backend) -> Stopping:
        return Stopping(
            n_rounds=None if self._is_auto else int(self.n_estimators),
            sets_rate=self.learning_rate == "auto",
            patience=self.early_stopping_rounds,
            metrics=choose_metrics(self, loss, home),
            loss_metric=default_metric(loss) if self._is_auto else None,
            insists=self.validation_fraction != "auto" or self.early_stopping_rounds is not None,
        )

    def _hold_out(
        self, backend: Backend, loss: BaseLoss, data: Dataset, X: Any, y: Any, groups: Any
    ) -> HoldOut:
        """`split_by` describes the last three arguments."""
        how, share = self.validation_split, self.validation_fraction
        if isinstance(how, str):
            share = None if share == "auto" else float(share)
            hold_out = HoldOut.drawn(backend, data, loss.n_outputs, share, how == "last")
        else:
            folds = split_by(backend, how, data, X, y, groups)
            hold_out = HoldOut.of_splitter(folds, data.n_rows)
        return hold_out if self._is_auto else hold_out._replace(n_folds=1)

    def _for_loss(
        self, backend: Backend, loss: BaseLoss, data: Dataset, offset: ArrayLike, suffix: str
    ) -> Dataset:
        """Add the offset, lay the targets out as the kernels read them, and let the loss check."""
        xp = backend.xp
        offset = _read_offset(backend, loss, offset, data.n_given, f"offset{suffix}")
        if offset is not None and data.kept is not None:
            offset = xp.take(offset, data.kept, axis=1)
        target = xp.stack([data.target[k, :] for k in range(data.target.shape[0])])
        target = xp.astype(target, xp.float32) if data.classes else target
        data = data._replace(target=target, offset=offset, kept=None, n_dropped=0)
        loss.check(backend, data, f"y{suffix}")
        return data

    def _directions(self) -> np.ndarray:
        names = list(getattr(self, "feature_names_in_", []))
        return read_directions(self.monotonic_cst, names, self.n_features_in_)

    def _candidates(
        self,
        backend: Backend,
        loss: BaseLoss,
        data: Dataset,
        coding: Coding,
        earlier: Model | None,
        candidates: list[Settings],
    ) -> list[Candidate]:
        """Those settings, each with its bins."""
        if earlier is not None and not loss.is_like(earlier.loss):
            raise ValueError("warm_start needs the loss and the outputs of the earlier fit.")
        n_features, names = self.n_features_in_, list(getattr(self, "feature_names_in_", []))
        directions = self._directions()
        groups = read_groups(self.interaction_cst, names, n_features)
        if loss.is_softmax and directions.any():
            raise ValueError(
                "monotonic_cst has no meaning for more than two classes, whose probabilities "
                "cannot all rise together."
            )
        is_categorical = self._encoding.is_native(n_features)
        for feature, levels in self._encoding.categories.items():
            if directions[feature] and not levels.is_ordered:
                raise ValueError(
                    f"monotonic_cst has a direction for {names[feature] if names else feature!r}, "
                    "which is categorical: its levels have no order."
                )
        feature_metadata = np.column_stack(
            [np.arange(n_features), directions, is_categorical, groups]
        )
        seed = valid.draw_seed(self.random_state) if earlier is None else earlier.seed
        return with_bins(candidates, data, coding, backend, loss, feature_metadata, seed, earlier)

    @property
    def _given(self) -> dict[str, Any]:
        """The parameters among `Settings` that are not at "auto"."""
        values = {name: getattr(self, name, "auto") for name in Settings._fields}
        return {k: v for k, v in values.items() if not isinstance(v, str) or v != "auto"}

    def _keep(self, outcome: Outcome, earlier: Model | None) -> None:
        model, settings, evals, encoding = outcome[:4]
        if earlier is None and settings.quantile_shift is not None:
            model = model._replace(baseline=model.baseline + np.asarray(settings.quantile_shift))
        self._model, self.search_learning_rate_ = model, outcome.search_rate
        self._encoding = encoding or self._encoding
        if earlier is not None:
            before = self.evals_result_.get("validation", {})
            for name, values in evals.get("validation", {}).items():
                if len(before.get(name, [])) >= earlier.n_rounds:
                    values[:0] = before[name][: earlier.n_rounds]
        self.evals_result_ = evals
        names = [*auto.PLAIN, *["quantile_shift"] * (settings.quantile_shift is not None)]
        given = self._given
        self.auto_parameters_ = {k: getattr(settings, k) for k in names if k not in given}
        self.train_score_ = self._model.train_score
        self.n_estimators_ = self._model.n_rounds
        self.best_iteration_ = self.n_estimators_ - 1
