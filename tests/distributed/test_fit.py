"""Fits on a cluster of local processes give the model of one machine."""

import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import Ridge

pytest.importorskip("distributed")

import gpuensemble as ge
from gpuensemble.distributed import boosting, workers
from gpuensemble.distributed.allreduce import RingCommunicator
from gpuensemble.distributed.session import Session
from gpuensemble.distributed.workers import WorkerGroup
from tests.boosting_cases import boost_case
from tests.clusters import assert_nothing_is_left, da, dd, distributed, local_client, spread
from tests.support import assert_same_model, assert_same_trees, booster, small, table

N_ROWS = 600
X, Y = table(N_ROWS, 5, missing=0.05)
LABELS = np.digitize(Y, [-0.5, 0.5])
RNG = np.random.default_rng(0)
WHOLE, SPREAD, OFFSET = RNG.integers(0, 4, N_ROWS), RNG.lognormal(0, 3, N_ROWS), RNG.random(N_ROWS)


@pytest.fixture(scope="module")
def cluster():
    # Compiled here once, the kernels are in Numba's cache for the workers.
    for n_levels in 0, 3:
        boost_case(
            np.asarray, 20, 2, n_levels=n_levels, part=(RingCommunicator(0, 1, None), np.arange(20))
        )
    booster().fit_batches(lambda: [(X, Y)])
    with local_client(3) as client:
        assert_nothing_is_left(client)  # which has all workers import the package at once
        yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(3, timeout=60)
    yield cluster
    assert_nothing_is_left(cluster)


def assert_same(expected, actual):
    if hasattr(expected, "_model"):
        assert_same_trees(expected, actual)
        assert_array_equal(actual._model.baseline, expected._model.baseline)
        assert_array_equal(actual._model.loss_parameters, expected._model.loss_parameters)
    else:
        assert_same_model(expected, actual)
    for name, value in vars(expected).items():
        if name.endswith("_") and name != "estimator_":
            np.testing.assert_equal(getattr(actual, name), value, err_msg=name)


def assert_as_in_memory(client, model, X, y, n_workers=3, **more):
    lazy = {name: spread(client, x, n_workers) for name, x in {"X": X, "y": y, **more}.items()}
    expected, actual = clone(model).fit(X, y, **more), clone(model).fit(**lazy)
    assert_same(expected, actual)
    return actual


@pytest.mark.parametrize(("loss", "span"), [("ndcg", 20), ("map", 7), ("pairwise", None)])
def test_a_ranker_sees_whole_queries(client, loss, span):
    """Partitions cut no query, a few, or all."""
    groups = np.arange(N_ROWS) // span if span else np.arange(N_ROWS) % 40
    model = ge.GradientBoostingRanker(loss=loss, n_estimators=3, subsample=0.8, random_state=0)
    more = {
        "sample_weight": SPREAD,
        "X_val": X[:99],
        "y_val": LABELS[:99],
        "groups_val": groups[:99],
    }
    if span == 7:
        model.early_stopping_rounds, more = 2, {"sample_weight": WHOLE}
    fitted = assert_as_in_memory(client, model, X, LABELS, groups=groups, **more)
    lazy = {name: spread(client, x) for name, x in {"X": X, "y": LABELS, "groups": groups}.items()}
    assert fitted.score(**lazy) == fitted.score(X, LABELS, groups=groups)


class Squares(ge.CustomLoss):
    def value(self, xp, y, raw):
        return (raw - y) ** 2 / 2

    def gradient(self, xp, y, raw):
        return raw - y


@pytest.mark.parametrize("n_workers", [1, 2, 3])
def test_any_number_of_workers(client, n_workers):
    assert_as_in_memory(client, booster(subsample=0.7, max_depth=5), X, Y, n_workers)


