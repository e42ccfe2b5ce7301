"""Files that are truncated, altered, foreign or newer.

GPUENSEMBLE_MUTATIONS sets the number of mutations a file. Run a long campaign with
NUMBA_BOUNDSCHECK=1.
"""

import copy
import importlib
import io
import json
import os
import pickle
import random
import sys
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import gpuensemble as ge
from gpuensemble import inspection
from gpuensemble.backends.rules.splits import LEAF
from gpuensemble.io import versions
from tests.saved.v1 import make
from tests.saving_support import put_together, sealed, take_apart

N_MUTATIONS = int(os.environ.get("GPUENSEMBLE_MUTATIONS", "40"))
ODD = [None, True, False, -1, 0, 1, 2, 3, 255, 2**31 - 1, 2**31, 2**64, 0.5, "", "0", [], {}, [0]]


def data_of(name):
    return (make.FOLDER / f"{name}.gem").read_bytes()


@pytest.fixture
def load(tmp_path):
    def load_bytes(data):
        (tmp_path / "m").unlink(missing_ok=True)  # overwriting would make ext4 wait for the disk
        (tmp_path / "m").write_bytes(data)
        return ge.load(tmp_path / "m")

    return load_bytes


def test_a_cut_anywhere_is_called_truncated(load):
    data = data_of("huber")
    for size in [*range(100), *range(100, len(data), 13), *range(len(data) - 9, len(data))]:
        with pytest.raises(ValueError, match="m is truncated"):
            load(data[:size])


def test_a_change_anywhere_is_called_altered(load):
    data, rng = data_of("huber"), random.Random(0)
    for place in [*range(100), *range(100, len(data), 7), *range(len(data) - 9, len(data))]:
        changed = bytearray(data)
        changed[place] ^= 1 << rng.randrange(8)
        with pytest.raises(ValueError, match="m was altered"):
            load(changed)
    with pytest.raises(ValueError, match="m was altered"):
        load(data + b"\n")


