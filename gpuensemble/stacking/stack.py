"""What the two stacking estimators share."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import TransformerMixin, clone, is_classifier
from sklearn.utils import Bunch, Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_is_fitted

from gpuensemble.aliases import Array, ArrayLike, EstimatorLike, TableLike
from gpuensemble.backends.dlpack import like
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.base import parameters as valid
from gpuensemble.base.docstrings import document
from gpuensemble.base.estimator import Estimator, all_or_nothing
from gpuensemble.base.foreign import empty_answer
from gpuensemble.base.progress import Progress
from gpuensemble.base.sklearn_private import LayeredDiagram
from gpuensemble.data.arrays import as_vector
from gpuensemble.data.encoding import Encoding
from gpuensemble.data.frames import is_frame
from gpuensemble.data.records import is_records
from gpuensemble.data.weights import read_weights
from gpuensemble.stacking import tables
from gpuensemble.stacking.combiners.base import Combiner, row_weights
from gpuensemble.stacking.folds import CrossValidation, make_folds
from gpuensemble.stacking.members import (
    FitArguments,
    FitData,
    FittedModel,
    HostCache,
    PredictionReader,
    StackMember,
    fit_model,
    row_arguments,
    take_arguments,
)
from gpuensemble.stacking.named import DROP, NamedMembers
from gpuensemble.stacking.out_of_fold import Coverage, MemberSpec, fit_members
from gpuensemble.stacking.results import OutOfFoldResults
from gpuensemble.stacking.tables import as_table, on_host, table_backend, take

X_DOC = """
Parameters
----------
X : array-like, data frame or sparse matrix with n_samples rows
    Whatever the members take.
