"""What a saved model keeps, and what is refused."""

import datetime as dt
import enum
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import gpuensemble as ge
from gpuensemble.io import estimators, randomness, trees, versions
from tests.backends.cpu.test_processes import run
from tests.saved.v1 import make
from tests.saving_support import assert_same, fitted, put_together, reloaded, take_apart
from tests.support import Squared, booster, small, table

X, Y = table(80, 4)
LABELS = (Y > 0).astype(int)


def tree(**parameters):
    return ge.DecisionTreeRegressor(max_depth=2, random_state=0, **parameters)


def test_every_public_estimator_has_a_tag_and_a_file_of_version_1():
    public = [getattr(ge, name) for name in ge.__all__]
    kinds = {kind for kind in public if isinstance(kind, type) and issubclass(kind, BaseEstimator)}
    assert kinds == {kind for tag, kind in estimators.KINDS.items() if "Member" not in tag}
    documents = [take_apart(path.read_bytes())[0] for path in make.FOLDER.glob("*.gem")]
    newer = {"GradientBoostingRanker", "GradientBoostingSurvival"}
    newer |= {tag for tag, kind in estimators.KINDS.items() if "automl" in kind.__module__}
    assert {one["type"] for d in documents for one in d["objects"]} | newer >= set(estimators.KINDS)


@pytest.mark.parametrize("name", make.CASES)
def test_a_loaded_model_has_all_the_state_and_saves_to_the_same_bytes(name, tmp_path):
    model, rows = fitted(name), make.inputs(make.CASES[name][1])
    loaded = reloaded(model, tmp_path)
    assert_same(model, loaded)
    assert_same(make.answers(model, rows), make.answers(loaded, rows))
    assert_same(list(getattr(model, "estimators_", [])), list(getattr(loaded, "estimators_", [])))
    if "skops" not in name:
        ge.save(loaded, str(tmp_path / "again"))
        assert (tmp_path / "again").read_bytes() == (tmp_path / "model").read_bytes()


def assert_answers(model, kind, path):
    found = make.answers(model, make.inputs(kind))
    with np.load(path) as expected:
        for key, answer in expected.items():
            # These go through LAPACK or BLAS, whose last bits differ among machines.
            if answer.dtype.kind == "f" and (key == "shap" or "skops" in path.name):
                assert_allclose(found[key], answer, rtol=1e-9, atol=1e-9, err_msg=key)
            else:
                assert_array_equal(found[key], answer, strict=True, err_msg=key)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", make.CASES)
def test_files_of_version_1_open(name):
    model, (recipe, kind, _) = ge.load(path := make.FOLDER / f"{name}.gem"), make.CASES[name]
    assert_answers(model, kind, path.with_suffix(".npz"))
    assert type(model) is type(recipe)
    for key, value in take_apart(path.read_bytes())[0]["objects"][-1]["parameters"].items():
        if isinstance(value, str | int | float):
            assert getattr(model, key) == value


@pytest.mark.parametrize("name", ["forest_classifier", "forest_regressor", "bagging_trees"])
def test_a_member_can_be_saved_alone(name, tmp_path):
    member = fitted(name).estimators_[-1]
    assert_same(member, reloaded(member, tmp_path))


def test_an_older_document_goes_through_each_later_step(monkeypatch, tmp_path):
    def step(record):
        record["parameters"]["verbose"] += 1

    monkeypatch.setattr(versions, "STEPS", [*versions.STEPS, step, step])
    model = ge.load(make.FOLDER / "huber.gem")
    assert model.verbose == reloaded(model, tmp_path).verbose == 2


def test_a_parameter_that_a_file_lacks_has_its_default_and_an_unknown_one_is_newer(tmp_path):
    ge.save(tree(min_samples_leaf=3).fit(X, Y), path := tmp_path / "model")
    document, tensors = take_apart(path.read_bytes())
    del (parameters := document["objects"][-1]["parameters"])["min_samples_leaf"]
    path.write_bytes(put_together(document, tensors, versions.newest()))
    assert ge.load(path).get_params() == tree().get_params()
    parameters["novel"] = 1
    path.write_bytes(put_together(document, tensors, versions.newest()))
    with pytest.raises(ValueError, match=r"is newer.*no parameter 'novel'"):
        ge.load(path)


