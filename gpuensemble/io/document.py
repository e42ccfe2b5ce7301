"""A file's document: a list of objects that refer only to earlier ones. The last is the model."""

import json
import os
from collections.abc import Collection, Iterator, Mapping

import numpy as np
from sklearn.exceptions import NotFittedError

from gpuensemble.aliases import EstimatorLike
from gpuensemble.base import parameters as valid
from gpuensemble.base import sklearn_private
from gpuensemble.base.estimator import Estimator
from gpuensemble.io import estimators, foreign, randomness
from gpuensemble.io.arrays import Packed, Tensors, pack
from gpuensemble.io.code import Absent, AbsentLoss, code_named, name_of
from gpuensemble.io.container import DOCUMENT
from gpuensemble.io.fields import Fields, Reader, Record, RefusedError, Writer
from gpuensemble.io.values import MAX_DEPTH, read_value, write_value
from gpuensemble.objectives.custom import CustomLoss

# Objects that refer to one another twice over could take 2**depth steps to predict.
MOST_REPEATS = 100_000


class _Nesting:
    """How deep each object goes, and how many it stands for if shared ones count each time."""

    def __init__(self) -> None:
        self._depths: list[int] = []
        self._counts: list[int] = []

    def add(self, parts: list[int]) -> None:
        self._depths.append(1 + max((self._depths[part] for part in parts), default=0))
        self._counts.append(1 + sum(self._counts[part] for part in parts))
        if self._depths[-1] > MAX_DEPTH or self._counts[-1] > len(self._counts) + MOST_REPEATS:
            raise ValueError(
                f"Estimators are nested more than {MAX_DEPTH} deep, or shared more than "
                f"{MOST_REPEATS:,} times."
            )


class FileWriter(Writer):
    is_file = True

    def __init__(self, trusted: set[str]) -> None:
        self._left_out: set[str] = set()
        self._untrusted: set[str] = set()
        self._trusted, self._nesting = trusted, _Nesting()
        self._objects: list[Record] = []
        self._numbers: dict[int, tuple[int, object]] = {}  # by id; the object stays alive
        self._parts: list[list[int]] = [[]]  # of each object that is being written

    def tensors_of(self, model: object) -> Tensors:
        if valid.is_estimator(model):
            self.value(model)
        if not any("fitted" in record for record in self._objects):
            raise TypeError(
                "save takes one of gpuensemble's estimators, or a pipeline or the like around "
                f"one; got {name_of(model)}."
            )
        tensors: Tensors = {}

        def store(tensor: np.ndarray) -> str:
            tensors[name := str(len(tensors))] = np.ascontiguousarray(tensor)
            return name

        def describe(part: np.generic | np.ndarray | Packed) -> object:
            if isinstance(part, np.generic):
                return part.item()
            return (part if isinstance(part, Packed) else pack(part)).entry(store)

        holders = self._objects[-1:] if isinstance(model, Estimator) else self._objects
        if not any(record.get("fitted") for record in holders):
            raise NotFittedError(f"This {type(model).__name__} is not fitted yet. Call fit first.")
        document = {"objects": self._objects}
        text = json.dumps(document, separators=(",", ":"), allow_nan=False, default=describe)
        return tensors | {DOCUMENT: np.frombuffer(text.encode(), np.uint8)}

    def warnings(self) -> Iterator[str]:
        if self._left_out:
            yield (
                f"The file leaves out {', '.join(sorted(self._left_out))}. The loaded model "
                "predicts the same without them; set them again before another fit."
            )
        if not self._untrusted <= self._trusted:
            yield (
                "The file holds types that skops does not trust, so it opens only with "
                f"load(path, trusted={sorted(self._untrusted)}), where those can be imported. "
                "Give save the same list to accept that."
            )

    def packed(self, array: np.ndarray) -> Packed:
        return pack(array)

    def value(self, value: object) -> object:
        return write_value(value, lambda thing, _: self._refer(thing, not hasattr(thing, "fit")))

    def parameter(self, value: object, where: str) -> object:
        def other(thing: object, depth: int) -> object:
            is_estimator = hasattr(thing, "get_params") and not isinstance(thing, type)
            if is_estimator or randomness.is_known(thing) or isinstance(thing, str | bytes):
                return self._refer(thing)
            if isinstance(thing, os.PathLike):
                return os.fsdecode(thing)
            if isinstance(thing, Collection):
                plain = dict(thing) if isinstance(thing, Mapping) else list(thing)
                return write_value(plain, other, depth + 1)
            is_code = callable(thing) or isinstance(thing, CustomLoss | Iterator)
            if not is_code and not hasattr(thing, "split"):
                return self._refer(thing)
            name = name_of(thing)
            if not isinstance(thing, Absent) and code_named(name) is not thing:
                self._left_out.add(f"{where} ({name})")
            return {"loss" if isinstance(thing, CustomLoss) else "code": name}

        return write_value(value, other)

    def _refer(self, thing: object, must_equal: bool = False) -> Record:
        """A reference to an object, which is written the first time."""
        if id(thing) not in self._numbers:
            if len(self._parts) > MAX_DEPTH:
                raise ValueError(f"Estimators are nested more than {MAX_DEPTH} deep.")
            self._parts.append([])
            if isinstance(thing, Estimator):
                record = self._write_estimator(thing)
            elif randomness.is_known(thing):
                record = randomness.write(thing, self)
            else:
                record, untrusted = foreign.write(thing, self, must_equal)
                self._untrusted.update(untrusted)
            self._nesting.add(self._parts.pop())
            self._numbers[id(thing)] = len(self._objects), thing
            self._objects.append(record)
        self._parts[-1].append(number := self._numbers[id(thing)][0])
        return {"object": number}

    def _write_estimator(self, model: Estimator) -> Record:
        if estimators.tag_of(type(model)) is None:
            raise TypeError(
                f"{name_of(model)} cannot be saved: a subclass is code, and a file holds none. Use "
                "gpuensemble's own class, or pickle."
            )
        record, others = estimators.write(model, self)
        names = others.keys() - sklearn_private.SETTINGS
        self._left_out |= {f"{record['type']}.{name}" for name in names}
        return record | sklearn_private.get_settings(model)


