"""Validation metrics against scikit-learn's, scorers, plain functions and several sets."""

import pickle
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_expit
from sklearn import metrics as sk
from sklearn.svm import SVC

import gpuensemble as ge
from gpuensemble.backends import backend_of
from gpuensemble.backends.portable.reductions import curve_areas
from gpuensemble.backends.reductions import exact_sum
from gpuensemble.backends.rules.curves import precision_area, roc_area
from tests.support import booster, table

X, VALUES = table(240)
RANKS = VALUES.argsort().argsort()
TARGETS = {
    "values": np.exp(VALUES / VALUES.std() / 2),
    "outputs": np.c_[RANKS + 1.0, np.exp(X[:, 0])],
    "binary": 1 + (RANKS > 80),  # scikit-learn takes 1 for the positive class
    "classes": np.array(["a", "b", "c"])[np.digitize(RANKS, [30, 130])],
    "labels": np.c_[RANKS > 150, X[:, 1] > 0, X[:, 2] > 1].astype(int),
}
WEIGHTS = np.random.default_rng(0).random(120) + 0.5
OF_VALUES = ["r2", "neg_median_absolute_error", "neg_mean_absolute_percentage_error"] + [
    f"neg_{root}mean_squared_{log}error" for root in ("", "root_") for log in ("", "log_")
]
OF_CLASSES = ["accuracy", "f1_macro", "f1_micro", "f1_weighted", "precision_macro", "recall_micro"]
OF_ONE_TARGET = [*OF_CLASSES, "balanced_accuracy", "neg_log_loss", "matthews_corrcoef"]
SCORERS = {
    "values": [*OF_VALUES, "neg_mean_absolute_error"],
    "outputs": OF_VALUES,
    "binary": [*OF_ONE_TARGET, "f1", "recall", "roc_auc", "average_precision"],
    "classes": [*OF_ONE_TARGET, "roc_auc_ovr", "roc_auc_ovr_weighted"],
    "labels": [*OF_CLASSES, "roc_auc", "average_precision", "jaccard_macro"],
}


def fit(kind, eval_metric, y=None, weights=None, put=np.asarray, **parameters):
    y = TARGETS[kind] if y is None else y
    model = booster(kind not in ("values", "outputs"), learning_rate=0.5, eval_metric=eval_metric)
    validation = {"X_val": put(X[120:]), "y_val": y[120:], "sample_weight_val": weights}
    return model.set_params(**parameters).fit(put(X[:120]), y[:120], **validation)


def last(model):
    return {name: values[-1] for name, values in model.evals_result_["validation"].items()}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
@pytest.mark.parametrize("weights", [None, WEIGHTS, np.arange(120) % 3], ids=["", "real", "whole"])
@pytest.mark.parametrize("kind", TARGETS)
def test_scorer_names_give_the_values_of_scikit_learn(kind, weights):
    model = fit(kind, SCORERS[kind], weights=weights)
    for name, value in last(model).items():
        expected = sk.get_scorer(name)(model, X[120:], TARGETS[kind][120:], sample_weight=weights)
        assert value == pytest.approx(expected, rel=1e-12), name


@pytest.mark.parametrize("kind", ["outputs", "binary", "classes"])
def test_every_backend_gives_the_same_bits(place, kind):
    names = ["auc", "average_precision", "f1", "balanced_accuracy", "accuracy"]
    names = ["mape", "rmsle", "r2", "mse"] if kind == "outputs" else names
    settings = {"weights": WEIGHTS, "n_estimators": 1, "max_depth": 2}
    assert last(fit(kind, names, put=place.put, **settings)) == last(fit(kind, names, **settings))


