"""What users' inputs and parameters get from every estimator that grows trees by impurity."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier

import gpuensemble as ge
from tests.support import answers, assert_same_model, table

ALL = [
    getattr(ge, name)(random_state=0)
    for name in ge.__all__
    if name.startswith(("Ada", "Bagging", "Decision", "Extra", "Isolation", "Random"))
]
for _model in ALL:
    if hasattr(_model, "n_estimators"):
        _model.n_estimators = 4
SUPERVISED = [model for model in ALL if not isinstance(model, ge.IsolationForest)]
# Those that can be made to draw no rows.
UNSAMPLED = [
    clone(model).set_params(bootstrap=False) if hasattr(model, "bootstrap") else model
    for model in SUPERVISED
    if not isinstance(model, ge.AdaBoostRegressor)
]


def each(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: type(model).__name__)


def fit(model, *data):
    return clone(model).fit(*data)


def table_for(model, **options):
    return table(n_classes=3 * is_classifier(model), **options)


@each(SUPERVISED)
@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([1700000000, 1700000001], [0, 1]),
        ([1700000000.0, 1700000001.0], [0, 1]),
        ([0, 1, np.inf, np.nan, np.nan], [0, 0, 0, 1, 1]),
        ([-np.inf, 0, np.inf], [0, 0, 1]),
        (range(20), [0] * 19 + [1]),
    ],
)
def test_values_are_told_apart(model, x, y):
    X, y = np.tile(x, 30)[:, None], np.tile(y, 30)
    assert_array_equal(fit(model, X, y).predict(X), y)


@each(SUPERVISED)
@pytest.mark.parametrize("heavier", [0, 1])
def test_unforeseen_nan_follows_the_heavier_child(model, heavier):
    y = np.repeat([heavier, 1 - heavier], [80, 20])
    assert fit(model, y[:, None], y).predict([[np.nan]]) == heavier


@each(ALL)
def test_weight_zero_drops_a_row_and_equal_small_weights_are_ones(model):
    X, y = table_for(model, n_rows=600)
    kept = np.arange(600) % 4 > 0
    y[~kept] = 99
    assert_same_model(fit(model, X, y, kept / 600), fit(model, X[kept], y[kept]))


@each(UNSAMPLED)
def test_whole_weights_are_repeated_rows(model):
    X, y = table_for(model, n_rows=600, missing=0.05)
    counts = np.random.default_rng(0).integers(0, 4, 600)
    repeated = fit(model, X.repeat(counts, axis=0), y.repeat(counts))
    assert_array_equal(answers(fit(model, X, y, counts), X), answers(repeated, X))


@each(ALL)
@pytest.mark.parametrize("factor", [2.0**-700, 2.0**700])
def test_rescaling_rescales_the_model_and_nothing_else(model, factor):
    X, y = table_for(model)
    y_factor = factor if is_regressor(model) else 1
    scaled = fit(model, X * factor, y * y_factor)
    assert_array_equal(answers(scaled, X * factor) / y_factor, answers(fit(model, X, y), X))


@each(UNSAMPLED)
def test_widely_spread_weights_keep_the_heavy_rows_answers(model):
    X, y = table_for(model)
    weights = 10.0 ** np.random.default_rng(0).uniform(-200, 200, 200)
    heaviest = weights.argmax()
    assert fit(model, X, y, weights).predict(X)[heaviest] == pytest.approx(y[heaviest])


@each(ALL)
def test_any_layout_gives_the_result_of_a_clean_copy(model):
    X, y = table_for(model)
    odd = np.asfortranarray(X[::-1].astype(">f8"))[::-1]
    odd.flags.writeable = False
    assert_same_model(fit(model, odd, pd.Series(y)), fit(model, X, y))
    assert_same_model(fit(model, pd.DataFrame(X).convert_dtypes(), list(y)), fit(model, X, y))


@each(
    [
        *filter(is_classifier, ALL),
        ge.BaggingClassifier(RidgeClassifier()),
        ge.AdaBoostClassifier(RidgeClassifier()),
    ]
)
@pytest.mark.parametrize(
    "labels", [np.array([False, True]), np.array([-3, 4], np.int8), np.array(["b", "安全"], object)]
)
def test_labels_come_back_with_their_values_and_dtype(model, labels):
    X, y = np.repeat([[0.0], [9.0]], 20, axis=0), labels[::-1].repeat(20)
    assert_array_equal(fit(model, X, y).predict(X), y, strict=True)


@each(ALL)
def test_columns_are_matched_by_name(model):
    X, y = table_for(model, n_columns=3)
    frame = pd.DataFrame(X, columns=["a b", "x[0]", "安全特征0"])
    fitted = fit(model, frame, y)
    assert_array_equal(fitted.predict(frame.iloc[:, [1, 0, 2]]), fitted.predict(frame))
    with pytest.raises(ValueError, match=r"missing:\n- \W?x\[0\]"):
        fitted.predict(frame.iloc[:, [0, 2]])


@each([*SUPERVISED, ge.BaggingRegressor(Ridge()), ge.AdaBoostRegressor(Ridge())])
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("y", [0, 1, np.nan]),
        ("y", [0, 1, np.inf]),
        ("y", [0, 1]),
        ("y", [[[0]], [[1]], [[0]]]),
        ("sample_weight", [1, 1, np.nan]),
        ("sample_weight", [1, 1, -1]),
        ("sample_weight", [0, 0, 0]),
        ("X", np.empty((0, 3))),
    ],
)
def test_bad_input_is_named_and_leaves_no_model(model, argument, value):
    model = clone(model)
    with pytest.raises(ValueError, match=rf"\b{argument}\b"):
        model.fit(**{"X": np.eye(3), "y": [0, 1, 0], argument: value})
    with pytest.raises(NotFittedError):
        model.predict(np.eye(3))


@each(ALL)
def test_every_parameter_is_checked(model):
    for name in model.get_params():
        with pytest.raises(ValueError, match=f"^{name} must be"):
            clone(model).set_params(**{name: "nonsense"}).fit(*table_for(model))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ge.DecisionTreeClassifier(min_samples_split=22.0), "min_samples_split must be"),
        (ge.DecisionTreeClassifier(min_samples_split=1), "min_samples_split must be"),
        (ge.BaggingClassifier(max_features=6), "max_features must be at most"),
        (ge.DecisionTreeClassifier(class_weight={"0": 2}), "class_weight names"),
        (ge.DecisionTreeClassifier(class_weight={0: -2}), "class_weight must hold"),
        (ge.DecisionTreeClassifier(class_weight=[{}, {}]), "class_weight must have"),
        (ge.DecisionTreeRegressor(criterion="huber"), "got 'huber'"),
        (ge.RandomForestRegressor(monotonic_cst=[1] * 2), "monotonic_cst .* each of the"),
        (ge.RandomForestRegressor(bootstrap="stratified"), "bootstrap must be"),
        (ge.RandomForestRegressor(max_bins=65_536), "max_bins must be"),
        (ge.RandomForestRegressor(max_samples=1e300), "max_samples"),
        (ge.ExtraTreesRegressor(max_samples=0.5), "max_samples must be None unless bootstrap"),
        (ge.ExtraTreesClassifier(oob_score=True), "oob_score needs bootstrap"),
        (ge.BaggingRegressor(max_samples=201, bootstrap=False), "max_samples=201"),
        (ge.BaggingRegressor(Ridge(), max_bins=64), "max_bins and device"),
        (ge.BaggingRegressor(Ridge(), device="cuda"), "max_bins and device"),
        (ge.BaggingRegressor(Ridge), "estimator must be None or an instance"),
        (ge.BaggingRegressor(ge.DecisionTreeRegressor(max_depth=0)), "max_depth must be"),
        (ge.BaggingRegressor(ge.DecisionTreeRegressor(device="cuda"), device="cpu"), "conflicts"),
        (ge.BaggingClassifier(ge.DecisionTreeRegressor()), "estimator must be a classifier"),
        (ge.BaggingClassifier(ge.DecisionTreeClassifier(class_weight={0: 0})), "must be positive"),
        (ge.AdaBoostClassifier(KNeighborsClassifier()), "must take sample_weight"),
        (ge.AdaBoostClassifier(RidgeClassifier(), algorithm="M2"), "needs predict_proba"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_meaningless_or_conflicting_parameters_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*table_for(model))


def test_a_warm_start_must_continue_the_same_problem():
    X, y = table(n_classes=3)
    model = ge.BaggingClassifier(None, 4, warm_start=True, oob_score=True).fit(X, y)
    before = model.predict_proba(X)
    with pytest.warns(UserWarning, match="nothing new"):
        model.fit(X, y)
    with pytest.raises(ValueError, match="at least the 4"):
        model.set_params(n_estimators=3).fit(X, y)
    model.set_params(n_estimators=6)
    for data, message in [
        ((X, y + 1), "classes"),
        ((X[:, 1:], y), "4 features"),
        ((X[1:], y[1:]), "same rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*data)
    with pytest.raises(ValueError, match="cannot mix"):
        model.set_params(estimator=RidgeClassifier()).fit(X, y)
    assert_allclose(model.predict_proba(X), before)
