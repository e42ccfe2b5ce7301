"""Benchmarks beside the peers."""

import os

# A warm-up on a few rows is to load the kernels, which a new installation would put off.
os.environ.setdefault("GPUENSEMBLE_COMPILE_FIRST", "1")
