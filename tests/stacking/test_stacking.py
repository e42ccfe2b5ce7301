"""What stacks promise beyond scikit-learn's."""

import pickle
from typing import ClassVar

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    PredefinedSplit,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import gpuensemble as ge
from gpuensemble.backends import backend_of
from tests.support import answers, booster, pl, table


class Spy(RegressorMixin, BaseEstimator):
    """Keeps what it was fitted to, and predicts the mean."""

    fits: ClassVar[list] = []

    def fit(self, X, y, sample_weight=None, groups=None):
        self.X_, self.y_, self.weights_, self.groups_ = X, y, sample_weight, groups
        Spy.fits.append(self)
        return self

    def predict(self, X):
        return np.full(X.shape[0], self.y_.mean())


@pytest.fixture
def fits():
    Spy.fits.clear()
    return Spy.fits


def our_stack(n_classes, final=None, **parameters):
    task = "Classifier" if n_classes else "Regressor"
    stack, tree, combiner = (
        getattr(ge, s + task) for s in ("Stacking", "DecisionTree", "SuperLearner")
    )
    members = [
        ("boost", booster(n_classes, n_estimators=2, max_depth=2)),
        ("tree", tree(max_depth=2, random_state=0)),
    ]
    return stack(members, final or combiner(), **{"cv": 2, **parameters})


@pytest.mark.parametrize(
    ("n_classes", "parameters"),
    [
        (0, {"final": ge.FeatureWeightedRegressor(), "passthrough": True, "refit": False}),
        (2, {"final": LogisticRegression(), "stack_method": "predict", "n_jobs": 2}),
        (
            3,
            {
                "cv": TimeSeriesSplit(2),
                "final": ge.DynamicSelectionClassifier(),
                "passthrough": [0],
            },
        ),
    ],
)
def test_every_backend_gives_the_same_stack(place, n_classes, parameters):
    X, y = table(90, 3, n_classes, missing=0.05)
    weights = np.arange(90) % 4 * 0.7
    expected = our_stack(n_classes, **parameters | {"n_jobs": None}).fit(X, y, weights)
    with joblib.parallel_config("threading"):
        stack = our_stack(n_classes, **parameters).fit(*map(place.put, (X, y, weights)))
    for method in "predict", "transform":
        answer = getattr(stack, method)(place.put(X))
        assert answer.device == place.put(X).device
        assert_array_equal(place.get(answer), getattr(expected, method)(X), strict=True)
    assert stack.score(place.put(X), place.put(y)) == expected.score(X, y)
    saved = pickle.dumps(stack)
    assert b"cupy" not in saved
    assert_array_equal(answers(pickle.loads(saved), X), answers(expected, X))


def test_our_members_and_combiners_keep_rows_on_the_device(place, monkeypatch):
    X, y = map(place.put, table(3000, 2))
    kind, sizes = type(backend_of(X)), []
    to_host = kind.to_host
    monkeypatch.setattr(kind, "to_host", lambda b, x: sizes.append(x.size) or to_host(b, x))
    stack = our_stack(0, ge.FeatureWeightedRegressor(), passthrough=True).set_params(tree="drop")
    stack.fit(X, y).score(X, y)
    assert place.name == "numpy" or 0 < max(sizes) < 1500


def test_other_members_get_host_data(place, fits):
    X, y = table(40)
    stack = ge.StackingRegressor([("spy", Spy())], Spy(), cv=2)
    stack.fit(*map(place.put, (X, y, np.ones(40))), groups=place.put(np.arange(40) % 4))
    assert {type(x) for f in fits for x in (f.X_, f.y_, f.weights_, f.groups_)} == {np.ndarray}
    assert stack.predict(place.put(X)).device == place.put(X).device


def test_a_member_that_memorises_noise_gets_no_say(place):
    X, y = np.random.default_rng(0).normal(size=(120, 2)), np.random.default_rng(1).normal(size=120)
    memory = KNeighborsRegressor(1)
    members = [("memory", memory), ("mean", Spy())]
    stack = ge.StackingRegressor(members, ge.SuperLearnerRegressor()).fit(place.put(X), y)
    assert stack.final_estimator_.weights_[0] < 0.2
    leaky = stack.set_params(cv="prefit", memory=memory.fit(X, y), mean=Spy().fit(X, y))
    assert leaky.fit(place.put(X), y).final_estimator_.weights_[0] == 1.0


