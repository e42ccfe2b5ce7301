"""An estimator whose `estimators` are a list of names and estimators."""

from collections.abc import Sequence
from typing import Any, Self

from sklearn.utils import Bunch

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid
from gpuensemble.base.estimator import Estimator

DROP = "drop"
NamedEstimators = Sequence[tuple[str, EstimatorLike]]


def _is_pair(x: object) -> bool:
    if not (isinstance(x, tuple | list) and len(x) == 2 and isinstance(x[0], str)):
        return False
    return valid.one_of(DROP).holds(x[1]) or valid.is_estimator(x[1])


PAIRS = valid.Valid(
    "a list of pairs of a name and an estimator or 'drop'",
    lambda x: isinstance(x, list | tuple) and all(map(_is_pair, x)),
)


class NamedMembers(Estimator):
    """Its members are parameters by their names, and theirs are `name__parameter`."""

    estimators: NamedEstimators

    def _pairs(self) -> list[tuple[str, EstimatorLike]]:
        # Parameters are validated by `fit`; until then, anything must be possible to get and set.
        return (
            [(name, one) for name, one in self.estimators] if PAIRS.holds(self.estimators) else []
        )

    def _templates(self) -> dict[str, EstimatorLike]:
        """The members that are not dropped."""
        return {name: member for name, member in self._pairs() if not isinstance(member, str)}

    def _check_members(self) -> None:
        valid.check_parameters(self, {"estimators": PAIRS})
        names, reserved = [name for name, _ in self._pairs()], self.get_params(deep=False)
        if bad := [n for n in names if names.count(n) > 1 or "__" in n or n in reserved]:
            raise ValueError(
                "The names in estimators must differ from each other and from the stack's "
                f"parameters, and have no '__'; got {bad}."
            )
        if not self._templates():
            raise ValueError("estimators must have at least one estimator that is not 'drop'.")

    @property
    def named_estimators(self) -> Bunch:
        """The members as given, by name."""
        return Bunch(**dict(self._pairs()))

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters.

        Parameters
        ----------
        deep : bool, default=True
            Whether to add the members by name, and their parameters as ``name__parameter``.

        Returns
        -------
        params : dict
            The values by name.
        """
        parameters = super().get_params(deep)
        if deep:
            parameters = dict(self._pairs()) | parameters
            for name, member in self._templates().items():
                parameters |= {f"{name}__{k}": v for k, v in member.get_params().items()}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set the parameters.

        Parameters
        ----------
        **parameters : dict
            Any that `get_params` lists. A member may be replaced, or set to "drop".

        Returns
        -------
        self : object
            The estimator.
        """
        self.estimators = parameters.pop("estimators", self.estimators)
        if any(name in parameters for name, _ in self._pairs()):
            self.estimators = [(name, parameters.pop(name, old)) for name, old in self._pairs()]
        return super().set_params(**parameters)
