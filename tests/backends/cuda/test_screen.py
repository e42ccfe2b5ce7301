"""A candidate's float32 bound is never below its float64 score, and seldom far above it."""

import numpy as np
import pytest

from gpuensemble.backends import cuda
from gpuensemble.backends.rules import record, splits

pytest.importorskip("cupy")

from gpuensemble.backends.cuda.boosting import screen
from gpuensemble.backends.cuda.boosting.split import Scoring
from gpuensemble.backends.cuda.boosting.state import Options, Sums
from gpuensemble.backends.cuda.runtime.buffers import StructArray
from gpuensemble.backends.cuda.runtime.language import kernel, register_array, single_of_bits
from gpuensemble.backends.cuda.runtime.launch import launch_over
from gpuensemble.backends.cuda.runtime.threads import grid_index, grid_size

N = 60_000


@kernel(threads=128, registers=255)
def write_bounds(options, sums, directions, penalties, nodes, bounds):
    """Infinity stands for a node that is not screened."""
    cells = register_array(np.int32, screen.SCREEN_FIELDS)
    for i in range(grid_index(), N, grid_size()):
        left = Sums(sums[4 * i], sums[4 * i + 1])
        total = Sums(sums[4 * i + 2], sums[4 * i + 3])
        scoring = Scoring(None, penalties[i], total, nodes[i], directions + i)
        screen.write_screen(scoring, options, cells)
        node = screen.read_screen(cells)
        bounds[i] = single_of_bits(screen.bound_of(node, scoring, options, left))
        if not screen.can_screen(node, total):
            bounds[i] = single_of_bits(screen.INFINITY_BITS)


def candidates(rng):
    """Sums and penalties of every size. Many lie next to a point where something cancels."""

    def sizes(low, high):
        return 2.0 ** rng.uniform(low, high, N)

    def signs():
        return rng.choice([-1, 1], N)

    def near(x):
        return x * (1 + signs() * sizes(-40, -1))

    def either(*choices):
        return np.choose(rng.integers(len(choices), size=N), choices)

    left_h, right_h = (either(sizes(0, 60), sizes(0, 24)).astype(np.int64) for _ in range(2))
    left_g = either(signs() * sizes(-1, 60), signs() * sizes(-1, 24)).astype(np.int64)
    right_g = either(signs() * sizes(-1, 60), near(-left_g), near(left_g / left_h * right_h))
    right_g = right_g.clip(-(2.0**60), 2.0**60).astype(np.int64)
    lambda_ = either(0.0, sizes(-160, 200), sizes(0, 30))
    alpha = either(0.0, 0.0, sizes(-160, 200), near(abs(left_g)), near(abs(right_g)))
    lightest = either(1.0, 1.0, near(left_h), np.minimum(left_h, right_h)).clip(1.0)
    penalties, nodes = (
        np.zeros(N, s.dtype).view(np.recarray) for s in (splits.Penalties, record.Node)
    )
    penalties.reg_lambda, penalties.reg_alpha, penalties.min_hessian = lambda_, alpha, lightest
    step = splits.newton_step(1.0 * left_g, 1.0 * left_h, penalties, -np.inf, np.inf)
    ends = [
        either(sign * record.LARGEST_PENALTY, near(step), signs() * sizes(-170, 62), 0.0)
        for sign in (-1, 1)
    ]
    sums = np.c_[left_g, left_h, left_g + right_g, left_h + right_h]
    nodes.lower, nodes.upper = np.sort(ends, axis=0)
    return sums, rng.integers(-1, 2, N), penalties, nodes


@pytest.mark.parametrize("is_monotone", [False, True])
def test_bounds_hold_and_are_close(cupy, is_monotone):
    sums, directions, penalties, nodes = candidates(np.random.default_rng(0))
    backend, options = cuda.backend_on(None), Options(is_monotone, False, False)
    with backend.active():
        out = cupy.empty(N, cupy.float32)
        arrays = [cupy.asarray(x, order="C") for x in (sums, directions)]
        for x in map(np.asarray, (penalties, nodes)):
            arrays.append(StructArray(cupy.asarray(np.frombuffer(x, np.int64)), x.dtype))
        launch_over(backend.gpu, write_bounds, N, options, *arrays, out)()
    bounds, floats = out.get(), sums.T.astype(np.float64)
    if is_monotone:
        scores = splits.monotone_gain(*floats, penalties, nodes.lower, nodes.upper, directions)
        gains = scores > 0
    else:
        scores = splits.split_score(*floats, penalties)
        gains = scores > splits.node_score(*floats[2:], penalties)
    assert (bounds[gains] >= scores[gains]).all()
    is_screened = gains & np.isfinite(bounds)
    assert is_screened.sum() > N / 20
    assert np.median(bounds[is_screened] / scores[is_screened]) < 1.0001
