"""Every Python snippet of the README and the manual runs.

A page's snippets run in order, in one namespace and an empty folder. One whose first line starts
with "# Needs" asks for something that a test lacks, such as a GPU, and is only compiled. One
that imports any of `TOOLS` runs where that is installed: `nox -s integrations`.
"""

import re
import sys
import textwrap
import types
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
TOOLS = re.compile(r"^(?:import|from) (mapie|mlflow|optuna)", re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if SNIPPET.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")  # MAPIE's probe
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # A module of its own, so that the classes that a page defines can be pickled.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text = page.read_text(encoding="utf-8")
    try:
        for match in SNIPPET.finditer(text):
            source = textwrap.dedent(match[2])
            # Blank lines in front make a traceback name the page's own line.
            code = compile("\n" * text.count("\n", 0, match.start(2)) + source, page, "exec")
            if not source.startswith("# Needs") and all(map(find_spec, TOOLS.findall(source))):
                exec(code, vars(module))
    finally:
        pyplot.close("all")
