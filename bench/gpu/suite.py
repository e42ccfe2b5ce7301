"""The tests, by themselves and under NVIDIA's sanitizers."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

# Under a sanitizer kernels are up to a hundred times slower, so each gets these few small tests.
SANITIZED = ["tests/test_cuda_job.py"]
TOOLS = ["memcheck", "racecheck", "synccheck"]


def pytest_command(report, *arguments):
    # A line for each test and a failure's reason at once, in case the step is stopped.
    options = "--backend=cupy", "-v", "--tb=short", "--continue-on-collection-errors"
    return [sys.executable, "-m", "pytest", *options, *report.size([], ["--simulate"]), *arguments]


def suite(report):
    """A rehearsal collects all of it, but runs a few. `nox -s simulator` runs the others."""
    workers = [f"--numprocesses={min(os.cpu_count(), 12)}"] if find_spec("xdist") else []
    command = pytest_command(report, *workers, *report.size([], ["-k", "test_devices"]))
    report.check(subprocess.run(command).returncode == 0, "the suite")


def sanitizers(report):
    """They run side by side. In a rehearsal, the simulator's own checks stand in for them."""
    command = pytest_command(report, *SANITIZED)
    if report.is_rehearsal:
        commands = {"the simulator": command}
    elif sanitizer := shutil.which("compute-sanitizer"):
        options = "--error-exitcode", "1", "--print-limit", "20"
        commands = {tool: [sanitizer, "--tool", tool, *options, *command] for tool in TOOLS}
    else:
        return report.lack("compute-sanitizer, which comes with the CUDA toolkit, on the PATH")
    # CuPy's pool would hide an overrun that stays within one of its blocks.
    environment = os.environ | {"GPUENSEMBLE_TEST_UNPOOLED": "1"}

    def run(tool):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(commands[tool], env=environment, **output) as process:
            for line in process.stdout:
                print(f"{tool}: {line}", end="")
        report.check(process.returncode == 0, tool)

    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(run, commands))
    return None
