"""PyTorch and JAX arrays run on the tuned backends, and are answered in kind."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression

import gpuensemble as ge
from gpuensemble.backends import cuda
from gpuensemble.data.features import learn_features
from tests.support import FAMILIES, answers, small, table


@pytest.fixture(params=["torch-cpu", "torch-cuda", "jax-cpu", "jax-cuda"])
def library(request):
    name, device = request.param.split("-")
    module = pytest.importorskip(name)
    if device == "cuda" and not cuda.usable():
        pytest.skip("no usable CUDA GPU")
    if name == "torch":
        if device == "cuda" and not module.cuda.is_available():
            pytest.skip("PyTorch was built without CUDA")
        return SimpleNamespace(
            backend="cpu" if device == "cpu" else "cuda:0",
            put=lambda x: module.asarray(x, device=device, copy=True),
            get=lambda x: x.cpu().numpy(),
            halve=lambda x: x.bfloat16().requires_grad_(),
            address=lambda x: x.data_ptr(),
            dtype=np.float64,
        )
    if device == "cuda" and module.default_backend() != "gpu":
        pytest.skip("JAX was built without CUDA")
    return SimpleNamespace(
        backend="cpu" if device == "cpu" else "cuda:0",
        put=lambda x: module.device_put(x, module.devices(device)[0]),
        get=np.asarray,
        halve=lambda x: x.astype("bfloat16"),
        address=lambda x: x.unsafe_buffer_pointer(),
        dtype=np.float32,
    )


def small_table():
    X, y = table(n_classes=3, missing=0.05)
    return X.astype(np.float32), y


@pytest.mark.parametrize("kind", FAMILIES)
def test_the_model_and_answers_are_numpys(library, kind):
    X, y = small_table()
    weights = np.arange(len(y)) % 3
    expected = answers(small(kind).fit(X, y, weights), X)
    tensor = library.put(X)
    model = small(kind).fit(tensor, library.put(y), library.put(weights))
    assert model.device_ == library.backend
    assert_array_equal(answers(model, X), expected)
    assert_array_equal(library.get(answers(model, tensor)), expected.astype(library.dtype))
    for method in ("predict", "predict_log_proba", "decision_function", "apply", "staged_predict"):
        if hasattr(model, method):
            answer = getattr(model, method)(tensor)
            answer = next(answer) if method.startswith("staged") else answer
            assert (type(answer), answer.device) == (type(tensor), tensor.device), method
    if hasattr(model, "score"):
        assert model.score(tensor, library.put(y)) == model.score(X, y)


def test_nothing_is_copied(library):
    tensor = library.put(small_table()[0])
    matrix = learn_features(tensor, None)[0]
    address = matrix.ctypes.data if library.backend == "cpu" else matrix.data.ptr
    assert address == library.address(tensor)


def test_half_precision_gradients_views_and_levels(library):
    X = np.arange(24, dtype=np.float32).reshape(3, 8)
    tensor = library.halve(library.put(X)).T[::2]
    forest = small(ge.ExtraTreesRegressor, categorical_features=[1]).fit(tensor, tensor[:, 0])
    assert forest.categories_ == {1: [8, 10, 12, 14]}
    assert library.get(forest.predict_quantiles(tensor, 0.5)).tolist() == [0, 2, 4, 6]
    assert forest.decision_path(tensor)[0].shape[0] == 4


def test_labels_that_a_tensor_cannot_hold_and_foreign_members(library):
    X, y = small_table()
    X, tensor = np.nan_to_num(X), library.put(np.nan_to_num(X))
    tree = ge.DecisionTreeClassifier().fit(tensor, np.array(list("abc"))[y])
    assert_array_equal(tree.predict(tensor), np.array(list("abc"))[y])
    assert_array_equal(library.get(tree.fit(tensor, library.put(y > 0)).predict(tensor)), y > 0)
    bag = ge.BaggingClassifier(LogisticRegression(), 2, random_state=0).fit(tensor, y)
    assert_array_equal(library.get(bag.predict(tensor)), bag.predict(X))
    assert type(bag.decision_function(tensor)) is type(tensor)


def test_what_jax_cannot_do_is_refused():
    jax = pytest.importorskip("jax")
    tree = ge.DecisionTreeClassifier().fit(np.eye(2), [0, 2**40])
    with pytest.raises(ValueError, match="jax_enable_x64"):
        tree.predict(jax.numpy.eye(2))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tree.predict)(jax.numpy.eye(2))
