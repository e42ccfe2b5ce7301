"""The launches and host waits that docs/cuda.md states."""

import numpy as np
import pytest
from sklearn.base import clone

import gpuensemble as ge
from gpuensemble.backends import cuda
from tests.backends.cuda.test_boosting import Case, boost
from tests.support import assert_same_model

X = np.random.default_rng(0).normal(size=(300, 5))
X[:, 4] = np.arange(300) % 5
Y = X[:, 0] * X[:, 1]


@pytest.fixture
def cost(cupy, simulated):
    """The kernels and waits of a fit."""

    def of(model, y, **arguments):
        with simulated.measure() as measured:
            model.fit(cupy.asarray(X), y, **arguments)
        return np.array([measured.launches.total(), measured.waits])

    with simulated.device(memory_bytes=1 << 30):
        yield of


@pytest.mark.parametrize(
    ("model", "y", "arguments", "most"),
    [
        (ge.GradientBoostingRegressor(), Y, {}, (28, 0)),
        (ge.GradientBoostingClassifier(), np.arange(300) % 3, {}, (83, 0)),
        (ge.GradientBoostingRegressor(max_depth=6, max_leaf_nodes=9), Y, {}, (29, 0)),
        (ge.GradientBoostingRegressor(), Y, {"X_val": X, "y_val": Y}, (31, 1)),
        (ge.GradientBoostingRegressor(loss="absolute_error"), X[:, 0], {}, (31, 0)),
        (ge.GradientBoostingRegressor(loss="absolute_error"), Y, {}, (31, 1)),
        (ge.GradientBoostingRegressor(loss="huber"), X[:, 0], {}, (32, 0)),
        (ge.RandomForestRegressor(max_depth=4, random_state=0), Y, {}, (0, 0)),
    ],
    ids=[
        "plain",
        "softmax",
        "best first",
        "validated",
        "absolute",
        "absolute, far targets",
        "huber",
        "forest",
    ],
)
def test_one_more_round(cost, model, y, arguments, most):
    fewer, more = (cost(model.set_params(n_estimators=n), y, **arguments) for n in (4, 5))
    assert (more - fewer <= most).all(), more - fewer


OF_CLASSES = ["auc", "average_precision", "f1", "balanced_accuracy", "error", "log_loss"]


def regressor(**parameters):
    return ge.GradientBoostingRegressor(max_depth=1, **parameters)


def classifier(**parameters):
    return ge.GradientBoostingClassifier(max_depth=1, **parameters)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (regressor(eval_metric=["rmse", "mae", "mape", "rmsle", "r2"]), np.c_[Y, Y] ** 2),
        (regressor(loss="quantile", quantile=[0.2, 0.8]), Y),
        (regressor(loss="tweedie"), abs(Y)),
        (classifier(eval_metric=OF_CLASSES), Y > 0),
        (classifier(eval_metric=OF_CLASSES), np.arange(300) % 3),
        (classifier(loss="exponential"), Y > 0),
    ],
    ids=["regression", "quantile", "tweedie", "binary", "softmax", "exponential"],
)
def test_the_metrics_of_a_round_share_one_wait(cost, model, y):
    validation = {"X_val": X, "y_val": y, "sample_weight_val": abs(X[:, 0])}
    fewer, more = (cost(model.set_params(n_estimators=n), y, **validation) for n in (1, 2))
    assert (more - fewer)[1] == 1
    on_gpu = model.evals_result_
    assert on_gpu == model.fit(X, y, **validation).evals_result_