@pytest.mark.parametrize(
    "cv",
    [
        KFold(3, shuffle=True, random_state=0),
        GroupKFold(3),
        TimeSeriesSplit(3, gap=2),
        ShuffleSplit(1, test_size=0.3, random_state=0),
        ShuffleSplit(3, test_size=0.5, random_state=0),
        RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    ],
)
def test_a_row_is_predicted_only_by_the_folds_that_hold_it_out(place, cv):
    X, y = table(60)
    weights, groups = 1.0 + np.arange(60), np.arange(60) % 7 if isinstance(cv, GroupKFold) else None
    by_row = {}
    for train, test in cv.split(X, y, groups):
        for row in test:
            by_row.setdefault(row, []).append(y[train].mean())
    rows = sorted(by_row)
    stack = ge.StackingRegressor([("spy", Spy())], Spy(), cv=cv, passthrough=[2])
    final = stack.fit(place.put(X), place.put(y), weights, groups=groups).final_estimator_
    assert_allclose(final.X_[:, 0], [np.mean(by_row[row]) for row in rows])
    assert_array_equal(
        [final.X_[:, 1], final.y_, final.weights_], [X[rows, 2], y[rows], weights[rows]]
    )


def test_weights_and_groups_reach_every_fit_even_in_a_nested_stack(fits):
    X = np.arange(48.0)[:, None]
    inner = ge.StackingRegressor([("spy", make_pipeline("passthrough", Spy()))], Ridge(), cv=2)
    search = GridSearchCV(Ridge(), {"alpha": [1.0]}, cv=GroupKFold(2))
    stack = ge.StackingRegressor([("spy", Spy()), ("inner", inner), ("search", search)], cv=3)
    stack.fit(X, X[:, 0], 1.0 + X[:, 0], groups=[f"g{i % 12}" for i in range(48)])
    assert len(fits) == 4 + 4 * 3
    for fit in fits:
        assert_array_equal(fit.weights_, 1.0 + fit.X_[:, 0])
        assert fit.groups_.tolist() == [f"g{i % 12:.0f}" for i in fit.X_[:, 0]]
        assert len(fit.groups_) == 4 * len(set(fit.groups_))


@pytest.mark.parametrize("cv", [3, KFold(3), "by row"])
def test_rows_of_weight_zero_are_as_if_dropped(cv):
    X, y = table(90, n_classes=3)
    y[0], is_kept, fold = 7, np.arange(90) % 5 > 0, np.arange(90) % 3
    cvs = (PredefinedSplit(fold), PredefinedSplit(fold[is_kept])) if cv == "by row" else (cv, cv)
    weighted = our_stack(3, cv=cvs[0]).fit(X, y, is_kept / 90)
    dropped = our_stack(3, cv=cvs[1]).fit(X[is_kept], y[is_kept])
    assert_array_equal(weighted.predict_proba(X), dropped.predict_proba(X))


def test_without_refit_the_folds_models_are_averaged(fits):
    X, y = table(30)
    stack = ge.StackingRegressor([("spy", Spy())], cv=TimeSeriesSplit(2), refit=False).fit(X, y)
    assert stack.estimators_ == [fits]
    assert_allclose(stack.transform(X), (y[:10].mean() + y[:20].mean()) / 2)


@pytest.mark.parametrize("member", [GaussianNB(), RidgeClassifier()])
def test_a_fold_may_lack_a_class(member):
    X, y = table(90, n_classes=3)
    order = np.argsort(np.where(np.arange(90) < 70, y == 1, 2), kind="stable")
    X, y = X[order], y[order]
    stack = ge.StackingClassifier([("m", member)], cv=[(range(30), range(30, 90))], refit=False)
    columns = stack.fit(X, y).transform(X)
    assert_array_equal(2 * columns[:, ::2].argmax(axis=1), member.fit(X[:30], y[:30]).predict(X))
    assert (columns[:, 1] <= columns.min(axis=1)).all()


@pytest.mark.parametrize("labels", [[False, True], ["b", "a", "c"], np.int8([-3, 4, 0])])
def test_labels_come_back_from_fitted_and_prefit_members(labels):
    X, y = table(90, n_classes=len(labels))
    y = np.asarray(labels)[y]
    members = [
        ("tree", ge.DecisionTreeClassifier().fit(X, y)),
        ("votes", RidgeClassifier().fit(X, y)),
    ]
    stack = ge.StackingClassifier(members, ge.SuperLearnerClassifier(), cv="prefit").fit(X, y)
    assert_array_equal(stack.predict(X), y, strict=True)
    assert stack.estimators_[0] is members[0][1]
    assert stack.set_params(cv=2).fit(X, y).predict(X).dtype == y.dtype


