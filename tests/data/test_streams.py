"""Fits to batches and to mapped files give the model of the same rows in memory."""

import tracemalloc
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import gpuensemble as ge
from gpuensemble import backends
from gpuensemble.backends import backend_of
from gpuensemble.backends.protocol import memory
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.data.streams import cuts, sample, sources
from gpuensemble.data.streams.reading import RowBatch
from gpuensemble.data.streams.scan import open_stream
from tests.support import answers, assert_same_model, assert_same_trees, booster, pl, small, table

ENDS = [0, 1, 1, 64, 65, 333, 600]
STREAMING = [
    ge.GradientBoostingClassifier,
    ge.GradientBoostingRegressor,
    ge.RandomForestClassifier,
    ge.ExtraTreesRegressor,
    ge.BaggingRegressor,
    ge.IsolationForest,
]


def cut(*parts, ends=ENDS):
    return lambda: (tuple(part[a:b] for part in parts) for a, b in pairwise(ends))


def assert_same(one, other, X):
    (assert_same_trees if hasattr(one, "_model") else assert_same_model)(one, other)
    assert_array_equal(answers(one, X), answers(other, X), strict=True)


def frame(n_rows=600):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "x": rng.normal(size=n_rows),
            "few": rng.choice(["a", "b", "c"], n_rows),
            "many": [f"n{i}" for i in rng.integers(300, size=n_rows)],
            "late": [None] * 400 + list(rng.choice(["p", "q"], n_rows - 400)),
            "when": pd.Timestamp("2024") + pd.to_timedelta(np.arange(n_rows), "s").as_unit("ns"),
            "count": rng.integers(5, size=n_rows),
        }
    ).astype({"late": object})
    X.loc[590:, "few"] = "rare"
    X.loc[100:, "when"] += pd.Timedelta(1, "ns")
    signal = X.x + (X.few == "a") + (X.late == "p") + X.many.str.len() + np.arange(n_rows) / 300
    return X, signal.to_numpy()


class Parts(sources.BatchSource):
    """A source of several parts, as a cluster is."""

    def __init__(self, X, ends):
        self.parts = [[RowBatch("a part", X[a:b])] for a, b in pairwise(ends)]
        self.n_parts = len(self.parts)

    def map(self, function, arguments):
        return map(function, self.parts, arguments)

    def reduce(self, function, arguments, join):
        return reduce(join, self.map(function, arguments))


COLUMNS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "sorted": lambda rng, n: np.sort(rng.lognormal(sigma=20, size=n)),
    "few": lambda rng, n: rng.integers(4, size=n) * 1.0,
    "some": lambda rng, n: rng.zipf(1.3, size=n) * 1.0,
    "zeros": lambda rng, n: np.maximum(rng.normal(size=n), 0) * rng.choice([-1, 1], n),
    "edges": lambda rng, n: rng.choice([-np.inf, -1e308, -5e-324, 5e-324, 1, np.inf, np.nan], n),
    "close": lambda rng, n: 1 + rng.integers(n, size=n) * 2.0**-52,
    "missing": lambda rng, n: np.full(n, np.nan),
}


