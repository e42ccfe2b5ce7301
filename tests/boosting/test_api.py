"""The boosters' parameters, methods and attributes."""

import pickle

import numpy as np
import pytest
from array_api_compat import device
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

from gpuensemble import GradientBoostingRegressor
from tests.support import assert_same_trees, booster, exact_stump, raw_scores, table


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_stages_are_the_shorter_models(place, n_classes):
    X, y = map(place.put, table(n_classes=n_classes))
    models = [booster(n_classes, n_estimators=n, subsample=0.8).fit(X, y) for n in (1, 2, 3)]
    for method in ["predict", "predict_proba", "decision_function"][: 3 if n_classes else 1]:
        stages = list(getattr(models[-1], f"staged_{method}")(X))
        for stage, model in zip(stages, models, strict=True):
            assert_array_equal(place.get(stage), place.get(getattr(model, method)(X)))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_answers_come_back_where_x_lives_wherever_the_fit_ran(place, n_classes):
    X, y = table(n_classes=n_classes)
    there = place.put(X)
    on_host, elsewhere = booster(n_classes).fit(X, y), booster(n_classes).fit(there, y)
    for method in ("predict", "predict_proba", "decision_function", "apply"):
        answer = getattr(on_host, method)(there)
        assert type(answer) is type(there)
        assert device(answer) == device(there)
        assert_array_equal(getattr(elsewhere, method)(X), place.get(answer), strict=True)
    probabilities = on_host.predict_proba(X)
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(probabilities.argmax(axis=1), on_host.predict(X))
    assert on_host.apply(X).shape == ((200, 3) if n_classes == 2 else (200, 3, 3))


def test_rows_in_one_leaf_get_one_value(place):
    X, y = map(place.put, table())
    model = booster(n_estimators=1).fit(X, y)
    leaves, values = place.get(model.apply(X))[:, 0], place.get(model.predict(X))
    assert len(set(leaves)) == len(set(values)) == len(set(zip(leaves, values, strict=True))) == 8


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_metrics_and_score_are_scikit_learns(place, n_classes):
    X, y = table(n_classes=n_classes)
    X_val, y_val = table(n_classes=n_classes, seed=1)
    w = np.random.default_rng(0).integers(0, 4, len(y)) * 0.7
    names = ["log_loss", "error", "auc"] if n_classes else ["rmse", "mae"]
    validation = [place.put(a) for a in (X_val, y_val, w)]
    model = booster(n_classes, eval_metric=names).fit(
        place.put(X), y, X_val=validation[0], y_val=validation[1], sample_weight_val=validation[2]
    )
    predicted = model.predict(X_val)
    if n_classes:
        p = model.predict_proba(X_val)
        score = metrics.accuracy_score(y_val, predicted, sample_weight=w)
        ranked = p[:, 1] if n_classes == 2 else p
        expected = [
            metrics.log_loss(y_val, p, sample_weight=w),
            1 - score,
            metrics.roc_auc_score(y_val, ranked, sample_weight=w, multi_class="ovr"),
        ]
    else:
        score = metrics.r2_score(y_val, predicted, sample_weight=w)
        expected = [
            metrics.root_mean_squared_error(y_val, predicted, sample_weight=w),
            metrics.mean_absolute_error(y_val, predicted, sample_weight=w),
        ]
    history = model.evals_result_["validation"]
    assert [len(history[name]) for name in names] == [3] * len(names)
    assert_allclose([history[name][-1] for name in names], expected, rtol=1e-9)
    assert model.score(*validation) == pytest.approx(score, rel=1e-12)


@pytest.mark.parametrize(("metric", "best_of"), [("log_loss", np.argmin), ("auc", np.argmax)])
def test_early_stopping_keeps_the_best_round(place, metric, best_of):
    X, y = map(place.put, table(n_classes=2))
    X_val, y_val = map(place.put, table(n_classes=2, seed=1))
    model = booster(
        2, n_estimators=200, learning_rate=1, early_stopping_rounds=3, eval_metric=metric
    )
    history = model.fit(X, y, X_val=X_val, y_val=y_val).evals_result_["validation"][metric]
    assert model.best_iteration_ == best_of(history) == len(history) - 4
    short = booster(2, n_estimators=model.best_iteration_ + 1, learning_rate=1).fit(X, y)
    assert_same_trees(pickle.loads(pickle.dumps(model)), short)


def test_without_early_stopping_every_round_is_kept():
    X, y = table()
    X_val, y_val = table(seed=1)
    model = booster(n_estimators=40, learning_rate=1).fit(X, y, X_val=X_val, y_val=y_val)
    assert np.argmin(model.evals_result_["validation"]["rmse"]) < 39
    assert (model.n_estimators_, model.best_iteration_) == (40, 39)


def test_a_constant_target_gives_that_constant_and_no_importance(place):
    X = place.put(table()[0])
    model = booster().fit(X, np.full(200, 0.1))
    assert_array_equal(place.get(model.predict(X)), 0.1)
    assert_array_equal(model.feature_importances_, 0)
    assert model.n_estimators_ == 3


def test_importances_are_shares_of_the_gain():
    X = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0]])
    model = exact_stump(max_depth=2).fit(X, X @ [3, 1, 0])
    assert_allclose(model.feature_importances_, [0.9, 0.1, 0])


def test_subsample_takes_that_share_of_the_rows():
    model = booster(n_estimators=20, subsample=0.3).fit(*table(5000))
    sizes = model._trees.cover[model._trees.nodes.start[:-1]]
    assert_allclose(sizes, 1500, rtol=0.1)
    assert len(set(sizes)) > 10


