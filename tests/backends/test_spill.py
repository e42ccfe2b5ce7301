"""Rows that reach a backend in blocks, and bins that do not fit its memory."""

import errno
import gc
import re
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gpuensemble as ge
from gpuensemble.backends import backend_of, spill
from gpuensemble.backends.cpu.backend import CpuBackend
from gpuensemble.backends.cpu.binning import columns
from gpuensemble.backends.cpu.boosting import memory as boosting_room
from gpuensemble.backends.cpu.forest import memory as forest_memory
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.protocol import memory
from gpuensemble.backends.protocol.memory import MemoryBudget
from gpuensemble.backends.protocol.pages import Pages, blocks_of
from gpuensemble.inspection import shap_values
from tests import boosting_cases, forest_cases
from tests.boosting_cases import LOSSES, boost_case
from tests.forest_cases import grow_case
from tests.shards import side_by_side
from tests.support import small, table

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ON_A_GPU = pytest.mark.parametrize("place", ["cupy"], indirect=True)
N_JOBS = 3
# Bytes for each cell of X above the least limit; None for no limit.
SPARES = st.sampled_from([0, 0.3, 0.7, 1.4, 2.5, 50, None])


@pytest.fixture
def miniature(monkeypatch):
    """Shrinks all that does not grow with the rows, so that a small table must be paged."""
    for module, name, value in [
        (memory, "PIECE_BYTES", 4096),
        (columns, "STAGE_BYTES", 8192),
        (columns, "LARGEST_STAGE_BYTES", 20_000),
        (columns, "UNLIMITED_BYTES", 5000),
        (boosting_room, "SEARCH_BYTES", 100_000),
    ]:
        monkeypatch.setattr(module, name, value)
    if find_spec("cupy"):
        monkeypatch.setattr("gpuensemble.backends.cuda.runtime.device.CHUNK_BYTES", 20_000)
        monkeypatch.setattr("gpuensemble.backends.cuda.binning.streamed.FIXED_BYTES", 0)


@pytest.fixture
def pinned():
    """Records the arrays that are put in host memory for kernels to read."""
    with mock.patch.object(Gpu, "pinned", autospec=True, side_effect=Gpu.pinned) as spy:
        yield spy


def paging(put, spare, n_outputs=1):
    """Cuts a matrix unevenly, into blocks of several layouts that can be read only once."""

    def as_pages(X, use):
        blocks = np.split(X, [end for end in (1, 70, 333) if end < len(X)])
        blocks[0], blocks[-1] = blocks[0].astype(np.float64), np.asfortranarray(blocks[-1])
        limit = None
        if spare is not None:
            least = backend_of(put(X[:1]), N_JOBS).least_memory(X.shape, n_outputs, use)
            limit = least + int(spare * X.size)
        return Pages([blocks].pop, X.shape, MemoryBudget(limit))

    return as_pages


def least_of_refusal(function):
    with pytest.raises(ValueError, match="memory_limit allows") as caught:
        function()
    return int(re.search(r"at least ([\d,]+)", str(caught.value))[1].replace(",", ""))


def assert_boosts_alike(put, spare, **case):
    expected = boost_case(np.asarray, **case)
    if case.get("max_bins", 0) > 256 and spare is not None:  # a feature has several columns
        spare += 400_000 / case["n_rows"]
    as_pages = paging(put, spare, len(LOSSES[case.get("loss", "SQUARED_ERROR")][0]))
    actual = boost_case(put, n_jobs=N_JOBS, as_pages=as_pages, **case)
    for name, part in expected.items():
        assert_array_equal(actual[name], part, err_msg=name, strict=True)


def assert_grows_alike(put, spare, **case):
    """Under the least limit that is not refused, and `spare` more."""
    limits = []

    def as_pages(X, use):
        pages = paging(put, None)(X, use)
        return pages._replace(budget=MemoryBudget(limits[0] + int(spare * X.size) if limits else 0))

    def grow(as_pages):
        return grow_case(put, n_jobs=N_JOBS, as_pages=as_pages, **case)

    if spare is None or backend_of(put(np.empty(0))).name.startswith("array_api_strict"):
        actual = grow(paging(put, None))
    else:
        limits.append(least_of_refusal(lambda: grow(as_pages)))
        actual = grow(as_pages)
    for tree, expected in zip(actual, grow_case(np.asarray, **case), strict=True):
        for name, part in expected.items():
            assert_array_equal(tree[name], part, err_msg=name, strict=True)


