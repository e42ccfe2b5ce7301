"""Predictions for no rows, which have a shape and a dtype but need no kernel."""

from gpuensemble.aliases import Array
from gpuensemble.backends.portable.backend import PortableBackend
from gpuensemble.backends.protocol.backend import Backend
from gpuensemble.backends.protocol.predict import Nodes, Predictor


class EmptyBackend(PortableBackend):
    """Array operations on the device of another backend."""

    def __init__(self, home: Backend) -> None:
        self.xp, self.device, self.name = home.xp, home.device, home.name
        vars(self).update(active=home.active, from_host=home.from_host, to_host=home.to_host)

    def predictor(self, nodes: Nodes) -> Predictor:
        return EmptyPredictor()


class EmptyPredictor:
    def add(self, backend: Backend, X: Array, raw: Array, first: int, stop: int) -> None:
        pass

    def leaves(self, backend: Backend, X: Array, first: int, stop: int) -> Array:
        return backend.xp.empty((0, stop - first), dtype=backend.xp.int32, device=backend.device)
