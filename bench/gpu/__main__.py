"""Run the steps that need a GPU: python -m bench.gpu [steps]

Each runs in a process of its own, under a time limit, and writes to its own file as it goes.
This module uses only the standard library, since it is what installs the bundle's wheels.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from bench.gpu import BUNDLE, ROOT

# The most valuable first, each with its limit in minutes.
STEPS = {
    "flights": 3,
    "identity": 3,
    "speed": 6,
    "suite": 5,
    "sanitizers": 3,
    "constants": 3,
    "threads": 2,
}
# From a step's exit status. A step that lacks a peer or a tool does the rest, and ends with 3.
OUTCOMES = {0: "passed", 3: "INCOMPLETE"}
GRACE_SECONDS = 15


def install_bundle(folder):
    if wheels := sorted(BUNDLE.glob("*.whl")):
        options = "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={folder}"
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)


def run_step(name, minutes, results, environment, options):
    """Its outcome. What it prints goes to the terminal and to its file."""
    command = [sys.executable, "-u", "-m", "bench.gpu.steps", name, *options]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    started = time.monotonic()
    with (
        (results / f"{name}.txt").open("wb", buffering=0) as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **output) as step,
    ):

        def send(signal_number):
            with suppress(ProcessLookupError):
                os.killpg(step.pid, signal_number)

        # An interrupt first, on which pytest gives the reasons of its failures.
        timers = [
            threading.Timer(60 * minutes, send, [signal.SIGINT]),
            threading.Timer(60 * minutes + GRACE_SECONDS, send, [signal.SIGKILL]),
        ]
        for timer in timers:
            timer.start()
        try:
            while text := step.stdout.read1():
                log.write(text)
                sys.stdout.buffer.write(text)
                sys.stdout.flush()
            status = step.wait()
        finally:
            for timer in timers:
                timer.cancel()
            send(signal.SIGKILL)
        seconds = time.monotonic() - started
        outcome = OUTCOMES.get(status, "STOPPED" if seconds >= 60 * minutes else "FAILED")
        log.write(f"\n{outcome} after {seconds:.0f} s\n".encode())
    return outcome


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"by default, all of {', '.join(STEPS)}")
    parser.add_argument("--results", type=Path, default=ROOT / "gpu-results", help="a folder")
    parser.add_argument("--minutes", type=float, help="for each step, instead of its own limit")
    parser.add_argument("--simulate", action="store_true", help="rehearse, with a few rows")
    chosen = parser.parse_args(arguments)
    if unknown := set(chosen.steps) - set(STEPS):
        parser.error(f"unknown steps {sorted(unknown)}; choose from {list(STEPS)}")

    chosen.results.mkdir(parents=True, exist_ok=True)
    outcomes = {}
    with tempfile.TemporaryDirectory() as packages:
        install_bundle(packages)
        path = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
        # Without the second, the CPU's first fits would run on the portable backend.
        environment = os.environ | {"PYTHONPATH": path, "GPUENSEMBLE_COMPILE_FIRST": "1"}
        for name in chosen.steps or STEPS:
            print(f"\n== {name}", flush=True)
            minutes, options = chosen.minutes or STEPS[name], ["--simulate"] * chosen.simulate
            outcomes[name] = run_step(name, minutes, chosen.results, environment, options)
    print("", *(f"{name:12}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
