"""What the boosting estimators share."""

import sys
import warnings
from dataclasses import replace
from operator import length_hint
from typing import ClassVar, Self

import numpy as np

from gpuensemble.aliases import ArrayLike, TableLike
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.rules.splits import BITSET_WORDS, LAST_BIN
from gpuensemble.base import parameters as valid
from gpuensemble.base.constraints import check_directions, read_directions, read_groups
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.base.progress import Progress
from gpuensemble.base.streaming import Streaming, as_table, home_of, takes_dask
from gpuensemble.boosting import auto, parameters
from gpuensemble.boosting.categories import Orders
from gpuensemble.boosting.hold_out import HoldOut, split_by
from gpuensemble.boosting.linear_start import check_linear_start
from gpuensemble.boosting.loop import Plan
from gpuensemble.boosting.memory import within_limit
from gpuensemble.boosting.model import Checkpoint
from gpuensemble.boosting.predict import BoostedTrees, _read_offset
from gpuensemble.boosting.search import search_and_refit, search_on_validation
from gpuensemble.boosting.settings import Settings
from gpuensemble.boosting.stopping import Sets, StoppingRule
from gpuensemble.boosting.training import FitResult, boost, boost_with_hold_out, fill_in, make_plans
from gpuensemble.boosting.validation import EvalSet, ValidationSet, gather_sets
from gpuensemble.data.categories.encoder import CategoryEncoder
from gpuensemble.data.categories.order import settle_orders
from gpuensemble.data.copies import copies_in
from gpuensemble.data.dataset import Dataset, read_dataset
from gpuensemble.data.dummies import DummyFeatures
from gpuensemble.data.encoding import PLAIN, Encoding
from gpuensemble.data.groups import read_group_ids, with_groups
from gpuensemble.data.matrix import Features, Source
from gpuensemble.objectives.base import LOSSES, BaseLoss, task_of
from gpuensemble.objectives.custom import CustomLoss, CustomLossAdapter
from gpuensemble.objectives.eval_metric import choose_metrics

# A search takes about as long as this many rounds, and scoring this many rows as long as a tree.
AUTO_ROUNDS, VALIDATION_ROWS_PER_TREE = 150, 5_000


