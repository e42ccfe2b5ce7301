"""Gather what an offline GPU machine lacks: python -m bench.gpu.bundle [more requirements]

That machine is expected to have CuPy, pytest, Hypothesis, pandas and the package's other
dependencies. The wheels go without their own, so name each that is missing there.
"""

import argparse
import shutil
import subprocess
import sys

from bench import tables
from bench.gpu import BUNDLE, FLIGHTS, ROOT

# Later wheels of XGBoost exceed the limit.
REQUIREMENTS = ["array-api-compat", "array-api-strict", "safer", "safetensors", "xgboost==3.4.1"]
# pip matches a platform's tag exactly.
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
MIB = 1 << 20


def tree_bytes():
    """Of the files that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sum((ROOT / name).stat().st_size for name in names if (ROOT / name).is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requirements", nargs="*")
    parser.add_argument("--python-version", default="3.12", help="of that machine")
    parser.add_argument("--limit", type=float, default=64, help="MiB, with the source tree")
    chosen = parser.parse_args()

    shutil.rmtree(BUNDLE, ignore_errors=True)  # two versions of a wheel would not install
    download = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        f"--python-version={chosen.python_version}",
        *(f"--platform={platform}" for platform in PLATFORMS),
        f"--dest={BUNDLE}",
    ]
    subprocess.run([*download, *REQUIREMENTS, *chosen.requirements], check=True)
    tables.flights().to_csv(FLIGHTS, index=False)

    sizes = {path.name: path.stat().st_size for path in sorted(BUNDLE.iterdir())}
    sizes["the source tree"] = tree_bytes()
    for name, size in sizes.items():
        print(f"{size / MIB:6.1f} MiB  {name}")
    total = sum(sizes.values()) / MIB
    print(f"{total:6.1f} MiB  in all, of {chosen.limit:g}")
    if total > chosen.limit:
        sys.exit("That exceeds the limit.")


if __name__ == "__main__":
    main()
