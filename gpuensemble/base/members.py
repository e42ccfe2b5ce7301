"""An ensemble as the sequence of its members."""

from collections.abc import Iterator

from gpuensemble.aliases import EstimatorLike


class MemberSequence:
    """`len`, indexing and iteration over `estimators_`."""

    @property
    def estimators_(self) -> EstimatorLike:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.estimators_)

    def __getitem__(self, index: int | slice) -> EstimatorLike:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[EstimatorLike]:
        return iter(self.estimators_)

    def __bool__(self) -> bool:
        """Fitted or not, so that `estimator or default` works."""
        return True