@settings(max_examples=40)
@given(
    n_rows=st.sampled_from([1, 2, 17, 300, 3000]),
    n_bins=st.sampled_from([2, 3, 16, 255, 1000]),
    sample_rows=st.sampled_from([1, 20, 4096]),
    spread=st.sampled_from([None, 1, 30]),
    seed=st.integers(0, 99),
)
def test_streamed_cuts_are_those_of_a_sort(n_rows, n_bins, sample_rows, spread, seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([make(rng, n_rows) for make in COLUMNS.values()])
    weights = None if spread is None else 1 + (2 ** rng.uniform(0, spread, n_rows)).astype(int)
    ends = [0, *np.sort(rng.integers(n_rows + 1, size=3)), n_rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sample, "LEAST_ROWS", sample_rows)
        patch.setattr(sample, "ROOT_FACTOR", 0)
        stream = open_stream(
            Parts(X, ends), MemoryBudget(10**6 if seed % 2 else None), 2, None
        ).features
    found = cuts.streamed_cuts(stream, weights, n_bins)
    for part, expected in zip(found, backend_of(X).find_cuts(X, weights, n_bins), strict=True):
        assert_array_equal(part, expected)


@pytest.mark.parametrize("kind", STREAMING)
@pytest.mark.parametrize("weighted", [False, True])
def test_batches_give_the_model_of_all_rows(kind, weighted):
    model = small(kind)
    X, y = table(600, n_classes=3 * is_classifier(model), missing=0.1)
    order = np.argsort(y, kind="stable")  # so that a batch lacks some classes
    parts = X[order], y[order]
    if weighted:
        parts += (np.where(np.arange(600) < 70, 0.0, np.random.default_rng(0).random(600)),)
    assert_same(clone(model).fit_batches(cut(*parts)), model.fit(*parts), X)


def test_batches_on_each_backend(place):
    X, y = table(600, missing=0.1)
    device = "cuda" if place.name == "cupy" else "cpu"
    for model in booster(subsample=0.7), small(ge.RandomForestRegressor, oob_score=True):
        batches = [tuple(map(place.put, batch)) for batch in cut(X, y, ends=[0, 64, 600])()]
        streamed = clone(model).set_params(device=device)
        streamed.fit_batches(batches.copy)
        assert streamed.device_.startswith(device)
        assert_same(streamed, model.fit(X, y), X)


@pytest.mark.parametrize("place", ["cupy"], indirect=True)
@pytest.mark.parametrize("kind", [ge.GradientBoostingRegressor, ge.RandomForestRegressor])
def test_host_data_that_outgrows_the_gpu_is_streamed(place, kind, monkeypatch):
    from gpuensemble.backends.cuda.runtime.transfers import Uploads

    X, y = table(600)
    monkeypatch.setattr(memory, "BLOCK_BYTES", 20_000)
    monkeypatch.setattr(backends, "GPU_BYTES_PER_CELL", 10**10)
    sent, send = [], Uploads.send
    monkeypatch.setattr(Uploads, "send", lambda self, xs: sent.extend(xs) or send(self, xs))
    assert_same(small(kind, device="cuda").fit(X, y), small(kind, device="cpu").fit(X, y), X)
    lengths = [len(x) for x in sent if x.shape[1:] == (5,)]
    assert max(lengths) < sum(lengths) == 600


@pytest.mark.parametrize("kind", STREAMING)
def test_levels_and_times_are_learned_across_batches(kind):
    X, y = frame()
    model = small(kind)
    y = np.where(y > np.median(y), "high", "low") if is_classifier(model) else y
    weights = (np.arange(600) % 7 > 0) * 1.0
    streamed = clone(model).fit_batches(cut(X, y, weights))
    assert_same(streamed, model.fit(X, y, weights), X)
    assert streamed.categories_ == model.categories_
    assert streamed._encoding.datetimes == model._encoding.datetimes
    assert_array_equal(streamed.feature_names_in_, X.columns)


@pytest.mark.parametrize("library", ["parquet", "polars"])
def test_frames_of_other_libraries(library, tmp_path):
    X, y = frame()
    labelled = pa.table(X.assign(y=np.where(y > np.median(y), "high", "low")))
    pq.write_table(labelled, tmp_path / "rows.parquet")

    def make_batches():
        for batch in pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(77):
            if library == "polars":
                yield pl.from_arrow(batch).drop("y"), pl.from_arrow(batch)["y"]
            else:
                yield batch.drop_columns("y"), batch["y"]

    whole = booster(2).fit(labelled.drop_columns("y"), labelled["y"])
    streamed = booster(2).fit_batches(make_batches)
    assert_same(streamed, whole, X)
    assert_array_equal(streamed.predict(X), whole.predict(X))


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_estimators": "auto", "learning_rate": 0.9},
        {"n_estimators": 30, "early_stopping_rounds": 2, "learning_rate": 1.0},
        {"loss": "huber", "subsample": 0.5, "colsample_bytree": 0.6},
        {"max_bins": 600, "max_leaf_nodes": 5},
        {"categorical_features": [1]},
    ],
    ids=str,
)
def test_boosting_options(parameters):
    X, y = table(600)
    streamed, whole = booster(**parameters).fit_batches(cut(X, y)), booster(**parameters).fit(X, y)
    assert_same(streamed, whole, X)
    assert streamed.evals_result_ == whole.evals_result_
    assert_array_equal(streamed.train_score_, whole.train_score_)