@pytest.mark.parametrize(
    ("model", "y", "launches"),
    [
        (ge.AdaBoostClassifier(), Y > 0, 13),
        (ge.AdaBoostClassifier(algorithm="M2", keep_sample_weights=True), np.arange(300) % 3, 14),
        (ge.AdaBoostClassifier(ge.DecisionTreeClassifier(max_leaf_nodes=4)), Y > 0, 25),
        (ge.AdaBoostRegressor(), Y, 26),
        (ge.AdaBoostRegressor(categorical_features=[4]), Y, 26),
    ],
    ids=["stumps", "M2", "best first", "R2", "categories"],
)
def test_an_adaboost_round_waits_twice(cost, model, y, launches):
    model.set_params(random_state=0)
    fewer, more = (cost(model.set_params(n_estimators=n), y) for n in (2, 3))
    assert tuple(more - fewer) == (launches, 2)
    assert_same_model(model, clone(model).fit(X, y))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_fit_from_host_data_bins_as_it_uploads(simulated, monkeypatch, order):
    monkeypatch.setattr("gpuensemble.backends.cuda.runtime.device.SMALL_BYTES", 200)
    monkeypatch.setattr("gpuensemble.backends.cuda.runtime.device.CHUNK_BYTES", 1500)
    monkeypatch.setattr("gpuensemble.backends.cuda.runtime.transfers.GROUP_CELLS", 300)
    monkeypatch.setattr("gpuensemble.backends.cuda.binning.cuts.LONG_ROWS", 300)
    monkeypatch.delattr("gpuensemble.data.labels._index_on_host")
    monkeypatch.delattr("gpuensemble.data.arrays.to_numbers")
    rows, weights = np.asarray(X, np.float32, order), np.ones(300, np.float32)
    with simulated.measure() as measured:
        classifier(n_estimators=1, device="cuda").fit(rows, Y > 0, weights)
    assert all(upload.is_pinned for upload in measured.of("upload"))
    events = measured.of("upload", "kernel")
    keys = [i for i, event in enumerate(events) if event.name == "write_keys"]
    assert len(keys) >= 4
    assert all(events[i - 1].kind == "upload" for i in keys)
    assert all(events[i - 1].stream != events[i].stream for i in keys)
    assert measured.by_kernel("bytes_written")["write_keys"] < 5 * X.size


@pytest.mark.parametrize(
    ("parameters", "launches", "waits"),
    [
        ({"max_depth": 1}, 8, 0),
        ({"max_depth": 8}, 36, 0),
        ({"max_depth": 10, "subsample": 0.5}, 44, 0),
        ({"max_depth": 4, "colsample_bynode": 0.5}, 24, 0),
        ({"max_depth": 4, "colsample_bytree": 0.5, "random_state": 0}, 21, 0),
        ({"max_depth": None, "gamma": 1e9}, 44, 1),
    ],
    ids=str,
)
def test_launches_and_waits_of_one_more_tree(cost, parameters, launches, waits):
    one, two = (cost(ge.GradientBoostingRegressor(n_estimators=n, **parameters), Y) for n in (1, 2))
    assert tuple(two - one) == (launches, waits)


@pytest.mark.parametrize(
    "options",
    [
        {"as_sparse": True},
        {"max_leaves": 9, "max_depth": 300},
        {"categorical": (0,), "min_rows": 3},
    ],
    ids=str,
)
def test_options_add_no_wait_between_rounds(simulated, options):
    waits = []
    for n_rounds in (1, 3):
        with simulated.measure() as measured:
            boost(cuda.backend_on(None), Case(abs(X * 4).round(), Y, n_rounds=n_rounds, **options))
        waits.append(measured.waits)
    assert waits[0] == waits[1]


@pytest.mark.parametrize(("loss", "metrics"), [("ndcg", None), ("map", ["ndcg@3", "map", "mrr"])])
def test_a_ranker_waits_only_for_its_metrics(cost, loss, metrics):
    y, arguments = 1.0 * (Y > 0), {"groups": np.arange(300) % 50}
    if metrics:
        arguments |= {"X_val": X[:60], "y_val": y[:60], "groups_val": np.arange(60) % 9}
    model = ge.GradientBoostingRanker(loss=loss, eval_metric=metrics, max_depth=1)
    fewer, more = (cost(model.set_params(n_estimators=n), y, **arguments) for n in (1, 2))
    assert (more - fewer)[1] == (1 if metrics else 0)
