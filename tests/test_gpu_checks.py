"""`python -m bench.gpu` hides nothing that it could not do."""

import sys

import pytest

from bench.gpu import __main__ as runner
from bench.gpu import speed
from bench.gpu.support import Report


def test_a_missing_peer_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    report = Report(is_rehearsal=False)
    assert speed.libraries(report) == ["gpuensemble"]
    assert len(report.missing) == 1
    assert "MISSING: XGBoost" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="stops a process group")
def test_a_step_is_stopped_at_its_limit_and_the_next_one_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "BUNDLE", tmp_path)
    assert runner.main(["flights", "speed", "--minutes=0.0005", f"--results={tmp_path}"]) == 1
    for step in ("flights", "speed"):
        assert "STOPPED" in (tmp_path / f"{step}.txt").read_text()