class GradientBoosting(parameters.BoostingParameters, BoostedTrees, Streaming):
    _valid: ClassVar[dict[str, valid.Valid]]  # of the parameters that not all boosters have
    _tasks: ClassVar[tuple[str, ...]]  # whose losses it takes
    # As for scikit-learn's splitters of groups: a fit is never worse for knowing them.
    __metadata_request__fit: ClassVar = {"groups": True}

    auto_parameters_: auto.Choices
    best_score_: float | None
    evals_result_: dict[str, dict[str, list[float]]]
    search_learning_rate_: float | None

    def _read(
        self, backend: Backend, X: Features, y: ArrayLike, weights: ArrayLike, goes_on: bool
    ) -> Dataset:
        raise NotImplementedError

    def _weigh(self, backend: Backend, data: Dataset, training: Dataset) -> Dataset:
        """Training or validation rows with their final weights, given the training rows."""
        return data

    @document(parameters.DOC)
    @all_or_nothing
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
        eval_set: EvalSet = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets. A classifier's columns, if it has several, are labels of 0 and 1.
        sample_weight : array-like of shape (n_samples,)
            A row of weight 0 is dropped, and whole weights count as repeated rows. Weights whose
            positive mean is below 1 are scaled up to it.
        groups : array-like of shape (n_samples,)
            Labels such as a patient's, if the model is to predict for new ones. A group's rows stay
            on one side wherever the fit divides its rows. So do copies of a row, unasked.
        X_val : array-like, data frame or sparse matrix of shape (n_val, n_features)
            Validation rows, on which `eval_metric` is measured after each round.
        y_val : array-like of shape (n_val,) or (n_val, n_outputs)
            Their targets.
        sample_weight_val : array-like of shape (n_val,)
            Their weights.
        offset_val : array-like of shape (n_val,) or (n_val, n_outputs)
            Their offsets, which they need if the training rows have some.
        eval_set : list or dict of tuples
            Several validation sets, each ``(X, y)``, perhaps followed by `sample_weight` and
            `offset`. A dict names them; a list's are "validation_0" and so on. `X_val` counts as
            the last. The last that is not the training `X` itself decides when to stop.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_parameters()
        last = ValidationSet(X_val, y_val, sample_weight_val, offset_val)
        sets, training_sets = self._validation_sets(X, offset, eval_set, last)
        earlier = self._earlier_model()
        is_warm, holds_out = earlier is not None, self._stops and not sets
        with Progress(self) as progress:
            features, y, sample_weight = self._read_training_rows(X, y, sample_weight, is_warm)
            backend, home = features.choose_backend(self.device, self.n_jobs), home_of(X, features)
            with backend.active():
                placed = (
                    features if self._finds_copies(holds_out) else features.for_binning(backend)
                )
                given = self._read(backend, placed, y, sample_weight, is_warm)
                loss = self._choose_loss(given, earlier)
                self._set_initial_score(loss)
                n_trees = self._cost(loss, sets)
                backend = given.features.for_work(backend, "boosting", n_trees)
                metrics = choose_metrics(self, loss, home) if holds_out or sets else {}
                data = self._weigh(backend, given, given)
                data, groups = self._group(backend, data, groups, holds_out)
                as_given = as_table(X, features), y, groups
                hold_out = self._hold_out(backend, loss, data, *as_given) if holds_out else None
                candidates = self._candidates(loss, data, earlier)
                data = self._within_limit(backend, loss, data, hold_out, sets, candidates)
                data = _for_loss(backend, loss, data, offset, "")
                orders, encoder = self._encode_categories_for(backend, loss, data)
                hold_out = hold_out and hold_out._replace(encoder=encoder)
                validation = self._read_sets(backend, loss, given, sets)
                del y, sample_weight, groups, features, placed, given, as_given
                metadata = self._feature_metadata(loss)
                seed = valid.draw_seed(self.random_state) if earlier is None else earlier.seed
                plans = make_plans(backend, loss, data, candidates, orders, metadata, seed, earlier)
                n_rounds = None if self._is_auto else int(self.n_estimators)
                stopping = StoppingRule(
                    n_rounds, self.early_stopping_rounds, metrics, progress, training_sets
                )
                self._keep(self._train(plans, stopping, data, validation, hold_out), earlier)
        self.device_ = data.features.device_name(backend)
        return self

    def _finds_copies(self, holds_out: bool) -> bool:
        """A fit that divides or counts its rows must know which are copies."""
        return holds_out or self._is_auto or bool(self._encoding.categories)

    def _group(
        self, backend: Backend, data: Dataset, groups: ArrayLike, holds_out: bool
    ) -> tuple[Dataset, np.ndarray | None]:
        """Mark the rows that must stay together. Also return the ids of the user's groups."""
        if groups is not None:
            groups = read_group_ids(groups, data.n_given, data.kept_on_host())
        if self._finds_copies(holds_out):
            data = with_groups(backend, data, groups, copies_in(data))
        return data, groups

    def _within_limit(
        self,
        backend: Backend,
        loss: BaseLoss,
        data: Dataset,
        hold_out: HoldOut | None,
        sets: dict[str, ValidationSet],
        candidates: list[Settings],
    ) -> Dataset:
        if self.memory_limit is None:
            return data
        # The first candidate has most columns.
        sizes = sum(len(rows.y) for rows in sets.values()), candidates[0].max_bins
        return within_limit(backend, data, self._encoding, loss, hold_out, *sizes)

    def _read_sets(
        self, backend: Backend, loss: BaseLoss, training: Dataset, sets: dict[str, ValidationSet]
    ) -> Sets:
        read = {}
        for name, rows in sets.items():
            try:
                read[name] = self._read_validation(backend, loss, training, rows)
            except (TypeError, ValueError) as error:
                if name != "validation":
                    error.add_note(f"X_val, y_val and the like stand for eval_set[{name!r}].")
                raise
        return read

    def _read_validation(
        self, backend: Backend, loss: BaseLoss, training: Dataset, rows: ValidationSet
    ) -> Dataset:
        features = training.features.conform(backend, self._read_validation_features(rows.X))
        data = read_dataset(backend, features, rows.y, rows.sample_weight, like=training)
        if rows.groups is not None:
            data = self._with_queries(backend, data, rows.groups, "groups_val")
        return _for_loss(backend, loss, self._weigh(backend, data, training), rows.offset, "_val")

    def _with_queries(
        self, backend: Backend, data: Dataset, groups: ArrayLike, name: str
    ) -> Dataset:
        raise ValueError(f"The validation rows of {type(self).__name__} take no groups.")

    def _train(
        self,
        plans: list[Plan],
        stopping: StoppingRule,
        data: Dataset,
        validation: Sets,
        hold_out: HoldOut | None,
    ) -> FitResult:
        sets_rate = self.learning_rate == "auto"
        if self._is_auto and validation:
            return search_on_validation(plans, stopping, data, validation, sets_rate)
        if hold_out is None:
            return boost(plans[0], stopping, data, validation)
        if self._is_auto:
            return search_and_refit(plans, stopping, data, hold_out, sets_rate)
        return boost_with_hold_out(plans[0], stopping, data, hold_out)

    def _cost(self, loss: BaseLoss, sets: dict[str, ValidationSet]) -> int:
        """The trees that a fit counts as, for `Backend.for_work`."""
        n_rounds = AUTO_ROUNDS if self._is_auto else int(self.n_estimators)
        n_validation = sum(
            sys.maxsize if isinstance(X, Source) else length_hint(y) for X, y, *_ in sets.values()
        )
        return n_rounds * loss.n_outputs * (1 + n_validation // VALIDATION_ROWS_PER_TREE)

    @property
    def state_(self) -> Checkpoint:
        """The trees, and what a warm start needs. `gpuensemble.io` reads and sets it."""
        self._check_fitted()
        return self._model

    @state_.setter
    def state_(self, model: Checkpoint) -> None:
        self._model, self.train_score_ = model, model.train_score
        self.n_estimators_, self.best_iteration_ = model.n_rounds, model.n_rounds - 1

    @property
    def _is_auto(self) -> bool:
        return isinstance(self.n_estimators, str)

    @property
    def _stops(self) -> bool:
        """Whether validation rows decide the number of rounds."""
        return self._is_auto or self.early_stopping_rounds is not None

    @property
    def _given(self) -> auto.Choices:
        """The parameters among `Settings` that are not at "auto"."""
        values = {name: getattr(self, name, "auto") for name in Settings._fields}
        return {k: v for k, v in values.items() if not isinstance(v, str) or v != "auto"}

    def _check_parameters(self) -> None:
        losses = [loss for task in self._tasks for loss in LOSSES[task].values()]
        names = valid.one_of(*dict.fromkeys(loss.name for loss in losses)) | parameters.CUSTOM_LOSS
        valid.check_parameters(self, {"loss": names} | self._valid | parameters.VALID)
        for loss in losses:
            for name in (name for name in loss.options if getattr(self, name) is not None):
                valid.check_parameters(self, {name: loss.options[name] | valid.NONE})
                if self.loss != loss.name:
                    raise ValueError(f"{name} is for loss={loss.name!r}; got loss={self.loss!r}.")

    def _validation_sets(
        self, X: TableLike, offset: ArrayLike, eval_set: EvalSet, last: ValidationSet
    ) -> tuple[dict[str, ValidationSet], list[str]]:
        """The sets by name, and the names of those in `eval_set` that are the training rows."""
        is_given = eval_set is not None or any(x is not None for x in last)
        sets = gather_sets(eval_set, last, offset is not None) if is_given else {}
        self._check_validation_parameters(has_rows=bool(sets))
        training = [name for name, rows in sets.items() if rows.X is X and name != "validation"]
        if self._is_auto and 0 < len(training) == len(sets):
            raise ValueError(
                "eval_set has only the training rows, which cannot tell when to stop. Add other "
                "rows, or set n_estimators to a number."
            )
        return sets, training

    def _check_validation_parameters(self, has_rows: bool) -> None:
        if self.eval_metric is not None and not (self._stops or has_rows):
            raise ValueError(
                "eval_metric needs validation rows: pass X_val and y_val to fit, set "
                "early_stopping_rounds, or leave n_estimators='auto'."
            )
        for name in ("validation_fraction", "validation_split"):
            is_set = getattr(self, name) != getattr(parameters.BoostingParameters, name)
            if is_set and (has_rows or not self._stops):
                raise ValueError(
                    f"{name} needs rows to be held out, which takes early_stopping_rounds or "
                    "n_estimators='auto', and no X_val or eval_set."
                )
        if not isinstance(self.validation_split, str) and self.validation_fraction != "auto":
            raise ValueError("validation_fraction has no effect on a splitter. Leave it at 'auto'.")

    def _earlier_model(self) -> Checkpoint | None:
        for name in "warm_start", "learning_rate_schedule":
            if getattr(self, name) and self._is_auto:
                raise ValueError(f"{name} needs a whole number for n_estimators; got 'auto'.")
        if not self.warm_start or not hasattr(self, "_model"):
            return None
        if self._trees.nodes.sets.shape[1] > BITSET_WORDS:
            raise ValueError(
                "warm_start cannot go on from an imported model whose splits tell more than "
                f"{LAST_BIN - 1} categories of a feature apart."
            )
        if int(self.n_estimators) < self._model.n_rounds:
            raise ValueError(
                f"n_estimators must be at least the {self._model.n_rounds} rounds that the model "
                f"has, under warm_start; got {self.n_estimators}."
            )
        if self.n_estimators == self._model.n_rounds:
            warnings.warn("warm_start adds no round unless n_estimators is raised.", stacklevel=4)
        return self._model

    def _learn_table(self, X: TableLike) -> tuple[TableLike, Encoding]:
        dummies = DummyFeatures.of(X) if self._categorical_features is None else None
        return super()._learn_table(X) if dummies is None else (dummies, PLAIN)

    def _set_initial_score(self, loss: BaseLoss) -> None:
        if self.initial_score is None:
            return
        if np.size(self.initial_score) not in (1, loss.n_outputs):
            raise ValueError(
                f"initial_score has {np.size(self.initial_score)} entries, but the model has "
                f"{loss.n_outputs} raw score(s)."
            )
        loss.initial_score = np.full(loss.n_outputs, self.initial_score, dtype=np.float64)

    def _choose_loss(self, data: Dataset, earlier: Checkpoint | None) -> BaseLoss:
        task = task_of(data.classes)
        n_outputs = len(data.classes[0]) if task == "multiclass" else data.target.shape[0]
        loss: BaseLoss
        if isinstance(self.loss, CustomLoss):
            loss = CustomLossAdapter(self.loss, task, n_outputs)
        elif kind := LOSSES[task].get(self.loss):
            options = {k: v for k in kind.options if (v := getattr(self, k)) is not None}
            loss = kind.create(n_outputs, options)
        else:
            (other,) = set(self._tasks) - {task}
            raise ValueError(
                f"Only {other} classification is supported by loss={self.loss!r}; "
                f"y has {len(data.classes[0])} classes."
            )
        if earlier is not None and not loss.is_like(earlier.loss):
            raise ValueError("warm_start needs the loss and the outputs of the earlier fit.")
        return loss

    def _hold_out(
        self, backend: Backend, loss: BaseLoss, data: Dataset, *for_splitter: ArrayLike
    ) -> HoldOut:
        how, fraction = self.validation_split, self.validation_fraction
        if isinstance(how, str):
            hold_out = HoldOut.drawn(backend, data, loss.n_outputs, fraction, how == "last")
        else:
            hold_out = HoldOut.of_splitter(split_by(backend, how, data, *for_splitter), data.n_rows)
        is_required = fraction != "auto" or self.early_stopping_rounds is not None
        n_folds = hold_out.n_folds if self._is_auto else 1
        return hold_out._replace(n_folds=n_folds, is_required=is_required)

    def _candidates(
        self, loss: BaseLoss, data: Dataset, earlier: Checkpoint | None
    ) -> list[Settings]:
        """The settings that the fit may try. A whole number of rounds has just one."""
        kept, given = {} if earlier is None else self.auto_parameters_, self._given
        if self.initial_score is not None:
            given = {"linear_start": 0.0, **given}
        if given.get("linear_start"):
            check_linear_start(loss, data.features.shape[1])
        return fill_in(
            given,
            [one | {k: kept[k] for k in one if k in kept} for one in self._defaults(loss, data)],
        )

    def _defaults(self, loss: BaseLoss, data: Dataset) -> list[auto.Choices]:
        if not self._is_auto:
            return [auto.PLAIN]
        weight = data.weights.total(data.n_rows) / data.n_rows
        return auto.candidates(*data.features.shape, loss, data.n_copies, weight)

    def _encode_categories_for(
        self, backend: Backend, loss: BaseLoss, data: Dataset
    ) -> tuple[Orders, CategoryEncoder | None]:
        """Write the codes of the categories into the features."""
        if not self._encoding.categories:
            return {}, None
        constrained = np.flatnonzero(self._directions()).tolist()
        encoding = settle_orders(backend, data, self._encoding, constrained)
        responses = loss.category_responses(backend, data)
        encoder = CategoryEncoder(backend, data, encoding, responses, "boosting")
        self._encoding, orders = encoder.encode(data.features)
        return orders, encoder

    def _directions(self) -> np.ndarray:
        if self.monotonic_cst is None:
            return np.zeros(self.n_features_in_, dtype=np.int64)
        names = list(getattr(self, "feature_names_in_", []))
        return read_directions(self.monotonic_cst, names, self.n_features_in_)

    def _feature_metadata(self, loss: BaseLoss) -> np.ndarray:
        n_features, names = self.n_features_in_, list(getattr(self, "feature_names_in_", []))
        directions = self._directions()
        columns = [np.arange(n_features), directions, np.zeros(n_features, dtype=np.bool_)]
        if self._encoding.categories:
            columns[-1] = self._encoding.is_native(n_features)
        if self.interaction_cst is not None:
            columns.append(read_groups(self.interaction_cst, names, n_features))
        if self.monotonic_cst is not None:
            check_directions(directions, names, self._encoding, loss.is_softmax)
        return np.column_stack(columns)

    def _keep(self, result: FitResult, earlier: Checkpoint | None) -> None:
        """Set the fitted attributes."""
        model, settings, given = result.model, result.plan.settings, self._given
        if earlier is None and settings.quantile_shift is not None:
            model = replace(model, baseline=model.baseline + np.asarray(settings.quantile_shift))
        for own, history in result.evals.items():
            before = {} if earlier is None else self.evals_result_.get(own, {})
            for name, values in history.items():
                if earlier is not None and len(before.get(name, [])) >= earlier.n_rounds:
                    values[:0] = before[name][: earlier.n_rounds]
        self.state_ = replace(model, keeps_axis=np.ndim(getattr(self, "quantile", 0)) == 1)
        self._encoding = result.encoding or self._encoding
        self.evals_result_, self.search_learning_rate_ = result.evals, result.search_rate
        self.best_score_ = result.best_score
        names = [*auto.PLAIN, *["quantile_shift"] * (settings.quantile_shift is not None)]
        self.auto_parameters_ = {k: getattr(settings, k) for k in names if k not in given}


def _for_loss(
    backend: Backend, loss: BaseLoss, data: Dataset, offset: ArrayLike, suffix: str
) -> Dataset:
    """Add the offset, lay the targets out as the kernels read them, and let the loss check."""
    xp = backend.xp
    if offset is not None:
        offset = _read_offset(backend, loss, offset, data.n_given, f"offset{suffix}")
        offset = offset if data.kept is None else xp.take(offset, data.kept, axis=1)
    target = xp.stack([data.target[k, :] for k in range(data.target.shape[0])])
    target = xp.astype(target, xp.float32) if data.classes else target
    data = data._replace(target=target, offset=offset, kept=None, n_dropped=0)
    loss.check(backend, data, f"y{suffix}")
    return data