@pytest.mark.parametrize("name", ["softmax", "forest_classifier", "forest_regressor"])
def test_tables_of_many_blocks(name, monkeypatch, tmp_path):
    monkeypatch.setattr(trees, "BLOCK_NODES", 16)
    assert_same(fitted(name), reloaded(fitted(name), tmp_path))
    document = take_apart((tmp_path / "model").read_bytes())[0]
    assert len(document["objects"][-1]["fitted"]["trees"]["blocks"]) > 1


def test_large_arrays_are_masked_and_indexed_without_loss(tmp_path):
    rows, y = table(3000, 6, n_classes=12, missing=0.1)
    rows[:, 1] = np.arange(3000) % 40
    model = ge.RandomForestClassifier(4, min_samples_leaf=2, categorical_features=[1]).fit(rows, y)
    assert_same(model, reloaded(model, tmp_path))
    assert (tmp_path / "model").stat().st_size < 14 * len(model._members.table.cover)


@pytest.mark.parametrize(
    "name", ["softmax", "huber", "forest_classifier", "extra_classifier", "isolation"]
)
def test_a_loaded_model_warm_starts_as_the_original(name, tmp_path):
    model, (_, kind, y) = make.fitted(name), make.CASES[name]
    weights = np.arange(make.N_ROWS) % 20 / 4
    loaded = reloaded(model, tmp_path)
    for one in (model, loaded):
        one.set_params(warm_start=True, n_estimators=5)
        one.fit(make.inputs(kind), make.target(y), weights)
    assert_same(model, loaded)
    assert_same(model, reloaded(loaded, tmp_path))


def test_a_model_from_any_device_loads_on_the_host(place, tmp_path):
    for model in (booster(), small(ge.RandomForestRegressor)):
        expected = place.get(model.fit(place.put(X), place.put(Y)).predict(place.put(X)))
        loaded = reloaded(model, tmp_path)
        assert loaded.device_ == model.device_
        assert_array_equal(loaded.predict(X), expected)


def test_loading_imports_neither_cupy_nor_numba_nor_skops(tmp_path):
    model = make.fitted("huber").set_params(device="cuda")
    model.device_ = "cuda:0"
    ge.save(model, tmp_path / "model")
    code = f"""
import sys
import gpuensemble as ge
model = ge.load({str(tmp_path / "model")!r})
print("numba" in sys.modules, model.predict([[0.5] * 4])[0].hex())
print("cupy" in sys.modules, "skops" in sys.modules)"""
    assert run(code) == ["False", model.predict([[0.5] * 4])[0].hex(), "False", "False"]


def test_parameters_keep_their_types(tmp_path):
    generators = [getattr(np.random, name)(1) for name in randomness._ALGORITHMS]
    values = [
        *(np.random.Generator(one) for one in generators),
        *(np.random.RandomState(3), np.random.RandomState(np.random.PCG64(2))),
        {0: 1.5, True: 2, (1, "a"): [np.inf, -np.inf, np.nan, -0.0], None: 2**70},
        [(1, [2, (3,)]), {1, 2}, range(3), "\ud800 \0", tmp_path],
        [np.float32(0.1), np.int8(-3), np.True_, np.str_(""), np.datetime64("2020-01")],
        [np.arange(6.0).reshape(2, 3).T, np.array(3), np.array([1j]), np.zeros((0, 2), bool)],
        [model_selection.PredefinedSplit([0, 1, -1]), model_selection.LeavePOut(2)],
        [model_selection.LeavePGroupsOut(1), model_selection.KFold(3, shuffle=True)],
        [getattr(model_selection, n)() for n in randomness._SPLITTERS if "P" not in n],
        [f1_score, ge.CustomMetric(f1_score, greater_is_better=True, name="f")],
    ]
    model = booster().fit(X, Y).set_params(eval_metric=values)
    assert_same(model, reloaded(model, tmp_path))


def test_other_collections_in_parameters_become_lists(tmp_path):
    frame = pd.DataFrame(X.round(), columns=list("abcd"))
    model = booster(categorical_features=frame.columns[:2]).fit(frame, Y)
    assert reloaded(model, tmp_path).categorical_features == ["a", "b"]


class Colour(enum.Enum):
    RED, BLUE = 1, 2


