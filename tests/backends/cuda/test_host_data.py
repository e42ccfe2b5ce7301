"""Host data under device="cuda": the CPU's answers, wherever they are worked out."""

import pickle
from itertools import dropwhile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

import gpuensemble as ge
from gpuensemble import backends
from gpuensemble.backends.cuda.runtime import device
from gpuensemble.data.copies import find_copies
from gpuensemble.data.hashing import row_hashes
from gpuensemble.inspection import shap_interaction_values, shap_values
from tests.backends.cuda.test_primitives import awkward_columns
from tests.boosting_cases import to_sparse
from tests.support import assert_same_trees, booster, table

X, Y = table(1100, 4, missing=0.05)
CLASSES = np.arange(1100) % 3
SMALL = {"n_estimators": 2, "random_state": 0}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(device, "CHUNK_BYTES", 12_000)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert_array_equal(found, expected, strict=True)


def asked(model, method, rows):
    answer = getattr(model, method)(rows)
    return list(answer) if method.startswith("staged") else answer


@pytest.mark.parametrize(
    ("model", "y", "methods"),
    [
        (booster(), Y, ["predict", "apply", "staged_predict"]),
        (booster(3), np.array(["a", "b", "c"])[CLASSES], ["predict", "predict_proba"]),
        (ge.RandomForestClassifier(**SMALL), np.c_[CLASSES, Y > 0], ["predict_proba", "apply"]),
        (ge.ExtraTreesRegressor(**SMALL), Y, ["predict", "predict_quantiles"]),
        (ge.DecisionTreeClassifier(max_depth=3), CLASSES, ["predict", "apply"]),
        (ge.IsolationForest(**SMALL), None, ["score_samples"]),
        (ge.BaggingRegressor(**SMALL), Y, ["predict"]),
        (ge.AdaBoostClassifier(**SMALL), Y > 0, ["decision_function", "staged_predict"]),
        (ge.AdaBoostRegressor(**SMALL), Y, ["predict"]),
    ],
    ids=lambda x: type(x).__name__ if hasattr(x, "fit") else "",
)
def test_many_host_rows_are_predicted_on_the_gpu(simulated, model, y, methods):
    model.set_params(device="cpu").fit(X, y)
    for method in methods:
        expected = asked(model.set_params(device="cpu"), method, X)
        with simulated.measure() as cost:
            assert_same(asked(model.set_params(device="cuda"), method, X), expected)
        assert max(cost.launches.values()) > 2
        assert all(copy.is_pinned for copy in cost.of("upload", "download"))


def test_a_stack_predicts_where_its_members_do(simulated):
    stack = ge.StackingRegressor([("boosted", booster())], cv=2).fit(X, Y)
    expected = stack.predict(X)
    stack.estimators_[0].set_params(device="cuda")
    with simulated.measure() as cost:
        assert_same(stack.predict(X), expected)
    assert cost.launches


@pytest.mark.parametrize(
    "rows",
    [np.asfortranarray(X), X.astype(np.float32)[::-1], csr_array(np.where(X > 0, X, 0))],
    ids=["columns", "reversed", "sparse"],
)
def test_any_layout_of_host_rows(cupy, rows):
    on_cpu = booster().fit(X, Y)
    on_gpu = pickle.loads(pickle.dumps(on_cpu)).set_params(device="cuda")
    assert_same(on_gpu.predict(rows, offset=Y), on_cpu.predict(rows, offset=Y))
    assert_same(shap_values(on_gpu, rows[:400]).values, shap_values(on_cpu, rows[:400]).values)


@pytest.mark.parametrize("explain", [shap_values, shap_interaction_values])
@pytest.mark.parametrize("background", [None, X[:2]], ids=["cover", "background"])
def test_host_rows_are_explained_on_the_gpu(simulated, explain, background):
    model = booster(3, n_estimators=1, max_depth=2).fit(X, CLASSES)
    expected = explain(model, X[:200], background)
    with simulated.measure() as cost:
        found = explain(model.set_params(device="cuda"), X[:200], background)
    assert cost.launches["walk_blocks"] > 1
    for field in ("values", "base_values", "data"):
        assert_same(getattr(found, field), getattr(expected, field))


def test_the_next_chunk_is_sent_before_an_answer_is_waited_for(simulated):
    model = booster().fit(X, Y).set_params(device="cuda")
    model.predict(X)
    with simulated.measure() as cost:
        model.predict(X)
    events = list(dropwhile(lambda e: e.kind == "wait", cost.of("upload", "kernel", "wait")))
    assert [event.kind for event in events[:5]] == ["upload", "kernel"] * 2 + ["wait"]
    assert events[0].stream != events[1].stream


