"""The launches and host waits that docs/cuda.md states, and the calls that only CuPy will get."""

import ast
import inspect
import sys
from pathlib import Path

import numpy as np
import pytest
from array_api_strict._array_object import Array

import gpuensemble as ge
from bench import gpu as gpu_checks
from tests.emulator import emulated_cuda

X = np.random.default_rng(0).normal(size=(300, 5))
Y = X[:, 0] * X[:, 1]


@pytest.fixture
def cost(monkeypatch):
    """The kernels and waits of a fit. Reading a device's scalar is a wait too."""
    with emulated_cuda(memory_bytes=1 << 30) as gpu:

        def waiting(method):
            def read(array):
                gpu.n_waits += sys._getframe(1).f_globals["__name__"].startswith("gpuensemble")
                return method(array)

            return read

        for name in ("__bool__", "__int__", "__float__", "__index__"):
            monkeypatch.setattr(Array, name, waiting(getattr(Array, name)))

        def of(model, y, **arguments):
            before = gpu.launches.total(), gpu.n_waits
            model.fit(gpu.asarray(X), y, **arguments)
            return np.subtract((gpu.launches.total(), gpu.n_waits), before)

        yield of


@pytest.mark.parametrize(
    ("model", "y", "arguments", "most"),
    [
        (ge.GradientBoostingRegressor(), Y, {}, (28, 0)),
        (ge.GradientBoostingClassifier(), np.arange(300) % 3, {}, (83, 0)),
        (ge.GradientBoostingRegressor(max_depth=6, max_leaf_nodes=9), Y, {}, (29, 0)),
        (ge.GradientBoostingRegressor(), Y, {"X_val": X, "y_val": Y}, (29, 5)),
        (ge.GradientBoostingRegressor(loss="absolute_error"), Y, {}, (29, 2)),
        (ge.GradientBoostingRegressor(loss="huber"), Y, {}, (30, 4)),
        (ge.AdaBoostClassifier(random_state=0), Y > 0, {}, (9, 23)),
        (ge.RandomForestRegressor(max_depth=4, random_state=0), Y, {}, (0, 0)),
    ],
    ids=["plain", "softmax", "best first", "validated", "absolute", "huber", "adaboost", "forest"],
)
def test_one_more_round(cost, model, y, arguments, most):
    fewer, more = (cost(model.set_params(n_estimators=n), y, **arguments) for n in (4, 5))
    assert (more - fewer <= most).all(), more - fewer


def test_cupy_takes_every_array_call_as_it_is_written():
    """The emulator's arrays are array-api-strict's, which have more of the standard."""
    xp = pytest.importorskip("array_api_compat.cupy", exc_type=ImportError)
    n_checked = 0
    for path in Path(ge.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
                continue
            if ast.unparse(call.func.value).rpartition(".")[2] == "xp":
                function = getattr(xp, call.func.attr)
                if inspect.isfunction(function):
                    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
                    inspect.signature(function).bind_partial(*call.args, **keywords)
                    n_checked += 1
    assert n_checked > 100


def test_the_checks_for_hardware_run(capsys, monkeypatch):
    monkeypatch.setattr(gpu_checks, "MODELS", gpu_checks.MODELS[:1])
    assert gpu_checks.main(["identity", "inputs", "--emulated"]) == 0
    assert "rows: same" in capsys.readouterr().out
