"""SHAP values against their definition, on every backend."""

import gc
import itertools
import math
import pickle
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csc_array, csr_array
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import gpuensemble as ge
from gpuensemble.inspection import shap_interaction_values, shap_values, shapley, tree_table
from tests.support import booster, table

SEEDED = {"random_state": 0}
FEW = {"n_estimators": 3, **SEEDED}


def frame(n_rows=300, n_levels=6, seed=0):
    """Numbers and levels, both with missing values."""
    rng = np.random.default_rng(seed)
    X, y = table(n_rows, 3, missing=0.1, seed=seed)
    level = rng.integers(n_levels, size=n_rows)
    city = np.where(rng.random(n_rows) < 0.1, None, [f"city {i}" for i in level])
    X = pd.DataFrame({"a b": X[:, 0], "city": city, "x[0]": X[:, 1], "安全": X[:, 2]})
    return X, y + 2 * np.sin(level * 7.0)


def shapley_values(worth, n_features):
    """Interaction matrices by the formula, given the worth of each set of known features."""
    worths = {known: worth(known) for known in itertools.product([0, 1], repeat=n_features)}

    def index(*features):
        total = 0.0
        for known, value in worths.items():
            n_own = sum(known[feature] for feature in features)
            n_others = n_features - len(features)
            n_orders = (n_others + 1) * math.comb(n_others, sum(known) - n_own)
            total = total + (-1) ** (len(features) - n_own) * value / n_orders
        return total

    every = range(n_features)
    pairs = np.array([[index(i, j) / 2 if i != j else 0 * index(i) for j in every] for i in every])
    for i in every:
        pairs[i, i] = index(i) - pairs[i].sum(axis=0)
    return np.moveaxis(pairs, 2, 0), worths[(0,) * n_features]


def mean_given(nodes, X, known, node=0):
    """A tree's answer when unknown features go both ways, from its public table alone."""
    if nodes.left[node] < 0:
        return np.tile(nodes.value[node], (len(X), 1))
    left, right = nodes.left[node], nodes.right[node]
    column, share = X[nodes.feature[node]], nodes.cover[left] / nodes.cover[node]
    if known[X.columns.get_loc(nodes.feature[node])]:
        levels = nodes.levels[node]
        meets = column <= nodes.threshold[node] if levels is None else column.isin(levels)
        share = np.where(column.isna(), nodes.missing_left[node], meets)[:, None] * 1.0
    sides = mean_given(nodes, X, known, left), mean_given(nodes, X, known, right)
    return share * sides[0] + (1 - share) * sides[1]


def assert_explains(model, X, background, expected, base):
    single, pairs = (f(model, X, background) for f in (shap_values, shap_interaction_values))
    assert_allclose(pairs.values, expected.reshape(pairs.values.shape), atol=1e-12)
    assert_allclose(single.values, expected.sum(axis=2).reshape(single.values.shape), atol=1e-12)
    assert_allclose(single.base_values, base.reshape(single.base_values.shape), atol=1e-12)
    assert_array_equal(pairs.values, pairs.values.swapaxes(1, 2))
    assert np.abs(expected[:, 0, 1:]).max() > 1e-3


@pytest.mark.parametrize(
    ("model", "n_levels"),
    [
        (booster(max_depth=5), 6),
        (booster(max_depth=4), 400),
        (ge.RandomForestRegressor(2, max_depth=6, **SEEDED), 6),
        (ge.ExtraTreesClassifier(2, max_depth=5, **SEEDED), 100),
    ],
)
def test_path_dependent_values_are_the_shapley_values(model, n_levels):
    X, y = frame(900, n_levels)
    model.fit(X, np.digitize(y, [-1, 1]) if hasattr(model, "predict_proba") else y)
    X = X[:35]
    trees = [tree_table(model, index) for index in range(model.n_estimators)]
    assert any(levels for nodes in trees for levels in nodes.levels)

    def worth(known):
        total = sum(mean_given(nodes, X, known) for nodes in trees)
        return total + model._model.baseline if hasattr(model, "loss") else total / len(trees)

    assert_explains(model, X, None, *shapley_values(worth, 4))


def as_log(model, X):
    return np.log(model.predict(X))


def second_class(model, X):
    return model.predict_proba(X)[:, 1]


def side_by_side(model, X):
    return np.hstack(model.predict_proba(X))