PARIS = ZoneInfo("Europe/Paris")
CATEGORIES = [
    *("", "安\0", b"\xff", 2**70, 0.5, np.inf, True, Decimal("1.10"), Fraction(1, 3), 2j),
    *((1, ("a", None)), frozenset([1, "a"]), uuid.UUID(int=5), np.float32(0.25), np.str_("s")),
    *((dt.date(2020, 1, 2), dt.timedelta(3, 4, 5)), (dt.time(1, 2, tzinfo=dt.UTC),)),
    *((dt.datetime(2020, 1, 2, 3, tzinfo=PARIS),), pd.Interval(0.5, 1.0), pd.Period("2020Q1")),
    pd.Interval(*pd.to_datetime(["2020-01-01", "2020-02-01"]).tz_localize(PARIS)),
    pd.Interval(pd.Timedelta(1), pd.Timedelta(2)),
]


def fit_to_categories(categories):
    rows = np.fromiter(categories * 3, dtype=object)[:, None]
    y = np.arange(len(rows)) % len(categories)
    return ge.DecisionTreeRegressor(categorical_features=[0]).fit(rows, y), rows


def test_categories_of_any_type(tmp_path):
    model, rows = fit_to_categories(CATEGORIES)
    loaded = reloaded(model, tmp_path)
    assert_same(loaded.categories_[0], CATEGORIES)
    assert_array_equal(loaded.predict(rows), model.predict(rows))


def test_categories_of_a_users_type_need_trust_and_equality(tmp_path):
    model = fit_to_categories(list(Colour))[0]
    assert reloaded(model, tmp_path, trusted=[Colour]).categories_ == {0: list(Colour)}
    with pytest.raises(TypeError, match=r"category or label of type builtins\.object"):
        ge.save(fit_to_categories([object(), object()])[0], tmp_path / "model")


@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u8", "f2", "g", "U5", "S2", "O", "T", "M8[D]", "m8[ns]", ">i4"]
)
def test_labels_keep_their_dtype(dtype, tmp_path):
    model = ge.DecisionTreeClassifier(max_depth=2).fit(X, LABELS.astype(dtype))
    assert_same(reloaded(model, tmp_path).predict(X), model.predict(X))


def test_output_and_routing_settings_are_kept(tmp_path):
    with sklearn.config_context(enable_metadata_routing=True):
        member = tree().set_fit_request(sample_weight="w")
        model = ge.StackingRegressor([("t", member)], ge.SuperLearnerRegressor(), cv=2)
        model.set_output(transform="pandas").fit(X, Y, w=np.ones(len(Y)))
        loaded = reloaded(model, tmp_path)
        assert isinstance(loaded.transform(X), pd.DataFrame)
        assert loaded.get_metadata_routing().consumes("fit", ["w"]) == {"w"}


def test_shared_objects_stay_shared(tmp_path):
    members = [("t", tree().fit(X, Y)), ("r", Ridge().fit(X, Y))]
    loaded = reloaded(ge.StackingRegressor(members, cv="prefit").fit(X, Y), tmp_path)
    assert all(loaded.named_estimators_[name] is member for name, member in loaded.estimators)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (ge.BaggingRegressor(booster(), 2, max_features=2), X),
        (ge.BaggingClassifier(ge.GradientBoostingClassifier(max_leaf_nodes=3), 1), X),
        (ge.StackingRegressor([("f", FrozenEstimator(tree().fit(X, Y)))], cv=2), X),
        (ge.StackingRegressor([("svr", SVR(kernel="precomputed"))], cv=2), X @ X.T),
        (ge.StackingClassifier([("l", LogisticRegression())], cv=2, passthrough=True), X),
        (ge.StackingRegressor([("s", ge.StackingRegressor([("t", tree())], cv=2))], cv=2), X),
    ],
)
def test_nested_estimators(model, rows, tmp_path):
    model = clone(model).fit(rows, LABELS)
    assert_same(model, reloaded(model, tmp_path))


def test_a_stack_of_several_labels_even_if_one_never_occurs(tmp_path):
    y = np.stack([LABELS, 1 - LABELS, 0 * LABELS], axis=1)
    model = ge.StackingClassifier([("b", booster(2))], booster(2), cv=2).fit(X, y)
    assert_same(model, reloaded(model, tmp_path))


