"""Predictions and SHAP values of host rows on a GPU. The answers come back to the host."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gpuensemble.aliases import Array
from gpuensemble.backends.cuda.backend import CudaBackend
from gpuensemble.backends.cuda.predict.predictor import CudaPredictor
from gpuensemble.backends.cuda.runtime import transfers
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.matrices import Matrix, Sparse, slice_rows
from gpuensemble.backends.protocol.predict import Nodes, Predictor


class OffloadingBackend:
    """The CPU backend, except that its predictors and `map_rows` send the rows to a GPU."""

    def __init__(self, cpu: Backend, cuda: CudaBackend) -> None:
        self.cpu, self.cuda, self.name = cpu, cuda, f"{cpu.name}+{cuda.name}"

    def __getattr__(self, name: str) -> object:
        return getattr(self.cpu, name)

    def free_bytes(self) -> int:
        return self.cuda.free_bytes()

    def map_rows(
        self, work: Callable[[Backend, Matrix], Array], X: Matrix, out: np.ndarray, most_rows: int
    ) -> None:
        self.send_rows(partial(work, self.cuda), X, out, most_rows)

    def predictor(self, nodes: Nodes) -> "OffloadingPredictor":
        return OffloadingPredictor(self, nodes)

    def send_rows(
        self,
        work: Callable[..., Array],
        X: Matrix,
        out: np.ndarray,
        most_rows: int,
        reads_out: bool = False,
    ) -> None:
        """`out[rows] = work(X[rows])` on the GPU. If it `reads_out`, it gets `out[rows]` too."""
        n_parts = 3 if isinstance(X, Sparse) else 1

        def chunks(size: int) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
            for rows in _chunk_rows(X, out[:1].nbytes, size, most_rows):
                own = slice_rows(X, rows)
                parts = list(own[:3]) if isinstance(own, Sparse) else [own]
                yield parts + [out[rows]] * reads_out, out[rows]

        def work_on_parts(*parts: Array) -> Array:
            own = parts[0]
            if isinstance(X, Sparse):
                own = Sparse(own, parts[1], parts[2], (len(parts[2]) - 1, X.shape[1]), X.unstored)
            return work(own, *parts[n_parts:])

        with self.cuda.active():
            transfers.map_chunks(work_on_parts, chunks(self.cuda.gpu.chunk_bytes()))


class OffloadingPredictor:
    """Trees that do not fit on the GPU predict on the CPU."""

    def __init__(self, backend: OffloadingBackend, nodes: Nodes) -> None:
        self._on_gpu = CudaPredictor(backend.cuda.gpu, nodes)
        self._nodes = nodes
        self._on_cpu: Predictor | None = None

    def add(
        self, backend: OffloadingBackend, X: Matrix, raw: np.ndarray, first: int, stop: int
    ) -> None:
        def add_to_chunk(rows: Matrix, by_row: Array) -> Array:
            scores = backend.cuda.gpu.contiguous(by_row.T)
            self._on_gpu.add(backend.cuda, rows, scores, first, stop)
            return scores.T

        if self._fits(backend, X):
            backend.send_rows(add_to_chunk, X, raw.T, X.shape[0], reads_out=True)
        else:
            self._fallback(backend).add(backend.cpu, X, raw, first, stop)

    def leaves(self, backend: OffloadingBackend, X: Matrix, first: int, stop: int) -> np.ndarray:
        if not self._fits(backend, X):
            return self._fallback(backend).leaves(backend.cpu, X, first, stop)
        out = np.empty((X.shape[0], stop - first), dtype=np.int32)
        backend.map_rows(partial(self._on_gpu.leaves, first=first, stop=stop), X, out, len(out))
        return out

    def _fallback(self, backend: OffloadingBackend) -> Predictor:
        if self._on_cpu is None:
            self._on_cpu = backend.cpu.predictor(self._nodes)
        return self._on_cpu

    def _fits(self, backend: OffloadingBackend, X: Matrix) -> bool:
        try:
            with backend.cuda.active():
                self._on_gpu.trees_for(X.dtype)
        except MemoryError:
            return False
        return True


def _chunk_rows(X: Matrix, answer_bytes: int, size: int, most_rows: int) -> Iterator[slice]:
    """Ranges of rows that take at most `size` bytes with their answers, or else single rows."""
    is_sparse, n_rows = isinstance(X, Sparse), X.shape[0]
    if is_sparse:  # half for the entries, and half for the rows
        row_bytes = 2 * (answer_bytes + X.indptr.itemsize)
        n_entries = size // (2 * (X.data.itemsize + X.indices.itemsize))
    else:
        row_bytes = answer_bytes + X[:1].nbytes
    begin = 0
    while begin < n_rows:
        stop = min(begin + min(size // row_bytes, most_rows), n_rows)
        if is_sparse:
            stop = min(stop, int(X.indptr.searchsorted(X.indptr[begin] + n_entries, "right")) - 1)
        yield slice(begin, begin := max(stop, begin + 1))
