"""The `device` parameter."""

import pickle
import sys
from unittest import mock

import numpy as np
import pytest

from gpuensemble.backends import GPU_PREDICTION_ROWS, backend_of, cuda
from gpuensemble.inspection import shap_values
from tests.support import assert_same_trees, booster, table


def has_gpu(place):
    return place.name == "cupy" or cuda.usable()


def test_auto_stays_where_the_data_is(place):
    X, y = map(place.put, table())
    expected = {"numpy": "cpu", "strict": "array_api_strict"}.get(place.name, "cuda:0")
    assert booster().fit(X, y).device_.startswith(expected)


def test_auto_never_looks_for_a_gpu_for_host_data(monkeypatch):
    monkeypatch.setattr(cuda, "_open", lambda index: pytest.fail("CUDA was started"))
    X, y = table()
    model = booster(n_estimators=10**9, time_limit=1e-9).fit(X, y)
    assert model.device_ == "cpu"


@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda:0"])
def test_a_named_device_is_used_or_refused(place, device):
    X, y = table()
    model = booster(device=device)
    if device != "cpu" and not has_gpu(place):
        with pytest.raises(RuntimeError, match=r"pip install \"\.\[cuda13\]"):
            model.fit(place.put(X), y)
        return
    model.fit(place.put(X), place.put(y))
    assert model.device_ == ("cpu" if device == "cpu" else "cuda:0")
    assert_same_trees(model, booster().fit(X, y))


def test_rows_never_travel_to_the_host(place, monkeypatch):
    X, y = map(place.put, table(5000, 3, n_classes=3))
    kind, sizes = type(backend_of(X)), []
    to_host = kind.to_host
    monkeypatch.setattr(kind, "to_host", lambda b, x: sizes.append(x.size) or to_host(b, x))
    weights = place.put(np.arange(5000) % 3 * 0.6)
    model = booster(3, eval_metric=["auc", "log_loss"]).fit(X, y, weights, X_val=X, y_val=y)
    model.predict(X)
    model.score(X, y)
    assert 0 < max(sizes) < 3000


def test_a_pickle_holds_nothing_of_the_device(place):
    X, y = table()
    model = booster().fit(place.put(X), place.put(y))
    expected = place.get(model.predict(place.put(X)))
    model.device_ = ""
    saved = pickle.dumps(model)
    assert not any(word in saved for word in (b"cupy", b"strict", b"backends"))
    np.testing.assert_array_equal(pickle.loads(saved).predict(X), expected)


def test_a_few_rows_never_start_cuda(monkeypatch):
    X, y = table(GPU_PREDICTION_ROWS - 1)
    model = booster().fit(X, y)
    expected = model.predict(X), shap_values(model, X[:10]).values
    monkeypatch.setattr(cuda, "_open", lambda index: pytest.fail("CUDA was started"))
    model = pickle.loads(pickle.dumps(model.set_params(device="cuda")))
    np.testing.assert_equal((model.predict(X), shap_values(model, X[:10]).values), expected)


def test_without_the_gpu_many_rows_are_predicted_on_the_cpu():
    X, y = table(GPU_PREDICTION_ROWS)
    model = booster().fit(X, y)
    expected = model.predict(X)
    np.testing.assert_array_equal(model.set_params(device="cuda:99").predict(X), expected)
    with mock.patch.dict(sys.modules, cupy=None):
        np.testing.assert_array_equal(model.set_params(device="cuda").predict(X), expected)
