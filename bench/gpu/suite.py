"""The tests, by themselves and under NVIDIA's sanitizers."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

# Under a sanitizer kernels are up to a hundred times slower, so each gets these few small tests.
SANITIZED = ["tests/backends/cuda/test_job.py"]
TOOLS = ["memcheck", "racecheck", "synccheck"]


def pytest_command(report, *arguments):
    # A line for each test, in case the step is killed.
    options = "--backend=cupy", "-v", "--tb=short", "--continue-on-collection-errors"
    return [sys.executable, "-m", "pytest", *options, *report.size([], ["--simulate"]), *arguments]


def run(report, title, command, **variables):
    """To its end: an interrupt reaches pytest too, which then has its summary to give."""
    # Other plugins of that machine could warn, which the project's settings make an error.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **output) as process:
        for line in process.stdout:
            print(f"{title}: {line}", end="")
    report.check(process.returncode == 0, title)


def suite(report):
    """A rehearsal collects all of it, but runs a few."""
    signal.signal(signal.SIGINT, lambda *_: None)
    workers = ["-p", "xdist", f"-n{min(os.cpu_count(), 12)}"] if find_spec("xdist") else []
    chosen = report.size([], ["-k", "test_devices"])
    run(report, "pytest", pytest_command(report, *workers, *chosen))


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
    signal.signal(signal.SIGINT, lambda *_: None)
    with ThreadPoolExecutor(len(commands)) as pool:
        # CuPy's pool would hide an overrun that stays within one of its blocks.
        unpooled = partial(run, report, GPUENSEMBLE_TEST_UNPOOLED="1")
        list(pool.map(unpooled, commands, commands.values()))
    return None
