"""The wait of a new user: import, fit and predict, in a new process and with a new kernel cache.

Small calls put off compiling until they have used up an allowance (docs/devices.md). So each case
runs three times: as a first process, as the one that compiles what is left, and as a later one.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
FAMILIES = [
    "GradientBoostingClassifier()",
    "GradientBoostingRegressor()",
    "DecisionTreeClassifier()",
    "RandomForestClassifier()",
    "ExtraTreesRegressor()",
    "BaggingClassifier()",
    "AdaBoostClassifier()",
    "IsolationForest()",
    "StackingClassifier([('a', GradientBoostingClassifier()), ('b', RandomForestClassifier())])",
]
TABLES = {
    "iris": "load_iris(return_X_y=True)",
    "10k x 20": "make_classification(10_000, 20, random_state=0)",
}
SCRIPT = """
from sklearn.datasets import load_iris, make_classification
from gpuensemble import *
X, y = {table}
{model}.fit(X, y).predict(X)
"""


def cases():
    yield "README", re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    for table, loading in TABLES.items():
        for model in FAMILIES:
            yield f"{model.partition('(')[0]}, {table}", SCRIPT.format(table=loading, model=model)


def children_seconds():
    times = os.times()
    return times.children_user + times.children_system


def seconds(code, cache, clock, compiles_first=False):
    settings = {"NUMBA_CACHE_DIR": cache, "GPUENSEMBLE_COMPILE_FIRST": str(int(compiles_first))}
    start = clock()
    subprocess.run(
        [sys.executable, "-c", code],
        cwd=cache,  # the README's example writes a file
        env=os.environ | settings | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return clock() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the cases' names")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    clock = children_seconds if arguments.cpu_time else time.perf_counter
    print(f"{'Seconds':<40}{'first ever':>12}{'compiling':>12}{'later':>12}")
    for name, code in cases():
        if re.search(arguments.only, name):
            with tempfile.TemporaryDirectory() as cache:
                first = seconds(code, cache, clock)
                compiling = seconds(code, cache, clock, compiles_first=True)
                later = seconds(code, cache, clock, compiles_first=True)
            print(f"{name:<40}{first:12.1f}{compiling:12.1f}{later:12.1f}", flush=True)


if __name__ == "__main__":
    main()
