"""A save replaces a file whole, or not at all."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

import gpuensemble as ge
from tests.backends.cpu.test_processes import ROOT, linux_only
from tests.saved.v1 import make

pytestmark = linux_only
OLD = b"the old file"
SOURCE = make.FOLDER / "softmax.gem"


@pytest.fixture(scope="module")
def model():
    return ge.load(SOURCE)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").write_bytes(OLD)
    return tmp_path / "model"


def test_a_full_disk_leaves_the_old_file_and_no_other(model, path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            ge.save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == OLD
    assert list(path.parent.iterdir()) == [path]


def test_a_kill_in_mid_write_leaves_the_old_file(path):
    # The signal for a file that has grown too large comes with part of it written.
    code = f"""
import os, resource, signal, gpuensemble as ge
model = ge.load({str(SOURCE)!r})
signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
ge.save(model, {str(path)!r})"""
    done = subprocess.run([sys.executable, "-B", "-c", code], cwd=ROOT, timeout=120)
    assert done.returncode == -signal.SIGKILL
    assert path.read_bytes() == OLD
    assert [draft.stat().st_size for draft in path.parent.glob(".model.*.tmp")] == [1000]


def test_the_draft_is_whole_and_synced_before_it_takes_the_name(model, path, monkeypatch):
    def interrupt(descriptor):
        (draft,) = path.parent.glob(".*")
        ge.load(draft)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ge.save(model, path)
    assert path.read_bytes() == OLD
    assert list(path.parent.iterdir()) == [path]


def test_a_file_that_windows_holds_open_stays_and_is_named(model, path, monkeypatch):
    def deny(draft, target):
        raise PermissionError(errno.EACCES, "Access is denied", draft, 5, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", deny)
        with pytest.raises(PermissionError, match=r"unchanged.*open.*Close it") as caught:
            ge.save(model, path)
    assert caught.value.filename == str(path)
    assert path.read_bytes() == OLD
    assert list(path.parent.iterdir()) == [path]
    ge.save(model, path)
    assert type(ge.load(path)) is type(model)


def test_permissions_are_the_old_files_or_the_umasks(model, path):
    path.chmod(0o604)
    new, before = path.with_name("n" * 255), os.umask(0o027)
    try:
        ge.save(model, path)
        ge.save(model, str(new))
    finally:
        os.umask(before)
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, new)] == [0o604, 0o640]


def test_a_links_target_is_replaced(model, path):
    link = path.parent / "elsewhere" / "link"
    link.parent.mkdir()
    link.symlink_to("../model")
    ge.save(model, link)
    assert link.is_symlink()
    assert type(ge.load(path)) is type(model)


def test_what_is_not_a_file_is_not_replaced(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        ge.save(model, tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        ge.save(model, tmp_path)
    assert not list(tmp_path.parent.glob(".*.tmp"))
    with pytest.raises(FileNotFoundError, match="absent"):
        ge.save(model, tmp_path / "absent" / "model")
