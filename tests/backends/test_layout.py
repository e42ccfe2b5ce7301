"""The three backends mirror each other."""

from pathlib import Path

import pytest

from gpuensemble import backends


def modules_of(backend):
    folder = Path(backends.__file__).with_name(backend)
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_every_portable_module_has_a_namesake(backend):
    assert "predict/predictor.py" in modules_of("portable")
    assert modules_of("portable") - modules_of(backend) == set()
