"""A loss from one file predicts through its own link, and no export loses that link."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuensemble as ge
from gpuensemble import export
from gpuensemble.backends.rules.ops import rint
from gpuensemble.objectives import LOSSES
from tests.objectives.new_losses import SoftplusPoisson
from tests.support import booster, exact_stump, table


@pytest.fixture
def model():
    X, y = table()
    return booster(loss="softplus_poisson").fit(X, np.exp(y))


def test_a_regressor_finds_the_means_through_its_link():
    X, y = np.arange(100.0)[:, None], np.repeat([0.5, 3.0], 50)
    model = exact_stump(loss="softplus_poisson", n_estimators=12).fit(X, y)
    assert_allclose(model.predict(X), y, rtol=1e-6)


def test_a_classifier_decides_at_a_probability_of_one_half():
    X, y = table(n_classes=2)
    model = booster(2, loss="cloglog", n_estimators=10).fit(X, y)
    raw, p = model.decision_function(X), model.predict_proba(X)[:, 1]
    assert_allclose(p, 1 - np.exp(-np.exp(raw)))
    assert_array_equal(model.predict(X), p > 0.5)
    assert ((raw > 0) != (p > 0.5)).any()


@pytest.mark.filterwarnings("ignore:XGBoost rounds to float32")
@pytest.mark.parametrize("name", ["xgboost", "treelite"])
def test_a_format_without_the_link_refuses_it(model, name):
    pytest.importorskip(name)
    convert = getattr(export, f"to_{name}")
    with pytest.raises(ValueError, match=r"softplus.*raw=True"):
        convert(model)
    assert convert(model, raw=True) is not None


def test_onnx_refuses_a_link_that_it_has_no_operator_for():
    pytest.importorskip("onnx")
    from gpuensemble.export.onnx_graph import Graph
    from gpuensemble.export.onnx_rules import trace

    with pytest.raises(ValueError, match="no form in ONNX"):
        trace(Graph(["x"]), lambda raw: rint(raw), "x")


def test_a_file_names_the_loss_that_its_reader_lacks(model, tmp_path, monkeypatch):
    ge.save(model, tmp_path / "model")
    monkeypatch.delitem(LOSSES["regression"], SoftplusPoisson.name)
    with pytest.raises(ValueError, match=r"softplus_poisson"):
        ge.load(tmp_path / "model")
