"""`nox -j 2` runs the tests, lint, types and examples; `nox -l` lists the other sessions."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2026.12.24"
# With `-j 2`, the NumPy tests take about as long as all the rest.
nox.options.sessions = ["tests", "lint", "types", "examples"]
nox.options.allow_parallel = True
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def groups(*names):
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session
def quickstart(session):
    """Train and score on a real table."""
    session.install("-e", ".")
    session.run("python", "examples/quickstart.py")


@nox.session
def lint(session):
    """Check style, formatting and the direction of imports."""
    session.install(*groups("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")


@nox.session
def types(session):
    """Check the source's types."""
    session.install("-e", ".[plot]", *groups("types"))
    session.run("mypy")


@nox.session
@nox.parametrize("backend", [nox.param(b, id=b) for b in ("numpy", "strict", "cupy")])
def tests(session, backend):
    """Run one backend's share of the suite."""
    if backend == "cupy" and not shutil.which("nvidia-smi"):
        session.skip("there is no CUDA GPU here")
    extras = {"numpy": "[dask,onnx,skops,treelite]", "cupy": "[cuda13,dask]"}.get(backend, "")
    peers = ["peers"] if backend == "numpy" else []
    session.install("-e", f".{extras}", *groups("test", *peers))
    session.run("pytest", "--backend", backend, *session.posargs)


@nox.session
def simulator(session):
    """Run all of CuPy's share on a simulated GPU."""
    if sys.platform != "linux":
        session.skip("the simulator needs Linux and g++")
    session.install("-e", ".[dask]", *groups("test", "simulator"))
    session.run("pytest", "--backend", "cupy", "--simulate", *session.posargs)


@nox.session
def examples(session):
    """Run every example."""
    session.install("-e", ".[plot]")
    for script in sorted(Path("examples").glob("[!_]*.py")):
        session.run("python", str(script), "--out", session.create_tmp())


@nox.session
def gpu(session):
    """On a GPU: the suite, the sanitizers, identity with the CPU at scale, and the benchmarks."""
    extra = os.environ.get("CUDA_EXTRA", "cuda13")
    session.install("-e", f".[{extra}]", *groups("test", "bench"))
    session.run("python", "-m", "bench.gpu", *session.posargs)


@nox.session
def bench(session):
    """Run a benchmark beside the peers, such as `nox -s bench -- boosting tall`."""
    session.install("-e", ".", *groups("bench"))
    name, *arguments = session.posargs or ["boosting"]
    session.run("python", "-m", f"bench.{name}", *arguments)