def path_length(model, X):
    return np.mean([tree.predict(X) for tree in model.estimators_], axis=0)


def decision(model, X):
    return model.decision_function(X)


def chances(model, X):
    return model.predict_proba(X)


def predicted(model, X):
    return model.predict(X)


def two_columns(y):
    return np.column_stack([y, 1e-3 * y * y])


def classes(n):
    return lambda y: y.argsort().argsort() * n // len(y)


def labels(n):
    return lambda y: np.column_stack([classes(n)(y), classes(2)(y * y)])


TREE = ge.DecisionTreeClassifier(max_depth=3)
# name: (model, its target from a numeric one, its raw output)
MODELS = {
    "squared error": (booster(), np.asarray, predicted),
    "absolute error": (booster(loss="absolute_error"), np.asarray, predicted),
    "huber": (booster(loss="huber"), np.asarray, predicted),
    "poisson": (booster(loss="poisson"), np.exp, as_log),
    "gamma": (booster(loss="gamma"), np.exp, as_log),
    "two targets": (booster(), two_columns, predicted),
    "one quantile in a list": (booster(loss="quantile", quantile=[0.3]), np.asarray, predicted),
    "best first": (booster(max_depth=None, max_leaf_nodes=20), np.asarray, predicted),
    "binary": (booster(2), classes(2), decision),
    "exponential": (booster(2, loss="exponential"), classes(2), decision),
    "multiclass": (booster(3), classes(3), decision),
    "multilabel": (booster(2), labels(2), decision),
    "tree": (ge.DecisionTreeRegressor(**SEEDED), two_columns, predicted),
    "forest": (ge.RandomForestClassifier(**FEW), classes(2), second_class),
    "hard votes": (
        ge.RandomForestClassifier(max_depth=4, voting="hard", **FEW),
        classes(3),
        chances,
    ),
    "two labels": (ge.ExtraTreesClassifier(**FEW), labels(3), side_by_side),
    "bagging": (
        ge.BaggingRegressor(max_features=3, bootstrap_features=True, **FEW),
        np.asarray,
        predicted,
    ),
    "adaboost": (ge.AdaBoostClassifier(TREE, **FEW), classes(2), decision),
    "samme": (ge.AdaBoostClassifier(TREE, **FEW), classes(3), decision),
    "m2": (ge.AdaBoostClassifier(TREE, algorithm="M2", **FEW), classes(3), decision),
    "isolation": (ge.IsolationForest(**FEW), np.asarray, path_length),
}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_explained(name):
    model, target, raw_output = MODELS[name]
    X, y = table(n_columns=4, missing=0.1)
    model.fit(X, target(y))
    X[0, 0], X[1, 3] = np.inf, -np.inf
    result, expected = shap_values(model, X), raw_output(model, X)
    assert result.base_values.shape == expected.shape
    assert len(result.output_names) == expected[0].size
    assert_allclose(result.values.sum(axis=1) + result.base_values, expected, atol=1e-12)

    X, background = X[:5], X[50:57]

    def worth(known):
        mixed = np.where(known, X[:, None], background).reshape(-1, 4)
        return raw_output(model, mixed).reshape(len(X), len(background), -1).mean(axis=1)

    assert_explains(model, X, background, *shapley_values(worth, 4))


def test_levels_against_a_background():
    X, y = frame()
    model = booster(max_depth=4).fit(X, y)
    X, background = X[:6].copy(), X[100:105]
    X.loc[0, "city"] = "unseen"
    own, other = X.loc[X.index.repeat(5)].reset_index(), pd.concat([background] * 6).reset_index()

    def worth(known):
        mixed = pd.DataFrame({c: (own if k else other)[c] for c, k in zip(X, known, strict=True)})
        return model.predict(mixed).reshape(6, 5, 1).mean(axis=1)

    assert_explains(model, X, background, *shapley_values(worth, 4))


@pytest.mark.parametrize("explain", [shap_values, shap_interaction_values])
def test_crossing_quantiles_add_up_to_the_sorted_prediction(explain):
    X, y = table()
    model = booster(loss="quantile", quantile=[0.45, 0.5, 0.55], learning_rate=1.0).fit(X, y)
    result = explain(model, X)
    assert len(np.unique(result.base_values[:, 0])) > 1
    total = result.values.reshape(len(X), -1, 3).sum(axis=1) + result.base_values
    assert_allclose(total, model.predict(X), atol=1e-12)


