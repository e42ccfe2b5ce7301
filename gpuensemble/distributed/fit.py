"""What `fit` and its trainers see of a Dask collection."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
from dask import delayed

from gpuensemble.aliases import TableLike
from gpuensemble.backends import check_device, choose_backend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.forest import Bins
from gpuensemble.backends.protocol.matrices import Matrix
from gpuensemble.boosting.validation import ValidationSet, read_eval_set
from gpuensemble.data.frames import is_dask
from gpuensemble.data.matrix import MakeGrower, Result
from gpuensemble.data.streams.features import StreamedFeatures
from gpuensemble.data.streams.reading import RowBatch
from gpuensemble.distributed import forest, partitions
from gpuensemble.distributed.boosting import RemoteBooster
from gpuensemble.distributed.partitions import Opaque
from gpuensemble.distributed.session import Session
from gpuensemble.distributed.source import DaskSource, Placement

# The arguments of `fit` that have an entry for each row of X, or with "_val" of X_val.
BY_ROW = "y", "sample_weight", "offset", "groups"


class DaskFeatures(StreamedFeatures):
    """Features whose trees are grown by the workers. The client computes on its CPU."""

    source: DaskSource

    def __post_init__(self) -> None:
        self.n_jobs = 1  # Dask reads a partition on each thread

    def choose_backend(self, device: str, n_jobs: int | None) -> Backend:
        check_device(device)
        self.source.placement = Placement(device, n_jobs)
        return choose_backend("cpu", self.placeholder, n_jobs)

    def device_name(self, backend: Backend) -> str:
        return ", ".join(sorted(self.source.devices)) or backend.name

    def for_recoding(self) -> Self:
        """Workers read the codes later, and again if one of them is lost, so this is a copy."""
        parts = [
            part._replace(categorical={f: x.copy() for f, x in part.categorical.items()})
            for part in self.parts
        ]
        return replace(self, parts=parts)

    def run(self, backend: Backend, function: Callable[[Backend, Matrix], Result]) -> Result:
        session, rows = self.source.session, self._stack(np.ndarray.copy)
        result, device = session.result(
            session.submit(_run, [], self.source.placement, rows, function)
        )
        self.source.devices.add(device)
        return result

    def make_trainer(self, trainer: Callable[..., Result], *arguments: Any) -> Any:
        return RemoteBooster(self.source, trainer, *arguments)

    def grow_trees(
        self,
        backend: Backend,
        bins: Bins,
        make_grower: MakeGrower[Result],
        trees: range,
        batches: Iterable[range],
    ) -> Iterator[Result]:
        return forest.grow_trees(self.source, self.parts, bins.as_edges(), make_grower, trees)


def _run(
    placement: Placement, rows: np.ndarray, function: Callable[[Backend, Matrix], Result]
) -> tuple[Result, str]:
    with (backend := placement.backend()).active():
        return function(backend, backend.from_host(rows)), backend.name


@contextmanager
def on_cluster(arguments: dict[str, TableLike]) -> Iterator[dict[str, TableLike]]:
    """Replace Dask tables among `fit`'s arguments by sources, and Dask vectors by their values.

    All are computed in one go, so that they stem from the same results of the tasks they share.
    """
    eval_set = arguments.get("eval_set")
    sets = {} if eval_set is None else read_eval_set(eval_set)
    # The fields of each set go by as arguments with a suffix of their own.
    suffixes = {name: f" of eval_set[{name!r}]" for name in sets}
    arguments = arguments | {
        field + suffixes[name]: value
        for name, rows in sets.items()
        for field, value in rows._asdict().items()
    }
    with Session() as session:
        pieces, with_vectors = {}, set()
        for table in [name for name in arguments if name[0] == "X" and is_dask(arguments[name])]:
            X = arguments[table]
            vectors = [name + table[1:] for name in BY_ROW]
            vectors = [name for name in vectors if is_dask(arguments.get(name))]
            tables = partitions.of_table(X, table, is_alone=not vectors)
            label = delayed(_as_batch, pure=False)
            pieces[table] = [label(one, Opaque(f"partition {i}")) for i, one in enumerate(tables)]
            for name in vectors:
                pieces[name] = partitions.of_vector(arguments[name], name, X, tables)
                with_vectors.add(table)
        futures = iter(session.compute([piece for own in pieces.values() for piece in own]))
        given = dict(arguments)
        for name, own_pieces in pieces.items():
            parts = list(islice(futures, len(own_pieces)))
            if name.startswith("X"):
                given[name] = DaskSource(session, parts, DaskFeatures, name in with_vectors)
            else:
                given[name] = partitions.join(list(map(session.result, parts)))
        del futures, parts
        for name, rows in sets.items():
            own = ValidationSet(*(given.pop(field + suffixes[name]) for field in rows._fields))
            sets[name] = own._replace(X=given["X"]) if rows.X is arguments["X"] else own
        yield given | ({"eval_set": sets} if sets else {})


def _as_batch(table: TableLike, label: Opaque[str]) -> RowBatch:
    return RowBatch(label.content, table)
