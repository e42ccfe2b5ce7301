"""Every specialisation of every kernel compiles for real GPUs."""

import importlib
import itertools
import pkgutil
import re
import struct
from unittest import mock

import numpy as np
import pytest

from gpuensemble.backends import cuda
from gpuensemble.backends.cuda.runtime.device import Gpu
from gpuensemble.backends.cuda.runtime.language import Kernel
from gpuensemble.backends.protocol.forest import BootstrapSampler
from gpuensemble.backends.rules import elementary
from gpuensemble.backends.rules.splits import BITSET_WORDS
from gpuensemble.distributed.allreduce import RingCommunicator
from tests import simulator
from tests.backends.cpu.test_processes import DAMAGES
from tests.backends.cuda.test_primitives import random_trees
from tests.backends.cuda.test_shap import use_every_explainer
from tests.boosting_cases import LOSSES, boost_case, to_sparse
from tests.forest_cases import grow_case
from tests.objectives.test_ranking import derivatives, make_loss
from tests.objectives.test_survival import use_survival_kernels

compiler = pytest.importorskip("gpuensemble.backends.cuda.runtime.compiler", exc_type=ImportError)

# Turing, Ampere (two), Ada, Hopper and Blackwell (two).
ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
TRIVIAL = 'extern "C" __global__ void f(double* x) { x[0] = %s; }'

# ATOM.CAS, ATOMS.CAS and ATOMG.CAS: an atomic that the hardware lacks becomes a loop around one.
# From sm_100 on, the one for shared memory is 0x58D.
COMPARE_AND_SWAP = {0x38B, 0x38D, 0x3A9, 0x58D}


def use_every_boosting_kernel(cupy):
    for loss, weighting in itertools.product(LOSSES, [None, "whole", "spread"]):
        boost_case(cupy.asarray, 20, 2, loss, weighting=weighting, max_depth=1)
    forms = [{}, {"n_levels": 3}, {"as_sparse": True}]
    for form, is_monotone, min_rows in itertools.product(forms, [False, True], [1, 2]):
        options = {"is_monotone": is_monotone, "min_rows": min_rows, **form}
        # The seed chooses the dtype of X.
        options |= {"seed": 1, "weighting": "whole"} if is_monotone else {"seed": 0}
        boost_case(cupy.asarray, 20, 2, max_leaves=3, node_share=0.5, sets_values=True, **options)
    # A stump loads the kernel for wide data without running it, so any device will do.
    with mock.patch(
        "gpuensemble.backends.cuda.boosting.dense.DenseSearch._most_fused_rows", return_value=1
    ):
        boost_case(cupy.asarray, 20, 2, max_depth=1)
    alone = RingCommunicator(0, 1, links=None), np.arange(20)
    for options in [{}, {"n_levels": 3, "is_monotone": True, "min_rows": 2, "weighting": "whole"}]:
        boost_case(cupy.asarray, 20, 2, sets_values=True, part=alone, **options)


def use_every_predictor(cupy, backend):
    # The wider matrix has too many features for shared memory.
    for dtype, n_columns in itertools.product([np.float32, np.float64], [2, 200]):
        X = np.ones((3, n_columns), dtype)
        plain = random_trees(X, 9, 1)
        with_sets = plain._replace(
            is_categorical=np.arange(n_columns) == 0,
            sets=np.zeros((1, BITSET_WORDS), dtype=np.int64),
        )
        matrices = cupy.asarray(X), to_sparse(X, cupy.asarray)
        for nodes, matrix, width in itertools.product([plain, with_sets], matrices, [1, 2]):
            predictor = backend.predictor(nodes._replace(value=np.tile(nodes.value, width)))
            predictor.add(backend, matrix, cupy.asarray(np.ones((width, 3))), 0, 1)


def use_every_specialisation(cupy):
    use_every_boosting_kernel(cupy)
    backend = cuda.backend_on(None)
    with backend.active():
        use_every_predictor(cupy, backend)
        backend.deferred_sum(cupy.ones(1))
        backend.xp.astype(backend.xp.astype(cupy.ones(1), np.float32), np.float64)
        backend.find_cuts(cupy.ones((2, 1), np.float32), None, 2)
        backend.softmax(cupy.asarray(np.ones((2, 2))))
        backend.group_sums(cupy.asarray(np.zeros(1, np.int32)), cupy.asarray(np.arange(1)), 1)
        for rule in (elementary.exp, elementary.log, elementary.sigmoid, elementary.softplus):
            backend.map(rule, cupy.asarray(np.ones(1)))
        rows = cupy.asarray(np.arange(2))
        for order, ends in itertools.product([None, rows], [None, rows + 1]):
            backend.count_draws(
                BootstrapSampler(2, order, ends, np.array([[0, 2, 2]])), np.arange(1)
            )
    kinds = {}, {"n_levels": 5}, {"density": 0.3, "is_sparse": True}
    for criterion, kind in itertools.product(("VARIANCE", "ENTROPY", "POISSON"), kinds):
        grow_case(cupy.asarray, 60, 2, n_trees=1, criterion=criterion, **kind)
    for kind in kinds:
        grow_case(cupy.asarray, 60, 2, n_trees=1, least_exponent=-3, **kind)
    # Constraints and medians each add their code to any layout's, so both together need the most.
    for kind in kinds:
        grow_case(cupy.asarray, 60, 2, n_trees=1, is_monotonic=True, uses_medians=True, **kind)
    grow_case(cupy.asarray, 60, 2, n_trees=1, is_monotonic=True, criterion="ENTROPY")
    grow_case(cupy.asarray, 5000, 1, n_trees=1, max_depth=1)
    use_every_explainer(cupy)
    use_survival_kernels(cupy)
    derivatives(
        cupy.asarray, cupy.asnumpy, make_loss(), np.arange(2.0), np.zeros(2), np.zeros(2, int)
    )


