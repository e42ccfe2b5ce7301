"""Count a boosting round's memory traffic and float64 operations on the GPU simulator.

    python -m bench.kernel_counts                # 400,000 x 2,000 at depth 8; a few minutes
    python -m bench.kernel_counts --rows 50000 --columns 28

A wide table is too much for the simulator, so the round runs on 64 columns, and on them twice.
Both grow the same tree, and every count rises in a line with the columns. That line is extended.
The simulated processors keep their share of the columns, so the kernels take the same routes.
"""

import argparse
from collections import Counter

import numpy as np

import gpuensemble as ge
from bench import measure, tables
from tests import simulator

# Of an H100.
PROCESSORS = 132
SHARED_BYTES = 227 << 10
SAMPLE_COLUMNS = 64
COUNTERS = {
    "traffic": "MB moved",
    "bytes_requested": "MB requested",
    "fp64_operations": "M float64",
    "instructions": "M instructions",
}


def count_round(X, y, **parameters):
    """Each counter's sums by kernel, over the first round of a fit on the running simulator."""
    kind = ge.GradientBoostingRegressor if y.dtype.kind == "f" else ge.GradientBoostingClassifier
    model = kind(n_estimators=1, colsample_bynode=1.0, device="cuda", **parameters)
    with simulator.measure() as cost:
        model.fit(X, y)
    names = [event.name for event in cost.events]
    events = cost.events[names.index("take_statistics") : names.index("add_tree") + 1]
    # Feature blocks are filled once a fit.
    cost.events = [e for e in events if e.kind == "kernel" and e.name != "fill_blocks"]
    return {counter: cost.by_kernel(counter) for counter in COUNTERS}


def count_sample(options, repeats):
    n_columns = min(options.columns, SAMPLE_COLUMNS)
    processors = max(PROCESSORS * n_columns // options.columns, 1) * repeats
    simulator.start(processors=processors, shared_bytes=SHARED_BYTES, memory_bytes=1 << 33)
    X, y = tables.synthetic(options.rows, n_columns, options.classes, options.values)
    return count_round(np.tile(X, repeats), y, max_depth=options.depth)


def extended(once, twice, repeats):
    return Counter({name: once[name] + (twice[name] - once[name]) * (repeats - 1) for name in once})


def show(title, counts):
    print(f"\n{title:20}", *(f"{heading:>15}" for heading in COUNTERS.values()))
    for name in counts["instructions"]:
        print(f"{name:20}", *(f"{counts[counter][name] / 1e6:15,.2f}" for counter in COUNTERS))
    print(f"{'all':20}", *(f"{counts[counter].total() / 1e6:15,.2f}" for counter in COUNTERS))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--columns", type=int, default=2000)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--classes", type=int, choices=[0, 2], default=2, help="0 for regression")
    parser.add_argument("--values", choices=["normal", "skewed", "few-valued"], default="normal")
    options = parser.parse_args()
    once = measure.in_own_process(count_sample, options, 1)
    show(f"{min(options.columns, SAMPLE_COLUMNS)} columns", once)
    if options.columns > SAMPLE_COLUMNS:
        twice = measure.in_own_process(count_sample, options, 2)
        show(f"{2 * SAMPLE_COLUMNS} columns", twice)
        repeats = options.columns / SAMPLE_COLUMNS
        whole = {counter: extended(once[counter], twice[counter], repeats) for counter in COUNTERS}
        show(f"{options.columns:,}, extended", whole)


if __name__ == "__main__":
    main()