def zipped(content, **options):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", **options) as archive:
        archive.writestr("schema.json", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "guess"),
    [
        (pickle.dumps(ge.IsolationForest()), "a pickle"),
        (zipped("{}"), "a zip archive"),
        (b'{"learner":{"attributes":{}}}', "an XGBoost model"),
        (b"{L\0\0\0\0\0\0\0\7learner{L", "an XGBoost model"),
        (b"tree\nversion=v4\n", "a LightGBM model"),
        (b'\x30\0\0\0\0\0\0\0{"weight":{"dtype":"F32"}}', "other safetensors"),
        (b"hello", "model file.$"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files(data, guess, load):
    with pytest.raises(ValueError, match=f"m is foreign.*{guess}"):
        load(data)


def test_a_newer_file(load):
    with pytest.raises(ValueError, match=f"m is newer.*version {versions.newest() + 1}"):
        load(put_together(b"of some other form", {}, versions.newest() + 1))


def test_safetensors_reads_the_container():
    tensors = load_file(make.FOLDER / "softmax.gem")
    assert json.loads(tensors["document"].tobytes()) == take_apart(data_of("softmax"))[0]


def edited(name, path, change):
    """A file with one field of the model's state replaced, or an array's entries changed."""
    document, tensors = take_apart(data_of(name))
    *way, last = (int(key) if key.isdigit() else key for key in path.split("."))
    holder = document["objects"][-1]["fitted"]
    for key in way:
        holder = holder[key]
    if callable(change):
        change(tensors[holder[last].get("values") or holder[last]["mask"]])
    else:
        holder[last] = change
    return put_together(document, tensors)


def filled(value):
    return lambda entries: entries.fill(value)


def swap_root_with_a_leaf(bits):
    bits[0] ^= 0b10000001


@pytest.mark.parametrize(
    ("name", "path", "change", "cause"),
    [
        ("huber", "trees.blocks.0.feature", filled(4), "feature has entries"),
        ("huber", "trees.blocks.0.is_split", swap_root_with_a_leaf, "after its children"),
        ("huber", "trees.blocks.0.is_split", filled(255), "a tree has a wrong size"),
        ("huber", "trees.blocks.0.n_splits", filled(2**29), "is_split has a bad shape"),
        ("huber", "trees.blocks.0.threshold", filled(np.nan), "a threshold is NaN"),
        ("huber", "trees.blocks.0.value.shape", [2**40, 1], "do not fit its dtype and shape"),
        ("huber", "baseline.dtype", "O", "not a dtype"),
        ("huber", "baseline", filled(np.nan), "not finite"),
        ("huber", "auto_parameters", {"dict": [["max_depth", -1]]}, "auto_parameters is bad"),
        ("quantile", "loss.parameters", filled(np.nan), "a quantile is bad"),
        ("huber", "loss.kind", "softmax", "no regression loss"),
        ("softmax", "levels", [], "is_categorical does not match"),
        ("forest_classifier", "trees.blocks.0.pure_class", filled(3), "pure_class has entries"),
        ("forest_classifier", "trees.blocks.0.pure_class", filled(0), "a row for each leaf"),
        ("forest_classifier", "lots.0.rows.order", filled(999), "order has entries"),
        ("forest_classifier", "lots.0.rows.strata", filled(2**40), "strata"),
        ("forest_classifier", "lots.0.n_members", 4, "do not add up"),
        ("isolation", "lots.0.columns.seed", 1, "drawn is not the seed's"),
        ("isolation", "trees.blocks.0.feature", filled(0), "did not draw"),
        ("bagging_skops", "others.members.0.columns", filled(4), "columns has entries"),
        ("stack_skops", "members.0.method", "set_params", "is unknown"),
        ("stack_skops", "final", {"object": 99}, "the tag 'object'"),
        ("stack_skops", "passed", [4], "columns that X lacks"),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_false_checksum_hides_nothing(name, path, change, cause, load):
    with pytest.raises(ValueError, match=f"m is invalid: it was altered.*{cause}"):
        load(edited(name, path, change))


def test_a_final_estimator_cannot_answer_with_a_class_that_the_stack_lacks(load):
    document, tensors = take_apart(data_of("stack_superlearnerclassifier"))
    final = document["objects"][document["objects"][-1]["fitted"]["final"]["object"]]
    tensors[final["fitted"]["classes"]["array"]["values"]][-1] = 3
    with pytest.raises(ValueError, match="classes that the ensemble lacks"):
        load(put_together(document, tensors))


def test_a_generator_cannot_point_outside_its_state(load):
    document, tensors = take_apart(data_of("extra_classifier"))
    text = json.dumps(document).replace('["pos", ', '["pos", 10000')
    with pytest.raises(ValueError, match="state is bad"):
        load(put_together(text.encode(), tensors))


def test_small_files_cannot_ask_for_much_memory_or_time(load):
    def nested(depth, copies):
        def stack(number):
            members = [{"object": number - 1}] * copies if number else []
            record = {"type": "StackingRegressor", "parameters": {"estimators": members}}
            return record | {"output": None, "requests": {}, "fitted": None}

        return put_together({"objects": list(map(stack, range(depth)))}, {})

    bomb = np.frombuffer(zipped(" " * 10**7, compression=zipfile.ZIP_DEFLATED), "u1")
    archive = {"dtype": "u1", "shape": [len(bomb)], "values": "0"}
    compressed = {"objects": [{"type": "skops", "class": "x", "archive": archive}]}
    files = {
        "Recursion": put_together(b"[" * 10**5, {}),
        "nested too deeply": edited("huber", "evals_result", json.loads("[" * 99 + "]" * 99)),
        "more than 32 deep": nested(40, 1),
        "shared more than": nested(30, 2),
        "not made of pairs": edited("huber", "evals_result", {"dict": [{"range": [0, 10**8, 1]}]}),
        "compressed": put_together(compressed, {"0": bomb}),
        "drawn has a bad shape": edited("isolation", "lots.0.n_members", 2**31 - 1),
    }
    importlib.import_module("skops.io")  # which takes memory too
    tracemalloc.start()
    try:
        for cause, data in files.items():
            with pytest.raises(ValueError, match=cause):
                load(data)
        assert tracemalloc.get_traced_memory()[1] < 5 * 10**6
    finally:
        tracemalloc.stop()


HUGE = {"range": [0, 10**15, 1]}
COLLIDING = [n * (2**61 - 1) for n in range(300)]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"decimal": ["1e999999999"]}, "more than 4,300 digits"),
        ({"decimal": ["1e-999999999"]}, "more than 4,300 digits"),
        ({"decimal": ["7" * 5000]}, "more than 4,300 digits"),
        ({"decimal": [{"tuple": [0, {"tuple": [1]}, 10**9]}]}, "wrong types"),
        ({"fraction": ["1e999999999"]}, "wrong types"),
        ({"pandas.Timestamp": ["1e999999999", None]}, "wrong types"),
        ({"pandas.Timedelta": ["1e999999999 s"]}, "wrong types"),
        ({"pandas.Period": [0, "1" * 10**5]}, "too long"),
        ({"longdoubles": [[1], [HUGE]]}, "not made of texts"),
        ({"strings": [[1], ["a"], HUGE]}, "something else"),
        ({"objects": [[10**15, 0], []]}, "empty array"),
        ({"objects": [HUGE, []]}, "wrong types"),
        ({"scalar": ["M8[0D]", "00" * 8]}, "not a dtype"),
        ({"set": COLLIDING}, "same hash"),
        ({"dict": [[key, 0] for key in COLLIDING]}, "same hash"),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
def test_values_that_would_cost_more_than_their_bytes(value, cause, load):
    with pytest.raises(ValueError, match=f"m is invalid.*{cause}"):
        load(edited("huber", "evals_result", {"dict": [["a", value]]}))


@pytest.mark.parametrize(
    ("tag", "parameters"),
    [
        ("PredefinedSplit", {"test_fold": {"objects": [[1], [HUGE]]}}),
        ("PredefinedSplit", {"test_fold": HUGE}),
        ("KFold", {"n_splits": [HUGE]}),
    ],
)
def test_a_splitter_gets_only_what_save_writes(tag, parameters, load):
    with pytest.raises(ValueError, match=f"{next(iter(parameters))} is bad"):
        load(put_together({"objects": [{"type": tag, "parameters": parameters}]}, {}))


def test_other_libraries_members_can_be_refused_unread(monkeypatch):
    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(
        ValueError, match=r"another library, 'sklearn.*Ridge'.*allow_skops is False"
    ):
        ge.load(make.FOLDER / "adaboost_skops.gem", allow_skops=False)
    assert ge.load(make.FOLDER / "stack_superlearnerregressor.gem", allow_skops=False).estimators_


def places(part):
    """Each list or record of a document, with each of its keys."""
    keys = list(part) if isinstance(part, dict) else range(min(len(part), 6))
    for key in keys:
        yield part, key
        if isinstance(part[key], dict | list):
            yield from places(part[key])


def mutate_document(document, rng):
    fields = list(places(document))
    holder, key = rng.choice(fields)
    match rng.randrange(6), holder[key]:
        case 0, _:
            del holder[key]
        case 1, _:
            other, name = rng.choice(fields)
            holder[key], other[name] = copy.deepcopy(other[name]), copy.deepcopy(holder[key])
        case _, bool(flag):
            holder[key] = not flag
        case 2 | 3 | 4, int(number):
            holder[key] = number + rng.choice([-2, -1, 1, 2, number])
        case _:
            holder[key] = copy.deepcopy(rng.choice(ODD))


def mutate_tensor(tensors, rng):
    tensor = rng.choice([one for one in tensors.values() if one.size])
    here, there = rng.randrange(tensor.size), rng.randrange(tensor.size)
    match rng.randrange(4):
        case 0:
            tensor.view(np.uint8)[here * tensor.itemsize] ^= 1 << rng.randrange(8)
        case 1:
            tensor[[here, there]] = tensor[[there, here]]
        case 2:
            # Exchanging bits keeps their count, so it can give a tree another shape.
            bits = np.unpackbits(tensor[here : here + 2].view(np.uint8))
            tensor[here : here + 2] = np.packbits(np.roll(bits, 1)).view(tensor.dtype)
        case _ if tensor.dtype.kind == "f":
            tensor[here] = rng.choice([np.nan, np.inf, -np.inf, 0.0, -1.0, 1e30])
        case _:
            limits = np.iinfo(tensor.dtype)
            tensor[here] = rng.choice([0, 1, 4, limits.min, limits.max])


def mutated(data, rng):
    if rng.random() < 0.1:
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.choice([*b"0123456789", rng.randrange(256)])
        return sealed(changed)
    document, tensors = take_apart(data)
    for _ in range(rng.choice([1, 1, 1, 2])):
        if rng.random() < 0.5:
            mutate_tensor(tensors, rng)
        elif document:
            mutate_document(document, rng)
    return put_together(document, tensors)


def assert_walkable(model):
    """What kernels take on trust, checked without them: they would not notice."""
    nodes, width = model.tree_ensemble_.trees.nodes, model.tree_ensemble_.n_outputs
    assert 0 <= nodes.output.min() <= nodes.output.max() + nodes.value.shape[1] <= width
    assert len(nodes.is_categorical) in (0, model.n_features_in_)
    for root, stop in zip(nodes.start, nodes.start[1:], strict=False):
        n_seen = 1
        for node, feature in enumerate(nodes.feature[root:stop].tolist(), root):
            assert node - root < n_seen
            if feature == LEAF:
                assert 0 <= nodes.left[node] < len(nodes.value)
                continue
            assert 0 <= feature < model.n_features_in_
            assert nodes.left[node] == n_seen
            n_seen += 2
            if len(nodes.is_categorical) and nodes.is_categorical[feature]:
                assert 0 <= nodes.threshold[node] < len(nodes.sets)
        assert n_seen == stop - root


def exercise(model, X, y):
    """With many rows and with few, which take different kernels."""
    has_trees = hasattr(model, "tree_ensemble_")
    if has_trees:
        assert_walkable(model)
    model.predict(X)
    # A sample of billions of rows is valid, but too large to list.
    if all(
        batch.rows.n_draws + batch.rows.n_rows < 10**6
        for batch in getattr(model, "_member_batches", [])
    ):
        make.answers(model, X)
    if has_trees:
        for member in list(getattr(model, "estimators_", [])):
            assert_walkable(member)
        if not isinstance(model, ge.IsolationForest):
            inspection.permutation_importance(model, X[:20], y[:20], n_repeats=1, random_state=0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", make.CASES)
def test_mutated_files_are_refused_or_safe(name, load):
    data, rng = data_of(name), random.Random(name)
    X, y = make.inputs(make.CASES[name][1]), make.target(make.CASES[name][2])
    exercise(load(data), X, y)
    n_loaded = n_used = 0
    for _ in range(N_MUTATIONS):
        # Altered numbers give overflows and the like, and altered names other complaints.
        with warnings.catch_warnings(action="ignore"):
            try:
                model = load(mutated(data, rng))
            except ValueError:
                continue
            n_loaded += 1
            try:
                exercise(model, X, y)
            except (ValueError, TypeError, OverflowError):
                continue
            n_used += 1
    assert 0 < n_loaded / 2 < n_used <= n_loaded < N_MUTATIONS