@settings(max_examples=12)
@given(case=boosting_cases.CASES, spare=SPARES)
def test_boosting_any_problem_in_blocks(place, miniature, case, spare):
    case["n_columns"] = min(case["n_columns"], 4 if place.name == "strict" else 35)
    assert_boosts_alike(place.put, spare, **case)


@settings(max_examples=12)
@given(case=forest_cases.CASES, spare=SPARES)
def test_growing_any_problem_in_blocks(place, miniature, case, spare):
    assert_grows_alike(place.put, spare, **case | {"criterion": "VARIANCE", "n_trees": 2})


@pytest.mark.parametrize("options", [{"is_monotonic": True}, {"n_outputs": 2}])
def test_growing_with_medians_in_blocks(place, miniature, options):
    case = {"n_rows": 1500, "n_columns": 60, "n_trees": 1, "max_depth": 7, "column_share": 0.1}
    assert_grows_alike(place.put, 0.5, **case, **options, uses_medians=True)


@pytest.mark.parametrize("spare", [0, 0.2, 0.6, 1.3, 1.8, 3, None])
@pytest.mark.parametrize(
    "case",
    [
        {"max_depth": 3, "loss": "BINARY_LOG_LOSS"},
        {"max_depth": 11, "tree_share": 0.6, "n_levels": 40, "sets_values": True},
    ],
    ids=["shallow", "deep"],
)
def test_boosting_with_any_share_of_the_bins(miniature, case, spare):
    assert_boosts_alike(np.asarray, spare, n_rows=13_000, n_columns=75, missing=0.1, **case)


def test_shards_under_a_limit(miniature):
    case = {"n_rows": 20_000, "n_columns": 40, "loss": "BINARY_LOG_LOSS"}
    expected = boost_case(np.asarray, **case)

    def boost(peers):
        part, as_pages = (peers, np.arange(peers.rank, 20_000, 2)), paging(np.asarray, peers.rank)
        return boost_case(np.asarray, n_jobs=N_JOBS, part=part, as_pages=as_pages, **case)

    for rank, actual in enumerate(side_by_side(boost, 2)):
        assert_array_equal(actual["raw"], expected["raw"][:, rank::2])


@pytest.mark.parametrize("spare", [0, 0.6, 3, None])
@pytest.mark.parametrize(
    "case",
    [
        {"n_classes": 3, "column_share": 0.15},
        {"n_outputs": 2, "max_bins": 3000, "max_depth": 7, "min_rows_leaf": 3},
        {"n_levels": 30, "n_draws": 2000, "is_random": True, "missing": 0.1},
        {"column_share": 0.0, "max_depth": 9},
    ],
    ids=lambda case: "-".join(case),
)
def test_growing_with_any_share_of_the_bins(miniature, case, spare):
    assert_grows_alike(np.asarray, spare, n_rows=4000, n_columns=70, n_trees=2, **case)


@ON_A_GPU
@pytest.mark.parametrize(
    ("spare", "loss", "n_pinned"),
    [
        (9, "BINARY_LOG_LOSS", 0),
        (1.7, "BINARY_LOG_LOSS", 1),  # the columns, which are moved after binning
        (0.2, "MULTICLASS_LOG_LOSS", 2),
    ],
)
def test_what_boosting_leaves_on_the_host(
    place, simulated, pinned, miniature, monkeypatch, spare, loss, n_pinned
):
    monkeypatch.setattr("gpuensemble.backends.cuda.boosting.logs.LOG_WORDS", 0)
    measured, validation = [], []

    def as_pages(X, use):
        if use == "validation":
            return validation[0]
        validation.append(place.put(X[::-2]))
        pages = paging(place.put, spare, len(LOSSES[loss][0]))(X, use)
        gc.collect()
        # Beside the limit: the validation rows' bins, the leaves of prediction, and small buffers.
        beside = X.size // 2 + len(X) * 2 * len(LOSSES[loss][0]) * 4 + 50_000
        measured.extend([stack.enter_context(simulated.measure()), pages.budget.limit + beside])
        return pages

    case = {"n_rows": 5000, "n_columns": 64, "loss": loss, "max_depth": 3}
    with ExitStack() as stack:
        actual = boost_case(place.put, as_pages=as_pages, **case)
    cost, limit = measured
    assert pinned.call_count == n_pinned
    assert cost.peak_bytes <= limit
    assert_array_equal(actual["raw"], boost_case(np.asarray, **case)["raw"])


