"""`GradientBoostingRanker` as users call it."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

import gpuensemble as ge
from gpuensemble.boosting.hold_out import HoldOut
from tests.ranking_cases import LOSSES, queries, ranker
from tests.support import assert_same_trees

SIZES = np.random.default_rng(0).integers(1, 30, 60)
X, Y, IDS = queries(SIZES)
X_NEW, Y_NEW, IDS_NEW = queries([20] * 100, seed=1)
VALIDATION = {"X_val": X_NEW[:200], "y_val": Y_NEW[:200], "groups_val": IDS_NEW[:200]}


def quality(model):
    return model.score(X_NEW, Y_NEW, groups=IDS_NEW, metric="ndcg@10")


def test_every_backend_gives_the_same_bits(place):
    rows = np.random.default_rng(0).permutation(150)
    weights, offset = np.random.default_rng(0).random((2, 150))
    fits = []
    for put in (np.asarray, place.put):
        model = ranker(max_depth=2, subsample=0.8, early_stopping_rounds=9, truncation_level=4)
        more = {"groups": put(IDS[rows]), "offset": put(offset)}
        fits.append(model.fit(put(X[rows]), put(Y[rows]), put(weights), **more))
    assert_same_trees(*fits)
    assert fits[0].evals_result_ == fits[1].evals_result_
    assert_array_equal(fits[0].train_score_, fits[1].train_score_)


def test_it_grows_the_trees_of_lightgbm():
    """An offset leaves no ties, which the two break differently."""
    lightgbm = pytest.importorskip("lightgbm")
    coarse, offset = np.round(X), np.random.default_rng(0).normal(size=len(Y))
    shared = {"n_estimators": 5, "max_depth": 3, "reg_lambda": 1.0, "min_child_weight": 0.1}
    peer = lightgbm.LGBMRanker(
        **shared, min_child_samples=0, min_data_in_bin=1, verbose=-1, n_jobs=1
    )
    peer.fit(coarse, Y, group=SIZES, init_score=offset)
    model = ranker(**shared).fit(coarse, Y, groups=IDS, offset=offset)
    assert_allclose(model.predict(coarse), peer.booster_.predict(coarse), atol=1e-4)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_defaults_learn_even_from_rows_sorted_by_relevance(loss):
    rows = np.lexsort([-Y, IDS])
    model = ranker(loss=loss, n_estimators="auto").fit(X[rows], Y[rows], groups=IDS[rows])
    assert quality(model) > 0.88
    assert model.train_score_[-1] < model.train_score_[0]
    blind = ranker(loss=loss).fit(0 * X, Y[rows], groups=IDS[rows])
    assert blind.score(0 * X, Y[rows], groups=IDS[rows]) == blind.score(0 * X, Y, groups=IDS) < 0.7
    assert blind.train_score_[-1] > 0.2


def test_a_single_long_query_is_divided_for_the_search():
    X, y, ids = queries([5000])
    assert quality(ranker(n_estimators="auto").fit(X, y, groups=ids)) > 0.8


def test_neither_the_type_of_the_ids_nor_the_form_of_the_rows_matters():
    expected = ranker().fit(X, Y, groups=IDS)
    dates = np.datetime64("2020-01-01") + IDS
    mixed = [str(i) if i % 2 else i for i in IDS.tolist()]
    for ids in (
        -(2**60) - IDS,
        IDS / 7,
        dates,
        mixed,
        pd.Series(IDS.astype(str), dtype="category"),
    ):
        assert_same_trees(ranker().fit(X, Y, groups=ids), expected)
    in_turn = np.argsort(np.arange(len(Y)) - np.searchsorted(IDS, IDS), kind="stable")
    assert_same_trees(ranker().fit(X[in_turn], Y[in_turn], groups=IDS[in_turn]), expected)
    assert_same_trees(ranker().fit(csr_array(X), Y, groups=IDS), expected)
    assert_same_trees(ranker(gain=[0, 1, 3, 7]).fit(X, Y, groups=IDS), expected)
    assert_same_trees(ranker(gain="linear").fit(X, 2**Y - 1, groups=IDS), expected)


def test_batches_may_divide_queries():
    rows, model = np.random.default_rng(0).permutation(len(Y)), ranker(early_stopping_rounds=2)
    batches = [(X[own], Y[own], None, IDS[own].astype(str)) for own in np.array_split(rows, 4)]
    expected = model.fit(X[rows], Y[rows], groups=IDS[rows]).predict(X)
    assert_array_equal(model.fit_batches(lambda: batches).predict(X), expected)
    model.fit_batches(lambda: (batch[:2] for batch in batches), groups=IDS[rows])
    assert_array_equal(model.predict(X), expected)
    with pytest.raises(TypeError, match=r"\(X, y, sample_weight, groups\)"):
        model.fit_batches(lambda: [(X, Y, IDS)])


def test_a_weight_repeats_its_query():
    counts, offset = np.arange(len(SIZES)) % 3, np.random.default_rng(0).normal(size=len(Y))
    rows = np.concatenate([np.flatnonzero(counts[IDS] > copy) for copy in range(2)])
    ids = IDS[rows] + len(SIZES) * (np.arange(len(rows)) >= np.count_nonzero(counts[IDS]))
    model = ranker(max_depth=3, reg_lambda=1.0)
    expected = model.fit(X[rows], Y[rows], groups=ids, offset=offset[rows]).predict(X)
    score = model.score(X[rows], Y[rows], groups=ids)
    for weights in (counts[IDS], counts, dict(enumerate(counts)), pd.Series(counts)[::-1]):
        assert_allclose(model.fit(X, Y, weights, groups=IDS, offset=offset).predict(X), expected)
        assert model.score(X, Y, weights, groups=IDS) == pytest.approx(score)


def test_queries_are_held_out_whole_and_those_with_something_to_rank_evenly(monkeypatch):
    seen, divide = [], HoldOut.divide
    monkeypatch.setattr(HoldOut, "divide", lambda *a: seen.append(a[3:]) or divide(*a))
    y = Y * np.isin(IDS, np.argsort(SIZES)[-5:])
    ranker(n_estimators="auto").fit(X, y, groups=IDS)
    assert not any(set(IDS[kept]) & set(IDS[held]) for kept, held in seen)
    assert sorted(len(set(IDS[held][y[held] > 0])) for _, held in seen[:5]) == [0, 1, 1, 1, 1]


def test_categories_are_ordered_by_what_they_do_within_queries():
    """Each brand turns up in queries of its own general level, which says nothing of its rank."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(600), 10)
    level = rng.integers(10, size=600)[ids]
    brand = 40 * level + rng.integers(40, size=len(ids))
    effect = rng.integers(3, size=400)[brand]
    frame, y = pd.DataFrame({"brand": pd.Categorical(brand)}), 3 * level + effect
    model = ranker(n_estimators=2, max_depth=1, gain="linear", loss="pairwise")
    assert np.corrcoef(model.fit(frame, y, groups=ids).predict(frame), effect)[0, 1] > 0.8
    noise = ranker(n_estimators="auto").fit(frame, rng.integers(2, size=len(ids)), groups=ids)
    assert noise.best_score_ < 0.8  # a constant has 0.78


