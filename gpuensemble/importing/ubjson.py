"""Reading as much of Universal Binary JSON as XGBoost writes."""

import numpy as np

_NUMBERS = dict(
    zip(b"iUIlLdD", map(np.dtype, ("i1", "u1", ">i2", ">i4", ">i8", ">f4", ">f8")), strict=True)
)
_CONSTANTS = dict(zip(b"ZTF", (None, True, False), strict=True))


def decode(data: bytes) -> object:
    """Dicts, lists, strings and numbers. An array of one type is a view of the data."""
    return _Reader(data).value()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = memoryview(data), 0

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._data) - self._at:
            raise ValueError("it ends before a value does")
        self._at += size
        return self._data[self._at - size : self._at]

    def _skips(self, marker: bytes) -> bool:
        is_next = self._data[self._at : self._at + 1] == marker
        self._at += is_next
        return is_next

    def _dtype(self, marker: int) -> np.dtype:
        if marker not in _NUMBERS:
            raise ValueError(f"byte {self._at - 1} starts no value")
        return _NUMBERS[marker]

    def _size(self) -> int:
        return int.from_bytes(self._take(self._dtype(self._take(1)[0]).itemsize))

    def _text(self) -> str:
        return str(self._take(self._size()), "utf-8")

    def value(self) -> object:
        marker = self._take(1)[0]
        if marker == ord("{"):
            record = {}
            while not self._skips(b"}"):
                key = self._text()
                record[key] = self.value()
            return record
        if marker == ord("["):
            return self._array()
        if marker == ord("S"):
            return self._text()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        dtype = self._dtype(marker)
        return np.frombuffer(self._take(dtype.itemsize), dtype).item()

    def _array(self) -> np.ndarray | list[object]:
        dtype = self._dtype(self._take(1)[0]) if self._skips(b"$") else None
        if self._skips(b"#"):
            size = self._size()
            if dtype is not None:
                return np.frombuffer(self._take(size * dtype.itemsize), dtype)
            return [self.value() for _ in range(size)]
        items = []
        while not self._skips(b"]"):
            items.append(self.value())
        return items