def test_column_sampling_limits_trees_and_nodes():
    X = np.random.default_rng(0).normal(size=(500, 10))

    def features_by_tree(**sampling):
        model = booster(n_estimators=200, learning_rate=1e-3, max_depth=4, **sampling)
        nodes = model.fit(X, X.sum(axis=1) + 9 * X[:, 0])._trees.nodes
        return [tree[tree >= 0] for tree in np.split(nodes.feature, nodes.start[1:-1])]

    by_tree = features_by_tree(colsample_bytree=0.3)
    by_node = features_by_tree(colsample_bynode=0.3)
    assert max(len(set(tree)) for tree in by_tree) == 3
    assert max(len(set(tree)) for tree in by_node) > 6
    for trees in (by_tree, by_node):
        assert np.mean([tree[0] == 0 for tree in trees]) == pytest.approx(0.3, abs=0.1)


@pytest.mark.parametrize("make", [int, np.random.RandomState, np.random.default_rng])
def test_the_seed_decides_the_model(make):
    X, y = table()
    a, b, c = (booster(subsample=0.5, random_state=make(s)).fit(X, y).predict(X) for s in (1, 1, 2))
    assert_array_equal(a, b)
    assert (a != c).any()


def test_unlimited_depth_follows_the_nodes_that_exist(place):
    X = np.arange(100.0)[:, None]
    y = 1.2 ** X[:, 0] * (-1) ** X[:, 0]
    model = exact_stump(max_depth=None).fit(place.put(X), y)
    assert_allclose(place.get(model.predict(place.put(X)))[50:], y[50:], rtol=1e-2)


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_a_diverging_fit_stays_finite(place, n_classes):
    X, y = map(place.put, table(60, 2, n_classes))
    wild = {"learning_rate": 1e6, "reg_lambda": 0, "min_child_weight": 0, "max_depth": 1}
    model = booster(n_classes, n_estimators=10, **wild).fit(X, y)
    assert np.isfinite(place.get(raw_scores(model, X))).all()


@pytest.mark.parametrize(
    ("name", "value", "choices"),
    [
        ("loss", "log_loss", "'squared_error'"),
        ("n_estimators", 0, "integer from 1"),
        ("n_estimators", 22.0, "integer"),
        ("n_estimators", True, "integer"),
        ("learning_rate", 0, r"\(0, inf\)"),
        ("learning_rate", np.nan, "number"),
        ("max_depth", 0, "or None"),
        ("min_child_weight", -1, r"\[0, inf\)"),
        ("reg_lambda", np.inf, "number"),
        ("reg_alpha", "1", "number"),
        ("gamma", -0.1, "number"),
        ("subsample", 0, r"\(0, 1\]"),
        ("colsample_bytree", 1.5, r"\(0, 1\]"),
        ("colsample_bynode", None, r"\(0, 1\]"),
        ("max_bins", 1, "from 2 to"),
        ("early_stopping_rounds", 0, "or None"),
        ("max_leaf_nodes", 1, "from 2"),
        ("min_samples_leaf", 0.5, "integer"),
        ("validation_fraction", 1, r"\(0, 1\)"),
        ("validation_split", "first", "'last'"),
        ("warm_start", "yes", "True or False"),
        ("quantile", [0.9, 0.1], "ascending"),
        ("quantile", 0.5, "loss='quantile'"),
        ("huber_quantile", 0.5, "loss='huber'"),
        ("tweedie_power", 2.5, r"\[1, 2\]"),
        ("eval_metric", len, "fails when called"),
        ("eval_metric", "auc", "'rmse', 'mse', 'mae'"),
        ("eval_metric", [], "'rmse', 'mse', 'mae'"),
        ("random_state", -1, "RandomState"),
        ("n_jobs", 0, "other than 0"),
        ("device", "gpu", "'cuda:N'"),
    ],
)
def test_a_meaningless_parameter_is_refused_with_the_choices(name, value, choices):
    with pytest.raises(ValueError, match=f"{name} .*{choices}"):
        GradientBoostingRegressor(**{name: value}).fit(*table())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X_val": np.ones((2, 5))}, "together"),
        ({"sample_weight_val": [1]}, "sample_weight_val needs"),
        ({"offset_val": [1]}, "offset_val needs"),
        ({"X_val": np.ones((1, 5)), "y_val": [0], "offset": np.ones(200)}, "offset_val"),
        ({"X_val": np.ones((2, 5)), "y_val": np.eye(2)}, "y_val has 2 outputs"),
        ({"offset": np.ones((200, 2))}, "offset has 2 column"),
        ({"offset": np.full(200, np.nan)}, "offset contains NaN"),
        ({"X_val": np.ones((2, 4)), "y_val": [0, 1]}, "X_val has 4 features"),
        ({"X_val": np.ones((2, 5)), "y_val": [0]}, "y_val has 1 entries"),
        ({"X_val": np.ones((2, 5)), "y_val": [0, 7]}, r"y_val has labels that y lacks: \[7\]"),
    ],
)
def test_bad_validation_rows_are_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        booster(2).fit(*table(n_classes=2), **arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [("validation_fraction", 0.2), ("validation_split", "last"), ("eval_metric", "mae")],
)
def test_a_parameter_of_early_stopping_is_refused_without_it(name, value):
    with pytest.raises(ValueError, match=f"{name} needs .*early_stopping_rounds"):
        booster(**{name: value}).fit(*table())