def test_validation_rows_offsets_and_several_targets():
    X, y = table(600)
    y = np.column_stack([y, X[:, 0]])
    more = {"offset": X[:, 1], "X_val": X[:50], "y_val": y[:50], "offset_val": X[:50, 1]}
    streamed, whole = booster().fit_batches(cut(X, y), **more), booster().fit(X, y, **more)
    assert_same(streamed, whole, X)
    assert streamed.evals_result_ == whole.evals_result_


@pytest.mark.parametrize("kind", [ge.GradientBoostingRegressor, ge.RandomForestRegressor])
def test_warm_start(kind):
    X, y = frame()
    streamed = small(kind, warm_start=True).fit_batches(cut(X, y))
    streamed.set_params(n_estimators=6).fit_batches(cut(X, y))
    whole = small(kind, warm_start=True).fit(X, y).set_params(n_estimators=6).fit(X, y)
    assert_same(streamed, whole, X)
    with pytest.raises(ValueError, match=r"(?s)now missing:\n- x.*batch 0"):
        streamed.set_params(n_estimators=7).fit_batches(cut(X.rename(columns={"x": "z"}), y))


def test_out_of_bag_scores(monkeypatch):
    monkeypatch.setattr(memory, "WORKING_BYTES", 3 * 8 * 600 * 2)
    X, y = table(600, n_classes=3)
    model = small(ge.RandomForestClassifier, n_estimators=5, oob_score=True)
    streamed = clone(model).fit_batches(cut(X, y))
    assert_array_equal(streamed.oob_decision_function_, model.fit(X, y).oob_decision_function_)
    assert_array_equal(streamed.oob_scores_, model.oob_scores_)


def test_isolation_from_drawn_rows_alone():
    X, _ = table(20_000)
    model = small(ge.IsolationForest, contamination=0.1)
    streamed = clone(model).fit_batches(lambda: iter([X[:7], X[7:]]))
    assert_same(streamed, model.fit(X), X)
    assert streamed.offset_ == model.offset_


def test_batches_may_share_one_buffer():
    X, y = table(600)

    def make_batches():
        features, target = np.empty((100, 5)), np.empty(100)
        for begin in range(0, 600, 100):
            features[:], target[:] = X[begin : begin + 100], y[begin : begin + 100]
            yield features, target

    assert_same(booster().fit_batches(make_batches), booster().fit(X, y), X)


def test_a_plain_fit_takes_four_passes():
    X, y = table(200_000, missing=0.1)
    passes = []
    booster().fit_batches(lambda: passes.append(1) or cut(X, y, ends=[0, 999, 200_000])())
    assert len(passes) == 4


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F"), ("i1", "C")])
@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_mapped_file_is_streamed(dtype, order, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "BLOCK_BYTES", 2000)
    X, y = table(600)
    np.save(tmp_path / "X.npy", (10 * X).astype(dtype, order=order))
    mapped = np.load(tmp_path / "X.npy", mmap_mode=mode)
    if mode == "c":
        mapped[:, 0] = mapped[::-1, 0].copy()
    copy, opened = np.array(mapped), []
    monkeypatch.setattr(
        sources, "of_table", lambda *a, f=sources.of_table: opened.append(1) or f(*a)
    )
    streamed = booster().fit(mapped, y)
    assert opened == [1]
    assert_same(streamed, booster().fit(copy, y), copy)
    assert_array_equal(mapped, copy)


def test_a_large_array_is_converted_block_by_block(monkeypatch):
    X, y = table(40_000, 50)
    X = (10 * X).astype(np.int8)
    several = small(ge.RandomForestClassifier).fit(X[:200], X[:200, :2] > 0)
    boosted = booster().fit(X[:200], y[:200])
    expected = several.predict_proba(X)[1], boosted.predict(X, offset=y)
    monkeypatch.setattr(memory, "BLOCK_BYTES", 1 << 20)
    assert_array_equal(several.predict_proba(X)[1], expected[0])
    tracemalloc.start()
    try:
        assert_array_equal(boosted.predict(X, offset=y), expected[1])
        assert tracemalloc.get_traced_memory()[1] < 2 * X.nbytes
    finally:
        tracemalloc.stop()
    with pytest.raises(ValueError, match="offset has 5 entries"):
        boosted.predict(X, offset=y[:5])


