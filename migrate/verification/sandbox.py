"""Builds the folder that a run works in: the file system as seen from one version of the project.

The project lies at its own path below the sandbox, so that `../data` is found. Code and small
files are copies. Everything else is a link, which the run replaces with a copy before it writes.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path

from ..sources.foreign import has_skipped_name, is_environment

_SMALL_FILE_BYTES = 1 << 20
_SMALL_FOLDER_ENTRIES = 1000
_COPIED_BYTES = 128 << 20
_COPIED_ENTRIES = 20_000
_SPECIAL_FOLDERS = ("dev", "proc", "sys")


class Sandbox:
    def __init__(self, top: Path, project: Path, code: Iterable[Path], cwd: Path) -> None:
        self.top = top
        self._project = project
        self._code = set(code)
        self._folders = {project, cwd}.union(*(p.parents for p in (project, cwd, *self._code)))
        self._bytes_left = self._entries_left = 0

    def path_of(self, path: Path) -> Path:
        return self.top / path.relative_to(path.anchor)

    def argument(self, text: str) -> str:
        """Moves an absolute path, alone or after `=`, into the sandbox."""
        name, equals, value = ("", "", text) if text.startswith("/") else text.partition("=")
        first = value.split("/")[1] if value.startswith("/") else ""
        if not first or first in _SPECIAL_FOLDERS or not os.path.isdir(f"/{first}"):
            return text
        return f"{name}{equals}{self.top}{value}"

    def build(self, differences: Mapping[Path, bytes | str | None]) -> None:
        """Start afresh, so that no run sees what another wrote."""
        if self.top.exists():
            shutil.rmtree(self.top)
        self._bytes_left, self._entries_left = _COPIED_BYTES, _COPIED_ENTRIES
        self._mirror(Path(self._project.anchor))
        for path in differences:
            if (copy := self.path_of(path)).is_symlink() or copy.is_file():
                copy.unlink()
        for path, content in differences.items():
            if content is not None:
                self._write(path, content)

    def _write(self, path: Path, content: bytes | str) -> None:
        copy = self.path_of(path)
        if copy.parent.resolve() != copy.parent:
            raise OSError(f"{path.parent} is a link now, and was a folder in the other version")
        if copy.is_dir():
            shutil.rmtree(copy)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            copy.symlink_to(self.argument(content))
            return
        copy.write_bytes(content)
        if os.access(path, os.X_OK):
            copy.chmod(0o755)

    def _mirror(self, folder: Path) -> None:
        self.path_of(folder).mkdir()
        is_inside = folder.is_relative_to(self._project)
        try:
            paths = sorted(folder.iterdir())
        except PermissionError:
            paths = [each for each in self._folders if each.parent == folder and each != folder]
        for path in paths:
            copy = self.path_of(path)
            self._entries_left -= is_inside
            if path.name == "__pycache__":
                continue
            if os.path.islink(path) and path not in self._code:
                copy.symlink_to(self.path_of(Path(os.path.realpath(path))))
            elif os.path.isdir(path) and (
                path in self._folders or (is_inside and self._fits(path))
            ):
                self._mirror(path)
            elif is_inside and os.access(path, os.R_OK) and self._takes_copy(path):
                shutil.copy2(path, copy)
            else:
                copy.symlink_to(path)

    def _takes_copy(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if path in self._code or path.suffix == ".py":
            return True
        size = path.stat().st_size
        if size > min(_SMALL_FILE_BYTES, self._bytes_left) or self._entries_left < 0:
            return False
        self._bytes_left -= size
        return True

    def _fits(self, folder: Path) -> bool:
        """A folder is mirrored whole or not at all, since `os.walk` does not enter links."""
        if has_skipped_name(folder.name) or is_environment(folder):
            return False
        if folder.parent not in self._folders:
            return True
        limit = max(0, min(_SMALL_FOLDER_ENTRIES, self._entries_left))
        names = (name for _, folders, files in os.walk(folder) for name in folders + files)
        return len(list(islice(names, limit + 1))) <= limit
