"""Progress bars, callbacks, time limits and Ctrl-C."""

import _thread
import signal
from types import SimpleNamespace

import pytest

from gpuensemble.base import progress
from tests.support import assert_same_trees, booster, table

ENDLESS = 10**7


def test_callbacks_see_each_round_and_can_end_the_fit(place):
    X, y = map(place.put, table())
    reports = []
    model = booster(n_estimators=50, callbacks=[reports.append, lambda report: report.done == 3])
    assert_same_trees(model.fit(X, y, X_val=X, y_val=y), booster().fit(X, y))
    assert [report[:3] for report in reports] == [("fit", done, 50) for done in (1, 2, 3)]
    assert [r.metrics["rmse"] for r in reports] == model.evals_result_["validation"]["rmse"]
    assert [r.metrics["train_loss"] for r in reports] == model.train_score_.tolist()


def test_only_a_verbose_fit_shows_a_bar_with_its_metric(capsys):
    X, y = table()
    booster().fit(X, y)
    assert capsys.readouterr() == ("", "")
    booster(verbose=True).fit(X, y, X_val=X, y_val=y)
    shown = capsys.readouterr().err
    assert "3/3" in shown
    assert "rmse=" in shown


@pytest.fixture
def clock(monkeypatch):
    """The time that a fit sees. It moves only when the test moves it."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


@pytest.mark.parametrize("n_estimators", [ENDLESS, "auto"])
def test_a_time_limit_leaves_a_usable_model(n_estimators, clock):
    def take_an_hour(report):
        clock.now += 3600

    X, y = table()
    model = booster(n_estimators=n_estimators, time_limit=19.5 * 3600, callbacks=[take_an_hour])
    model.fit(X, y)
    assert clock.now / 3600 in (20, 21)  # the final fit after a search gets a round at least
    assert model.score(X, y) > 0


@pytest.fixture
def ctrl_c():
    """A process started in the background inherits a handler that ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_ends_an_unwatched_fit_within_a_round_and_loses_nothing(monkeypatch):
    X, y = table()
    model, rounds, advance = booster().fit(X, y), [], progress.Progress.advance

    def interrupt_the_third(self, count=1, *arguments):
        rounds.append(count)
        if len(rounds) == 3:
            _thread.interrupt_main()
        return advance(self, count, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(progress.Progress, "advance", interrupt_the_third)
        with pytest.raises(KeyboardInterrupt):
            model.set_params(n_estimators=1000).fit(X, y)
    assert rounds == [1, 1, 1]
    assert_same_trees(model, booster().fit(X, y))


def test_batches_cover_the_members_in_short_steps_until_told_to_stop(clock):
    followed, batches = progress.Progress(booster(time_limit=0.5)), []
    followed.start(1000, "tree")
    for batch in followed.batches(range(5, 1000), least=4):
        clock.now += len(batch) / 64
        batches.append(batch)
        followed.advance(len(batch))
    assert batches == [range(5, 9), range(9, 25), range(25, 41)]


@pytest.mark.parametrize(
    ("name", "value"), [("verbose", -1), ("callbacks", print), ("time_limit", 0)]
)
def test_meaningless_parameters_are_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        booster(**{name: value}).fit(*table())