def changing(change, on_pass):
    """Batches whose given pass differs."""
    X, y = frame()
    passes = []

    def make_batches():
        passes.append(1)
        batches = list(cut(X, y, ends=[0, 300, 600])())
        return change(batches) if len(passes) == on_pass else batches

    return make_batches


@pytest.mark.parametrize("on_pass", [2, 3, 4])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b[:1], "fewer batches"),
        (lambda b: b + b, "more batches"),
        (lambda b: b[::-1], "batch 0 differs between passes"),
        (lambda b: [b[0], (b[1][0], b[1][1] + 1)], "batch 1 differs"),
        (lambda b: [b[0], (b[1][0][::-1], b[1][1])], "differs between passes"),
        (lambda b: [b[0], (b[1][0].assign(few="new"), b[1][1])], "differs between passes"),
    ],
)
def test_passes_that_differ(change, message, on_pass):
    model = booster()
    with pytest.raises(ValueError, match=message):
        model.fit_batches(changing(change, on_pass))
    with pytest.raises(NotFittedError):
        model.predict(frame()[0])


def test_a_spent_iterator():
    once = cut(*table(600))()
    with pytest.raises(ValueError, match="return a fresh iterable"):
        booster().fit_batches(lambda: once)


FRAME, Y = pd.DataFrame({"a": [1.0, 2.0], "b": ["u", "v"]}), np.array([0, 1])
ARRAY = np.eye(2)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([(FRAME, Y), (FRAME[["a"]], Y)], r"batch 1 .*Missing or new: \['b'\]"),
        ([(FRAME, Y), (FRAME.assign(b=1.5), Y)], "'b' of X holds categories in batch 0, but numb"),
        ([(FRAME, Y), (ARRAY, Y)], "an array in batch 1, but was a frame"),
        ([(ARRAY, Y), (np.ones((2, 3)), Y)], "3 columns in batch 1, but had 2"),
        ([(ARRAY, Y[:1]), (ARRAY, [0, 1, 1])], "y has 1 entries in batch 0"),
        ([(ARRAY, Y), (ARRAY[:0], Y)], "0 sample"),
        ([(ARRAY, Y), (ARRAY, Y, [1, 2])], "sample_weight has no column.* in batch 0"),
        ([(ARRAY, Y), (ARRAY, ["a", "b"])], "y has the dtype int64 in batch 0"),
        ([(ARRAY, Y), (ARRAY, [0, np.nan])], "y contains NaN"),
        ([(ARRAY.astype(int) * (2**53 + i), Y) for i in (0, 1)], "Column 0 of X has integers"),
        ([(FRAME.assign(a=2**60 + i), Y) for i in (0, 1)], "Column 'a' of X has integers"),
        ([], "0 sample"),
        ([ARRAY], r"must be \(X, y\)"),
        ([(scipy.sparse.csr_array(ARRAY), Y)], "sparse X cannot be streamed"),
    ],
)
def test_batches_that_do_not_fit_together(batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        booster(2).fit_batches(lambda: batches)


def test_other_refusals():
    with pytest.raises(TypeError, match="must be a function"):
        booster().fit_batches([(ARRAY, Y)])
    with pytest.raises(ValueError, match="sample_weight cannot be passed as well"):
        booster().fit_batches(lambda: [(ARRAY, Y, Y)], sample_weight=Y)
    with pytest.raises(ValueError, match="Ridge needs all its rows in memory"):
        ge.BaggingRegressor(Ridge()).fit_batches(lambda: [(ARRAY, Y)])
    for limit in 0, "lots", "8", True, np.inf:
        with pytest.raises(ValueError, match="memory_limit must be"):
            booster(memory_limit=limit).fit(ARRAY, Y)


@pytest.mark.parametrize(
    ("limit", "n_bytes"), [("8GB", 8 * 10**9), ("1.5 MiB", 3 << 19), (2e9, 2 * 10**9), (7, 7)]
)
def test_sizes(limit, n_bytes):
    assert booster(memory_limit=limit)._budget.limit == n_bytes
