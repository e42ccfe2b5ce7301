"""NumPy's generators and scikit-learn's splitters, which parameters may hold."""

import inspect
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
from sklearn import model_selection

from gpuensemble.io.fields import Fields, Record, Writer

_GENERATORS = {"RandomState": np.random.RandomState, "Generator": np.random.Generator}
_ALGORITHMS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
_SPLITTERS = (
    *("GroupKFold", "GroupShuffleSplit", "KFold", "LeaveOneGroupOut", "LeaveOneOut"),
    *("LeavePGroupsOut", "LeavePOut", "PredefinedSplit", "RepeatedKFold"),
    *("RepeatedStratifiedKFold", "ShuffleSplit", "StratifiedGroupKFold", "StratifiedKFold"),
    *("StratifiedShuffleSplit", "TimeSeriesSplit"),
)
# What a splitter's constructor may be given, but for a list of folds.
_SETTING = Number | np.bool_ | np.random.RandomState | np.random.Generator | None
TYPES = (*_GENERATORS, *_SPLITTERS)
# The words of a Mersenne Twister's state, and of Philox's buffer.
TWISTER_WORDS, PHILOX_WORDS = 624, 4


def is_known(thing: object) -> bool:
    kind = type(thing)
    if kind in _GENERATORS.values():
        return _state(thing)["bit_generator"] in _ALGORITHMS
    return kind.__name__ in _SPLITTERS and kind is getattr(model_selection, kind.__name__)


def _state(generator: Any) -> Mapping[str, object]:
    if isinstance(generator, np.random.RandomState):
        return dict(generator.get_state(legacy=False))
    return generator.bit_generator.state


def write(thing: object, writer: Writer) -> Record:
    tag = type(thing).__name__
    if tag in _GENERATORS:
        return {"type": tag, "state": writer.value(_state(thing))}
    # A splitter that repeats another keeps that one's arguments apart.
    held = getattr(thing, "cvargs", {}) | vars(thing)
    names = inspect.signature(type(thing)).parameters
    parameters = {name: writer.parameter(held[name], f"{tag}.{name}") for name in names}
    return {"type": tag, "parameters": parameters}


def read(fields: Fields) -> object:
    tag = fields.choice("type", TYPES)
    if tag in _SPLITTERS:
        parameters = {k: fields.reader.value(v) for k, v in fields.raw("parameters", dict).items()}
        for name, value in parameters.items():
            is_folds = isinstance(value, np.ndarray) and value.dtype.kind == "i"
            is_sound = is_folds if name == "test_fold" else isinstance(value, _SETTING)
            fields.require(is_sound, f"{name} is bad")
        return getattr(model_selection, tag)(**parameters)
    state = fields.value("state", dict)
    fields.require(state["bit_generator"] in _ALGORITHMS, "the algorithm is unknown")
    parts = [*(state | {"state": 0}).values(), *state["state"].values()]
    fields.require(set(map(type, parts)) <= {str, int, float, np.ndarray}, "state is bad")
    # NumPy indexes with these two as it gets them.
    is_within = 0 <= state["state"].get("pos", 0) <= TWISTER_WORDS
    fields.require(is_within and 0 <= state.get("buffer_pos", 0) <= PHILOX_WORDS, "state is bad")
    generator: Any = _GENERATORS[tag](getattr(np.random, state["bit_generator"])(0))
    if isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
    return generator
