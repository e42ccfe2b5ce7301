import numpy as np
import pytest
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import gpuensemble
from gpuensemble import import_model, inspection
from tests.importing.support import (
    assert_close,
    assert_same_predictions,
    assert_survives_storage,
    frame,
    hard_rows,
    table,
    target,
)

FEW = {"n_estimators": 5}
CASES = [
    ("real", tree.DecisionTreeRegressor()),
    ("targets", tree.ExtraTreeRegressor(max_depth=5)),
    ("classes", tree.DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=20)),
    ("real", ensemble.RandomForestRegressor(**FEW, min_samples_leaf=3)),
    ("binary", ensemble.RandomForestClassifier(**FEW, class_weight="balanced_subsample")),
    ("labels", ensemble.RandomForestClassifier(**FEW, max_depth=5)),
    ("classes", ensemble.ExtraTreesClassifier(**FEW, max_depth=8)),
    ("real", ensemble.BaggingRegressor(**FEW, max_features=0.6, bootstrap_features=True)),
    ("classes", ensemble.BaggingClassifier(**FEW, max_samples=4)),
    ("real", ensemble.IsolationForest(**FEW, contamination=0.1)),
    ("real", ensemble.IsolationForest(**FEW, max_features=3)),
    ("real", ensemble.AdaBoostRegressor(**FEW)),
    ("binary", ensemble.AdaBoostClassifier(**FEW)),
    ("classes", ensemble.AdaBoostClassifier(tree.DecisionTreeClassifier(max_depth=2), **FEW)),
    ("real", ensemble.GradientBoostingRegressor(**FEW, loss="huber", subsample=0.5)),
    ("real", ensemble.GradientBoostingRegressor(**FEW, loss="quantile", init="zero")),
    ("binary", ensemble.GradientBoostingClassifier(**FEW, loss="exponential")),
    ("classes", ensemble.GradientBoostingClassifier(**FEW)),
    ("positive", ensemble.HistGradientBoostingRegressor(max_iter=5, loss="gamma")),
    ("binary", ensemble.HistGradientBoostingClassifier(max_iter=5)),
    ("classes", ensemble.HistGradientBoostingClassifier(max_iter=5)),
]


@pytest.mark.parametrize(("kind", "original"), CASES, ids=lambda x: str(x).split("(")[0])
def test_a_model_predicts_as_the_original(kind, original):
    takes_nan = original.__sklearn_tags__().input_tags.allow_nan
    X, y = table(missing=takes_nan)
    y = np.array(["x", "y", "z"])[target(y, kind)] if kind == "classes" else target(y, kind)
    original = clone(original).set_params(random_state=0).fit(X, y)
    model = import_model(original)
    assert type(model).__module__.startswith("gpuensemble.")
    rows = hard_rows(model, X, takes_nan)
    if hasattr(original, "offset_"):  # a row can score exactly that
        assert_close(model.decision_function(rows), original.decision_function(rows))
    else:
        assert_same_predictions(model, original, rows)
        assert_same_predictions(model, original, rows.astype(np.float32))
    assert_survives_storage(model, rows)
    if hasattr(original, "feature_importances_"):
        assert_close(model.feature_importances_, original.feature_importances_)
    clone(model).fit(X[:50], y[:50])


def test_a_weighted_tree_keeps_its_statistics_and_shap_values():
    shap = pytest.importorskip("shap")
    X, y = table(missing=False)
    weights = np.random.default_rng(0).random(len(y))
    original = tree.DecisionTreeRegressor(max_depth=4).fit(X, 1e30 * y, weights)
    ours, theirs = import_model(original).tree_, original.tree_
    for name in ("impurity", "weighted_n_node_samples", "n_node_samples"):
        assert_close(np.sort(getattr(ours, name)), np.sort(getattr(theirs, name)).clip(0))
    forest = ensemble.RandomForestRegressor(**FEW, max_depth=5).fit(X, y, weights)
    model = import_model(forest)
    theirs = shap.TreeExplainer(forest).shap_values(X[:40])
    assert_close(inspection.shap_values(model, X[:40]).values, theirs)
    with pytest.raises(ValueError, match="imported"):
        model.predict_quantiles(X)
    assert not hasattr(model, "estimators_samples_")
    model.set_params(warm_start=True, n_estimators=7).fit(X, y)
    assert_close(model.estimators_[4].predict(X), forest[4].predict(X))
    assert_survives_storage(model, X)


@pytest.mark.parametrize("n_categories", [7, 255])
def test_categories_of_histogram_boosting(n_categories):
    X, y = frame(n_categories, 6000)
    original = ensemble.HistGradientBoostingRegressor(max_iter=10).fit(X, y)
    later = X.assign(town=X.town.cat.set_categories(["new", *X.town.cat.categories[::-1]]))
    later.loc[:50, "town"] = "new"
    assert_same_predictions(model := import_model(original), original, later)
    assert_survives_storage(model, later)


def test_what_cannot_be_expressed_is_refused():
    X, y = table(50, missing=False)
    with pytest.raises(NotFittedError):
        import_model(ensemble.RandomForestRegressor())
    for model in (Ridge(), make_pipeline(Ridge()), gpuensemble.DecisionTreeRegressor()):
        with pytest.raises(TypeError, match="import_model takes"):
            import_model(model.fit(X, y))
    for model in (
        ensemble.BaggingRegressor(Ridge(), **FEW),
        ensemble.GradientBoostingRegressor(init=Ridge(), **FEW),
    ):
        with pytest.raises(ValueError, match=r"cannot be imported.*Ridge"):
            import_model(model.fit(X, y))
