"""Pickles and copies, and the pickles of release 0.2.0."""

import copy
import gzip
import io
import pickle
import threading

import joblib
import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import gpuensemble as ge
from gpuensemble.io import versions
from tests.io.test_saving import X, Y, assert_answers
from tests.saved.pickles import make as old
from tests.saved.v1 import make
from tests.saving_support import assert_same, fitted, reloaded, unpickled
from tests.support import booster

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def names_in(thing):
    """The names of this package that a pickle needs."""
    found = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(thing))).load()
    return {name for name in found if name.startswith("gpuensemble")}


@pytest.mark.parametrize("name", make.CASES)
def test_a_pickle_has_all_the_state_and_names_one_function(name):
    model = fitted(name)
    assert names_in([model, clone(model)]) == {"gpuensemble.io.unpickle"}
    for twin in (unpickled(model, 2), unpickled(model, 5), copy.deepcopy(model)):
        assert_same(model, twin)
    assert_same(clone(model), unpickled(clone(model)))


@pytest.mark.parametrize("name", ["huber", "forest_regressor"])
def test_a_warm_start_goes_on_from_a_memory_mapped_dump(name, tmp_path):
    model, (_, kind, y) = make.fitted(name), make.CASES[name]
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    for one in (model, loaded):
        one.set_params(warm_start=True, n_estimators=5).fit(make.inputs(kind), make.target(y))
    assert_array_equal(loaded.predict(make.inputs(kind)), model.predict(make.inputs(kind)))


def test_users_code_is_kept():
    things, rows = old.assorted(), make.inputs("numbers")
    assert names_in(things | {"results": None}) == {"gpuensemble.io.unpickle"}
    loaded = unpickled(things)
    for name in things.keys() - {"results", "unfitted"}:
        assert type(loaded[name]) is type(things[name])
        assert_array_equal(loaded[name].predict(rows), things[name].predict(rows))
    assert loaded["custom"].callbacks == things["custom"].callbacks != [[]]
    assert loaded["custom"].eval_metric == things["custom"].eval_metric


class Locked(ge.GradientBoostingRegressor):
    def __init__(self, rounds=2):
        super().__init__(n_estimators=rounds)
        self.rounds, self.lock, self.callbacks = rounds, threading.Lock(), [self.on_round]

    def on_round(self, report):
        pass

    def __getstate__(self):
        return super().__getstate__() | {"lock": None}

    def __setstate__(self, state):
        super().__setstate__(state | {"lock": threading.Lock()})


@pytest.mark.parametrize("duplicate", [unpickled, copy.deepcopy])
def test_a_subclass_keeps_its_own_pickling_and_may_refer_to_itself(duplicate):
    model = Locked().fit(X, Y)
    twin = duplicate(model)
    assert twin.lock not in (None, model.lock)
    assert twin.callbacks[0].__self__ is twin
    assert_array_equal(twin.predict(X), model.predict(X))


def test_what_users_changed_after_the_fit_is_kept_even_if_a_file_would_refuse_it():
    model = ge.RandomForestRegressor(20, oob_score=True, random_state=0).fit(X, Y)
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight="w").set_params(n_jobs=0)
        del model.oob_prediction_
        model.oob_score_, model._mine = "good", {1}
        loaded = unpickled(model)
        assert loaded.get_metadata_routing().consumes("fit", ["w"]) == {"w"}
    assert (loaded.n_jobs, loaded.oob_score_, loaded._mine) == (0, "good", {1})
    assert not hasattr(loaded, "oob_prediction_")


def test_a_pickle_has_a_version_and_takes_the_defaults_that_it_lacks(monkeypatch):
    model = booster(gamma=1.0).fit(X, Y)
    del model.gamma
    data = pickle.dumps(model)
    assert pickle.loads(data).gamma == 0.0
    later = [*versions.STEPS, lambda record: record["parameters"].update(gamma=2.0)]
    with monkeypatch.context() as patch:
        patch.setattr(versions, "STEPS", later)
        assert pickle.loads(data).gamma == 2.0
        data = pickle.dumps(model)
    with pytest.raises(ValueError, match="pickle is newer"):
        pickle.loads(data)


@pytest.mark.parametrize("name", old.CASES)
def test_released_pickles_open_whole(name, tmp_path):
    model, (recipe, kind, _) = old.unpickled(name), old.CASES[name]
    assert clone(model).get_params().keys() == recipe.get_params().keys()
    assert names_in(model) == {"gpuensemble.io.unpickle"}
    loaded = reloaded(model, tmp_path)
    assert_same(model, loaded)
    assert_answers(model, kind, old.FOLDER / f"{name}.npz")


@pytest.mark.parametrize(("suffix", "load"), [("pkl", pickle.load), ("joblib", joblib.load)])
def test_released_pickles_of_users_code_and_other_libraries_open(suffix, load):
    things = load(io.BytesIO(gzip.decompress((old.FOLDER / f"assorted.{suffix}.gz").read_bytes())))
    rows, y = make.inputs("numbers"), make.target("value")
    with np.load(old.FOLDER / "assorted.npz") as expected:
        for name, values in expected.items():
            compare = assert_allclose if values.dtype.kind == "f" else assert_array_equal
            compare(things[name].predict(rows[: make.N_ASKED]), values, err_msg=name)
    assert (type(things["subclass"]), things["subclass"].note) == (old.Subclass, "mine")
    assert type(things["custom"].callbacks[0][0]) is ge.Report
    assert (
        things["unfitted"][0].get_params()
        == ge.GradientBoostingClassifier(max_depth=3).get_params()
    )
    shap, importances, table = things["results"]
    assert shap.importances().ranking() == importances.ranking()
    assert table.to_dict()["condition"] == ge.inspection.tree_table(things["subclass"]).condition
    assert (
        things["custom"].set_params(warm_start=True, n_estimators=4).fit(rows, y).n_estimators_ > 2
    )
