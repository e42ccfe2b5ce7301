"""Sparing a new installation's first small calls the wait for the compiler.

Such a call runs on NumPy from start to end, through the portable backend, with the same bits. Each
kind of work has an allowance for that, counted over all processes that share the kernel cache. Once
a call has exceeded it, all work of that kind goes to the kernels.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba
import numpy as np

from gpuensemble.backends.cpu.runtime.compiler import cache_folder
from gpuensemble.backends.protocol.backend import Work
from gpuensemble.backends.protocol.matrices import Matrix

# The largest table that counts as small.
MAX_CELLS, MAX_COLUMNS = 20_000, 200
# A call costs its trees times the cells of its table, and TREE_CELLS more for each tree. A million
# take NumPy about a second, so a whole allowance takes about as long as compiling.
TREE_CELLS = 2_000
MAX_CALL_COST, ALLOWANCE = 3_000_000, 10_000_000

# The cost so far of each kind of work that this process has met.
spent: dict[Work, int] = {}


def runs_uncompiled(work: Work, X: Matrix, n_trees: int) -> bool:
    """Charge a call to its allowance, and return whether it stays within."""
    cost = ALLOWANCE
    if isinstance(X, np.ndarray) and X.size <= MAX_CELLS and X.shape[1] <= MAX_COLUMNS:
        cost = n_trees * (X.size + TREE_CELLS)
    if cost > MAX_CALL_COST or os.environ.get("GPUENSEMBLE_COMPILE_FIRST", "0") != "0":
        cost = ALLOWANCE
    # A file that is absent or damaged, or a race for it, only makes the count start anew.
    total = spent.get(work, 0)
    with suppress(OSError, RuntimeError, ValueError):
        total = max(total, int(_ledger(work).read_text()))
    spent[work] = total + cost
    with suppress(OSError, RuntimeError):
        if total < ALLOWANCE:
            _ledger(work).write_text(str(total + cost))
    return total + cost < ALLOWANCE


@cache
def _ledger(work: Work) -> Path:
    """A file beside the cached kernels. What makes those stale gives it a new name."""
    versions = int(Path(__file__).stat().st_mtime), numba.__version__, sys.implementation.cache_tag
    return cache_folder(runs_uncompiled) / "{}-{}-{}-{}.spent".format(work, *versions)