@pytest.mark.parametrize(
    ("parameters", "more"),
    [
        ({"loss": "huber", "subsample": 0.8}, {"sample_weight": SPREAD}),
        ({"loss": "quantile", "quantile": [0.2, 0.9]}, {"sample_weight": WHOLE, "offset": OFFSET}),
        ({"loss": Squares()}, {"sample_weight": SPREAD}),
        ({"max_leaf_nodes": 5, "max_depth": None, "max_bins": 500, "colsample_bytree": 0.6}, {}),
        ({"n_estimators": 40, "early_stopping_rounds": 2, "learning_rate": 1.0}, {}),
        # One worker has only rows that are held out.
        ({"early_stopping_rounds": 2, "validation_split": "last", "validation_fraction": 0.5}, {}),
        ({"eval_metric": "mae"}, {"X_val": X[::3], "y_val": Y[::3]}),
    ],
    ids=["huber", "quantiles", "custom", "best first", "held out", "last rows", "X_val"],
)
def test_boosting_options(client, parameters, more):
    cuts = {"cuts": (0.2, 0.5, 1.0)} if "validation_split" in parameters else {}
    lazy = {name: spread(client, x, **cuts) for name, x in {"X": X, "y": Y, **more}.items()}
    assert_same(booster(**parameters).fit(X, Y, **more), booster(**parameters).fit(**lazy))


def test_several_validation_sets(client):
    own, far, near = (X, Y), (X[::3], Y[::3], SPREAD[::3]), (X[:2], Y[:2])
    model = booster(eval_metric=["mape", "r2"], early_stopping_rounds=1)
    expected = clone(model).fit(*own, eval_set=[near, far, own])
    own, far = (tuple(spread(client, x) for x in rows) for rows in (own, far))
    model.fit(*own, eval_set=[near, far, own])
    assert (model.evals_result_, model.best_score_) == (
        expected.evals_result_,
        expected.best_score_,
    )


def test_automatic_rounds(client):
    model = ge.GradientBoostingRegressor(learning_rate=1.0, max_depth=2, random_state=0)
    assert_as_in_memory(client, model, X[:200], Y[:200], n_workers=2)