@pytest.mark.parametrize("loss", LOSSES)
def test_a_saved_model_goes_on_as_if_it_had_never_paused(loss, tmp_path):
    parameters = {"loss": loss, "gain": [0, 1, 2, 9], "eval_metric": ["mrr", "map@3", "ndcg"]}
    whole = ranker(n_estimators=6, **parameters).fit(X, Y, groups=IDS, **VALIDATION)
    ge.save(ranker(**parameters).fit(X, Y, groups=IDS, **VALIDATION), tmp_path / "model")
    model = pickle.loads(pickle.dumps(ge.load(tmp_path / "model")))
    model.set_params(n_estimators=6, warm_start=True).fit(X, Y, groups=IDS, **VALIDATION)
    assert_same_trees(model, whole)
    assert_array_equal(model.train_score_, whole.train_score_)
    assert model.evals_result_ == whole.evals_result_
    for name, history in model.evals_result_["validation"].items():
        assert history[-1] == model.score(
            X_NEW[:200], Y_NEW[:200], groups=IDS_NEW[:200], metric=name
        )


def test_constraints_inspection_and_export():
    model = ranker(n_estimators=20, monotonic_cst={1: 1}).fit(X, Y, groups=IDS)
    swept = np.repeat(X[:1], 30, axis=0)
    swept[:, 1] = np.linspace(-3, 3, 30)
    assert np.diff(model.predict(swept)).min() >= 0 < np.ptp(model.predict(swept))
    shap = ge.inspection.shap_values(model, X[:9])
    assert_allclose(shap.values.sum(axis=1) + shap.base_values, model.predict(X[:9]))
    falls = ge.inspection.permutation_importance(model, X_NEW, Y_NEW, groups=IDS_NEW, n_repeats=1)
    assert [name for name, _ in falls.ranking()[:2]] == ["x0", "x1"]
    session = pytest.importorskip("onnxruntime").InferenceSession
    graph = ge.export.to_onnx(model).SerializeToString()
    assert_allclose(session(graph).run(None, {"X": X})[0], model.predict(X), rtol=1e-12)


