"""Gradient boosting beside the installed peers: python -m bench.boosting [cases]"""

import argparse
import tempfile
from functools import partial
from typing import NamedTuple

from bench import boosters, measure, tables
from bench.measure import OURS, report


class Case(NamedTuple):
    table: tuple | str  # arguments of `tables.synthetic` (training rows first), or a real table
    depth: int
    # Targets: times the fastest peer's fit and XGBoost's fit and prediction; our own seconds.
    fit_ratio: float | None = None
    xgboost_fit_ratio: float | None = None
    predict_ratio: float | None = None
    one_row_ratio: float | None = None
    fit_seconds: float | None = None
    predict_seconds: float | None = None
    memory_of_x: float | None = None
    rounds: int = 100


CPU_CASES = {
    "tall": Case((1_000_000, 28), 8, 2, predict_ratio=4, one_row_ratio=3, memory_of_x=1),
    "37-columns": Case((700_000, 37), 7, 2, predict_ratio=4),
    "regression": Case((500_000, 50, 0), 6, 2),
    "medium": Case((100_000, 40), 6, 2),
    "deep": Case((200_000, 28, 0), 12, 2, rounds=30),
    "skewed": Case((300_000, 30, 2, "skewed"), 8, 2),
    "few-valued": Case((300_000, 40, 2, "few-valued"), 8, 2),
    "multiclass": Case((100_000, 54, 5), 6, 2, rounds=50),
    "wide": Case((40_000, 410), 6, 2, rounds=50),
    "very-wide": Case((4_000, 2_000, 0), 6, 2, rounds=30),
    "small": Case((10_000, 20), 6, 1.5),
    "flights": Case("flights", 8, 2),
    **{name: Case(name, 6) for name in tables.REAL_TABLES[1:]},
}
CUDA_CASES = {
    "tall": Case((1_000_000, 28), 8, 2, 3, fit_seconds=0.08),
    "very-tall": Case((10_000_000, 28), 8, 2, 3, 2, fit_seconds=0.4, predict_seconds=0.03),
    "wide": Case((400_000, 2_000), 8, 2, 3, fit_seconds=1.0),
    "multiclass": Case((500_000, 54, 7), 8, 2, 3),
    "skewed": Case((1_000_000, 30, 2, "skewed"), 8, 2, 3),
}


def load(table):
    if isinstance(table, str):
        return tables.split(*tables.real(table))
    n_rows, *shape = table
    X, y = tables.synthetic(n_rows + min(n_rows, 200_000), *shape)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def run_case(name, case, libraries, device):
    X, y, *_ = arrays = load(case.table)
    print(f"\n{name}: {X.shape[0]:,} x {X.shape[1]:,}, {case.rounds} rounds of depth {case.depth}")
    print(" " * 22 + "    fit s  ratio  peak MB  test loss  predict ms  1 row us")
    n_classes = 0 if y.dtype.kind == "f" else int(y.max()) + 1
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        measure.save(folder, arrays)
        for library in libraries:
            settings = measure.plain_name(library), n_classes, case.rounds, case.depth, device
            make = partial(boosters.make, *settings)
            r = results[library] = measure.in_fresh_process(make, folder, device, library)
            print(
                f"  {library:20}{r.fit:9.3f}{r.fit / results[OURS].fit:7.2f}{r.memory / 1e6:9.0f}"
                f"{r.loss:11.5g}{r.predict * 1e3:12.1f}{r.predict_one * 1e6:10.0f}",
                flush=True,
            )
    for ours, peers in measure.ours_and_peers(results):
        report_targets(case, ours, peers, X.nbytes)


def report_targets(case, ours, results, x_bytes):
    if results:
        fastest = min(results, key=lambda library: results[library].fit)
        report(f"fit against {fastest}", results[fastest].fit / ours.fit, case.fit_ratio)
    if peer := results.get("xgboost"):
        ratios = {
            "fit": (peer.fit / ours.fit, case.xgboost_fit_ratio),
            "predict": (peer.predict / ours.predict, case.predict_ratio),
            "one row": (peer.predict_one / ours.predict_one, case.one_row_ratio),
            "memory": (peer.memory / max(ours.memory, 1), case.memory_of_x and 1),
        }
        for what, (ratio, target) in ratios.items():
            if target:
                report(f"{what} against xgboost", ratio, target)
    if case.memory_of_x:
        report("memory over the size of X", ours.memory / x_bytes, at_most=case.memory_of_x)
    if case.fit_seconds:
        report("fit", ours.fit, at_most=case.fit_seconds, unit=" s")
    if case.predict_seconds:
        report("predict", ours.predict, at_most=case.predict_seconds, unit=" s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="by default, all of them")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--peers", nargs="*", choices=list(boosters.BOOSTERS)[1:])
    measure.add_avx2_option(parser)
    args = parser.parse_args()
    cases = CPU_CASES if args.device == "cpu" else CUDA_CASES
    if unknown := set(args.cases) - set(cases):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {list(cases)}")
    libraries = boosters.installed(args.device) if args.peers is None else [OURS, *args.peers]
    for name in args.cases or cases:
        run_case(name, cases[name], measure.with_avx2(libraries, args), args.device)


if __name__ == "__main__":
    main()
