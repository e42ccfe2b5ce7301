"""`save` and `load` on objects in place of paths."""

import gzip
import io

import pytest

import gpuensemble as ge
from tests.saved.v1 import make
from tests.saving_support import assert_same


class Trickle(io.RawIOBase):
    """Like a pipe: it cannot seek, and takes or gives a few bytes a call."""

    def __init__(self):
        self.data = bytearray()

    def readable(self):
        return True

    writable = readable

    def write(self, data):
        self.data += data[:7]
        return len(data[:7])

    def readinto(self, buffer):
        n = min(7, len(buffer), len(self.data))
        buffer[:n], self.data = self.data[:n], self.data[n:]
        return n


@pytest.fixture(scope="module")
def model():
    return ge.load(make.FOLDER / "softmax.gem")


def test_an_object_gets_the_bytes_of_a_file(model, tmp_path):
    ge.save(model, tmp_path / "model")
    ge.save(model, buffer := io.BytesIO())
    ge.save(model, pipe := Trickle())
    assert buffer.getvalue() == pipe.data == (tmp_path / "model").read_bytes()
    assert_same(ge.load(pipe), model)
    assert not pipe.closed
    with pytest.raises(ValueError, match=r"seek\(0\)"):
        ge.load(buffer)


def test_an_object_is_used_from_its_position(model, tmp_path):
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        file.write(b"head")
        ge.save(model, file)
    with gzip.open(tmp_path / "model.gz") as file:
        assert file.read(4) == b"head"
        assert_same(ge.load(file), model)


def test_faults_are_named(model):
    ge.save(model, buffer := io.BytesIO())
    with pytest.raises(ValueError, match="The file object is truncated"):
        ge.load(io.BytesIO(buffer.getvalue()[:-9]))
    for wrong in (io.StringIO(), 3):
        with pytest.raises(TypeError, match="binary mode"):
            ge.save(model, wrong)
        with pytest.raises(TypeError, match="binary mode"):
            ge.load(wrong)
