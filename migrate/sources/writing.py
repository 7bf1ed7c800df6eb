"""Writes every change, or none."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..results import Change


class WriteError(Exception):
    """The message says what went wrong and what state the files are in."""


@dataclass
class _Replacement:
    path: Path
    old: bytes
    new: bytes
    staged: Path | None = None
    backup: Path | None = None
    attempted: bool = False


def write_changes(changes: Iterable[Change]) -> None:
    """Stage each new file and a backup beside the original, then swap them in by renaming.

    A rename needs no free space, so the swap can be undone even on a full disk.
    """
    replacements = [_prepare(change) for change in changes]
    problems = [f"{each.path}: {problem}" for each in replacements if (problem := _obstacle(each))]
    if problems:
        raise WriteError("\n".join([*problems, "Nothing was written."]))
    with _deferred_signals() as interrupted:
        try:
            for step in (_stage, _swap):
                for replacement in replacements:
                    _run(step, replacement)
                    if interrupted():
                        raise WriteError("Interrupted.")
        except BaseException as error:
            stranded = _roll_back(replacements)
            if not stranded and not isinstance(error, WriteError):
                raise
            outcome = stranded or ["Nothing was written."]
            raise WriteError("\n".join([str(error), *outcome])) from error
        finally:
            _remove_temporary_files(replacements)


def _prepare(change: Change) -> _Replacement:
    source = change.source
    try:
        new = source.encode(change.text)
    except UnicodeEncodeError as error:
        problem = f"{source.path}: the new text cannot be encoded as {source.encoding}"
        raise WriteError(f"{problem}\nNothing was written.") from error
    # Replacing the file behind a link keeps the link.
    return _Replacement(source.path.resolve(), source.encode(source.text), new)


def _obstacle(replacement: _Replacement) -> str | None:
    path = replacement.path
    try:
        if path.read_bytes() != replacement.old:
            return "changed since it was read"
        # A rename would succeed regardless, and os.access always says yes to root.
        if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK):
            return "read-only"
    except OSError as error:
        return error.strerror or str(error)
    return None


def _run(step: Callable[[_Replacement], None], replacement: _Replacement) -> None:
    try:
        step(replacement)
    except OSError as error:
        raise WriteError(f"{replacement.path}: {error.strerror or error}") from error


def _stage(replacement: _Replacement) -> None:
    path = replacement.path
    replacement.staged = _temporary_beside(path, ".new")
    _fill(replacement.staged, replacement.new, like=path)
    os.utime(replacement.staged)
    replacement.backup = _temporary_beside(path, ".old")
    _fill(replacement.backup, replacement.old, like=path)


def _temporary_beside(path: Path, suffix: str) -> Path:
    descriptor, name = tempfile.mkstemp(suffix, ".ampmigrate-", path.parent)
    os.close(descriptor)
    return Path(name)


def _fill(path: Path, data: bytes, *, like: Path) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())  # Some file systems report a full disk only here.
    original = like.stat()
    if hasattr(os, "chown"):
        # Anyone may set one of their own groups; only root may give a file away.
        with suppress(OSError):
            os.chown(path, -1, original.st_gid)
            os.chown(path, original.st_uid, -1)
    shutil.copystat(like, path)


def _swap(replacement: _Replacement) -> None:
    assert replacement.staged
    if problem := _obstacle(replacement):
        raise WriteError(f"{replacement.path}: {problem}")
    replacement.attempted = True
    os.replace(replacement.staged, replacement.path)


def _roll_back(replacements: list[_Replacement]) -> list[str]:
    """Return a line for each file that could not be restored."""
    stranded = []
    for each in replacements:
        if each.attempted and each.staged and each.backup and not each.staged.exists():
            try:
                os.replace(each.backup, each.path)
            except OSError:
                stranded.append(f"{each.path} could not be restored; its original is {each.backup}")
                each.backup = None
    return stranded


def _remove_temporary_files(replacements: list[_Replacement]) -> None:
    for each in replacements:
        for path in filter(None, (each.staged, each.backup)):
            with suppress(OSError):
                path.unlink()


@contextmanager
def _deferred_signals() -> Iterator[Callable[[], bool]]:
    """Note requests to stop rather than act on them, so that none can cut a rollback short."""
    received: list[int] = []
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, lambda got, _: received.append(got))
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
