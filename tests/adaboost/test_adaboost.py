"""AdaBoost against its textbook definitions and bounds."""

import numpy as np
import pytest
import sklearn.ensemble
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import train_test_split

from gpuensemble import AdaBoostClassifier, AdaBoostRegressor, DecisionTreeClassifier
from tests.support import answers, reference_table, table


def test_the_reference_figure():
    X, X_test, y, y_test = train_test_split(*reference_table(), test_size=0.2, random_state=42)
    score = AdaBoostClassifier(random_state=0).fit(X, y).score(X_test, y_test)
    assert score == pytest.approx(0.905, abs=0.02)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("class_weight", [None, {0: 1.2}])
@pytest.mark.parametrize("kind", [DecisionTreeClassifier, sklearn.tree.DecisionTreeClassifier])
def test_samme_is_scikit_learns(n_classes, class_weight, kind):
    X, y = table(n_classes=n_classes)
    X, weights = X.astype(np.float32), np.random.default_rng(0).uniform(1, 2, 200)
    shared = {"n_estimators": 12, "learning_rate": 0.7, "random_state": 0}
    stump = {"max_depth": 1, "min_samples_leaf": 10, "class_weight": class_weight}
    ours = AdaBoostClassifier(kind(**stump), **shared).fit(X, y, weights)
    theirs = sklearn.ensemble.AdaBoostClassifier(
        sklearn.tree.DecisionTreeClassifier(**stump), **shared
    )
    theirs.fit(X, y, weights)
    for name in ("estimator_errors_", "estimator_weights_", "feature_importances_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8)
    for method in ("predict", "predict_proba", "decision_function"):
        stages = [list(getattr(model, f"staged_{method}")(X)) for model in (ours, theirs)]
        assert_allclose(*stages, atol=1e-8)
        assert_array_equal(stages[0][-1], getattr(ours, method)(X))
    assert_allclose(
        list(ours.staged_score(X, y, weights)), list(theirs.staged_score(X, y, weights))
    )


@pytest.mark.parametrize(("algorithm", "n_classes"), [("SAMME", 2), ("M2", 2), ("M2", 4)])
def test_the_bound_on_training_error(algorithm, n_classes):
    X, y = table(n_classes=n_classes)
    model = AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=5, min_samples_leaf=3),
        n_estimators=150,
        algorithm=algorithm,
        random_state=0,
    )
    errors = model.fit(X, y).estimator_errors_
    bound = (n_classes - 1) * np.cumprod(2 * np.sqrt(errors * (1 - errors)))
    assert (1 - np.array(list(model.staged_score(X, y))) <= bound).all()
    assert bound[-1] < 0.8


def test_m2_follows_its_definition():
    X, y = table(n_classes=4)
    model = AdaBoostClassifier(n_estimators=8, algorithm="M2", keep_sample_weights=True).fit(X, y)
    mislabels, total = 1 - np.eye(4)[y], 0
    for i, member in enumerate(model.estimators_):
        mislabels /= mislabels.sum()
        assert_allclose(model.sample_weights_[i], mislabels.sum(axis=1), rtol=1e-8)
        h = member.predict_proba(X)
        margin = h[np.arange(200), y][:, None] - h
        loss = 0.5 * np.sum(mislabels * (1 - margin))
        assert model.estimator_errors_[i] == pytest.approx(loss)
        mislabels *= (loss / (1 - loss)) ** (0.5 * (1 + margin))
        total += np.log((1 - loss) / loss) * h
    assert_array_equal(model.predict(X), total.argmax(axis=1))


@pytest.mark.parametrize("member", [None, sklearn.tree.DecisionTreeRegressor(max_depth=3)])
@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_r2_follows_its_definition(member, loss):
    X, y = table()
    weights = np.arange(200) % 3 * 1.0
    model = AdaBoostRegressor(
        member, n_estimators=9, loss=loss, random_state=0, keep_sample_weights=True
    )
    predictions = np.array([m.predict(X) for m in model.fit(X, y, weights).estimators_])
    assert len(predictions) == 9
    for i, errors in enumerate(np.abs(predictions - y)):
        weights /= weights.sum()
        assert_allclose(model.sample_weights_[i], weights, rtol=1e-8)
        share = errors / errors[weights > 0].max()
        losses = {"linear": share, "square": share**2, "exponential": 1 - np.exp(-share)}[loss]
        beta = weights @ losses / (1 - weights @ losses)
        assert model.estimator_weights_[i] == pytest.approx(-np.log(beta))
        weights *= beta ** (1 - losses)
    for stop, stage in enumerate(model.staged_predict(X), 1):
        says = model.estimator_weights_[:stop]
        median = np.quantile(predictions[:stop], 0.5, axis=0, weights=says, method="inverted_cdf")
        assert_array_equal(stage, median)
    assert_array_equal(model.predict(X), median)
    assert list(model.staged_score(X, y))[-1] == model.score(X, y)


def test_r2_is_as_accurate_as_scikit_learns():
    X, y = table(3000)
    ours, theirs = (
        np.mean(
            [
                kind(random_state=seed).fit(X[:800], y[:800]).score(X[800:], y[800:])
                for seed in range(12)
            ]
        )
        for kind in (AdaBoostRegressor, sklearn.ensemble.AdaBoostRegressor)
    )
    assert ours > theirs - 0.03


@pytest.mark.parametrize("kind", [AdaBoostClassifier, AdaBoostRegressor])
def test_a_perfect_member_ends_the_fit(kind):
    X = np.repeat([[0.0], [1.0]], 20, axis=0)
    model = kind(n_estimators=3, random_state=0).fit(X, X[:, 0])
    assert model.estimator_weights_.tolist() == [1, 0, 0]
    assert model.estimator_errors_.tolist() == [0, 1, 1]
    assert model.score(X, X[:, 0]) == len(model.estimators_) == 1


def test_a_late_perfect_member_outvotes_the_rest():
    X = np.random.default_rng(0).normal(size=(300, 6))
    X[:, 1:] = X[:, :1] + 0.1 * X[:, 1:]
    member = DecisionTreeClassifier(max_depth=1, max_features=1)
    model = AdaBoostClassifier(member, random_state=1, max_bins=300).fit(X, X[:, 0] > 0)
    assert 1 < len(model.estimators_) < 50
    assert model.score(X, X[:, 0] > 0) == 1


def test_a_useless_member_ends_the_fit():
    X, y = np.zeros((30, 1)), np.arange(30) % 3 > 0
    assert len(AdaBoostClassifier().fit(X, y).estimators_) == 1
    with pytest.warns(UserWarning, match="no better than chance"):
        model = AdaBoostClassifier(DummyClassifier(strategy="constant", constant=[False])).fit(X, y)
    assert not model.predict(X).any()


@pytest.mark.parametrize("learning_rate", [5e-324, 1e-20, 30, 1e6, 1.7e308])
@pytest.mark.parametrize("variant", ["SAMME", "M2", "exponential"])
def test_any_learning_rate_stays_finite(learning_rate, variant):
    is_r2 = variant == "exponential"
    X, y = table(n_classes=0 if is_r2 else 3)
    model = AdaBoostRegressor(loss=variant) if is_r2 else AdaBoostClassifier(algorithm=variant)
    model.set_params(learning_rate=learning_rate, keep_sample_weights=True, random_state=0).fit(
        X, y
    )
    for values in (answers(model, X), model.estimator_weights_, model.feature_importances_):
        assert np.isfinite(values).all()
    assert_allclose(model.sample_weights_.sum(axis=1), 1)
