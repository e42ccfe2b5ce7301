"""Models to export, and checks of them in onnxruntime, Treelite's GTIL and XGBoost."""

import json
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpuensemble as ge
from gpuensemble import export
from gpuensemble.model.structure import layers_of
from tests.support import Squared, small, table

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
treelite = pytest.importorskip("treelite")
xgboost = pytest.importorskip("xgboost")
reference = pytest.importorskip("onnx.reference")
to_treelite = partial(export.to_treelite, use_codes=True)
to_xgboost = partial(export.to_xgboost, use_codes=True)
EXPORTERS = [export.to_onnx, to_treelite, to_xgboost]
IS_RECENT_XGBOOST = tuple(map(int, xgboost.__version__.split(".")[:2])) >= (3, 4)
LEVELS = (
    ["b", "安全", "", "a", "é", "new"] if IS_RECENT_XGBOOST else ["b", "B", "", "a", "e", "new"]
)
N_ROWS = 900


def run_onnx(model, X, inputs=None, **options):
    proto = export.to_onnx(model, **options)
    onnx.checker.check_model(proto, full_check=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), settings)
    inputs = inputs or export.onnx_inputs(model, X, dtype=options.get("dtype", np.float64))
    outputs = session.run(None, inputs)
    if len(layers_of(model.tree_ensemble_.trees.nodes)) < 100:  # its evaluator recurses
        rows = slice(None, None, len(outputs[0]) // 40 + 1)
        some = {name: column[rows] for name, column in inputs.items()}
        twins = reference.ReferenceEvaluator(proto).run(None, some)
        for output, twin in zip(outputs, twins, strict=True):
            if output.dtype == np.float64:
                assert_close(twin, output[rows], 1e-12)
            else:
                assert twin.tolist() == output[rows].tolist()
    return dict(zip([x.name for x in proto.graph.output], outputs, strict=True))


def run_treelite(model, X, **options):
    reloaded = treelite.Model.deserialize_bytes(to_treelite(model, **options).serialize_bytes())
    return treelite.gtil.predict(reloaded, export.as_matrix(model, X), nthread=1)


def reloaded_booster(model, X, **options):
    saved = to_xgboost(model, X, **options).save_raw("json")
    document = json.loads(saved, parse_constant=pytest.fail)
    facts = document["learner"]["attributes"]["gpuensemble"]
    json.loads(facts, parse_constant=pytest.fail, strict=False)
    return xgboost.Booster({"nthread": 1}, model_file=saved)


def run_xgboost(model, X, **options):
    return reloaded_booster(model, X, **options).inplace_predict(export.as_matrix(model, X))


def answers(model, X):
    """What Treelite and XGBoost should predict, with a column a score."""
    if isinstance(model, ge.IsolationForest):
        return -model.score_samples(X)[:, None]
    if not hasattr(model, "classes_"):
        return model.predict(X).reshape(X.shape[0], -1)
    chances = model.predict_proba(X)
    if isinstance(chances, list):
        are_binary = all(part.shape[1] == 2 for part in chances)
        return np.hstack([part[:, are_binary + 0 :] for part in chances])
    is_binary = not isinstance(model.classes_, list) and len(model.classes_) == 2
    return chances[:, is_binary + 0 :]


def assert_close(got, expected, tolerance):
    scale = np.abs(expected).max()
    assert_allclose(got.reshape(expected.shape), expected, rtol=0, atol=tolerance * scale)


def check_onnx(model, X, **options):
    got = run_onnx(model, X, **options)
    expected = {"label" if hasattr(model, "classes_") else "prediction": model.predict(X)}
    if isinstance(model, ge.IsolationForest):
        expected = {
            "label": model.predict(X),
            "score_samples": model.score_samples(X),
            "decision_function": model.decision_function(X),
        }
    elif hasattr(model, "classes_"):
        chances = model.predict_proba(X)
        if isinstance(chances, list):
            expected |= {f"probabilities_{i}": part for i, part in enumerate(chances)}
        else:
            expected["probabilities"] = chances
    assert list(got) == list(expected)
    for name, values in expected.items():
        assert got[name].shape == values.shape
        if name == "label":
            assert got[name].tolist() == values.tolist()
        else:
            assert_close(got[name], values, 1e-12)


def check_treelite(model, X):
    got, expected = run_treelite(model, X), answers(model, X)
    if got[0].size > expected.shape[1]:  # outputs of fewer classes are padded
        got = np.hstack([got[:, i, : len(labels)] for i, labels in enumerate(model.classes_)])
    # GTIL's softmax is in float32.
    is_softmax = got.shape[-1] > 2 and hasattr(model, "decision_function")
    assert_close(got, expected, 1e-6 if is_softmax else 1e-12)


def check_xgboost(model, X):
    assert_close(run_xgboost(model, X), answers(model, X), 2e-6)


def check_all(model, X):
    for check in (check_onnx, check_treelite, check_xgboost):
        check(model, X)


@cache
def mixed(seed=0):
    """A frame with every kind of column, and a target that depends on them all."""
    rng = np.random.default_rng(seed)
    X, y = table(N_ROWS, 3, missing=0.1, seed=seed)
    X[rng.random(X.shape) < 0.02] = np.inf
    X[rng.random(X.shape) < 0.02] = -np.inf
    # Other seeds have categories that the first has not.
    few, many, number = (rng.integers(n + seed, size=N_ROWS) for n in (5, 400, 7))
    frame = pd.DataFrame(X.astype(np.float32), columns=["a b", "$k$", "安全特征0"]).assign(
        few=np.array(LEVELS, dtype=object)[few],
        many=[f"id{category}" for category in many],
        number=pd.Categorical(10 * number - 20),
        own=pd.Categorical(3 * (number + few) % 11),
    )
    for name in ("few", "many", "number"):
        frame[name] = frame[name].mask(rng.random(N_ROWS) < 0.1)
    return frame, y + few % 2 + np.sin(many) + (number % 3 == 0) + 2 * np.isnan(X[:, 0])


class Linked(Squared):
    def inverse_link(self, xp, raw):
        return raw**3


def classes(y, n):
    return y.argsort().argsort() * n // len(y)


TARGETS = {
    "values": lambda y: y,
    "positive": lambda y: np.exp(y / 2),
    "targets": lambda y: np.column_stack([y, np.abs(y), y > 1]),
    "one class": lambda y: np.full(len(y), 7),
    "two": lambda y: classes(y, 2),
    "four": lambda y: np.array(["c", "a", "安全", "b"])[classes(y, 4)],
    "labels": lambda y: np.column_stack([classes(y, 2), classes(y, 4) % 2]),
    "outputs": lambda y: np.column_stack([classes(y, 2), 5 * classes(y, 3)]),
}
Classifier, Regressor = ge.GradientBoostingClassifier, ge.GradientBoostingRegressor


def fitted(kind, target, **parameters):
    X, y = mixed()
    return small(kind, **parameters).fit(X, TARGETS[target](y))


def both_frames():
    return pd.concat([mixed()[0], mixed(1)[0]], ignore_index=True)
