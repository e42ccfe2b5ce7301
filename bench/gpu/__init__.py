"""Everything that needs a GPU, for a machine with little time and no network. See docs/cuda.md."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
# What `python -m bench.gpu.bundle` gathers. Git ignores it.
BUNDLE = ROOT / "offline"
FLIGHTS = BUNDLE / "flights.csv.xz"