def test_groups_copies_and_wild_targets(client):
    rows = np.arange(300) % 200
    arguments = {"X": X[rows], "y": np.where(rows == 7, 1e9, Y[rows]), "groups": rows // 2}
    model = ge.GradientBoostingRegressor(loss="quantile", learning_rate=1.0, random_state=0)
    model.set_params(validation_fraction=0.6, early_stopping_rounds=1, max_depth=3)
    lazy = {name: spread(client, x) for name, x in arguments.items()}
    assert_same(clone(model).fit(**arguments), model.fit(**lazy))


def test_vectors_and_validation_rows_may_be_in_memory_or_cut_otherwise(client):
    more = {"sample_weight": WHOLE, "X_val": X[:2], "y_val": Y[:2]}
    model = booster().fit(da.from_array(X, (250, 2)), da.from_array(Y, 170), **more)
    assert_same(booster().fit(X, Y, **more), model)


@pytest.mark.parametrize("kind", [ge.GradientBoostingRegressor, ge.RandomForestRegressor])
def test_warm_start(client, kind):
    model, rows = small(kind, warm_start=True).fit(X, Y), spread(client, X)
    assert_same(
        small(kind, n_estimators=5).fit(X, Y), model.set_params(n_estimators=5).fit(rows, Y)
    )


def frame():
    """The last partition alone has one of the classes, and some of the levels."""
    rows = pd.DataFrame(X[:, :2], columns=["a b", "安全"])
    rows["few"] = np.where(np.arange(N_ROWS) > 560, "late", np.array(["p", "q", "r"])[LABELS])
    rows["many"] = [f"level {i // 2}" for i in range(N_ROWS)]
    labels = np.where(np.arange(N_ROWS) > 570, "rare", np.array(["no", "yes"])[LABELS % 2])
    return rows, pd.Series(labels, name="label")


@pytest.mark.parametrize("kind", [ge.GradientBoostingClassifier, ge.RandomForestClassifier])
def test_classes_and_levels_that_one_worker_sees(client, kind):
    model = assert_as_in_memory(client, small(kind), *frame())
    assert "rare" in model.classes_
    assert "late" in model.categories_[2]


def test_each_fold_codes_the_categories_and_their_slopes(client):
    store, x = np.arange(N_ROWS) * 7 % 45, np.nan_to_num(X[:, 0])
    rows, y = np.column_stack([store, X[:, 0]]), np.sin(store) + np.cos(3 * store) * x
    model = ge.GradientBoostingRegressor(
        learning_rate=0.7, categorical_features=[0], random_state=0
    )
    assert assert_as_in_memory(client, model, rows, y).score(rows, y) > 0.8


@pytest.mark.parametrize(
    "model",
    [
        small(ge.RandomForestClassifier, n_estimators=9, class_weight="balanced_subsample"),
        small(ge.ExtraTreesRegressor, max_bins=400),
        small(ge.BaggingRegressor, max_features=3, oob_score=True),
        small(ge.IsolationForest, contamination=0.1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_forests(client, model):
    infinite = np.where(np.abs(X) > 2, np.copysign(np.inf, X), X)
    assert_as_in_memory(client, model, infinite, LABELS, sample_weight=WHOLE)


def test_an_isolation_forest_on_few_of_many_rows(client):
    rows, model = table(7000, 2)[0], small(ge.IsolationForest)
    assert_same(clone(model).fit(rows), model.fit(spread(client, rows)))


def test_callbacks_see_each_round_and_end_the_fit(client):
    def fit(rows):
        seen = []
        watch = [lambda report: seen.append(report.metrics) or report.done == 4]
        return booster(n_estimators=50, callbacks=watch).fit(rows, Y), seen

    (expected, wanted), (actual, seen) = fit(X), fit(spread(client, X))
    assert_same(expected, actual)
    assert seen == wanted


def test_a_time_limit_ends_the_fit_and_rounds_are_batched(client, monkeypatch):
    calls, call = [], WorkerGroup.call
    monkeypatch.setattr(WorkerGroup, "call", lambda *all_: calls.append(all_) or call(*all_))
    monkeypatch.setattr(boosting, "STEP_SECONDS", 60.0)
    booster(n_estimators=20, max_depth=1).fit(spread(client, X), Y)
    assert len(calls) <= 3
    monkeypatch.undo()
    model = booster(n_estimators=10**6, time_limit=0.5).fit(spread(client, X), Y)
    assert_same(booster(n_estimators=model.n_estimators_).fit(X, Y), model)


def test_two_fits_at_once(client):
    models, rows = (
        [booster(), booster(max_depth=4), small(ge.ExtraTreesRegressor)],
        spread(client, X),
    )
    with ThreadPoolExecutor(3) as pool:
        fitted = list(pool.map(lambda model: clone(model).fit(rows, Y), models, timeout=120))
    for model, actual in zip(models, fitted, strict=True):
        assert_same(model.fit(X, Y), actual)


def test_an_error_on_one_worker_frees_the_others(client):
    class Failing(Squares):
        def hessian(self, xp, y, raw):
            if len(y) < 50:
                raise ZeroDivisionError("on the smallest shard")
            return xp.ones_like(raw)

    model = booster(loss=Failing())
    with pytest.raises(ZeroDivisionError, match="smallest shard") as kept_with_its_frames:
        model.fit(spread(client, X, cuts=(0.5, 0.55, 1.0)), Y)
    assert not hasattr(model, "n_features_in_")
    assert_nothing_is_left(client)
    assert kept_with_its_frames.tb


def test_an_interrupt_leaves_nothing_behind(client):
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        booster(callbacks=[interrupt]).fit(spread(client, X), Y)


def test_rows_and_targets_stem_from_one_computation(client):
    def draw(block):
        return np.random.default_rng().integers(0, 2, block.shape).astype(float)

    both = da.zeros((300, 1), chunks=100).map_blocks(draw, dtype=float)
    rows = dd.from_dask_array(both, columns=["a"]).assign(b=lambda frame: frame["a"])
    for X_lazy, y_lazy in (both + 0, both[:, 0]), (rows[["a"]], rows["b"]):
        model = booster(2).fit(X_lazy, y_lazy)
        assert model.score(X_lazy, y_lazy) == 1.0


def test_bad_input_is_named(client):
    rows, (as_frame, labels) = spread(client, X), frame()
    backwards = spread(client, labels).map_partitions(lambda part: part[::-1])
    for error, message, model, arguments in [
        (ValueError, "y has 599 entries", booster(), (rows, da.from_array(Y[1:]))),
        (ValueError, "another order", booster(2), (spread(client, as_frame), backwards)),
        (ValueError, "2D Dask array", booster(), (rows[:, 0], Y)),
        (ValueError, "0 sample", booster(), (rows[:0], Y[:0])),
        (ValueError, "memory_limit", booster(memory_limit="1GB"), (rows, Y)),
        (ValueError, "device must be", booster(device="gpu"), (rows, Y)),
        (RuntimeError, "CUDA|GPU", booster(device="cuda:99"), (rows, Y)),
        (ValueError, "Ridge needs all", ge.BaggingRegressor(Ridge()), (rows, Y)),
        (TypeError, "y is a Dask collection", booster(), (X, da.from_array(Y))),
        (ZeroDivisionError, "", booster(), (rows.map_blocks(lambda b: 1 // 0, meta=X[:0]), Y)),
    ]:
        with pytest.raises(
            (error, ValueError) if "GPU" in message else error, match=message or None
        ):
            model.fit(*arguments)


def test_predictions_are_computed_on_the_cluster(client):
    model = booster(3).fit(X, LABELS)
    assert_array_equal(model.predict_proba(spread(client, X)).compute(), model.predict_proba(X))


def test_a_booster_that_keeps_losing_workers_gives_up(client, monkeypatch):
    def drop_out():
        for member in list(workers._states.values()):
            member.close()

    monkeypatch.setattr(boosting, "MOST_RESTARTS", 1)
    model = booster(
        callbacks=[lambda _: not client.run(drop_out, workers=[min(client.nthreads())])]
    )
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="gives up"):
        model.fit(spread(client, X), Y)


def test_a_worker_that_leaves_before_the_rows_are_noted_ends_the_fit(client, monkeypatch):
    answers = iter([client.nthreads() | {"a fourth": 1}])
    monkeypatch.setattr(Session, "workers", lambda _: next(answers, None) or client.nthreads())
    with pytest.raises(RuntimeError, match="a fourth left while X and y were being computed"):
        booster().fit(spread(client, X), spread(client, Y))


def kill_once(client, at):
    """A callback that kills the first worker. Its nanny starts another."""
    pids = list(client.run(os.getpid, workers=[min(client.nthreads())]).values())

    def kill(report):
        if report.done >= at and pids:
            os.kill(pids.pop(), signal.SIGKILL)

    return kill


def test_a_booster_grows_its_rounds_again_after_a_worker_is_killed(client):
    model = booster(n_estimators=5, subsample=0.8)
    actual = clone(model).set_params(callbacks=[kill_once(client, 2)])
    with pytest.warns(RuntimeWarning, match=r"grows its 2 round\(s\) again"):
        actual.fit(spread(client, X), Y)
    assert_same(model.fit(X, Y), actual)


def test_a_forest_is_the_same_after_a_worker_is_killed(client):
    model = small(ge.RandomForestRegressor, n_estimators=30)
    actual = clone(model).set_params(callbacks=[kill_once(client, 1)]).fit(spread(client, X), Y)
    assert_same(model.fit(X, Y), actual)


def test_lost_rows_that_do_not_come_back_the_same_end_the_fit(client):
    first, second, _ = sorted(client.nthreads())
    place = {"workers": first, "allow_other_workers": True, "pure": False}
    unseeded = client.submit(lambda: np.random.default_rng().random((300, 5)), **place)
    distributed.wait(unseeded)
    kept = client.scatter(X[:300], workers=second)
    rows = da.concatenate([da.from_delayed(f, (300, 5), float) for f in (unseeded, kept)])
    model = booster(callbacks=[kill_once(client, 1)])
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="differs"):
        model.fit(rows, Y)


def test_scattered_rows_that_are_lost_end_the_fit(client):
    futures = [
        client.scatter(X[i::2], workers=w) for i, w in enumerate(sorted(client.nthreads())[:2])
    ]
    rows = da.concatenate([da.from_delayed(future, (300, 5), float) for future in futures])
    model = booster(callbacks=[kill_once(client, 1)])
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="lost a part"):
        model.fit(rows, Y)
