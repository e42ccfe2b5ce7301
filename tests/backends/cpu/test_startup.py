"""Small calls in a new installation: they compile nothing, and give what the kernels give."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpuensemble as ge
from gpuensemble.backends.cpu import startup
from gpuensemble.backends.cpu.runtime import jit
from gpuensemble.inspection import shap_values
from tests.backends.cpu.test_processes import run
from tests.support import FAMILIES, answers, booster, small, table


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Each call starts over as a new process would, and returns a list of the kernels it uses."""
    compile_kernel = jit._compile

    def start(folder=tmp_path):
        def note(body, record_type):
            used.append(body.__name__)
            return compile_kernel(body, record_type)

        used = []
        monkeypatch.delenv("GPUENSEMBLE_COMPILE_FIRST", raising=False)
        monkeypatch.setattr(jit, "_compile", note)
        monkeypatch.setattr(startup, "_ledger", lambda work: folder / work)
        monkeypatch.setattr(startup, "spent", {})
        return used

    return start


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_small_call_takes_no_kernel_and_gives_their_bits(kind, new_process):
    X, y = table(n_classes=3, missing=0.1)
    expected = answers(small(kind).fit(X, y), X)
    used = new_process()
    with np.errstate(all="raise"):
        model = small(kind).fit(X, y)
    assert answers(model, X).tobytes() == expected.tobytes()
    assert (used, model.device_) == ([], "cpu")


def test_so_do_categories_a_line_search_and_shap_values(new_process):
    X, y = table()
    X[:, 1] = np.arange(len(X)) % 5
    model = booster(loss="absolute_error", categorical_features=[1])
    expected = shap_values(model.fit(X, y + X[:, 1]), X).values
    used = new_process()
    assert_array_equal(shap_values(model.fit(X, y + X[:, 1]), X).values, expected)
    assert used == []


@pytest.mark.parametrize("reason", ["rows", "rounds", "classes", "sparse", "validation", "asked"])
def test_once_a_fit_has_needed_the_kernels_later_processes_use_them(
    reason, new_process, monkeypatch
):
    used, n_classes = new_process(), 50 * (reason == "classes")
    X, y = table(5000 if reason == "rows" else 200, n_classes=n_classes)
    X = scipy.sparse.csr_array(X) if reason == "sparse" else X
    validation = dict(zip(["X_val", "y_val"], table(300_000), strict=True))
    monkeypatch.setenv("GPUENSEMBLE_COMPILE_FIRST", str(int(reason == "asked")))
    model = booster(n_classes, n_estimators=1001 if reason == "rounds" else 30)
    model.fit(X, y, **validation if reason == "validation" else {})
    assert used
    used = new_process()
    booster().fit(*table())
    assert used


@pytest.mark.parametrize("processes", ["one", "many", "one, with nowhere to write"])
def test_many_small_fits_end_up_on_the_kernels(processes, new_process, monkeypatch, tmp_path):
    X, y = table()
    monkeypatch.setattr(startup, "ALLOWANCE", 10 * (X.size + startup.TREE_CELLS))
    used = new_process(tmp_path / "absent" if "nowhere" in processes else tmp_path)
    were_compiled = []
    for _ in range(5):
        used = new_process() if processes == "many" else used
        booster(n_estimators=3).fit(X, y)
        were_compiled.append(bool(used))
    assert were_compiled == [False, False, False, True, True]


def test_a_model_that_has_predicted_on_numpy_gives_many_rows_to_the_kernels(new_process):
    used, (X, y) = new_process(), table(5000)
    model = ge.RandomForestRegressor(3).fit(X[:200], y[:200])
    few = model.predict(X[:200])
    assert used == []
    assert_array_equal(model.predict(X)[:200], few)
    assert used


def test_a_first_process_with_default_parameters_compiles_nothing(tmp_path):
    code = """
from sklearn.datasets import load_iris
from gpuensemble import *
X, y = load_iris(return_X_y=True)
members = [("a", GradientBoostingClassifier(n_estimators=5)), ("b", RandomForestClassifier())]
print(StackingClassifier(members).fit(X, y).score(X, y) > 0.9)
"""
    assert run(code, NUMBA_CACHE_DIR=str(tmp_path), GPUENSEMBLE_COMPILE_FIRST="0") == ["True"]
    assert list(tmp_path.rglob("*.spent"))
    assert not list(tmp_path.rglob("*.nbc"))
