"""scikit-learn's routing of metadata to the members of a bagging estimator."""

import copy
from dataclasses import replace
from typing import Self

from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if

from gpuensemble.aliases import Array, ArrayLike, TableLike
from gpuensemble.bagging.estimators import _Bagging
from gpuensemble.base.estimator import all_or_nothing
from gpuensemble.forest.meta import is_grown

METHODS = "fit", "predict", "predict_proba", "predict_log_proba", "decision_function"


class RoutingBagging(_Bagging):
    def _callee(self, caller: str) -> str:
        """The members' method that stands behind one of the ensemble's."""
        if not caller.startswith("predict"):
            return caller
        averages = self.voting == "soft" and hasattr(self._given_estimator(), "predict_proba")
        return "predict_proba" if averages else "predict"

    def get_metadata_routing(self) -> MetadataRouter:
        """Describe how metadata reaches the members."""
        mapping = MethodMapping()
        for caller in METHODS:
            mapping.add(caller=caller, callee=self._callee(caller))
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(estimator=self._given_estimator(), method_mapping=mapping)

    def _route(self, caller: str, metadata: dict[str, ArrayLike]) -> dict[str, ArrayLike]:
        if not get_config()["enable_metadata_routing"]:
            raise ValueError(
                f"{caller} got {sorted(metadata)}, which only the members could take, after "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        if is_grown(self._given_estimator()):
            raise ValueError(f"{caller} got {sorted(metadata)}, but trees take no metadata.")
        return dict(process_routing(self, caller, **metadata)["estimator"][self._callee(caller)])

    def _call(self, method: str, X: TableLike, metadata: dict[str, ArrayLike]) -> Array:
        model = self
        if metadata:
            self._check_fitted()
            model, routed = copy.copy(self), self._route(method, metadata)
            model._members = replace(self._members, metadata=routed)
        return getattr(super(RoutingBagging, model), method)(X)

    @all_or_nothing
    def fit(
        self, X: TableLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: ArrayLike
    ) -> Self:
        """Fit the members, with any metadata that they request."""
        self._fit_metadata = metadata and self._route("fit", metadata)
        super().fit(X, y, sample_weight)
        del self._fit_metadata
        return self

    def predict(self, X: TableLike, **metadata: ArrayLike) -> Array:
        """Predict the class or target of each row."""
        return self._call("predict", X, metadata)


class RoutingBaggingClassifier(RoutingBagging):
    def predict_proba(self, X: TableLike, **metadata: ArrayLike) -> Array:
        """Predict class probabilities."""
        return self._call("predict_proba", X, metadata)

    def predict_log_proba(self, X: TableLike, **metadata: ArrayLike) -> Array:
        """Predict their logarithms."""
        return self._call("predict_log_proba", X, metadata)

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: TableLike, **metadata: ArrayLike) -> Array:
        """Average the members' decision functions."""
        return self._call("decision_function", X, metadata)
