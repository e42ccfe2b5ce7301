"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Around imports: if one is missing, say which of gpuensemble's extras brings it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name}, which is not installed. Install gpuensemble with its "
            f'"{extra}" extra: in a clone, pip install ".[{extra}]".',
            name=error.name,
        ) from error