class FileReader(Reader):
    is_file = True

    def __init__(self, tensors: Tensors, trusted: set[str], allow_skops: bool) -> None:
        self._tensors, self._trusted, self._allow_skops = tensors, trusted, allow_skops
        self._objects: list[object] = []
        self._parts: list[int] = []  # of the object that is being read

    def model_of(self, document: Record) -> EstimatorLike:
        whole, nesting = Fields(document, self, "document"), _Nesting()
        records = whole.records("objects", least=1)
        archives = self._audit(records)
        for number, fields in enumerate(records):
            self._parts = []
            if number in archives:
                thing = foreign.read(fields, archives.pop(number), self._trusted)
            elif fields.raw("type") in randomness.TYPES:
                thing = randomness.read(fields)
            else:
                thing = estimators.read(fields, {})
                output = fields.raw("output", str) if fields.has("output") else None
                sklearn_private.set_settings(thing, output, fields.raw("requests", dict))
            nesting.add(self._parts)
            self._objects.append(thing)
        holders = [fields] if isinstance(thing, Estimator) else records
        is_model = valid.is_estimator(thing) and any(one.has("fitted") for one in holders)
        whole.require(is_model, "there is no fitted model")
        return thing

    def _audit(self, records: list[Fields]) -> dict[int, bytes]:
        """The archives of skops by their objects' numbers, if all their types are trusted."""
        archives, needed = {}, set()
        for number, fields in enumerate(records):
            if fields.raw("type", str) == foreign.TAG:
                if not self._allow_skops:
                    raise RefusedError(
                        f"holds an object of another library, {fields.raw('class', str)[:200]!r}, "
                        "and allow_skops is False."
                    )
                archives[number], names = foreign.read_archive(fields)
                needed.update(names)
        if not needed <= self._trusted:
            raise RefusedError(
                "has members of other libraries with types that skops does not trust. If you "
                f"trust the file's source, pass trusted={sorted(needed)}."
            )
        return archives

    def tensor(self, reference: str) -> np.ndarray:
        """It is taken out of the file's, so that each serves once."""
        return self._tensors.pop(reference)

    def value(self, data: object) -> object:
        return read_value(data, self, self._other)

    def _other(self, tag: str, content: object) -> object:
        if tag == "object" and type(content) is int and 0 <= content < len(self._objects):
            self._parts.append(content)
            return self._objects[content]
        if tag in ("code", "loss") and type(content) is str:
            return AbsentLoss(content) if tag == "loss" else code_named(content)
        raise ValueError(f"a value has the tag {tag!r}, with content that does not fit it")