def test_trees_that_do_not_fit_the_gpu_predict_on_the_cpu(simulated, monkeypatch):
    monkeypatch.setattr(backends.cuda, "MIN_OFFLOADING_BYTES", 0)
    model = ge.RandomForestRegressor(**SMALL).fit(X, Y)
    expected = model.predict(X)
    with simulated.device(memory_bytes=10_000):
        assert_same(model.set_params(device="cuda").predict(X), expected)


def test_subnormal_float32_values_give_the_cpus_model(cupy):
    rng = np.random.default_rng(0)
    rows = np.c_[X[:200, :2], rng.integers(4, size=200)]
    given = {"X": rows, "y": Y[:200], "sample_weight": rng.random(200), "offset": rng.random(200)}
    tiny = {name: (x * 1e-41).astype(np.float32) for name, x in given.items()}
    on_device = {name: cupy.asarray(x) for name, x in tiny.items()}
    for marks in (None, [2]):
        expected = booster(categorical_features=marks).fit(**tiny)
        for model, arrays in ((booster(device="cuda"), tiny), (booster(), on_device)):
            assert_same_trees(model.set_params(categorical_features=marks).fit(**arrays), expected)
        assert_same(model.predict(on_device["X"]).get(), expected.predict(tiny["X"]))
        values = shap_values(model, on_device["X"]).values.get()
        assert_same(values, shap_values(expected, tiny["X"]).values)
    with pytest.raises(ValueError, match="continuous"):
        booster(2).fit(on_device["X"], on_device["y"])


@pytest.mark.parametrize("dtype", [np.longdouble, np.float16, np.float32, ">i4", np.uint64, bool])
def test_labels_keep_their_dtype(cupy, dtype):
    y = (CLASSES[:100] * 3).astype(dtype)
    for model in (booster(2, n_estimators=1), ge.DecisionTreeClassifier(max_depth=2)):
        expected = model.set_params(device="cpu").fit(X[:100], y).predict(X[:100])
        model.set_params(device="cuda").fit(X[:100], y)
        assert_same(cupy.asnumpy(model.predict(cupy.asarray(X[:100]))), expected)


def test_host_integers_are_converted_on_the_gpu(simulated):
    rows = np.random.default_rng(0).integers(200, size=(500, 20), dtype=np.uint8)
    with simulated.measure() as cost:
        model = booster(n_estimators=1, device="cuda").fit(rows, Y[:500])
    assert cost.of("upload")[0].size == rows.nbytes
    assert_same_trees(model, booster(n_estimators=1).fit(rows, Y[:500]))


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (booster(n_estimators=1), "host"),
        (booster(n_estimators=1), "device"),
        (booster(n_estimators=1), "sparse"),
        (ge.RandomForestRegressor(n_estimators=2, max_depth=2, random_state=0), "host"),
        (
            ge.RandomForestRegressor(n_estimators=2, max_depth=2, max_bins=999, random_state=0),
            "device",
        ),
    ],
)
def test_a_crowded_card(cupy, simulated, model, form):
    """Of a large card, less is free than a sort of all columns at once would take."""
    rows, y = table(3000, 32)
    rows = csr_array(np.where(rows > 1.1, rows, 0)) if form == "sparse" else rows.astype("f4")
    model.set_params(device="cpu").fit(rows, y)
    expected = model.predict(rows), shap_values(model, rows[:1000]).values
    rows = cupy.asarray(rows) if form == "device" else rows
    with simulated.device(memory_bytes=1 << 30):
        taken = cupy.empty(backends.cuda.backend_on(None).free_bytes() - 2_200_000, np.uint8)
        model.set_params(device="cuda").fit(rows, y)
        found = model.predict(rows), shap_values(model, rows[:1000]).values
        del taken
    assert_same(list(map(cupy.asnumpy, found)), list(expected))


def test_rows_are_searched_for_copies_where_they_are(cupy, simulated):
    rows = awkward_columns(2000, np.float32)
    for put in (cupy.asarray, lambda x: to_sparse(x, cupy.asarray)):
        assert_same(row_hashes(put(rows)), row_hashes(rows))
        with simulated.measure() as cost:
            assert find_copies(put(rows), cupy.zeros((2000, 1)), has_classes=False) is None
        assert sum(download.size for download in cost.of("download")) < 2000
