"""A model as a list of objects that refer only to earlier ones. The last is the model."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gpuensemble.base.estimator import Estimator
from gpuensemble.io import foreign, randomness
from gpuensemble.io.arrays import Packed, pack
from gpuensemble.io.code import Absent, AbsentLoss, code_named, name_of
from gpuensemble.io.container import DOCUMENT, RefusedError
from gpuensemble.io.estimators import read_estimator, write_estimator
from gpuensemble.io.fields import Fields, Record
from gpuensemble.io.members import is_fitted
from gpuensemble.io.values import MAX_DEPTH, read_value, write_value
from gpuensemble.io.versions import Tensors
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


class Writer:
    def __init__(self, trusted: set[str]) -> None:
        self.left_out: set[str] = set()
        self.untrusted: set[str] = set()
        self._trusted, self._nesting = trusted, _Nesting()
        self._objects: list[Record] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id; the object stays alive
        self._parts: list[list[int]] = [[]]  # of each object that is being written

    def tensors_of(self, model: Any) -> Tensors:
        if not isinstance(model, Estimator):
            raise TypeError(
                f"save takes one of gpuensemble's estimators; got {name_of(model)}. Of a pipeline "
                "or a search, pass the fitted estimator inside."
            )
        model._check_fitted()
        self.member(model)
        tensors: Tensors = {}

        def describe(part: Any) -> Any:
            if isinstance(part, np.generic):
                return part.item()
            return (part if isinstance(part, Packed) else pack(part)).described(tensors)

        text = json.dumps(
            {"objects": self._objects}, separators=(",", ":"), allow_nan=False, default=describe
        )
        return tensors | {DOCUMENT: np.frombuffer(text.encode(), np.uint8)}

    def warnings(self) -> list[str]:
        messages = []
        if self.left_out:
            messages.append(
                f"The file leaves out {', '.join(sorted(self.left_out))}. The loaded model "
                "predicts the same without them; set them again before another fit."
            )
        if not self.untrusted <= self._trusted:
            messages.append(
                "The file holds types that skops does not trust, so it opens only with "
                f"load(path, trusted={sorted(self.untrusted)}), where those can be imported. "
                "Give save the same list to accept that."
            )
        return messages

    def member(self, thing: Any, must_equal: bool = False) -> Record:
        """A reference to an object, which is written the first time."""
        if id(thing) not in self._numbers:
            if len(self._parts) > MAX_DEPTH:
                raise ValueError(f"Estimators are nested more than {MAX_DEPTH} deep.")
            self._parts.append([])
            if isinstance(thing, Estimator):
                record = write_estimator(thing, self)
            elif randomness.is_known(thing):
                record = randomness.write(thing, self)
            else:
                record = foreign.write(thing, self, must_equal)
            self._nesting.add(self._parts.pop())
            self._numbers[id(thing)] = len(self._objects), thing
            self._objects.append(record)
        number = self._numbers[id(thing)][0]
        self._parts[-1].append(number)
        return {"object": number}

    def value(self, value: Any) -> Any:
        """Fitted state, of which nothing may be lost."""
        return write_value(value, lambda thing, depth: self.member(thing, must_equal=True))

    def parameter(self, value: Any, where: str) -> Any:
        """What only a fit uses, so that code can be left out."""

        def other(thing: Any, depth: int) -> Any:
            is_estimator = hasattr(thing, "get_params") and not isinstance(thing, type)
            if is_estimator or randomness.is_known(thing):
                return self.member(thing)
            if isinstance(thing, os.PathLike):
                return os.fsdecode(thing)
            if isinstance(thing, Collection) and not isinstance(thing, str | bytes):
                plain = dict(thing) if isinstance(thing, Mapping) else list(thing)
                return write_value(plain, other, depth + 1)
            is_code = callable(thing) or isinstance(thing, CustomLoss | Iterator)
            if isinstance(thing, str | bytes) or not (is_code or hasattr(thing, "split")):
                return self.member(thing)
            name = name_of(thing)
            if not isinstance(thing, Absent) and code_named(name) is not thing:
                self.left_out.add(f"{where} ({name})")
            return {"loss" if isinstance(thing, CustomLoss) else "code": name}

        return write_value(value, other)


class Reader:
    def __init__(self, tensors: Tensors, trusted: set[str], allow_skops: bool) -> None:
        self.tensors, self._trusted, self._allow_skops = tensors, trusted, allow_skops
        self._objects: list[Any] = []
        self._parts: list[int] = []  # of the object that is being read

    def model_of(self, document: Any) -> Estimator:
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
                thing = read_estimator(fields)
            nesting.add(self._parts)
            self._objects.append(thing)
        whole.require(isinstance(thing, Estimator) and is_fitted(thing), "there is no fitted model")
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

    def value(self, data: Any) -> Any:
        return read_value(data, self.tensors, self._other)

    def _other(self, tag: str, content: Any) -> Any:
        if tag == "object" and type(content) is int and 0 <= content < len(self._objects):
            self._parts.append(content)
            return self._objects[content]
        if tag in ("code", "loss") and type(content) is str:
            return AbsentLoss(content) if tag == "loss" else code_named(content)
        raise ValueError(f"a value has the tag {tag!r}, with content that does not fit it")