def test_our_estimators_are_taken_out_of_foreign_ones(tmp_path):
    search = model_selection.GridSearchCV(tree(), {"max_depth": [1]}, cv=model_selection.KFold(2))
    model = ge.StackingRegressor([("search", search)], cv=2).fit(X, Y)
    loaded = reloaded(model, tmp_path, trusted=[type(model.estimators_[0].scorer_)])
    assert_same(loaded.estimators_[0].best_estimator_, model.estimators_[0].best_estimator_)
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert b"gpuensemble." not in (tmp_path / "model").read_bytes()


def test_untrusted_types_are_named_by_save_and_by_load(tmp_path):
    model, path = ge.BaggingRegressor(DecisionTreeRegressor(), 2).fit(X, Y), tmp_path / "model"
    advice = r"trusted=\['sklearn.tree._tree.Tree'\]"
    with pytest.warns(UserWarning, match=advice):
        ge.save(model, path)
    with pytest.raises(ValueError, match=advice):
        ge.load(path)
    loaded = ge.load(path, trusted=["sklearn.tree._tree.Tree"])
    assert_array_equal(loaded.predict(X), model.predict(X))
    for trusted in (True, "sklearn.tree._tree.Tree", [1]):
        with pytest.raises(TypeError, match="trusted must be a list"):
            ge.load(path, trusted=trusted)


def test_without_skops_foreign_members_are_refused_by_name(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(ModuleNotFoundError, match=r'Saving sklearn.*Ridge.*"skops" extra'):
        ge.save(fitted("adaboost_skops"), tmp_path / "model")
    with pytest.raises(ModuleNotFoundError, match=r'Loading sklearn.*Ridge.*"skops" extra'):
        ge.load(make.FOLDER / "adaboost_skops.gem")
    assert not list(tmp_path.iterdir())


class Linked(Squared):
    def inverse_link(self, xp, raw):
        return xp.exp(raw)


class Subclass(ge.DecisionTreeRegressor):
    pass


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_a_custom_loss_is_left_out_and_can_be_put_back(n_classes, tmp_path):
    rows, y = table(80, 4, n_classes)
    model = booster(n_classes, loss=Squared(), warm_start=True).fit(rows, y)
    with pytest.warns(UserWarning, match=r"leaves out Gradient.*\.loss \(.*Squared\)"):
        loaded = reloaded(model, tmp_path)
    loaded = reloaded(loaded, tmp_path)
    assert_same(make.answers(loaded, rows), make.answers(model, rows))
    with pytest.raises(ValueError, match=r"Squared is code.*set_params"):
        loaded.set_params(n_estimators=5).fit(rows, y)
    loaded.set_params(loss=Squared()).fit(rows, y)
    assert_same(loaded.predict(rows), model.set_params(n_estimators=5).fit(rows, y).predict(rows))


def test_functions_and_unknown_attributes_are_named_when_left_out(tmp_path):
    model = small(ge.RandomForestRegressor, callbacks=[lambda report: False]).fit(X, Y)
    model.note = "mine"
    with pytest.warns(UserWarning, match=r"Regressor.callbacks \(.*<lambda>\), .*Regressor.note"):
        loaded = reloaded(model, tmp_path)
    assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="<lambda> is code"):
        loaded.fit(X, Y)


def stack_of(member):
    return ge.StackingRegressor([("m", member)], cv=2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (booster(loss=Linked()), r"Linked\.inverse_link"),
        (Subclass(), "Subclass cannot be saved"),
        (stack_of(make_pipeline(Subclass())), "Subclass cannot be saved"),
        (stack_of(make_pipeline(FunctionTransformer(lambda x: x), Ridge())), "Pipeline cannot"),
        (make_pipeline(Ridge()), "takes one of gpuensemble's .* got sklearn.*Pipeline"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_anything_is_written(model, message, tmp_path):
    with pytest.raises(TypeError, match=message):
        ge.save(clone(model).fit(X, Y), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_model_that_load_would_refuse_is_not_saved(tmp_path):
    with pytest.raises(NotFittedError):
        ge.save(tree(), tmp_path / "model")
    with pytest.raises(ValueError, match="n_jobs must be"):
        ge.save(booster().fit(X, Y).set_params(n_jobs=0), tmp_path / "model")
    with pytest.raises(ValueError, match="Decimal of more than"):
        ge.save(booster().fit(X, Y).set_params(eval_metric=Decimal("1e5000")), tmp_path / "model")
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="nested more than"):
        ge.save(booster().fit(X, Y).set_params(eval_metric=loop), tmp_path / "model")
