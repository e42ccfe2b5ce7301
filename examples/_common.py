"""The command line that the examples share."""

import argparse
from pathlib import Path

import matplotlib

matplotlib.use("agg")


class Example:
    """Reads `--device` and `--out`, and saves figures."""

    def __init__(self, description):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
        parser.add_argument("--out", type=Path, default=Path("example-output"), help="for plots")
        arguments = parser.parse_args()
        self.device, self.out = arguments.device, arguments.out

    def save(self, figure, name):
        self.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(path := self.out / f"{name}.png", dpi=110)
        print(f"saved {path}")
