"""Real threads, however small the table and however few the cores."""

from contextlib import contextmanager

import joblib
import pytest

from gpuensemble.backends.cpu.team import Team


@contextmanager
def all_threads():
    """Make a given `n_jobs` start that many threads. Yields a list of the helpers' numbers."""
    started, help_out, at_most = [], Team._help, Team.at_most

    def all_that_were_given(team, n_threads):
        return team.size if team._n_jobs else at_most(team, n_threads)

    def note_and_help(team, thread):
        started.append(thread)
        help_out(team, thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Team, "at_most", all_that_were_given)
        patch.setattr(Team, "_help", note_and_help)
        patch.setattr(joblib, "cpu_count", lambda: 8)
        yield started
