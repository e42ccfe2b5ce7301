"""Small jobs in a new installation: they compile nothing, and give what the kernels give."""

import functools

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import gpuensemble as ge
from gpuensemble import backends
from gpuensemble.backends.cpu import allowance, startup
from gpuensemble.backends.cpu.runtime import jit
from gpuensemble.inspection import shap_values
from tests.backends.cpu.test_processes import run
from tests.support import FAMILIES, answers, assert_same_trees, booster, small, table


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Each call starts over as a new process would, and returns a list of the kernels it uses."""
    compile_kernel = jit._compile

    def start(folder=tmp_path):
        def note(body, record_type):
            used.append(body.__name__)
            return compile_kernel(body, record_type)

        used = []
        monkeypatch.setattr(jit, "_compile", note)
        monkeypatch.setattr(backends, "_cpu_backend", lambda: startup.StartingBackend)
        monkeypatch.setattr(allowance, "cache_file", lambda name: folder and folder / name)
        monkeypatch.setattr(startup, "allowance", functools.cache(allowance.Allowance))
        return used

    return start


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_small_job_takes_no_kernel_and_gives_their_bits(kind, install):
    X, y = table(n_classes=3, missing=0.1)
    expected = answers(small(kind).fit(X, y), X)
    used = install()
    with np.errstate(all="raise"):
        model = small(kind).fit(X, y)
    assert answers(model, X).tobytes() == expected.tobytes()
    assert (used, model.device_) == ([], "cpu")


def test_so_do_shap_values(install):
    X, y = table()
    model = booster(loss="absolute_error").fit(X, y)
    expected = shap_values(model, X).values
    used = install()
    assert_array_equal(shap_values(booster(loss="absolute_error").fit(X, y), X).values, expected)
    assert used == []


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_once_a_job_has_needed_the_kernels_later_processes_use_them(form, install):
    install()
    X, y = table(5000 if form is np.asarray else 200)
    booster().fit(form(X), y)
    used = install()
    booster().fit(*table())
    assert "search_chunk" in used


@pytest.mark.parametrize("processes", ["one", "many", "one, with nowhere to write"])
def test_many_small_jobs_end_up_on_the_kernels(processes, install, monkeypatch):
    monkeypatch.setitem(startup.SECONDS, "boosting", 0.2)
    used = install(None) if "nowhere" in processes else install()
    n_fits = 0
    while "search_chunk" not in used:
        used = install() if processes == "many" else used
        booster(n_estimators=100).fit(*table())
        n_fits += 1
        assert n_fits < 100
    assert n_fits > 1


def test_a_long_fit_moves_to_the_kernels_in_midstream(install, monkeypatch):
    X, y = table(n_classes=3)
    validation = {"X_val": X[::3], "y_val": y[::3]}
    expected = booster(3, n_estimators=8, subsample=0.5).fit(X, y, **validation)
    boosted = ge.AdaBoostClassifier(n_estimators=8, random_state=0).fit(X, y)
    used = install()

    def overdraw(report):
        if report.done == 3:
            assert used == []
            for kind in ("boosting", "forest-variance_term-8"):
                startup.allowance(kind, startup.SECONDS[kind.partition("-")[0]]).charge(60)

    model = booster(3, n_estimators=8, subsample=0.5, callbacks=[overdraw]).fit(X, y, **validation)
    assert "search_chunk" in used
    assert_same_trees(model, expected)
    assert model.evals_result_ == expected.evals_result_
    assert_array_equal(model.train_score_, expected.train_score_)

    used = install(None)
    model = ge.AdaBoostClassifier(n_estimators=8, random_state=0, callbacks=[overdraw]).fit(X, y)
    assert "search_part" in used
    assert_array_equal(model.predict_proba(X), boosted.predict_proba(X))


def test_a_first_process_with_default_parameters_compiles_nothing(tmp_path):
    code = """
from sklearn.datasets import load_iris
from gpuensemble import RandomForestClassifier
X, y = load_iris(return_X_y=True)
print(RandomForestClassifier(random_state=0).fit(X, y).score(X, y))
"""
    assert run(code, NUMBA_CACHE_DIR=str(tmp_path), GPUENSEMBLE_COMPILE_FIRST="0") == ["1.0"]
    assert list(tmp_path.rglob("*.spent"))
    assert not list(tmp_path.rglob("*.nbc"))