@pytest.mark.parametrize("spread", [1.0, 1e-9, 1e-13], ids=["apart", "close", "in the last bits"])
def test_the_kernels_for_many_rows_equal_their_definitions(spread):
    rng = np.random.default_rng(0)
    scores = rng.choice([-1.0, 0.0, -0.0, 1.0], 5000) * (1 + spread * rng.random(5000).round(3))
    weights = rng.integers(1, 2**40, 5000) * rng.choice([-1, 1], 5000)
    with (backend := backend_of(scores)).active():
        for rule in (roc_area, precision_area):
            areas = backend.curve_areas(rule, scores, weights)
            assert_array_equal(areas, curve_areas(backend, rule, scores, weights))
        for values in (areas, scores * 1e-320, scores * 1e300):
            assert backend.deferred_sum(values)() == exact_sum(values)


@pytest.mark.parametrize(
    ("kind", "name", "value", "message"),
    [
        ("binary", "auc", 1, "two classes"),
        ("binary", "average_precision", 2, "two classes"),
        ("binary", "f1", 2, "positive class"),
        ("values", "r2", 0.1, "constant"),
        ("values", "mape", 0.0, "120 of zero"),
        ("values", "rmsle", -1.0, "targets above -1"),
    ],
)
def test_rows_on_which_a_metric_is_undefined_are_refused(kind, name, value, message):
    with pytest.raises(ValueError, match=message):
        fit(kind, name, np.append(TARGETS[kind][:120], [value] * 120))


def test_rmsle_refuses_predictions_without_a_logarithm():
    with pytest.raises(ValueError, match="predictions above -1"):
        fit("values", "rmsle", np.append(RANKS[:120] - 200.0, RANKS[120:]))