def polars_frame(data):
    return pl.DataFrame(data)


@pytest.mark.parametrize("kind", [pd.DataFrame, polars_frame, sparse.csr_array, sparse.csc_matrix])
def test_members_get_the_kind_of_table_that_was_given(kind, fits):
    X, y = table(30, 3)
    given = kind(X)
    stack = ge.StackingRegressor(
        [("spy", Spy()), ("ridge", Ridge(tol=1e-12))],
        ge.FeatureWeightedRegressor(),
        passthrough=True,
    )
    predicted = stack.fit(given, y).predict(given)
    assert all(
        sparse.issparse(f.X_) if sparse.issparse(given) else type(f.X_) is type(given) for f in fits
    )
    assert_allclose(predicted, stack.fit(X, y).predict(X), atol=1e-6)


@pytest.mark.parametrize("kind", [pd.DataFrame, polars_frame])
def test_levels_pass_through_as_a_frame(kind):
    X, y = table(30, 2)
    frame = kind({"a b": X[:, 0], "安全": X[:, 1], "$k$": ["u", "v", "w"] * 10})
    if kind is pd.DataFrame:
        frame.index = np.arange(30)[::-1] // 2
    member = make_pipeline(make_column_transformer((OneHotEncoder(), ["$k$"])), Ridge())
    stack = ge.StackingRegressor([("m", member)], Spy(), passthrough=["$k$", 0]).fit(frame, y)
    seen = stack.final_estimator_.X_
    assert (
        list(seen.columns)
        == ["stackingregressor_m", "$k$", "a b"]
        == list(stack.get_feature_names_out())
    )
    assert_array_equal(seen["a b"], X[:, 0])
    assert_array_equal(stack.predict(frame[["安全", "a b", "$k$"]]), stack.predict(frame))


@pytest.mark.parametrize("kind", [pd.DataFrame, polars_frame, pa.table])
def test_a_cascade_of_our_trees_on_levels(kind):
    X, y = table(60, 2)
    frame = kind({"x": X[:, 0], "city": np.where(y > 0, "Oslo", "Rome")})
    trees = [("tree", ge.DecisionTreeRegressor(max_depth=1))]
    inner = ge.StackingRegressor(trees, ge.DecisionTreeRegressor(max_depth=1), passthrough=True)
    assert ge.StackingRegressor(trees, inner, passthrough=True).fit(frame, y).score(frame, y) > 0.4
    with pytest.raises(ValueError, match="takes no categorical columns"):
        ge.StackingRegressor(trees, ge.FeatureWeightedRegressor(), passthrough=True).fit(frame, y)


def test_a_tensor_is_answered_with_one():
    jnp = pytest.importorskip("jax.numpy")
    X, y = table(40, n_classes=2)
    stack = ge.StackingClassifier([("m", GaussianNB())], ge.SuperLearnerClassifier(), cv=2)
    X = jnp.asarray(X)
    stack.fit(X, jnp.asarray(y))
    assert {type(f(X)) for f in (stack.predict, stack.predict_proba, stack.transform)} == {type(X)}


def test_sparse_columns_pass_through_sparse():
    X, y = table(30)
    stack = ge.StackingRegressor([("m", Ridge())], Spy(), passthrough=True)
    assert_array_equal(stack.fit(sparse.coo_array(X), y).final_estimator_.X_[:, 1:].toarray(), X)


def test_texts_as_x():
    texts, y = ["good film", "bad film", "so good", "so bad"] * 5, ["+", "-"] * 10
    member = make_pipeline(CountVectorizer(), LogisticRegression())
    stack = ge.StackingClassifier([("words", member)], cv=2).fit(texts, y)
    assert stack.predict(["bad", "good"]).tolist() == ["-", "+"]


def test_a_cascade_is_a_stack_as_the_final_estimator():
    X, y = table(300, n_classes=3)
    cascade = our_stack(3, our_stack(3), passthrough=True).fit(X, y)
    assert cascade.final_estimator_.n_features_in_ == 2 * 3 + 5
    assert cascade.final_estimator_.final_estimator_.n_members == 2
    assert cascade.score(X, y) > 0.5


