"""A boosting round's memory traffic and float64 operations do not rise."""

import numpy as np
import pytest
from scipy import sparse

from bench import tables
from bench.kernel_counts import SHARED_BYTES, count_round

SEARCH = "scan_histograms", "scan_with_options", "sum_and_scan", "score_entries", "break_ties"
N_ROWS = 20_000


@pytest.fixture(autouse=True)
def large_gpu(simulated):
    with simulated.device(processors=4, shared_bytes=SHARED_BYTES):
        yield


def in_search(counts):
    return sum(counts["fp64_operations"][name] for name in SEARCH)


@pytest.mark.parametrize(
    ("values", "moved", "requested"), [("normal", 16.5e6, 11e6), ("few-valued", 11e6, 7.3e6)]
)
def test_a_round_on_wide_data(values, moved, requested):
    counts = count_round(*tables.synthetic(N_ROWS, 64, columns=values), max_depth=6)
    assert counts["traffic"].total() < moved
    # This is where scattered statistics would show.
    assert counts["bytes_requested"]["sum_and_scan"] < requested
    assert in_search(counts) < 20_000
    assert counts["fp64_operations"]["take_statistics"] <= 101 * N_ROWS


@pytest.mark.parametrize(
    "parameters",
    [
        {"reg_alpha": 1.0, "min_child_weight": 20.0},
        {"monotonic_cst": [1, 0, -1, 0] * 2},
        {"min_samples_leaf": 20},
    ],
    ids=lambda parameters: "-".join(parameters),
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_few_candidates_get_a_float64_score(form, parameters):
    X, y = tables.synthetic(4000, 8, n_classes=0, columns="skewed")
    counts = count_round(form(X), y, max_depth=4, **parameters)
    # Scoring all 15 x 8 x 256 candidates would take a million or more.
    assert 0 < in_search(counts) < (2500 if form is np.asarray else 100_000)
