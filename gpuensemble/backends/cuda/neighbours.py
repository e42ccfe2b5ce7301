"""Sums over each point's nearest references. The portable code runs on the GPU as it is."""

from gpuensemble.backends.portable.neighbours import neighbour_sums

__all__ = ["neighbour_sums"]
