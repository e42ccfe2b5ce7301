"""Files written here, so that these tests need neither XGBoost nor LightGBM."""

import copy
import gzip
import io
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix

from gpuensemble import import_model, inspection
from gpuensemble.export import ubjson
from gpuensemble.importing.trees import last_rounding_below, last_rounding_to

LIGHTGBM = """tree
version=v4
num_class=1
num_tree_per_iteration=1
max_feature_idx=1
objective=regression
feature_names=x town
feature_infos=[-1:1] -1:0:1:2
tree_sizes=1

Tree=0
num_leaves=3
num_cat=1
split_feature=0 1
split_gain=2 1
threshold=0.5 0
decision_type=2 9
left_child=-1 -2
right_child=1 -3
leaf_value=1 2 3
leaf_count=2 1 1
internal_count=4 2
cat_boundaries=0 1
cat_threshold=5

end of trees

pandas_categorical:[["a", "b", "c"]]
"""


def stump(feature, values, codes=None):
    """Values below 0.5, or codes that are not listed, go left. Missing ones go right."""
    tree = {
        "tree_param": {"num_nodes": "3", "size_leaf_vector": "1"},
        "left_children": [1, -1, -1],
        "right_children": [2, -1, -1],
        "split_indices": [feature, 0, 0],
        "split_conditions": [0.5, *values],
        "default_left": [0, 0, 0],
        "sum_hessian": [2, 1, 1],
        "loss_changes": [1, 0, 0],
    }
    lists = {"categories_nodes": [0], "categories_segments": [0], "split_type": [1, 0, 0]}
    if codes is not None:
        tree |= lists | {"categories": codes, "categories_sizes": [len(codes)]}
    return tree


def document(*trees):
    sizes = {"num_trees": str(len(trees))}
    model = {"gbtree_model_param": sizes, "tree_info": [0] * len(trees), "trees": list(trees)}
    learner = {
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {"base_score": "0", "num_class": "0", "num_feature": "2"},
        "objective": {"name": "reg:squarederror"},
    }
    return {"learner": learner, "version": [2, 1, 0]}


def test_thresholds_agree_with_rounding():
    rng, info = np.random.default_rng(0), np.finfo(np.float32)
    single = rng.integers(2**32, size=2000, dtype=np.uint32).view(np.float32)
    edges = [0.0, -0.0, 1.0, -2.0, info.max, info.min, info.tiny, info.smallest_subnormal]
    single = np.append(single[np.isfinite(single)], np.float32(edges))
    with np.errstate(over="ignore", under="ignore"):
        for find, goes_left in ((last_rounding_to, np.less_equal), (last_rounding_below, np.less)):
            last = find(single)
            assert goes_left(last.astype(np.float32), single).all()
            assert not goes_left(np.nextafter(last, np.inf).astype(np.float32), single).any()