def test_scorer_objects_keep_their_options_and_are_saved(tmp_path):
    y = np.where(RANKS > 80, "yes", "no")
    scorers = {
        "f2": sk.make_scorer(sk.fbeta_score, beta=2, pos_label="no"),
        "margin": sk.make_scorer(
            sk.average_precision_score, response_method="decision_function", pos_label="no"
        ),
        "loss": sk.get_scorer("neg_log_loss"),
    }
    model = fit("binary", scorers, y, WEIGHTS)
    expected = {k: s(model, X[120:], y[120:], sample_weight=WEIGHTS) for k, s in scorers.items()}
    assert last(model) == pytest.approx(expected)
    ge.save(model, tmp_path / "model")
    for copy in (ge.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert (copy.best_score_, last(copy)) == (last(model)["loss"], last(model))
        assert last(fit("binary", copy.eval_metric, y, WEIGHTS)) == last(model)


@pytest.mark.parametrize(
    ("kind", "function", "method", "best"),
    [
        ("values", sk.mean_absolute_error, "predict", min),
        ("values", sk.mean_gamma_deviance, "predict", min),
        ("outputs", sk.r2_score, "predict", max),
        ("values", lambda y, p: -np.mean((y - p) ** 2), "predict", max),
        ("values", lambda y, p: np.corrcoef(y, p)[0, 1], "predict", max),
        ("binary", sk.f1_score, "predict", max),
        ("binary", lambda y, p: np.mean(y != p), "predict", min),
        ("binary", sk.adjusted_rand_score, "predict", max),
        ("classes", partial(sk.recall_score, average="macro"), "predict", max),
        ("classes", sk.log_loss, "predict_proba", min),
        ("labels", sk.roc_auc_score, "predict_proba", max),
    ],
)
def test_a_plain_function_gets_what_it_needs_and_stops_at_its_best(kind, function, method, best):
    model = fit(kind, function, n_estimators=8, early_stopping_rounds=2)
    (history,) = model.evals_result_["validation"].values()
    assert model.best_score_ == best(history)
    assert len(set(history)) > 1
    assert model.best_score_ == function(TARGETS[kind][120:], getattr(model, method)(X[120:]))


def test_a_function_without_a_direction_is_recorded_but_cannot_decide():
    def bias(y, prediction):
        return np.mean(prediction - y)

    model = fit("values", [bias, "rmse"], early_stopping_rounds=5)
    assert last(model)["bias"] == bias(TARGETS["values"][120:], model.predict(X[120:]))
    for function in (bias, lambda y, p: 1.0):
        with pytest.raises(ValueError, match="direction is unknown"):
            fit("values", function, early_stopping_rounds=5)
    with pytest.raises(ValueError, match="no parameter sample_weight"):
        fit("values", bias, weights=WEIGHTS)


def test_a_search_waits_for_the_f1_of_a_rare_class_to_move():
    rows, values = table(2000)
    y = values > np.quantile(values, 0.97)
    model = ge.GradientBoostingClassifier(eval_metric="f1", reg_lambda=50, random_state=0)
    history = model.fit(rows, y, X_val=rows, y_val=y).evals_result_["validation"]["f1"]
    assert not any(history[:35])
    assert model.best_score_ == max(history) > 0.2


def test_each_set_is_recorded_and_the_last_but_the_training_rows_decides(place):
    y, reports = VALUES, []
    sets = {
        name: (place.put(X[rows]), y[rows])
        for name, rows in {"a": slice(120, 150), "b": slice(150, 240), "own": slice(120)}.items()
    }
    stopping = {"n_estimators": 30, "learning_rate": 1, "early_stopping_rounds": 2}
    model = booster(callbacks=[reports.append], **stopping).fit(*sets["own"], eval_set=sets)
    alone = booster(**stopping).fit(X[:120], y[:120], eval_set=[(X[150:], y[150:])])
    assert model.evals_result_["b"] == alone.evals_result_["validation_0"]
    assert model.best_score_ == min(model.evals_result_["b"]["rmse"])
    assert model.n_estimators_ == alone.n_estimators_ < 28
    for name, (rows, target) in sets.items():
        error = sk.root_mean_squared_error(target, place.get(model.predict(rows)))
        assert reports[model.best_iteration_].metrics[f"{name}-rmse"] == pytest.approx(error)


def test_best_score_is_that_of_the_search_or_of_the_last_round():
    model = ge.GradientBoostingRegressor(eval_metric="r2", random_state=0).fit(X, VALUES)
    assert model.best_score_ == max(model.evals_result_["search"]["r2"])
    assert booster().fit(X, VALUES).best_score_ is None
    model = fit("values", "mae", n_estimators=20)
    assert model.best_score_ == last(model)["mae"]


def test_an_eval_set_that_cannot_serve_is_refused():
    for eval_set, message in [
        ([X, VALUES], r"must be \(X, y\)"),
        ([(X, VALUES)], "only the training rows"),
        ({"late": (X[:9], VALUES[:8])}, r"eval_set\['late'\]"),
        ([(X[:9], VALUES[:9], None, VALUES[:9])], "offset"),
    ]:
        with pytest.raises(ValueError, match=message):
            ge.GradientBoostingRegressor().fit(X, VALUES, eval_set=eval_set)


def test_log_probabilities_are_accurate_at_both_ends(place):
    offset = np.linspace(-900, 900, 240)
    model = booster(2).fit(X, TARGETS["binary"])
    raw = model.decision_function(X, offset=offset)
    logs = place.get(model.predict_log_proba(place.put(X), offset=offset))
    assert_allclose(logs, log_expit(np.c_[-raw, raw]), rtol=1e-14, atol=1e-300)
    model, offset = booster(3).fit(X, TARGETS["classes"]), np.c_[offset, 0 * offset, offset - 2000]
    raw = model.decision_function(X, offset=offset)
    gap, logs = raw[:, 0] - raw[:, 1], model.predict_log_proba(place.put(X), offset=offset)
    assert_allclose(place.get(logs)[:, :2], log_expit(np.c_[gap, -gap]), rtol=1e-14, atol=1e-300)


def test_stacks_have_log_probabilities_if_they_have_probabilities():
    members, y = [("a", booster(3)), ("b", booster(3, max_depth=1))], TARGETS["classes"]
    for final in (None, ge.SuperLearnerClassifier()):
        stack = ge.StackingClassifier(members, final_estimator=final, cv=2).fit(X, y)
        assert_allclose(np.exp(stack.predict_log_proba(X)), stack.predict_proba(X))
    assert not hasattr(stack.set_params(final_estimator=SVC()).fit(X, y), "predict_log_proba")