@ON_A_GPU
@pytest.mark.parametrize(("spare", "n_pinned"), [(0, 1), (2, 0)])
def test_what_a_forest_leaves_on_the_host(place, pinned, miniature, spare, n_pinned):
    assert_grows_alike(place.put, spare, n_rows=900, n_columns=40, max_depth=3, column_share=0.2)
    assert pinned.call_count == n_pinned


@ON_A_GPU
@pytest.mark.parametrize(
    "kind", [ge.GradientBoostingRegressor, ge.RandomForestRegressor, ge.AdaBoostRegressor]
)
def test_a_few_host_rows_are_predicted_and_explained_without_the_gpu(place, simulated, kind):
    X, y = table(60)
    model = small(kind, device="cuda").fit(X, y)
    stack = ge.StackingRegressor([("only", model)], cv="prefit").fit(X, y)
    with simulated.measure() as cost:
        stack.predict(X)
        model.score(X, y)
        if kind is not ge.AdaBoostRegressor:
            shap_values(model, X)
    assert (model.device_, cost.events) == ("cuda:0", [])


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@ON_LINUX
@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (ge.GradientBoostingRegressor, {"colsample_bytree": 0.9}),
        (ge.RandomForestRegressor, {"max_features": 12, "max_depth": 8, "max_bins": 256}),
    ],
)
def test_the_process_stays_under_the_limit(monkeypatch, kind, parameters):
    """The bins take 160 MB, and in memory a booster would hold as much again."""
    n_rows, limit = 800_000, 125 * 10**6
    block = np.random.default_rng(0).standard_normal((2000, 200), dtype=np.float32)
    model = small(kind, n_estimators=1, n_jobs=2, **parameters).fit(block, block[:, 0])
    pages = Pages(lambda: [block] * (n_rows // len(block)), (n_rows, 200), MemoryBudget(limit))
    before, find_cuts = [], CpuBackend.find_cuts

    def given_pages(method):
        def replacement(backend, _, *arguments):
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before.append(resident_bytes("VmRSS"))
            return method(backend, pages, *arguments)

        return replacement

    monkeypatch.setattr(CpuBackend, "find_cuts", lambda b, _, *rest: find_cuts(b, block, *rest))
    for name in ("encode", "forest_workspace"):
        monkeypatch.setattr(CpuBackend, name, given_pages(getattr(CpuBackend, name)))
    model.fit(np.broadcast_to(block[0], pages.shape), np.resize(block[:, 0], n_rows))
    assert model.score(block, block[:, 0]) > 0
    assert resident_bytes("VmHWM") - before[0] < limit


def test_a_forest_refuses_before_it_reads():
    def as_pages(X, use):
        return Pages(pytest.fail, X.shape, MemoryBudget(1000, spent=500))

    least = least_of_refusal(lambda: grow_case(np.asarray, 90, 5, n_jobs=2, as_pages=as_pages))
    assert least == 500 + forest_memory.least_memory((90, 5), 1, 2, itemsize=1)


@pytest.mark.parametrize("shape", [(5, 2), (7, 2), (6, 3)])
def test_blocks_that_do_not_add_up(shape):
    with pytest.raises(ValueError, match="blocks of rows"):
        list(blocks_of(Pages(lambda: [np.zeros((3, 2))] * 2, shape, MemoryBudget()), np.asarray))


@ON_LINUX
def test_a_file_has_no_name_and_goes_with_its_array(tmp_path):
    def open_files():
        return [p for p in Path("/proc/self/fd").iterdir() if tmp_path in p.resolve().parents]

    array = spill.mapped((3, 1 << 19), np.int32, str(tmp_path))
    array[1] = 7
    spill.write(array[::2, 5:7], np.int32([[1, 2], [3, 4]]))
    spill.release(array[1:, 5:])
    assert_array_equal(array.sum(axis=1), [3, 7 << 19, 7])
    assert open_files()
    assert not list(tmp_path.iterdir())
    del array
    assert not open_files()


@ON_LINUX
def test_a_full_disk_is_an_error_that_names_the_folder(tmp_path):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, before[1]))
    try:
        with pytest.raises(OSError, match=f"{re.escape(str(tmp_path))}.*temp_folder") as caught:
            spill.mapped((1 << 23,), np.uint8, str(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caught.value.errno == errno.EFBIG