def test_long_bitsets_on_every_backend(place):
    """Each tree adds one bit of the code, so all 1,024 are told apart."""
    codes = np.arange(1024)
    trees = [stump(1, [0, 1 << bit], codes[codes >> bit & 1 == 1].tolist()) for bit in range(10)]
    model = import_model(json.dumps(document(*trees)))
    X = np.column_stack([np.zeros(1027), [*codes, np.nan, 5000, -1]])
    expected = np.array([*codes, 1023, 0, 0])
    assert_array_equal(place.get(model.predict(place.put(X))), expected)
    values = inspection.shap_values(model, place.put(X[-40:])).values
    assert_allclose(place.get(values)[:, 1], expected[-40:] - 511.5)
    fall = inspection.permutation_importance(model, place.put(X), expected, n_repeats=1)
    assert fall.values[1] > 1.5
    with pytest.raises(ValueError, match="warm_start cannot"):
        model.set_params(warm_start=True, n_estimators=11).fit(X, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unstored_entries_are_missing_on_a_gpu(cupy, dtype):
    from cupyx.scipy import sparse

    model = import_model(json.dumps(document(stump(0, [1, 2]), stump(1, [10, 20]))), missing=-1)
    X = csr_matrix((np.array([0, 0.25, -1], dtype), [0, 1, 1], [0, 1, 2, 3]), shape=(3, 2))
    assert model.predict(X).tolist() == [21, 12, 22]
    assert model.predict(sparse.csr_matrix(X)).get().tolist() == [21, 12, 22]
    rows = X[np.arange(30_000) % 3]
    assert_array_equal(
        model.set_params(device="cuda").predict(rows), np.resize([21, 12, 22], 30_000)
    )


def test_contents_come_in_any_form(tmp_path):
    (path := tmp_path / "model").write_bytes(LIGHTGBM.replace("\n", "\r\n").encode())
    rows = [{"x": 0, "town": "a"}, {"x": 1, "town": "c"}, {"x": 1, "town": "z"}]
    for source in (LIGHTGBM, LIGHTGBM.encode(), io.StringIO(LIGHTGBM), path, str(path)):
        assert import_model(source).predict(rows).tolist() == [1, 2, 3]
    with pytest.raises(FileNotFoundError):
        import_model(str(tmp_path / "absent.json"))
    with pytest.raises(ValueError, match="only to XGBoost"):
        import_model(LIGHTGBM, missing=0)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (pickle.dumps({}), "pickle"),
        (gzip.compress(b"{}"), "compressed"),
        (b"binf" + bytes(200), "old binary format"),
        (b"x,y\n1,2\n", "neither"),
        (b'{"tree_info": []}', "dump_model"),
        (b'{"a":' + b"[" * 100_000, "damaged"),
        (b"{i\x01a" + b"[" * 100_000, "damaged"),
        (b"{i\x01a[$d#L" + (2**60).to_bytes(8), "truncated"),
        (b"{i\x01a[#L" + (2**60).to_bytes(8), "truncated"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_files_are_refused(contents, message):
    with pytest.raises(ValueError, match=message):
        import_model(contents)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("right_child=1 -3", "right_child=0 -3", "own ancestor"),
        ("right_child=1 -3", "right_child=1 -9", "child is out of range"),
        ("right_child=1 -3", "right_child=1 4", "child is out of range"),
        ("split_feature=0 1", "split_feature=2 1", "feature is out of range"),
        ("num_leaves=3", "num_leaves=3000000000000", "entries"),
        ("threshold=0.5 0", "threshold=0.5 7", "bitset is out of range"),
        ("threshold=0.5 0", "threshold=nan 0", "NaN"),
        ("leaf_value=1", "leaf_value=inf", "not finite"),
        ("cat_threshold=5", "cat_threshold=8", "no name"),
        ("tree_sizes=1", "tree_sizes=1 1", "trees are missing"),
        ("num_cat=1", "num_cat=1\nis_linear=1", "linear"),
        ("=regression", "=unheard_of", "unheard_of"),
    ],
)
def test_damage_to_a_lightgbm_file_is_named(old, new, message):
    with pytest.raises(ValueError, match=message):
        import_model(LIGHTGBM.replace(old, new))


def test_a_truncated_file_is_refused():
    sound = document(stump(0, [1, 2]))
    sound["learner"]["gradient_booster"]["model"]["trees"][0]["split_conditions"] = [1, 1, 2]
    for whole in (LIGHTGBM.strip(), json.dumps(sound), b"".join(ubjson.encode(sound))):
        data = whole.encode() if isinstance(whole, str) else whole
        assert import_model(data).n_estimators_ == 1
        for size in range(len(data)):
            with pytest.raises(ValueError, match="The model "):
                import_model(data[:size])


def paths_in(record, path=()):
    yield path
    if isinstance(record, dict | list):
        for key in record if isinstance(record, dict) else range(len(record)):
            yield from paths_in(record[key], (*path, key))


def test_any_field_of_an_xgboost_file_may_be_wrong():
    """The file is then refused, or gives a model that predicts."""
    sound, n_refused = document(stump(0, [1, 2]), stump(1, [3, 4], [1, 2])), 0
    wrong = [None, -7, 0, 2**40, 2**70, np.nan, str(2**40), "x", [], [[1]], {}]
    for *path, last in list(paths_in(sound))[1:]:
        for value in wrong:
            record = damaged = copy.deepcopy(sound)
            for key in path:
                record = record[key]
            record[last] = value
            try:
                model = import_model(json.dumps(damaged))
            except ValueError as error:
                n_refused += str(error).startswith("The model ")
            else:
                assert np.isfinite(model.predict([[0.0, 1.0], [np.nan, 9.0]])).all()
    assert n_refused > 500
    sound["learner"]["gradient_booster"] = {"name": "gblinear"}
    with pytest.raises(ValueError, match="linear"):
        import_model(json.dumps(sound))
