import runpy
from pathlib import Path


def test_the_reference_is_that_of_the_source():
    script = runpy.run_path(Path(__file__).parents[1] / "docs" / "make_reference.py")
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["page"](), "Run python docs/make_reference.py."