@pytest.fixture(scope="module")
def sources(cupy):
    """Pairs of a kernel's name and its C++."""
    from gpuensemble.backends.cuda.runtime import launch

    launch._load.cache_clear()
    with mock.patch.object(Gpu, "load", autospec=True, side_effect=Gpu.load) as load:
        use_every_specialisation(cupy)
    return [(call.args[2], call.args[1]) for call in load.call_args_list]


@pytest.fixture(autouse=True)
def machine_code():
    with simulator.machine_code():
        yield


def test_the_sources_cover_every_kernel(sources):
    found = pkgutil.walk_packages(cuda.__path__, f"{cuda.__name__}.")
    members = [x for module in found for x in vars(importlib.import_module(module.name)).values()]
    names = [name for name, _ in sources]
    assert set(names) == {x.body.__name__ for x in members if isinstance(x, Kernel)}
    assert names.count("add_leaf_values") == names.count("write_leaves") == 16
    assert names.count("take_statistics") == 3 * len(LOSSES) + 2
    assert names.count("scan_histograms") + names.count("scan_with_options") == 10
    assert names.count("search_small") == names.count("search_large") == 16


def opcodes(cubin):
    """The low 12 bits of each 16-byte instruction in an ELF file's executable sections."""
    (table,) = struct.unpack_from("<Q", cubin, 40)
    entry_size, n_entries = struct.unpack_from("<HH", cubin, 58)
    found = set()
    for entry in range(table, table + n_entries * entry_size, entry_size):
        flags, _, offset, size = struct.unpack_from("<4Q", cubin, entry + 8)
        if flags & 4:
            found |= set(np.frombuffer(cubin, "<u2", size // 2, offset)[::8] & 0xFFF)
    return found


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    "atomic",
    [
        "[&] { __shared__ double s[2]; return atomicAdd(s + (x[1] > 0), x[2]); }()",
        "[&] { __shared__ size_t s[2]; return atomicAdd((U*) s + (x[1] > 0), (U) x[2]); }()",
        "atomicCAS((int*) x + 4, 1, 2)",
        "atomicCAS(*(int**) x, 1, 2)",
    ],
)
def test_a_compare_and_swap_loop_would_be_noticed(atomic, architecture):
    cubin, _ = compiler.compile_cubin(
        "using U = unsigned long long;" + TRIVIAL % atomic, architecture
    )
    assert opcodes(cubin) & COMPARE_AND_SWAP


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_compile_without_spills_and_with_native_atomics(sources, architecture):
    faults = []
    for name, source in sources:
        cubin, log = compiler.compile_cubin(source, architecture, "--ptxas-options=-v")
        if opcodes(cubin) & COMPARE_AND_SWAP:
            faults.append(f"{name}: compare-and-swap")
        if set(re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)) != {"0"}:
            faults.append(f"{name}: {log}")
        # Its dynamic shared memory is all that sm_75 has.
        if name == "sum_histograms" and architecture == 75 and "smem" in log:
            faults.append(f"{name}: static shared memory")
    assert not faults, "\n".join(faults)


def test_multiplication_and_addition_are_not_fused():
    def machine_code(expression):
        return compiler.compile_cubin(TRIVIAL % expression, 90)[0]

    plain = machine_code("x[1] * x[2] + x[3]")
    assert plain == machine_code("__dadd_rn(__dmul_rn(x[1], x[2]), x[3])")
    assert plain != machine_code("fma(x[1], x[2], x[3])")


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match="no_such_name"):
        compiler.compile_cubin(TRIVIAL % "no_such_name", 90)


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    compiler._cache_folder.cache_clear()
    yield tmp_path / "cache"
    compiler._cache_folder.cache_clear()


def test_the_cache_holds_whole_files_and_compiles_once(cache_root):
    path = compiler.cubin_path(TRIVIAL % "1", 90)
    assert path.is_relative_to(cache_root)
    elf = path.read_bytes()
    (table,) = struct.unpack_from("<Q", elf, 32)
    entry_size, n_entries = struct.unpack_from("<HH", elf, 54)
    assert len(elf) >= table + entry_size * n_entries
    with mock.patch.object(compiler, "compile_cubin", side_effect=AssertionError):
        assert compiler.cubin_path(TRIVIAL % "1", 90) == path
    assert path not in (
        compiler.cubin_path(TRIVIAL % "2", 90),
        compiler.cubin_path(TRIVIAL % "1", 80),
    )


@pytest.mark.parametrize("suffix", [".cubin", ".checksum"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_is_compiled_again(cache_root, suffix, damage):
    whole = (path := compiler.cubin_path(TRIVIAL % "1", 90)).read_bytes()
    (damaged := path.with_suffix(suffix)).write_bytes(DAMAGES[damage](damaged.read_bytes()))
    assert compiler.cubin_path(TRIVIAL % "1", 90).read_bytes() == whole
    with mock.patch.object(compiler, "compile_cubin", side_effect=AssertionError):
        compiler.cubin_path(TRIVIAL % "1", 90)


def test_kernels_compile_where_the_cache_cannot_be_written(cache_root):
    cache_root.write_text("a file, where a folder should be")
    assert compiler.cubin_path(TRIVIAL % "1", 90).read_bytes().startswith(b"\x7fELF")
