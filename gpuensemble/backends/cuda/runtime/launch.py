"""Kernel launches whose arguments are checked and packed once."""

import threading
from functools import cache

import numpy as np

from gpuensemble.backends.cuda.runtime.device import Gpu, Launcher
from gpuensemble.backends.cuda.runtime.language import Kernel
from gpuensemble.backends.cuda.runtime.signature import Kind, describe
from gpuensemble.backends.cuda.runtime.transpiler import translate

_loading = threading.Lock()


class Launch:
    """A kernel with its grid and its leading arguments. The rest are integers, given at each call.

    It keeps its arrays alive, and belongs to one thread.
    """

    def __init__(
        self, gpu: Gpu, kernel: Kernel, blocks: int, *arguments: object, shared_bytes: int = 0
    ) -> None:
        n_open = kernel.body.__code__.co_argcount - len(arguments)
        words: list[int] = []
        kinds = describe((*arguments, *[0] * n_open), words)
        with _loading:
            self._launcher = _load(gpu, kernel, kinds)
        self._grid = max(blocks, 1), kernel.threads, shared_bytes
        self._arguments = arguments
        packed = np.array(words, dtype=np.int64)
        self._open_words = packed[len(words) - n_open :]
        # CuPy passes a NumPy array of one element by value, and CUDA copies it during the call.
        self._record = packed.view(np.dtype([("words", np.int64, (len(words),))]))

    def __call__(self, *integers: int) -> None:
        """Queue the kernel."""
        self._open_words[:] = integers
        self._launcher(*self._grid, self._record)


def launch_over(gpu: Gpu, kernel: Kernel, n_threads: int, *arguments: object) -> Launch:
    """For a kernel that strides over its work: a grid of `n_threads`, or one that fills the GPU."""
    per_processor = max(gpu.capacity.threads_per_processor // kernel.threads, 1)
    blocks = min(-(-n_threads // kernel.threads), gpu.capacity.processors * per_processor)
    return Launch(gpu, kernel, blocks, *arguments)


@cache
def _load(gpu: Gpu, kernel: Kernel, kinds: tuple[Kind, ...]) -> Launcher:
    return gpu.load(translate(kernel, kinds), kernel.body.__name__)