@pytest.mark.parametrize("n_background", [0, 3])
def test_a_path_of_300_features_adds_up(n_background):
    X = np.eye(301)[:, :300]
    model = ge.DecisionTreeRegressor(**SEEDED).fit(X, (-1.1) ** np.arange(301)[::-1] / 1.1**300)
    assert model.get_depth() == 300
    result = shap_values(model, X, X[-n_background:] if n_background else None)
    assert_allclose(result.values.sum(axis=1) + result.base_values, model.predict(X), atol=1e-11)


def test_a_full_depth_forest_adds_up_and_agrees_with_the_shap_package():
    shap = pytest.importorskip("shap")
    X, y = table(3000, 12)
    X = X.astype(np.float32)
    model = ge.RandomForestRegressor(3, max_features=2, **SEEDED).fit(X, y)
    result = shap_values(model, X[:40])
    assert max(tree.get_depth() for tree in model.estimators_) > 25
    total = result.values.sum(axis=1) + result.base_values
    assert_allclose(total, model.predict(X[:40]), atol=1e-12)
    trees = [
        {
            "children_left": tree.children_left.copy(),
            "children_right": tree.children_right.copy(),
            "children_default": tree.children_left.copy(),
            "features": tree.feature.copy(),
            "thresholds": tree.threshold.copy(),
            "values": tree.value[:, 0] / 3,
            "node_sample_weight": tree.weighted_n_node_samples * 1.0,
        }
        for tree in (member.tree_ for member in model.estimators_)
    ]
    assert_allclose(
        result.values, shap.TreeExplainer({"trees": trees}).shap_values(X[:40]), atol=1e-7
    )


@pytest.mark.parametrize("explain", [shap_values, shap_interaction_values])
@pytest.mark.parametrize("n_background", [0, 2])
def test_every_backend_gives_the_same_bits(place, explain, n_background):
    X, y = table(120, 5, n_classes=3, missing=0.1)
    X[:, 3] = 0.0
    shared = {"n_estimators": 2, "max_depth": 3, "categorical_features": [1], **SEEDED}
    for model in (
        ge.GradientBoostingRegressor(loss="quantile", quantile=[0.4, 0.6], **shared),
        ge.RandomForestClassifier(**shared),
    ):
        model.fit(X, y)
        background = X[-n_background:] if n_background else None
        expected, result = (
            explain(model, rows, background) for rows in (X[:40], place.put(X[:40]))
        )
        assert type(result.values) is type(place.put(X))
        assert_array_equal(place.get(result.values), expected.values)
        assert_array_equal(place.get(result.base_values), expected.base_values)
        assert_array_equal(place.get(result.data), expected.data)
        assert_allclose(result.importances().values, expected.importances().values)
        assert not expected.values[:, 3].any()


@pytest.mark.parametrize("n_rows", [1, 33, 700])
@pytest.mark.parametrize("n_background", [0, 2])
def test_threads_and_chunks_change_no_bit(n_rows, n_background, monkeypatch):
    X, y = table(3000, 6)
    model = ge.RandomForestRegressor(12, n_jobs=1, **SEEDED).fit(X, y)
    background = X[-n_background:] if n_background else None
    expected = shap_values(model, X[:700], background).values[:n_rows]
    monkeypatch.setattr(shapley, "CHUNK_ROWS", 256)
    result = shap_values(model.set_params(n_jobs=3), X[:n_rows], background)
    assert_array_equal(result.values, expected)


@pytest.mark.parametrize("form", [csr_array, csc_array, np.asfortranarray])
def test_the_form_of_a_matrix_does_not_matter(form):
    X, y = table(missing=0.05)
    X[np.abs(X) < 0.7] = 0.0
    model = booster().fit(X, y)
    for rows in (X, np.zeros((2, 5))):
        expected, result = (
            shap_values(model, rows, X[:9]),
            shap_values(model, form(rows), form(X[:9])),
        )
        assert_array_equal(result.values, expected.values)
        assert_array_equal(result.data, rows)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_each_output_has_its_own_precision(scale):
    X, y = table()
    model = ge.DecisionTreeRegressor(max_depth=5).fit(X, np.column_stack([y, y]))
    model._members.nodes.value[:, 1] *= scale
    values = shap_values(model, X).values
    assert_allclose(values[..., 1] / scale, values[..., 0], atol=1e-12)


