"""Deep comparison of models, and files taken apart and put together as docs/format.md says."""

import json
import pickle
import zlib
from functools import cache, cached_property
from types import FunctionType

import numpy as np

import gpuensemble as ge
from gpuensemble.base.estimator import Estimator
from tests.saved.v1 import make

fitted = cache(make.fitted)

# What models work out again when they need it, besides cached properties.
CACHES = {"_predictors", "_views", "_gain_importances"}
CACHES |= {"_oof_predictions"}  # and what they leave out on purpose
KINDS = {"U": "u", "I": "i", "F": "f"}


def unpickled(model, protocol=None):
    return pickle.loads(pickle.dumps(model, protocol))


def reloaded(model, folder, **options):
    ge.save(model, folder / "model", **options)
    return ge.load(folder / "model", **options)


def state_of(thing):
    if isinstance(thing, np.random.RandomState):
        return thing.get_state(legacy=False)
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if type(thing).__name__ == "TreeArrays":
        return thing.__reduce__()[1]
    if not type(thing).__module__.startswith("gpuensemble"):
        return thing.__getstate__()
    state = {
        name: part
        for name, part in vars(thing).items()
        if name not in CACHES and not isinstance(getattr(type(thing), name, None), cached_property)
    }
    if isinstance(thing, Estimator):
        state = {
            "_categorical_mask": None,
            "_frame_labels": None,
            "_target_names": None,
            "_encoding": Estimator._encoding,
        } | state
    return dict(sorted(state.items()))


def assert_same(one, other, where="model"):
    """Every attribute at every depth, private ones too, with its type and its bits."""
    assert type(one) is type(other), where
    if isinstance(one, np.ndarray | np.generic):
        assert (one.dtype, one.shape) == (other.dtype, other.shape), where
        if one.dtype.char == "g":  # whose bytes include padding
            assert np.array_equal(one, other), where
        elif one.dtype.kind in "OT":
            assert_same(one.tolist(), other.tolist(), where)
        else:
            assert one.tobytes() == other.tobytes(), where
    elif isinstance(one, dict):
        assert_same(list(one), list(other), f"keys of {where}")
        for key, part, twin in zip(one, one.values(), other.values(), strict=True):
            assert_same(part, twin, f"{where}.{key}")
    elif isinstance(one, list | tuple):
        assert len(one) == len(other), where
        for place, pair in enumerate(zip(one, other, strict=True)):
            assert_same(*pair, f"{where}[{place}]")
    elif isinstance(one, type | FunctionType):
        assert one is other, where
    elif type(one).__module__.startswith(("gpuensemble", "sklearn", "numpy.random")):
        assert_same(state_of(one), state_of(other), where)
    else:
        assert one == other or repr(one) == repr(other) == "nan", where


def take_apart(data):
    """A file's document and its other tensors."""
    first = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:first]).items():
        if name not in ("__metadata__", "checksum", "trailer"):
            (begin, end), code = entry["data_offsets"], entry["dtype"]
            dtype = f"<{KINDS[code[0]]}{int(code[1:]) // 8}"
            tensors[name] = np.frombuffer(data[first + begin : first + end], dtype).copy()
    return json.loads(tensors.pop("document").tobytes()), tensors


def put_together(document, tensors, version=1):
    """A file whose checksum holds."""
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    tensors = tensors | {"document": np.frombuffer(text, "u1"), "checksum": np.zeros(4, "u1")}
    header, end = {"__metadata__": {"format": "gpuensemble", "version": str(version)}}, 0
    for name, tensor in tensors.items():
        code, offsets = (
            f"{tensor.dtype.kind.upper()}{8 * tensor.itemsize}",
            [end, end + tensor.nbytes],
        )
        header[name] = {"dtype": code, "shape": [tensor.size], "data_offsets": offsets}
        end += tensor.nbytes
    head = json.dumps(header, separators=(",", ":")).encode()
    body = b"".join(tensor.tobytes() for tensor in tensors.values())
    return sealed(len(head).to_bytes(8, "little") + head + body)


def sealed(data):
    return bytes(data[:-4]) + zlib.crc32(data[:-4]).to_bytes(4, "little")
