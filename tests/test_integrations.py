"""Other tools, each skipped unless it is installed: `nox -s integrations`. All stays local."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection
from sklearn.pipeline import make_pipeline

import gpuensemble as ge

# The tools warn of one another, and MAPIE's probe has no column names.
pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
N = 900
X = pd.DataFrame(
    {
        "size": RNG.normal(size=N),
        "age": np.where(RNG.random(N) < 0.1, np.nan, RNG.normal(size=N)),
        "city": RNG.choice(["Oslo", "Lima", "Pune"], N),
        "kind": pd.Categorical(RNG.choice(["flat", "house"], N)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(365, size=N), "D"),
    }
)
Y = X["size"] + 2 * (X["city"] == "Oslo") + X["age"].fillna(1) + RNG.normal(size=N) / 2
CLASSES = np.digitize(Y, [0, 1.5])
TRAIN, HELD, TEST = slice(300), slice(300, 600), slice(600, None)


def regressor(**parameters):
    return ge.GradientBoostingRegressor(**{"n_estimators": 20, "random_state": 0} | parameters)


@pytest.mark.parametrize("n_estimators", [40, "auto"])
def test_optuna_prunes_from_a_callback(n_estimators):
    optuna = pytest.importorskip("optuna")

    def objective(trial):
        def prune(report):
            trial.report(report.metrics["rmse"], report.done)
            if trial.should_prune():
                raise optuna.TrialPruned

        rate = trial.suggest_float("learning_rate", 0.001, 0.3)
        model = regressor(n_estimators=n_estimators, learning_rate=rate, callbacks=[prune])
        model.fit(X[TRAIN], Y[TRAIN], X_val=X[HELD], y_val=Y[HELD])
        return min(model.evals_result_["validation"]["rmse"])

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1, n_warmup_steps=4))
    for rate in (0.2, 0.001):
        study.enqueue_trial({"learning_rate": rate})
    study.optimize(objective, n_trials=2)
    good, bad = study.trials
    assert (good.state.name, bad.state.name) == ("COMPLETE", "PRUNED")
    assert list(bad.intermediate_values) == [1, 2, 3, 4]


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(folder := tmp_path_factory.mktemp("mlflow"))
        mlflow = pytest.importorskip("mlflow")
        mlflow.set_tracking_uri(f"sqlite:///{folder / 'runs.db'}")
        mlflow.set_experiment("test")
        yield mlflow
        mlflow.sklearn.autolog(disable=True)


def test_mlflow_autologs_ours_as_it_does_scikit_learns(mlflow):
    known = set()

    def new_runs(work):
        work()
        runs = [r for r in mlflow.search_runs(output_format="list") if r.info.run_id not in known]
        known.update(run.info.run_id for run in runs)
        return [run.data for run in runs]

    mlflow.sklearn.autolog(log_models=False, max_tuning_runs=0)
    model = regressor(max_depth=3)
    (run,) = new_runs(lambda: model.fit(X, Y))
    assert (run.params["max_depth"], run.params["n_estimators"]) == ("3", "20")
    assert run.metrics["training_r2_score"] == pytest.approx(model.score(X, Y))
    stack = ge.StackingRegressor([("forest", ge.RandomForestRegressor(2))], cv=2)
    for outer in (
        stack,
        make_pipeline(regressor()),
        model_selection.GridSearchCV(regressor(), {}, cv=2),
    ):
        (run,) = new_runs(lambda outer=outer: outer.fit(X, Y))
        assert run.tags["estimator_name"] == type(outer).__name__
    assert not new_runs(lambda: model_selection.cross_val_score(regressor(), X, Y, cv=2))
    mlflow.sklearn.autolog(disable=True)
    assert not new_runs(lambda: regressor().fit(X, Y))


@pytest.mark.parametrize("form", ["skops", "cloudpickle"])
def test_mlflow_stores_and_serves_a_model(mlflow, form):
    model = regressor().fit(X, Y)
    expected = model.predict(X[:3])
    info = mlflow.sklearn.log_model(
        model,
        name="model",
        serialization_format=form,
        skops_trusted_types=[f"{type(model).__module__}.{type(model).__name__}"],
        pip_requirements=["gpuensemble"],
    )
    for flavor in (mlflow.sklearn, mlflow.pyfunc):
        assert_array_equal(flavor.load_model(info.model_uri).predict(X[:3]), expected)


@pytest.mark.parametrize(
    "model",
    [
        regressor(handle_unknown="error"),
        ge.RandomForestRegressor(10, random_state=0),
        ge.StackingRegressor([("boost", regressor())], cv=2, handle_unknown="error"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_mapie_covers_with_categorical_columns(model):
    tools = pytest.importorskip("mapie.regression")
    split = tools.SplitConformalRegressor(model.fit(X[TRAIN], Y[TRAIN]), confidence_level=0.9)
    cross = tools.CrossConformalRegressor(model, confidence_level=0.9, cv=3, random_state=0)
    for fitted in (split.conformalize(X[HELD], Y[HELD]), cross.fit_conformalize(X[:600], Y[:600])):
        low, high = fitted.predict_interval(X[TEST])[1][..., 0].T
        assert 0.84 < Y[TEST].between(low, high).mean() < 0.97


def test_mapie_gives_sets_of_classes():
    tools = pytest.importorskip("mapie.classification")
    model = ge.GradientBoostingClassifier(n_estimators=20).fit(X[TRAIN], CLASSES[TRAIN])
    split = tools.SplitConformalClassifier(model, confidence_level=0.9)
    sets = split.conformalize(X[HELD], CLASSES[HELD]).predict_set(X[TEST])[1][..., 0]
    assert 0.84 < sets[np.arange(300), CLASSES[TEST]].mean() < 0.97


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (regressor(n_estimators=5), Y),
        (ge.GradientBoostingClassifier(n_estimators=3), CLASSES),
        (ge.RandomForestClassifier(3, max_depth=4, random_state=0), CLASSES),
        (ge.AdaBoostClassifier(n_estimators=3), Y > 1),
    ],
    ids=["booster", "softmax", "forest", "adaboost"],
)
def test_shaps_own_explainer_agrees_with_ours(model, y):
    shap = pytest.importorskip("shap")
    table = X[["size", "age"]]
    trees = ge.export.to_shap(model.fit(table, y))
    for data in (None, table[TEST][:20]):
        theirs, ours = shap.TreeExplainer(trees, data), ge.inspection.TreeExplainer(model, data)
        assert_allclose(theirs.shap_values(table[:20]), ours.shap_values(table[:20]), atol=1e-6)
        assert_allclose(theirs.expected_value, ours.expected_value, atol=1e-6)
        assert_allclose(theirs(table[:5]).base_values, ours(table[:5]).base_values, atol=1e-6)


def test_shap_explains_probabilities_but_no_categories():
    shap = pytest.importorskip("shap")
    table, model = X[["size", "age"]], ge.GradientBoostingClassifier(n_estimators=5)
    trees = ge.export.to_shap(model.fit(table, Y > 1))
    explainer = shap.TreeExplainer(trees, table[:20], model_output="probability")
    total = explainer.expected_value + explainer.shap_values(table[TEST]).sum(axis=1)
    assert_allclose(total, model.predict_proba(table[TEST])[:, 1], atol=1e-6)
    with pytest.raises(ValueError, match=r"inspection\.TreeExplainer"):
        ge.export.to_shap(model.fit(X, Y > 1))
    ours = ge.inspection.TreeExplainer(model)
    total = ours.expected_value + ours.shap_interaction_values(X[:5]).sum(axis=(1, 2))
    assert_allclose(total, model.decision_function(X[:5]))
