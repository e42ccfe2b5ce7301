"""One step, in this process: python -m bench.gpu.steps NAME [--simulate]"""

import os
import platform
import sys
from importlib import metadata

from bench.gpu import constants, identity, speed, suite
from bench.gpu.support import Report
from gpuensemble.backends import cuda
from tests import simulator

STEPS = {
    "flights": identity.flights,
    "identity": identity.families,
    "speed": speed.beside_xgboost,
    "suite": suite.suite,
    "sanitizers": suite.sanitizers,
    "constants": constants.sweep,
    "threads": speed.threads,
}


def describe_machine():
    cuda.backend_on(None)  # without a GPU the tests would skip, and seem to pass
    import cupy

    properties = cupy.cuda.runtime.getDeviceProperties(0)
    name, size = properties["name"].decode(), properties["totalGlobalMem"] / 2**30
    print(f"{name}, sm_{cupy.cuda.Device().compute_capability}, {size:.3g} GiB;", end=" ")
    print(f"{os.cpu_count()} CPUs; Python {platform.python_version()}")
    versions = [f"{p} {metadata.version(p)}" for p in ("numpy", "numba", "scikit-learn")]
    nvrtc = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    print(f"CuPy {cupy.__version__}", f"NVRTC {nvrtc}", *versions, sep=", ")


def main(name, *options):
    report = Report(is_rehearsal="--simulate" in options)
    if report.is_rehearsal:
        simulator.start()
        print("A rehearsal on the simulator. Its times mean nothing.")
    describe_machine()
    STEPS[name](report)
    if report.is_rehearsal:
        simulator.check()
    return 1 if report.failures else 3 if report.missing else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
