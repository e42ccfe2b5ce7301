"""Whole fits under the least memory_limit that they accept."""

import errno
import gc
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold

import gpuensemble as ge
from bench.measure import peak_memory
from tests.support import answers, booster, small, table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
N_ROWS, N_COLUMNS, BATCH_ROWS = 400_000, 16, 8_000


class Squared(ge.CustomLoss):
    def value(self, xp, y, raw):
        return (raw - y) ** 2

    def gradient(self, xp, y, raw):
        return raw - y


def forest(kind, **parameters):
    return small(kind, n_estimators=2, **parameters)


# The estimator, the classes of y (0 for a quantity), and what else the batches have.
CASES = {
    "two classes": (booster(2), 2, ""),
    "classes, weighted": (booster(5, class_weight="balanced"), 5, "weights levels"),
    "huber": (booster(loss="huber"), 0, "weights"),
    "custom": (booster(loss=Squared()), 0, ""),
    "held out": (booster(2, early_stopping_rounds=2, eval_metric="auc"), 2, "weights copies"),
    "forest": (forest(ge.RandomForestRegressor), 0, "levels"),
    "by class": (forest(ge.RandomForestClassifier, bootstrap="stratified"), 2, "weights"),
    "out of bag": (forest(ge.RandomForestClassifier, oob_score=True), 5, ""),
    "isolation": (ge.IsolationForest(n_estimators=2, contamination=0.1, random_state=0), 0, ""),
}


def least_limit(model, make_batches):
    with pytest.raises(ValueError, match="memory_limit allows") as refusal:
        clone(model).set_params(memory_limit=10**6).fit_batches(make_batches)
    return int(re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def peak_and_limit(name):
    model, n_classes, extras = CASES[name]
    X, y = table(N_ROWS, N_COLUMNS, n_classes)
    if "copies" in extras:  # the limit has room for finding them
        X[::10], y[::10] = X[1::10], y[1::10]
    parts = [X.astype(np.float32), y]
    if "levels" in extras:
        parts[0] = pd.DataFrame(parts[0]).rename(columns=str).assign(a=pd.Categorical(X[:, 1]))
        parts[0]["b"] = pd.Categorical(np.arange(N_ROWS) % 999)
    if "weights" in extras:
        parts.append(np.maximum(X[:, 0] + 2, 0))

    def make_batches():
        for begin in range(0, N_ROWS, BATCH_ROWS):
            yield tuple(part[begin : begin + BATCH_ROWS] for part in parts)

    limit = least_limit(model, make_batches)
    limited = clone(model).set_params(memory_limit=limit)
    clone(limited).fit_batches(make_batches)  # loads the kernels
    gc.collect()
    peak = peak_memory(lambda: limited.fit_batches(make_batches))
    whole = clone(model).fit(*parts)
    assert np.array_equal(answers(limited, parts[0][:999]), answers(whole, parts[0][:999]))
    return peak, limit


@pytest.fixture(scope="module")
def other_process():
    """In it, freed arrays go back to the system, so none can hide in the heap."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool


@pytest.mark.parametrize("name", CASES)
def test_the_least_limit_is_kept_and_is_not_far_too_high(other_process, name):
    peak, limit = other_process.submit(peak_and_limit, name).result()
    assert (0 if name == "isolation" else limit / 4) < peak <= limit


QUICK = {"learning_rate": 1.0, "random_state": 0}


@pytest.mark.parametrize(
    ("model", "n_rows", "n_classes"),
    [
        (ge.GradientBoostingRegressor(**QUICK), 300, 0),
        (ge.GradientBoostingRegressor(**QUICK, loss="quantile", validation_split=KFold(3)), 300, 0),
        (booster(3, max_bins=2000, early_stopping_rounds=1), 3000, 3),
        (forest(ge.RandomForestRegressor, max_bins=65_535), 20_000, 0),
        (forest(ge.ExtraTreesClassifier), 2000, 100),
        (ge.IsolationForest(n_estimators=2, random_state=0), 2000, 0),
    ],
)
def test_the_limit_that_a_refusal_names_is_enough(model, n_rows, n_classes):
    X, y = table(n_rows, 4, n_classes)
    X = pd.DataFrame(X).add_prefix("x").assign(level=pd.Categorical(np.arange(n_rows) % 7))
    expected = answers(clone(model).fit(X, y), X)
    for limit in (least_limit(model, lambda: [(X, y)]), "8GB"):
        limited = clone(model).set_params(memory_limit=limit).fit(X, y)
        assert np.array_equal(answers(limited, X), expected)


def temporary_files(folder):
    gc.collect()
    return list(folder.iterdir()), Path("/proc/self/maps").read_text().count(str(folder))


@pytest.mark.parametrize("fails", [False, True])
def test_temporary_files_go_away(tmp_path, fails):
    X, y = table(100_000, 100)
    seen = []

    def callback(report):
        seen.append(temporary_files(tmp_path))
        if fails:
            raise OSError(errno.EIO, "on purpose")

    model = booster(n_estimators=1, temp_folder=tmp_path, callbacks=[callback])
    model.set_params(memory_limit=least_limit(model, lambda: [(X, y)]))
    with pytest.raises(OSError, match="on purpose") if fails else nullcontext():
        model.fit(X, y)
    assert hasattr(model, "n_features_in_") != fails
    assert seen[0][1] > 0
    assert temporary_files(tmp_path) == ([], 0)