def test_cross_validation_routes_the_groups():
    cv = GroupKFold(2)
    expected = [
        ranker().fit(X[a], Y[a], groups=IDS[a]).score(X[b], Y[b], groups=IDS[b])
        for a, b in cv.split(X, Y, IDS)
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        assert_array_equal(cross_val_score(ranker(), X, Y, cv=cv, params={"groups": IDS}), expected)
        search = GridSearchCV(ranker(), {"max_depth": [6]}, cv=cv).fit(X, Y, groups=IDS)
    assert search.best_score_ == pytest.approx(np.mean(expected))


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"y": Y - 1}, "y has a negative relevance, -1"),
        ({}, {"groups": None}, "fit needs groups"),
        ({}, {"groups": IDS[1:]}, f"groups has {len(Y) - 1} entries"),
        ({}, {"groups": SIZES}, "sizes of 60 queries"),
        ({}, {"groups": np.where(IDS == 3, np.nan, IDS)}, "groups has missing values"),
        ({}, {"y": 20 * Y}, "60 is too large for the exponential gain"),
        ({}, {"y": IDS % 3}, "No query of y has two different relevances"),
        ({}, {"groups": np.arange(len(Y))}, "No query of y has two different relevances"),
        ({"loss": "map"}, {"y": Y + 1}, "an irrelevant one"),
        ({"gain": [0, 1]}, {}, "relevances from 0 to 1"),
        ({"gain": [1, 0]}, {}, "gain must be"),
        ({"truncation_level": 0}, {}, "truncation_level must be"),
        ({"eval_metric": "ndcg@0"}, VALIDATION, "eval_metric must be"),
        ({}, VALIDATION | {"groups_val": None}, "X_val needs groups_val"),
        ({}, VALIDATION | {"groups_val": [20] * 10}, "groups_val seems to hold the sizes"),
        ({}, VALIDATION | {"y_val": np.zeros(200)}, "No query of y_val"),
        ({}, {"groups_val": IDS}, "groups_val needs validation rows"),
        ({}, {"groups": -IDS, "sample_weight": SIZES}, "order is ambiguous"),
        ({}, {"sample_weight": {0: 1.0}}, "no weight for the query 1"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_cause(parameters, arguments, message):
    with pytest.raises(ValueError, match=message):
        ranker(**parameters).fit(**{"X": X, "y": Y, "groups": IDS} | arguments)
