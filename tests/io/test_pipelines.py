"""scikit-learn's estimators around ours, in a file."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import (
    TransformedTargetRegressor,
    make_column_selector,
    make_column_transformer,
)
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.metrics import fbeta_score, make_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import gpuensemble as ge
from tests.saving_support import take_apart

skops = pytest.importorskip("skops.io")

RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=90), "city": RNG.choice(["Oslo", "Lima"], 90)})
Y = (X["size"] + (X["city"] == "Oslo") > RNG.normal(size=90)).astype(int)


def booster():
    return ge.GradientBoostingClassifier(n_estimators=3)


def pipeline():
    columns = make_column_transformer(
        (OneHotEncoder(), X.columns[1:]),
        (SimpleImputer(), make_column_selector(dtype_include=np.number)),
    )
    return make_pipeline(columns, booster())


def saved(model, **options):
    ge.save(model, file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        pipeline,
        lambda: CalibratedClassifierCV(pipeline(), cv=2),
        lambda: CalibratedClassifierCV(booster(), method="temperature", cv=2),
        lambda: CalibratedClassifierCV(FrozenEstimator(booster().fit(X, Y)), method="isotonic"),
        lambda: GridSearchCV(booster(), {"max_depth": range(1, 3)}, cv=2),
        lambda: GridSearchCV(booster(), {"max_depth": [1, None]}, scoring="roc_auc", cv=2),
        lambda: TransformedTargetRegressor(
            ge.RandomForestRegressor(2), func=np.log1p, inverse_func=np.expm1
        ),
    ],
)
def test_it_opens_without_trust_and_predicts_the_same(make):
    data = saved(model := make().fit(X, Y))
    loaded = ge.load(io.BytesIO(data))
    assert type(loaded) is type(model)
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    assert loaded.score(X, Y) == model.score(X, Y)
    document, tensors = take_apart(data)
    *inside, outer = document["objects"]
    assert any(record.get("fitted") for record in inside)
    archive = zipfile.ZipFile(io.BytesIO(tensors[outer["archive"]["values"]].tobytes()))
    assert b"gpuensemble." not in archive.read("schema.json")
    with pytest.raises(ValueError, match="allow_skops is False"):
        ge.load(io.BytesIO(data), allow_skops=False)


def double(table):
    return table[["size"]] * 2


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (make_pipeline(FunctionTransformer(double), booster()), "double"),
        (GridSearchCV(booster(), {}, scoring=make_scorer(fbeta_score, beta=2), cv=2), "_Scorer"),
    ],
)
def test_code_still_needs_trust(model, name):
    with pytest.warns(UserWarning, match=name):
        data = saved(model.fit(X, Y))
    with pytest.raises(ValueError, match=f"trusted=.*{name}"):
        ge.load(io.BytesIO(data))


def test_an_unfitted_pipeline_is_refused():
    with pytest.raises(NotFittedError, match="Pipeline"):
        saved(pipeline())


def test_skops_itself_stores_a_model_as_our_file():
    model = booster().fit(X, Y)
    expected = model.predict_proba(X.iloc[0].to_dict())  # which leaves addresses in its caches
    archive = skops.dumps(model)
    loaded = skops.loads(archive, trusted=[type(model)])
    assert_array_equal(loaded.predict_proba(X[:1]), expected)