def test_a_model_without_splits():
    X, _ = table()
    result = shap_interaction_values(booster().fit(X, np.full(len(X), 3.0)), X)
    assert result.values.shape == (200, 5, 5)
    assert not result.values.any()
    assert_array_equal(result.base_values, 3.0)


def test_early_stopping_and_warm_start_explain_the_model_as_it_stands():
    X, y = table()
    stopped = booster(n_estimators=200, learning_rate=0.9, early_stopping_rounds=3).fit(X, y)
    grown = booster(warm_start=True).fit(X, y)
    shap_values(grown, X)
    grown.set_params(n_estimators=6).fit(X, y)
    for model in (stopped, grown, pickle.loads(pickle.dumps(grown))):
        result = shap_values(model, X)
        assert_allclose(result.values.sum(axis=1) + result.base_values, model.predict(X))


def test_the_layout_does_not_keep_a_model_alive():
    X, y = table()
    model = booster().fit(X, y)
    shap_values(model, X)
    trees = weakref.ref(model._trees)
    del model
    gc.collect()
    assert trees() is None


@pytest.mark.filterwarnings(
    "ignore::Warning:shap", "ignore::Warning:matplotlib", "ignore:The NumPy global RNG"
)
def test_the_plots_of_the_shap_package_take_the_result():
    shap, matplotlib = pytest.importorskip("shap"), pytest.importorskip("matplotlib")
    matplotlib.use("agg")
    import matplotlib.pyplot as plt

    X, y = frame(100)
    X = X.rename(columns={"安全": "z"})
    model = booster().fit(X, y)
    explanation = shap_values(model, X).to_shap()
    assert explanation.feature_names == list(X)
    assert_array_equal(pd.isna(explanation.display_data[:, 1]), X["city"].isna())
    known = int(X["city"].first_valid_index())
    assert explanation.display_data[known, 1] == X["city"][known]
    of_classes = shap_values(booster(3).fit(X, np.array(list("uvw"))[classes(3)(y)]), X).to_shap()
    for plot, shown in (
        (shap.plots.beeswarm, explanation),
        (shap.plots.bar, explanation),
        (shap.plots.heatmap, explanation),
        (shap.plots.waterfall, explanation[0]),
        (shap.plots.scatter, explanation[:, "a b"]),
        (shap.plots.beeswarm, of_classes[:, :, "v"]),
        (shap.summary_plot, shap_interaction_values(model, X).to_shap()),
    ):
        plot(shown, show=False)
        assert any(axes.has_data() for axes in plt.gcf().axes)
        plt.close("all")


def test_what_cannot_be_explained_says_why():
    X, y = frame()
    numbers = table()
    model = booster().fit(X, y)
    with pytest.raises(NotFittedError, match="not fitted"):
        shap_values(booster(), X)
    with pytest.raises(TypeError, match=r"got sklearn.*Pipeline.*estimators inside"):
        shap_values(make_pipeline(model), X)
    with pytest.raises(TypeError, match="Ridge, not of gpuensemble's decision trees"):
        shap_values(ge.BaggingRegressor(Ridge(), 2).fit(*numbers), numbers[0])
    with pytest.raises(TypeError, match="median"):
        shap_values(ge.AdaBoostRegressor(n_estimators=2).fit(*numbers), numbers[0])
    with pytest.raises(ValueError, match="city"):
        shap_values(model, X.drop(columns="city"))
    with pytest.raises(ValueError, match="background lacks 1"):
        shap_values(model, X, X.drop(columns="city"))
    with pytest.raises(ValueError, match="background has 2 features"):
        shap_values(booster().fit(*numbers), numbers[0], numbers[0][:, :2])
    with pytest.raises(ValueError, match="background"):
        shap_values(model, X, X[:0])


def test_a_tensor_gets_tensors():
    jax = pytest.importorskip("jax")
    X, y = table()
    X = X.astype(np.float32)
    model = booster().fit(X, y)
    expected, result = (shap_values(model, rows, rows[:5]) for rows in (X, jax.numpy.asarray(X)))
    assert isinstance(result.values, jax.Array)
    assert_allclose(result.values, expected.values, rtol=1e-6)
    assert_allclose(result.importances().values, expected.importances().values, rtol=1e-5)
