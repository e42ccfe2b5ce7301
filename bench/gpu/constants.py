"""Times with other values of the constants that were chosen without hardware."""

import hashlib
import re
import sys
from importlib.util import find_spec, module_from_spec

import gpuensemble as ge
from bench import measure, tables
from tests import simulator

# A model, and the shape of its table on hardware and in a rehearsal.
WORKLOADS = {
    "tall": (ge.GradientBoostingClassifier(max_depth=8), (2_000_000, 28), (600, 6)),
    "wide": (ge.GradientBoostingClassifier(max_depth=8), (100_000, 500), (200, 40)),
    "forest": (ge.RandomForestClassifier(max_depth=16), (500_000, 28), (600, 6)),
}
# The module in backends/cuda, the constant, its other values, and the workload that feels it.
TRIALS = [
    ("boosting.histogram", "FLUSH_ROWS", [512, 8192], "tall"),
    ("boosting.histogram", "ROWS_IN_FLIGHT", [4, 8], "tall"),
    ("runtime.threads", "ROWS_PER_LANE", [8], "tall"),
    ("boosting.dense", "FILLING_NODES", [1], "wide"),
    ("boosting.dense", "FUSED_DIVISOR", [2, 32], "wide"),
    ("boosting.dense", "RESUMMED_ROWS", [1024, 16384], "wide"),
    ("runtime.device", "CHUNK_BYTES", [4 << 20, 64 << 20], "tall"),
    ("runtime.transfers", "COPY_THREADS", [2, 8], "wide"),
    ("runtime.transfers", "GROUP_CELLS", [1 << 22, 1 << 26], "wide"),
    ("binning.cuts", "LONG_ROWS", [1 << 16], "wide"),
    ("forest.histogram", "THREADS", [256], "forest"),
    ("forest.histogram", "SHARED_CELLS", [2560], "forest"),
    ("forest.workspace", "TASKS_PER_PROCESSOR", [4, 64], "forest"),
    ("forest.workspace", "MIN_PIECE_ROWS", [512, 8192], "forest"),
]


def definition(module, name):
    """A module's spec, its source, and where that gives the constant its value."""
    spec = find_spec(f"gpuensemble.backends.cuda.{module}")
    source = spec.loader.get_source(spec.name)
    return spec, source, re.search(rf"^{name} = ([^#\n]+)", source, re.MULTILINE)


def import_with(module, name, value):
    """Other constants and kernels are made from it on import, so setting it later would not do."""
    spec, source, found = definition(module, name)
    if spec.name in sys.modules:  # with the package, before any kernel's module has read it
        setattr(sys.modules[spec.name], name, value)
        return
    sys.modules[spec.name] = module_from_spec(spec)
    changed = f"{source[: found.start(1)]}{value}{source[found.end(1) :]}"
    exec(compile(changed, spec.origin, "exec"), vars(sys.modules[spec.name]))


def trial(is_rehearsal, workload, *change):
    """In a new process: the seconds of a fit, and a digest of what the model predicts."""
    if is_rehearsal:
        simulator.start()
    if change:
        import_with(*change)
    model, *shapes = WORKLOADS[workload]
    X, y = tables.synthetic(*shapes[is_rehearsal])
    model.set_params(n_estimators=1 if is_rehearsal else 50, random_state=0, device="cuda")
    seconds = measure.best_time(lambda: model.fit(X, y), "cuda", least=2 if is_rehearsal else 3)
    import cupy

    predicted = model.predict_proba(cupy.asarray(X[:10_000])).get()
    return seconds, hashlib.sha256(predicted).digest()


def sweep(report):
    usual = {}
    for module, name, values, workload in TRIALS:
        with report.case(f"{module}.{name}, on {workload} data"):
            if workload not in usual:
                usual[workload] = measure.in_own_process(trial, report.is_rehearsal, workload)
            usual_seconds, expected = usual[workload]
            print(f"  {usual_seconds:.3f} s at {definition(module, name)[2][1].strip()}, its value")
            for value in values:
                arguments = report.is_rehearsal, workload, module, name, value
                seconds, digest = measure.in_own_process(trial, *arguments)
                report.check(digest == expected, f"{seconds:.3f} s at {value}, with the same model")
