"""From a raw frame to explanations on the GPU, with the CPU's bits. The sanitizers run these."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import clone

import gpuensemble as ge
from bench.gpu import constants
from bench.gpu.support import kernel_times
from gpuensemble.inspection import shap_values
from tests.support import small, table

KINDS = pytest.mark.parametrize("kind", [ge.GradientBoostingClassifier, ge.RandomForestClassifier])


def raw_frame():
    X, y = table(1100, n_classes=2, missing=0.05)
    frame, rng = pd.DataFrame(X).add_prefix("x"), np.random.default_rng(0)
    frame["few"] = np.array(list("abcde"))[y + rng.integers(4, size=len(y))]
    frame["many"] = [f"N{number}" for number in rng.integers(400, size=len(y))]
    frame.loc[::50, "many"] = None
    return frame, np.where(y, "late", "punctual")


@KINDS
def test_a_raw_frame(cupy, kind):
    X, y = raw_frame()
    model = small(kind, n_estimators=2, device="cuda")
    expected = clone(model).set_params(device="cpu").fit(X, y)
    for stage in (
        lambda model: model.fit(X, y).feature_importances_,
        lambda model: model.predict_proba(X),
        lambda model: shap_values(model, X[:100]).values,
    ):
        with kernel_times() as (launches, _):
            found = stage(model)
        assert launches.total() > 0
        assert found.tobytes() == stage(expected).tobytes()


@KINDS
def test_a_sparse_matrix(cupy, kind):
    X, y = table(300, n_classes=3)
    X = sparse.csr_array(np.where(abs(X) < 0.7, 0, X))
    found, expected = (small(kind, n_estimators=2, device=d).fit(X, y) for d in ("cuda", "cpu"))
    assert found.device_ == "cuda:0"
    assert_array_equal(found.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize(("module", "name"), [trial[:2] for trial in constants.TRIALS])
def test_the_constants_to_tune_on_hardware_exist(cupy, module, name):
    assert constants.definition(module, name)[2]
