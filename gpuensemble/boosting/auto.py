"""What "auto" stands for. docs/boosting.md gives the reasons, and bench/defaults.py the evidence.

A fit's *distance* is its rounds times its learning rate. Fits of equal distance are much alike, so
the search can take long steps and the final fit short ones.
"""

import math
from typing import Any

from gpuensemble.boosting.linear_start import MOST_FEATURES
from gpuensemble.objectives.base import BaseLoss

# Values of the estimators' parameters, by name.
Choices = dict[str, Any]

# Beside a whole number of rounds.
PLAIN: Choices = {
    "learning_rate": 0.1,
    "max_depth": 6,
    "min_child_weight": 1.0,
    "reg_lambda": 1.0,
    "subsample": 1.0,
    "colsample_bynode": 1.0,
    "start_depth": None,
    "max_bins": 256,
    "linear_start": 0.0,
}
PLAIN_DISTANCE = 10.0  # that of 100 such rounds
TRIAL_DISTANCE = 4.0  # after which a search without the linear start must be ahead, or end

SMALL_TABLE = 2_000  # rows
LARGE_TABLE = 30_000
HUGE_TABLE = 100_000
# On a huge table, the search and the final fit have about this many rounds between them.
ROUND_BUDGET = 600


def n_distinct(n_rows: int, n_copies: float) -> int:
    """The number of rows that the rules below go by."""
    return round(n_rows / n_copies)


def search_rate(n_rows: int) -> float:
    return 0.1 if n_rows < LARGE_TABLE else 0.2 if n_rows < HUGE_TABLE else 0.25


def start_depth(n_rows: int) -> int:
    """3 below 2,048 rows, and one more for each doubling, up to 8."""
    return min(max(n_rows.bit_length() - 8, 3), 8)


def added_depth(distance: float) -> int:
    """Trees start shallow and deepen, so that noisy data, which stops early, gets simple ones."""
    return int(1 + distance / 2.5).bit_length() - 1


def candidates(
    n_rows: int, n_features: int, loss: BaseLoss, n_copies: float, weight: float
) -> list[Choices]:
    """The settings beside n_estimators="auto", likeliest first. The rate is that of the search.

    On average a row is there `n_copies` times, with that `weight` each time.
    """
    n_rows = n_distinct(n_rows, n_copies)
    # Sampling then varies a row's total weight as much as it would without the copies.
    subsample = 0.8 / (0.8 + 0.2 * n_copies)
    penalty = min(max(n_rows / 2_500 - 1.0, 1.5), 200.0) * weight * n_copies * (subsample / 0.8)
    depth = start_depth(n_rows)
    usual = {
        "learning_rate": search_rate(n_rows),
        "start_depth": depth,
        "max_depth": min(depth + 4, 10 if n_rows < HUGE_TABLE else 9),
        "min_child_weight": 0.0,
        # Each of many classes has only a fraction of the Hessian.
        "reg_lambda": penalty / (10 if loss.is_softmax else 1),
        "subsample": subsample,
        "colsample_bynode": math.ceil(3 * n_features / 5) / n_features,
        # A small table gains by `grids`, and can afford them.
        "max_bins": "staggered" if n_rows < SMALL_TABLE and n_features <= 500 else 256,
        "linear_start": 0.9 * (loss.takes_linear_start and n_features <= MOST_FEATURES),
    }
    sharp = usual | {"max_bins": 256, "linear_start": 0.0}
    deep = sharp | {"start_depth": max(depth, PLAIN["max_depth"]), "colsample_bynode": 1.0}
    unsampled = deep | {"subsample": 1.0, "reg_lambda": weight * n_copies}
    return [usual, deep, sharp, unsampled]


def validation_fraction(n_rows: int) -> float:
    return 0.2 if n_rows < LARGE_TABLE else 0.1 if n_rows < HUGE_TABLE else 0.05


def n_folds(n_rows: int, n_outputs: int) -> int:
    """More where one hold-out is noisy and a fit is cheap."""
    return min(max(round(10_000 / (n_rows * n_outputs)), 1), 5)


def most_rounds(n_rows: int, learning_rate: float) -> int:
    distance = 1.5 * math.sqrt(min(max(n_rows, 100), 10_000))
    return min(math.ceil(distance / learning_rate), 100_000)


def patience(best_rounds: int, learning_rate: float) -> int:
    return max(math.ceil(1.5 / learning_rate), 10) + best_rounds // 4


def rounds_for_all_rows(best_rounds: int) -> int:
    return round(1.2 * best_rounds)


def finer_rounds(n_rounds: int, n_rows: int) -> int:
    """Into how many steps the final fit divides the distance of that many."""
    if n_rows >= HUGE_TABLE:
        return max(n_rounds, min(5 * n_rounds, ROUND_BUDGET - n_rounds))
    return max(n_rounds, min(4 * n_rounds, 600 if n_rows < SMALL_TABLE else 1_000))


def is_worth_a_final_fit(n_rounds: int, n_rows: int) -> bool:
    """After a long search of a huge table it would double the time, for about 0.5% of the loss."""
    return n_rows < HUGE_TABLE or 2 * n_rounds <= ROUND_BUDGET
