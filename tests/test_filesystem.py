"""Windows' refusal to replace or delete an open file. It is real on Windows, and imitated elsewhere."""

import os
import sys
from pathlib import Path

import pytest

from fei import filesystem
from fei.errors import CannotWrite


@pytest.fixture
def reader(tmp_path, monkeypatch):
    """An open file that holds "old"."""
    (path := tmp_path / "last.fei").write_text("old")

    def refusing(method):
        def change(*arguments, **options):
            if path in arguments and not file.closed:
                error = PermissionError(13, "Access is denied")
                error.winerror = 5
                raise error
            return method(*arguments, **options)

        return change

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", refusing(Path.replace))
        monkeypatch.setattr(Path, "unlink", refusing(Path.unlink))
    with path.open() as file:
        yield file


def write(path):
    filesystem.write_text(path, "new\n")


@pytest.mark.parametrize(("change", "left"), [(write, [b"new\n"]), (filesystem.remove, [])])
def test_a_change_waits_for_a_reader(reader, tmp_path, monkeypatch, change, left):
    monkeypatch.setattr(filesystem.time, "sleep", lambda seconds: reader.close())
    change(Path(reader.name))
    assert reader.closed
    assert [path.read_bytes() for path in tmp_path.iterdir()] == left


@pytest.mark.parametrize("change", [write, filesystem.remove])
def test_a_file_that_stays_open_is_kept_and_named(reader, tmp_path, monkeypatch, change):
    monkeypatch.setattr(filesystem.time, "sleep", (waits := []).append)
    with pytest.raises(CannotWrite, match=r"last\.fei.*another program has the file open"):
        change(Path(reader.name))
    assert sum(waits) == pytest.approx(10)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_other_errors_do_not_wait(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "replace", fail)
    monkeypatch.setattr(filesystem.time, "sleep", pytest.fail)
    with pytest.raises(CannotWrite, match=r"No space left on device\.$"):
        write(tmp_path / "last.fei")
    assert not any(tmp_path.iterdir())


def test_the_cache_needs_no_user_id_on_windows(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)  # as Windows reports every folder
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.delattr(os, "getuid", raising=False)
        assert filesystem.is_private(tmp_path)