"""


class StackState(NamedTuple):
    """A fitted stack, but for its final estimator."""

    members: dict[str, StackMember]  # those that are not dropped
    widths: list[int]  # how many columns each gives
    passed: list[int]  # the columns of X that the final estimator also gets
    names: list[str]  # of all the members
    refit: bool
    needs_dense: bool


class Stack(LayeredDiagram, TransformerMixin, OutOfFoldResults, NamedMembers):
    _valid: ClassVar[dict[str, valid.Valid]]
    _default_final: ClassVar[Callable[[], EstimatorLike]]
    # The stack itself drops the rows of weight 0, and splits by the groups.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"sample_weight": True, "groups": True}

    final_estimator: EstimatorLike
    cv: CrossValidation
    passthrough: tables.Passthrough
    refit: bool
    feature_names_in_: np.ndarray

    def _check_kinds(self) -> None:
        """Refuse members and a final estimator that are for another task."""
        raise NotImplementedError

    def _read_target(
        self, backend: Backend, y: ArrayLike, n_rows: int, kept: Array | None
    ) -> Array:
        """What the members learn, for each given row."""
        raise NotImplementedError

    def _reader(self, name: str, template: EstimatorLike) -> PredictionReader:
        raise NotImplementedError

    def _check_held_out(self, y: Array) -> None:
        """Refuse a target from which the final estimator could not learn the task."""

    def _final_template(self) -> EstimatorLike:
        return type(self)._default_final() if self.final_estimator is None else self.final_estimator

    @property
    def _is_prefit(self) -> bool:
        return isinstance(self.cv, str)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        readers = list(self._templates().values())
        final = self._final_template()
        if self.passthrough is not False and valid.is_estimator(final) and not combiners_in(final):
            readers.append(final)
        inputs = [get_tags(reader).input_tags for reader in readers]
        tags.input_tags.allow_nan = all(each.allow_nan for each in inputs)
        tags.input_tags.sparse = all(each.sparse for each in inputs)
        tags.input_tags.pairwise = bool(inputs) and all(each.pairwise for each in inputs)
        return tags

    def _diagram_rows(self) -> list[list[tuple[str, EstimatorLike]]]:
        return [self._pairs(), [("final_estimator", self._final_template())]]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "final_estimator_")

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():  # scikit-learn's check gathers the members' tags first
            check_is_fitted(self)

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how scikit-learn's metadata reaches the stack's estimators.

        Returns
        -------
        routing : MetadataRouter
            `fit` routes to the members, and `predict` to the final estimator.
        """
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        fits = MethodMapping().add(caller="fit", callee="fit")
        predicts = MethodMapping().add(caller="predict", callee="predict")
        # With routing off, RidgeCV and its scorer ask each other for their requests without end.
        with config_context(enable_metadata_routing=True):
            router.add(method_mapping=fits, **self._templates())
            return router.add(method_mapping=predicts, final_estimator=self._final_template())

    @document(X_DOC)
    @all_or_nothing
    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        **metadata: ArrayLike,
    ) -> Self:
        """Fit the members, and the final estimator to their out-of-fold predictions.

        If that fails or is interrupted, the stack stays as it was.

        Parameters
        ----------
        y : array-like of shape (n_samples,)
            The targets. A classifier also takes columns of 0 and 1, if all its estimators do.
        sample_weight : array-like of shape (n_samples,)
            For every fit. A row of weight 0 is dropped.
        groups : array-like of shape (n_samples,)
            For the splitter, and for estimators that make folds of their own.
        **metadata : dict
            For the members that request it, if scikit-learn's metadata routing is enabled.

        Returns
        -------
        self : object
            The fitted stack.
        """
        self._check_members()
        valid.check_parameters(self, self._valid)
        self._check_kinds()
        with Progress(self) as progress:
            X = self._read_table(X, y)
            backend, n_rows = table_backend(X), X.shape[0]
            with backend.active():
                positive, rows = read_weights(sample_weight, "sample_weight", n_rows, backend)
                target = self._read_target(backend, y, n_rows, rows)
                kept, weights = None if rows is None else backend.to_host(rows), None
                numbers = take(np.arange(n_rows), kept)
                if sample_weight is not None:
                    weights = row_weights(backend, positive, len(numbers))
            if groups is not None:
                groups = on_host(as_vector(groups, "groups", n_rows))
            data = FitData(HostCache(take(X, kept)), HostCache(take(target, kept)), numbers)
            by_row = weights, take(groups, kept)
            specs = self._member_specs(*by_row, take_arguments(metadata, n_rows, kept))
            final = row_arguments("final_estimator", self._final_template(), *by_row)
            if self._is_prefit:
                if not self.refit or (groups is not None and "groups" not in final):
                    raise ValueError(
                        "With cv='prefit' there are no folds for refit=False or groups."
                    )
                covered, fitted = None, [_take_as_fitted(spec, data.X) for spec in specs]
            else:
                stratify = is_classifier(self) and target.ndim == 1
                folds = make_folds(self.cv, X, target, groups, kept, stratify)
                coverage = Coverage(folds, len(numbers))
                covered = None if len(coverage.rows) == len(numbers) else coverage.rows
                self._check_held_out(take(data.y.values, covered))
                settings = bool(self.refit), self.n_jobs, progress
                fitted = list(fit_members(specs, data, folds, coverage, *settings))
            members, columns = zip(*fitted, strict=True)
            by_name = dict(zip(self._templates(), members, strict=False))
            widths, names = [part.shape[1] for part in columns], list(dict(self._pairs()))
            self.state_ = StackState(by_name, widths, self._passed, names, bool(self.refit), False)
            self._record_out_of_fold(columns, data, weights, covered, n_rows)
            self._fit_final(columns, data, final, covered)
        return self

    def _read_table(self, X: TableLike, y: ArrayLike) -> TableLike:
        self._refuse_dask(X, "X", "fit")
        X = as_table(X, fitting=True)
        self._note_labels(X, y)
        self.__dict__.pop("n_features_in_", None)
        if len(X.shape) > 1:
            self.n_features_in_ = X.shape[1]
        if self.passthrough is not False and len(X.shape) != 2:
            raise ValueError(f"passthrough needs X to be a 2D table; got shape {X.shape}.")
        names = list(getattr(self, "feature_names_in_", []))
        self._passed = tables.find_columns(self.passthrough, names, X.shape[-1])
        self.__dict__.pop("_encoding", None)
        if self.final_estimator is None and self._passed and is_frame(X):
            self._encoding = tables.number_formats(X, self._passed)
        return X

    def _member_specs(
        self, weights: Array, groups: ArrayLike, metadata: FitArguments
    ) -> list[MemberSpec]:
        templates = self._templates()
        is_routed = get_config()["enable_metadata_routing"]
        if metadata and (self._is_prefit or not is_routed):
            raise ValueError(
                f"fit got {sorted(metadata)}, which only members that it fits could take, after "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        if self._is_prefit:
            arguments: dict[str, FitArguments] = {name: {} for name in templates}
        elif is_routed:
            given = {"sample_weight": weights, "groups": groups}
            given = {key: value for key, value in given.items() if value is not None}
            routed = process_routing(self, "fit", **given, **metadata)
            arguments = {name: dict(routed[name]["fit"]) for name in templates}
        else:
            arguments = {
                name: row_arguments(f"Member {name!r}", template, weights, groups)
                for name, template in templates.items()
            }
        return [
            MemberSpec(self._reader(f"member {name!r}", template), template, arguments[name])
            for name, template in templates.items()
        ]

    @property
    def state_(self) -> StackState:
        """The fitted members. `gpuensemble.io` reads and sets it."""
        names, refit = list(self.named_estimators_), not isinstance(self.estimators_[0], list)
        return StackState(
            self._members, self._widths, self._passed, names, refit, self._needs_dense
        )

    @state_.setter
    def state_(self, state: StackState) -> None:
        self._members, self._widths, self._passed, names, refit, self._needs_dense = state
        self._oof_predictions = None
        fitted = {
            name: member.models[0].estimator if refit else [m.estimator for m in member.models]
            for name, member in self._members.items()
        }
        self.estimators_ = list(fitted.values())
        self.named_estimators_ = Bunch(**{name: fitted.get(name, DROP) for name in names})
        self.stack_method_ = [member.reader.method for member in self._members.values()]

    def _fit_final(
        self,
        columns: Sequence[Array],
        data: FitData,
        arguments: FitArguments,
        rows: np.ndarray | None,
    ) -> None:
        template = clone(self._final_template())
        combiners = combiners_in(template)
        for combiner in combiners:
            if combiner.n_members not in (None, len(self._members)):
                raise ValueError(
                    f"The combiner has n_members={combiner.n_members}, but the stack has "
                    f"{len(self._members)}. Leave it unset."
                )
            combiner.n_members = len(self._members)
        self._needs_dense = bool(combiners)
        X = self._join(columns, take(data.X.values, rows) if self._passed else None)
        meta = FitData(HostCache(X), HostCache(take(data.y.values, rows)), np.arange(X.shape[0]))
        arguments = take_arguments(arguments, len(data.columns), rows)
        self.final_estimator_ = fit_model(template, meta, arguments, None).estimator

    def _join(self, columns: Sequence[Array], X: TableLike) -> TableLike:
        with (backend := table_backend(columns[0])).active():
            predictions = backend.xp.concat(columns, axis=1)
        if not self._passed:
            return predictions
        names = self._names_out(self._names_in())
        # The default final estimator is linear, and takes nothing but numbers.
        as_numbers = self._encoding if self.final_estimator is None else None
        return tables.join(predictions, X, self._passed, names, self._needs_dense, as_numbers)

    def _read_for_prediction(self, X: TableLike) -> TableLike:
        self._refuse_dask(X, "X", "prediction")
        if is_records(X) and hasattr(self, "n_features_in_"):
            X = self._match_columns(X, "X").as_table()
        elif is_records(X) and not isinstance(X, list | tuple):  # the members read dicts
            X = [X]
        X = as_table(X)
        if hasattr(self, "n_features_in_"):
            if len(X.shape) == 1:
                raise ValueError(f"X should be a 2D array; got shape {X.shape}. Reshape your data.")
            X = self._match_columns(X, "X")
            self._check_width(X.shape[1], "X")
            if not self._is_probe(X):
                self._check_all_seen(X)
        return X

    def _encodings(self) -> Iterator[tuple[Encoding, np.ndarray | None]]:
        for member in self._members.values():
            for estimator, _ in member.models:
                yield from estimator._encodings() if isinstance(estimator, Estimator) else ()

    def _no_rows(self, X: TableLike, answer: np.ndarray) -> tuple[Backend, Array]:
        with (backend := self._home(X)).active():
            return backend, backend.from_host(answer)

    def _meta_features(self, X: TableLike) -> TableLike:
        source = HostCache(X)
        return self._join([member.columns(source) for member in self._members.values()], X)

    @document(X_DOC)
    def transform(self, X: TableLike) -> TableLike:
        """Compute the final estimator's input.

        Returns
        -------
        X_meta : array, data frame or sparse matrix with n_samples rows
            The members' predictions, then the columns that are passed through.
        """
        self._check_fitted()
        if self._is_empty(X):
            return like(self._no_rows(X, np.empty((0, len(self.get_feature_names_out()))))[1], X)
        return like(self._meta_features(self._read_for_prediction(X)), X)

    def _call_final(self, method: str, X: TableLike, **arguments: object) -> tuple[Backend, Array]:
        """Where X lives, and the output of the final estimator, wherever that is."""
        self._check_fitted()
        if self._is_empty(X):
            classes = list(self.columns_.classes)
            return self._no_rows(X, empty_answer(method, classes, len(classes) or 1))
        X, final = self._read_for_prediction(X), self.final_estimator_
        meta = HostCache(self._meta_features(X)).read_by(final)
        return table_backend(X), getattr(final, method)(meta, **arguments)

    def _names_out(self, names_in: list[str]) -> list[str]:
        names = [
            f"{type(self).__name__.lower()}_{name}{i if width > 1 else ''}"
            for name, width in zip(self._members, self._widths, strict=True)
            for i in range(width)
        ]
        passed = [names_in[column] for column in self._passed]
        # In a cascade, X may hold the columns of a stack whose members have the same names.
        while not set(names).isdisjoint(passed):
            names = [f"{name}_" for name in names]
        return names + passed

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Name the columns of `transform`.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the columns of X. None takes those of the fit, or else x0, x1, ...

        Returns
        -------
        feature_names_out : ndarray of str
            ``stackingclassifier_<member>`` and the like, then the names passed through.
        """
        self._check_fitted()
        return np.array(self._names_out(self._names_in(input_features)), dtype=object)


def combiners_in(final: EstimatorLike) -> list[Combiner]:
    """The final estimator if it is a combiner, or those that it wraps, as a search does."""
    if isinstance(final, Stack):
        return []
    return [part for part in (final, *final.get_params().values()) if isinstance(part, Combiner)]


def _take_as_fitted(spec: MemberSpec, X: HostCache) -> tuple[StackMember, Array]:
    check_is_fitted(
        spec.template, msg=f"cv='prefit' needs fitted members, and {spec.reader.name} is not."
    )
    member = StackMember(spec.reader, [FittedModel(spec.template, None)])
    return member, member.columns(X)
