"""One battery of properties over every registered loss."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuensemble as ge
from gpuensemble.backends import backend_of
from gpuensemble.data.dataset import NO_FEATURES, Dataset
from gpuensemble.data.weights import Weights
from gpuensemble.export import to_onnx
from gpuensemble.objectives import BaseLoss
from gpuensemble.objectives.metrics import METRICS
from tests.objectives.conftest import ALL_LOSSES
from tests.support import answers, assert_same_trees, booster, raw_scores, table

N_CLASSES = {"regression": 0, "binary": 2, "multiclass": 3}
OPTIONS = {"huber_quantile": 0.7, "quantile": [0.1, 0.8], "tweedie_power": 1.3}


def over(losses):
    return pytest.mark.parametrize("loss", list(losses), ids=lambda loss: loss.__name__)


every_loss = over(ALL_LOSSES)
every_loss_but_softmax = over(loss for loss in ALL_LOSSES if loss.task != "multiclass")


def case(loss, **parameters):
    n_classes = N_CLASSES[loss.task]
    X, y = table(200, 4, n_classes)
    options = {name: OPTIONS.get(name) for name in loss.options}
    model = booster(n_classes, loss=loss.name, **options | parameters)
    return model, X, y if n_classes else np.exp(y / 2)


def fitted_state(loss):
    """A fitted loss, its targets, and a backend."""

    model, X, y = case(loss)
    target = y[None, :].astype(np.float32 if N_CLASSES[loss.task] else np.float64)
    return model.fit(X, y)._model.loss, Dataset(NO_FEATURES, target, Weights()), backend_of(X, 1)


@every_loss
def test_derivatives_match_finite_differences(loss):
    loss, targets, backend = fitted_state(loss)
    if loss.adapts_parameters:
        loss.parameters = loss.parameters + 0.7
    raw, step = np.sort(np.random.default_rng(1).normal(size=(loss.n_outputs, 200)), axis=0), 1e-4
    raw = raw / 2 + np.arange(loss.n_outputs)[:, None] * 0.1
    with backend.active():
        gradient, hessian = (f(backend, raw, targets) for f in (loss.gradient, loss.hessian))
        for k, unit in enumerate(np.eye(loss.n_outputs)[:, :, None]):
            moved = (raw + shift * unit for shift in (-step, 0, step))
            below, at, above = (loss.value(backend, x, targets).sum(axis=0) for x in moved)
            assert_allclose(gradient[k], (above - below) / (2 * step), atol=1e-6)
            curvature = (above - 2 * at + below) / step**2
            if loss.has_constant_hessian or loss.is_softmax:
                assert (hessian[k] >= curvature - 1e-5).all()
            else:
                assert_allclose(hessian[k], curvature, atol=1e-5)


@over(loss for loss in ALL_LOSSES if not loss.adapts_parameters)
def test_no_constant_beats_the_baseline(loss):
    loss, targets, backend = fitted_state(loss)
    with backend.active():
        raw = loss.initial_scores(backend, targets).baseline[:, None] + np.zeros(200)
        best = loss.deferred_mean(backend, raw, targets)()
        for shift in np.vstack([np.eye(loss.n_outputs), -np.eye(loss.n_outputs)]):
            assert (
                best <= loss.deferred_mean(backend, raw + 0.01 * shift[:, None], targets)() + 1e-15
            )


@every_loss
def test_every_backend_gives_the_same_bits(place, loss):
    offset, weights = np.random.default_rng(0).random((2, 200))
    if loss.task == "multiclass":
        offset = np.c_[offset, weights, -offset]
    fits = []
    for put in (np.asarray, place.put):
        model, X, y = case(loss, subsample=0.8, early_stopping_rounds=9, min_samples_leaf=3)
        fits.append(model.fit(put(X), put(y), put(weights), offset=put(offset)))
    assert_same_trees(*fits)
    assert fits[0].evals_result_ == fits[1].evals_result_
    assert_array_equal(fits[0].train_score_, fits[1].train_score_)
    assert_array_equal(place.get(answers(fits[1], place.put(X))), answers(fits[0], X))


@over(loss for loss in ALL_LOSSES if not loss.adapts_parameters)
def test_train_score_falls_and_is_the_default_metric(loss):
    model, X, y = case(loss, n_estimators=6)
    w = np.random.default_rng(0).random(len(y)) * 9
    model.fit(X, y, w, X_val=X, y_val=y, sample_weight_val=w)
    assert (np.diff(model.train_score_) < 0).all()
    expected = (loss.loss_as_metric or np.asarray)(model.train_score_)
    assert_allclose(model.evals_result_["validation"][loss.metric], expected, rtol=1e-7)


@every_loss
def test_every_metric_of_its_task_improves(loss):
    metrics = METRICS[loss.task]
    model, X, y = case(loss, n_estimators=20, eval_metric=list(metrics))
    model.set_params(**{"quantile": 0.5} if loss.predicts_quantiles else {})
    for name, history in model.fit(X, y, X_val=X, y_val=y).evals_result_["validation"].items():
        assert (history[-1] > history[0]) == metrics[name].greater_is_better, name


@every_loss
def test_a_saved_model_goes_on_as_if_it_had_never_paused(place, loss, tmp_path):
    more = 10 if place.name == "numpy" else 2
    model, X, y = case(loss, n_estimators=10, max_depth=2, subsample=0.7, colsample_bynode=0.5)
    whole = case(loss)[0].set_params(**model.get_params() | {"n_estimators": 10 + more})
    rows = {"X": place.put(X), "y": y, "X_val": place.put(X[:50]), "y_val": y[:50]}
    whole.fit(**rows)
    ge.save(model.fit(**rows), tmp_path / "model")
    loaded = pickle.loads(pickle.dumps(ge.load(tmp_path / "model")))
    assert_array_equal(answers(loaded, X), answers(model, X))
    loaded.set_params(n_estimators=10 + more, warm_start=True).fit(**rows)
    assert_same_trees(loaded, whole)
    assert_array_equal(loaded.train_score_, whole.train_score_)
    assert loaded.evals_result_ == whole.evals_result_


@every_loss
def test_onnx_has_the_link(loss):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, X, y = case(loss, n_estimators=10)
    graph = to_onnx(model.fit(X, y)).SerializeToString()
    outputs = onnxruntime.InferenceSession(graph).run(None, {"X": X})
    assert_allclose(outputs[0], model.predict(X), rtol=1e-12)
    assert_allclose(outputs[-1], answers(model, X), rtol=1e-12)


@every_loss
def test_a_few_rows_get_the_answers_of_many(loss):
    model, X, y = case(loss)
    assert_array_equal(answers(model.fit(X, y), X[:3]), answers(model, X)[:3])


@every_loss
def test_whole_weights_are_repeated_rows(loss):
    model, X, y = case(loss, min_samples_leaf=9)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = answers(model.fit(X, y, counts), X)
    repeated = answers(model.fit(X.repeat(counts, axis=0), y.repeat(counts)), X)
    assert_allclose(weighted, repeated, rtol=1e-9)


@every_loss
@pytest.mark.parametrize("has_offset", [False, True])
def test_categories_are_learned(loss, has_offset):
    model, _, y = case(loss, categorical_features=[0], n_estimators=30, learning_rate=0.3)
    X = (y.argsort().argsort() // 5 * 17 % 40)[:, None]
    offset = np.full((200, 3 if loss.task == "multiclass" else 1), 0.1) if has_offset else None
    scores = model.fit(X, y, offset=offset).train_score_
    assert scores[-1] < scores[0] / 2


@every_loss_but_softmax
def test_monotonic_constraints_hold(place, loss):
    rounds = 30 if place.name == "numpy" else 2
    model, X, y = case(loss, n_estimators=rounds, max_depth=5, learning_rate=0.7, subsample=0.8)
    model.set_params(monotonic_cst={0: 1, 2: -1}).fit(place.put(X), y)
    for feature, direction in model.monotonic_cst.items():
        swept = X[:40].repeat(30, axis=0)
        swept[:, feature] = np.tile(np.linspace(-3, 3, 30), 40)
        changes = direction * np.diff(raw_scores(model, swept).reshape(40, 30, -1), axis=1)
        assert changes.min() >= 0
        assert changes.max() > 0 or rounds == 2


@every_loss_but_softmax
def test_several_targets_are_fitted_as_each_alone(place, loss):
    model, X, y = case(loss, max_depth=2)
    model.set_params(**{"quantile": 0.3} if loss.predicts_quantiles else {})
    Y = np.c_[y, y[np.argsort(X[:, 0])]]
    alone = np.transpose([raw_scores(model.fit(X, column), X) for column in Y.T])
    model.fit(place.put(X), place.put(Y))
    assert_allclose(place.get(raw_scores(model, place.put(X))), alone, rtol=1e-5, atol=1e-6)
    assert model.apply(X).shape == (200, 3, 2)


def test_a_name_is_registered_once():
    with pytest.raises(TypeError, match="named 'huber' already"):
        type("Other", (BaseLoss,), {"name": "huber"})
