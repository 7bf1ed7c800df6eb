import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

from ampmigrate.results import Change
from ampmigrate.sources import WriteError, find_trees, write_changes
from tests.support.projects import snapshot, write_files

FILES = {
    "a.py": b"\xef\xbb\xbfold = 1\r\n",
    "b.py": b"# coding: latin-1\nold = '\xe9'",
    "sub/c.py": b"old\r",
}
# Calls that can meet a full disk, and how often staging and swapping FILES makes them.
CALLS = [(os, "fsync", 7), (shutil, "copystat", 6), (os, "replace", 3)]
EVERY_CALL = [
    pytest.param(module, name, index, id=f"{name}-{index}")
    for module, name, count in CALLS
    for index in range(count)
]


def renaming(folder):
    (tree,) = find_trees([folder])
    sources = map(tree.read, tree.files)
    return [Change(source, source.text.replace("old", "new")) for source in sources]


@pytest.fixture
def changes(tmp_path):
    return renaming(write_files(tmp_path, FILES))


def before_call(monkeypatch, module, name, indices, action):
    original, counter = getattr(module, name), itertools.count()

    def patched(*args, **kwargs):
        if next(counter) in indices:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(module, name, patched)


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_keeps_encoding_bom_line_ends_and_mode(changes, tmp_path):
    (tmp_path / "a.py").chmod(0o751)
    os.utime(tmp_path / "a.py", (0, 0))
    write_changes(changes)
    assert snapshot(tmp_path) == {name: old.replace(b"old", b"new") for name, old in FILES.items()}
    assert (tmp_path / "a.py").stat().st_mode & 0o777 == 0o751
    assert (tmp_path / "a.py").stat().st_mtime > 0


def test_writes_through_a_link(tmp_path):
    write_files(tmp_path, {"shared/real.py": "old\n", "project/a.txt": ""})
    (tmp_path / "project/link.py").symlink_to("../shared/real.py")
    write_changes(renaming(tmp_path / "project"))
    assert (tmp_path / "project/link.py").is_symlink()
    assert (tmp_path / "shared/real.py").read_text() == "new\n"


def test_names_every_obstacle_before_writing(changes, tmp_path):
    (tmp_path / "b.py").chmod(0o444)
    (tmp_path / "sub/c.py").write_text("edited\n")
    with pytest.raises(WriteError, match=r"b\.py: read-only\n.*c\.py: changed since it was read"):
        write_changes(changes)
    assert snapshot(tmp_path) == FILES | {"sub/c.py": b"edited\n"}


def test_names_a_read_only_folder_before_writing(changes, tmp_path):
    (tmp_path / "sub").chmod(0o555)
    with pytest.raises(WriteError, match=r"c\.py: its folder is read-only\nNothing was written"):
        write_changes(changes)
    assert snapshot(tmp_path) == FILES


def test_edit_made_during_the_write_survives(changes, tmp_path, monkeypatch):
    before_call(monkeypatch, os, "replace", [0], lambda: (tmp_path / "b.py").write_text("edited"))
    with pytest.raises(WriteError, match="changed since it was read"):
        write_changes(changes)
    assert snapshot(tmp_path) == FILES | {"b.py": b"edited"}


def test_text_that_the_encoding_cannot_hold(changes, tmp_path):
    changes[1] = Change(changes[1].source, "'中'")
    with pytest.raises(WriteError, match="cannot be encoded"):
        write_changes(changes)
    assert snapshot(tmp_path) == FILES


@pytest.mark.parametrize(("module", "name", "index"), EVERY_CALL)
def test_full_disk_leaves_everything_as_it_was(module, name, index, changes, tmp_path, monkeypatch):
    os.utime(tmp_path / "a.py", (5, 5))
    before_call(monkeypatch, module, name, [index], fill_disk)
    with pytest.raises(WriteError, match="No space left on device\nNothing was written"):
        write_changes(changes)
    assert snapshot(tmp_path) == FILES
    assert (tmp_path / "a.py").stat().st_mtime == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize(("module", "name", "index"), EVERY_CALL)
def test_signals_leave_everything_as_it_was(
    module, name, index, number, changes, tmp_path, monkeypatch
):
    # Signalling every later call as well stands for an impatient second Ctrl-C.
    before_call(monkeypatch, module, name, range(index, 99), lambda: signal.raise_signal(number))
    # Background jobs inherit an ignored SIGINT, which the writer respects.
    inherited = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(WriteError, match="Interrupted"):
            write_changes(changes)
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, inherited)
    assert snapshot(tmp_path) == FILES


def test_unexpected_exception_is_rolled_back_too(changes, tmp_path, monkeypatch):
    before_call(monkeypatch, os, "replace", [2], lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_changes(changes)
    assert snapshot(tmp_path) == FILES


def test_failed_rollback_keeps_the_original_and_says_where(changes, monkeypatch):
    before_call(monkeypatch, os, "replace", range(1, 99), fill_disk)
    with pytest.raises(WriteError, match=r"a\.py could not be restored") as caught:
        write_changes(changes)
    assert "Nothing was written" not in str(caught.value)
    assert Path(str(caught.value).rpartition("its original is ")[2]).read_bytes() == FILES["a.py"]
