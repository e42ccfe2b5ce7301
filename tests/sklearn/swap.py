"""A pytest plugin that runs scikit-learn's installed ensemble tests on `gpuensemble.sklearn`.

`nox -s scikit-learn` loads it. The tests in expected_failures.toml must fail, and the others pass.
"""

import tomllib
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import sklearn.ensemble

import gpuensemble.sklearn

EXPECTED = tomllib.loads(Path(__file__).with_name("expected_failures.toml").read_text())

for name in gpuensemble.sklearn.__all__:
    setattr(sklearn.ensemble, name, getattr(gpuensemble.sklearn, name))


def reason_for(item):
    file = item.path.stem.removeprefix("test_")
    file = f"hist_{file}" if "_hist_" in str(item.path) else file
    name = item.name.removeprefix("test_").replace("[", "(").replace("]", ")")
    for reason, by_file in EXPECTED.items():
        for pattern in by_file.get(file, "").split():
            if fnmatchcase(name, pattern) or name.startswith(f"{pattern}("):
                return reason
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_for(item):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("xfailed", [])
    for reason, count in Counter(report.wasxfail for report in reports).most_common():
        terminalreporter.write_line(f"{count:5} expected to fail: {reason}")
