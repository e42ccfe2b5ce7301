"""The CPU kernels' vector code: its results, and its instructions for AVX2 and NEON.

`nox -s avx2` holds Numba to AVX2 for these, whatever else the processor has.
"""

import platform
import re
from typing import NamedTuple

import array_api_strict
import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpuensemble.backends.cpu.runtime import jit
from gpuensemble.backends.cpu.runtime.intrinsics import load, put
from gpuensemble.backends.cpu.runtime.lowering import has_avx512, small_to_float
from gpuensemble.backends.cpu.runtime.records import Record
from gpuensemble.backends.rules.ops import to_float, to_int
from gpuensemble.inspection import shap_values
from tests.support import assert_same_trees, booster, raw_scores, table

# The triple, the processor, and the instructions that move one lane between registers
# or store it.
TARGETS = {
    "avx2": ("x86_64-unknown-linux-gnu", "haswell", r"\bv(pextr|pinsr|extractps|insertps)"),
    "neon": ("aarch64-unknown-linux-gnu", "apple-m1", r"\b([us]?mov|st1)\s.*\[\d+\]"),
}
# Summing a vector's lanes, or reading a winner's, takes a few.
MOST_LANE_MOVES = 8
# A vector instruction that each kernel's inner loop cannot do without.
HOT_KERNELS = {
    "avx2": {
        "encode_task": r"vcmpltp[sd].*ymm",
        "pointwise_gradients": r"vdivpd.*ymm",
        "search_chunk": r"vdivpd.*ymm",
        "partition_chunk": r"vpshufb",
        "add_to_scores": r"vpcmpgtb.*ymm",
        "predict_binned": r"vpcmpgtb.*ymm",
        "complement_task": r"vdivpd.*ymm",
        "walk_block": r"vmulpd.*ymm",
    },
    # The loops that LLVM vectorises itself are left out, since here it did so for AVX2.
    "neon": {
        "encode_task": r"fcmgt\s+v",
        "search_chunk": r"fdiv\s+v",
        "partition_chunk": r"tbl\s+v",
        "add_to_scores": r"cmgt\s+v",
        "predict_binned": r"cmgt\s+v",
        "walk_block": r"fmul\s+v",
    },
}


def portable(X):
    return array_api_strict.asarray(X, device=array_api_strict.Device("device1"))


def problem(n_rows, n_columns, has_sets):
    X, y = table(n_rows, n_columns, n_classes=2, missing=0.05)
    if has_sets:
        X[:, 1] = np.arange(n_rows) % 12
        y = y ^ (X[:, 1] % 3 == 0)
    return X.astype(np.float32), y, {"categorical_features": [1] if has_sets else None}


def assembly(module, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, processor, _ = TARGETS[target]
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    module = module.clone()
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


def lane_moves(code, target):
    return len(re.findall(TARGETS[target][2], code))


@pytest.fixture(scope="module")
def kernels():
    """The names and optimised LLVM modules of the kernels that some ordinary work runs."""
    if has_avx512() or platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("needs kernels that were compiled for AVX2")
    found, compile_kernel = {}, jit._compile

    def recording(body, record_type):
        result = compile_kernel(body, record_type)
        # Categories are ranked one column at a time.
        if "scan_with_categories" not in record_type.name:
            found[body.__name__, record_type] = result[0]._library._get_module_for_linking()
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_compile", recording)
        for has_sets in (False, True):
            X, y, parameters = problem(40_000, 3, has_sets)
            model = booster(2, **parameters).fit(X, y)
            model.predict_proba(X)
            shap_values(model, X[:40])
    return [(name, module) for (name, _), module in found.items()]


@pytest.mark.parametrize("target", TARGETS)
def test_no_hot_kernel_goes_lane_by_lane(kernels, target):
    needed = HOT_KERNELS[target]
    assert set(needed) <= {name for name, _ in kernels}
    for name, module in kernels:
        if name in needed:
            code = assembly(module, target)
            assert re.search(needed[name], code), name
            assert lane_moves(code, target) <= MOST_LANE_MOVES, name


@pytest.mark.parametrize("target", TARGETS)
def test_code_that_goes_lane_by_lane_is_noticed(target):
    """Neither target divides vectors of integers."""
    module = llvm.parse_assembly("""
        define <8 x i32> @divide(<8 x i32> %a, <8 x i32> %b) {
            %c = sdiv <8 x i32> %a, %b
            ret <8 x i32> %c
        }""")
    assert lane_moves(assembly(module, target), target) > MOST_LANE_MOVES


class Numbers(NamedTuple):
    integers: np.ndarray
    floats: np.ndarray
    integers_out: np.ndarray
    floats_out: np.ndarray


@jit.Kernel
def convert_numbers(job, task, thread):
    n = len(job.integers)
    for i in range(0, n, 8):
        put(job.floats_out, i, to_float(load(job.integers, i, 8)))
        put(job.floats_out, n + i, small_to_float(load(job.integers, i, 8) >> 12))
        put(job.integers_out, i, to_int(load(job.floats, i, 8)))
    for i in range(n):
        job.integers_out[1, i] = to_int(job.floats[i])
    return 0


def test_conversions_round_as_the_processor_does():
    rng, n = np.random.default_rng(0), 4096
    integers = rng.integers(-(2**63), 2**63, n) >> rng.integers(0, 64, n)
    integers[:6] = -(2**63), 2**63 - 1, 2**53 + 1, 2**53 + 3, 2**31, -(2**31)
    floats = integers * rng.random(n)
    floats[:6] = -(2.0**63), 2.0**63 - 1024, -0.9, 2.0**31, -(2.0**31), 2.0**32 - 0.5
    job = Numbers(integers, floats, np.empty((2, n), np.int64), np.empty((2, n)))
    convert_numbers(Record(job))()
    assert_array_equal(job.floats_out, np.array([integers, integers >> 12], np.float64))
    assert_array_equal(job.integers_out, np.array([floats, floats]).astype(np.int64))


@pytest.mark.parametrize("has_sets", [False, True])
@pytest.mark.parametrize(
    ("n_columns", "parameters"),
    [
        pytest.param(4, {"n_estimators": 70, "max_depth": 2}, id="two batches with an index"),
        pytest.param(4, {"max_depth": 13, "min_child_weight": 0}, id="below the top"),
        pytest.param(12, {"max_depth": 4}, id="too few tests for an index"),
    ],
)
def test_fits_and_batches_are_the_portable_backends(n_columns, parameters, has_sets):
    X, y, sets = problem(2100, n_columns, has_sets)
    model = booster(2, **parameters, **sets).fit(X, y)
    assert bool(len(model._trees.nodes.sets)) == has_sets
    if model.n_estimators < 70:
        assert_same_trees(booster(2, **parameters, **sets).fit(portable(X), y), model)
    scores = np.from_dlpack(raw_scores(model, portable(X)), device="cpu", copy=True)
    leaves = np.from_dlpack(model.apply(portable(X)), device="cpu", copy=True)
    # The last block has only a first half, a full one, and the start of a second.
    for n_rows in (2100, 768, 769):
        assert_array_equal(raw_scores(model, X[:n_rows]), scores[:n_rows])
        assert_array_equal(model.apply(X[:n_rows]), leaves[:n_rows])
