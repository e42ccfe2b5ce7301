"""Count the package's source files in which a small in-memory fit calls a function.

python -m bench.files_entered
"""

import sys
from collections import defaultdict
from pathlib import Path
from types import FrameType

import numpy as np

import gpuensemble

ROOT = Path(gpuensemble.__file__).parent


def files_entered(model: gpuensemble.GradientBoostingRegressor, y: np.ndarray) -> list[Path]:
    """Of a second fit, as the first imports modules and loads kernels."""
    X = np.random.default_rng(0).normal(size=(len(y), 10))
    model.fit(X, y)
    files = set()

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            files.add(Path(frame.f_code.co_filename))

    sys.setprofile(note)
    try:
        model.fit(X, y)
    finally:
        sys.setprofile(None)
    return sorted(file.relative_to(ROOT) for file in files if file.is_relative_to(ROOT))


def main() -> None:
    y = np.random.default_rng(1).normal(size=1000)
    for kind, target in [
        (gpuensemble.GradientBoostingRegressor, y),
        (gpuensemble.GradientBoostingClassifier, y > 0),
    ]:
        files, by_folder = files_entered(kind(n_estimators=10), target), defaultdict(list)
        print(f"{kind.__name__}: {len(files)} files")
        for file in files:
            by_folder[file.parent].append(file.stem)
        for folder, names in by_folder.items():
            print(f"  {len(names):2} {folder}: {', '.join(names)}")


if __name__ == "__main__":
    main()