def test_a_combiner_may_be_tuned_by_a_search():
    search = GridSearchCV(ge.FeatureWeightedRegressor(), {"alpha": [1.0, 1e3]}, cv=2)
    stack = our_stack(0, search, passthrough=True).fit(*table())
    assert stack.final_estimator_.best_estimator_.coef_.shape == (2, 6)
    assert search.estimator.n_members is None


def test_worker_processes_give_the_same_stack():
    X, y = table()
    stack = ge.StackingRegressor([("ridge", Ridge()), ("near", KNeighborsRegressor())])
    assert_array_equal(stack.fit(X, y).predict(X), stack.set_params(n_jobs=2).fit(X, y).predict(X))


def test_progress_and_stopping(capsys):
    X, y, reports = *table(), []
    our_stack(0, callbacks=[reports.append], verbose=1).fit(X, y)
    assert [(r.done, r.total) for r in reports] == [(i, 6) for i in range(1, 7)]
    assert "6/6" in capsys.readouterr().err
    alone = our_stack(0).set_params(tree="drop").fit(X, y)
    for stop in {"time_limit": 1e-9}, {"callbacks": [lambda report: True]}:
        stopped = our_stack(0, **stop).fit(X, y)
        assert stopped.named_estimators_.tree == "drop"
        assert_array_equal(stopped.predict(X), alone.predict(X))


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({"estimators": [Ridge()]}, {}, "pairs of a name"),
        ({"estimators": [("a", "drop")]}, {}, "at least one"),
        ({"estimators": [("a", Ridge()), ("a", Ridge())]}, {}, r"must differ.*'a'"),
        ({"estimators": [("cv", Ridge())]}, {}, r"must differ.*'cv'"),
        ({"estimators": [("a", GaussianNB())]}, {}, "'a' must be a regressor"),
        ({"final_estimator": GaussianNB()}, {}, "final_estimator must be a regressor"),
        ({"final_estimator": ge.SuperLearnerRegressor(n_members=3)}, {}, "n_members=3"),
        ({"final_estimator": ge.SuperLearnerRegressor(), "passthrough": True}, {}, "no use for"),
        ({"cv": 1}, {}, "cv must be"),
        ({"cv": 0.2}, {}, "cv must be"),
        ({"cv": []}, {}, "holds out no row"),
        ({"cv": [([0, 1], [1, 2])]}, {}, "leak"),
        ({"cv": [([0, 1], [99])]}, {}, "row numbers"),
        ({"cv": [([0, 1], [2])]}, {"groups": range(20)}, "groups has no effect"),
        ({"cv": "prefit"}, {}, "member 'a' is not"),
        ({"cv": "prefit", "refit": False}, {}, "no folds"),
        ({"passthrough": ["z", 9]}, {}, r"lacks: \['z', 9\]"),
        ({}, {"groups": [1, 2]}, "groups has 2 entries"),
        ({}, {"sample_weight": -np.ones(20)}, "sample_weight"),
        ({}, {"y": np.full(20, np.nan)}, "y contains NaN"),
        ({}, {"offset": np.ones(20)}, "enable_metadata_routing"),
        (
            {"estimators": [("k", KNeighborsRegressor())]},
            {"sample_weight": np.ones(20)},
            "'k'.*takes no",
        ),
        ({"estimators": [("a", Ridge(-1.0))]}, {}, "in the stack's member 'a'"),
    ],
)
def test_bad_input_is_named_and_leaves_no_model(parameters, arguments, message):
    X, y = table(20)
    stack = ge.StackingRegressor(**{"estimators": [("a", Ridge())], **parameters})
    with pytest.raises(ValueError, match=message):
        stack.fit(**{"X": X, "y": y, **arguments})
    with pytest.raises(NotFittedError):
        stack.predict(X)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"cv": [(range(5, 20), [0])]}, "no row of the classes"),
        ({"stack_method": "decision_function"}, "need probabilities"),
        ({"stack_method": "decision_function", "final": GaussianNB()}, "'tree' has no method"),
        ({"final": Ridge()}, "must be a classifier"),
    ],
)
def test_what_a_classifier_refuses(parameters, message):
    with pytest.raises(ValueError, match=message):
        our_stack(2, **parameters).fit(*table(20, n_classes=2))
