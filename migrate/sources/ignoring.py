"""Git's ignore rules, as they apply inside one folder."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from .contents import is_source, read_file
from .lexing import split_lines

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# pathspec lets a pattern match everything below a folder too, so that "!docs/" would bring back
# files that Git still ignores. Ending both patterns and paths with this mark makes matches exact.
_END = "\0"


@dataclass(frozen=True)
class _IgnoreFile:
    prefix_length: int
    for_files: GitIgnoreSpec
    for_folders: GitIgnoreSpec


@dataclass
class _Repository:
    top: str

    def tracks(self, path: str) -> bool:
        """Git's index has each path after a byte that holds its length, and before a NUL."""
        name = os.fsencode(os.path.relpath(path, self.top).replace(os.sep, "/"))
        return bytes([len(name) % 256]) + name + b"\0" in self._index

    @cached_property
    def _index(self) -> bytes:
        try:
            return read_file(Path(self.top, ".git", "index"))
        except OSError:
            return b""


@dataclass(frozen=True)
class IgnoreRules:
    """The nearest ignore file comes first."""

    ignore_files: tuple[_IgnoreFile, ...] = ()
    repository: _Repository | None = None

    def inside(self, folder: str, names: Container[str]) -> IgnoreRules:
        """The rules in a subfolder that holds `names`."""
        ignore_files, repository = self.ignore_files, self.repository
        if ".git" in names:
            # A nested repository is not subject to the rules of the one around it.
            ignore_files = _load(folder, ".git/info/exclude")
            repository = _Repository(folder)
        if ".gitignore" in names:
            ignore_files = _load(folder, ".gitignore") + ignore_files
        return IgnoreRules(ignore_files, repository)

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        for each in self.ignore_files:
            spec = each.for_folders if is_folder else each.for_files
            relative = path[each.prefix_length :].replace(os.sep, "/")
            verdict = spec.check_file(relative + _END).include
            if verdict is not None:
                return verdict and (is_folder or not self._is_tracked_source(path))
        return False

    def _is_tracked_source(self, path: str) -> bool:
        """Many projects ignore `*.ipynb` and commit a few notebooks all the same."""
        repository = self.repository
        return bool(repository and is_source(path) and repository.tracks(path))


def _load(folder: str, name: str) -> tuple[_IgnoreFile, ...]:
    try:
        text = read_file(Path(folder, name)).decode("utf-8-sig", "surrogateescape")
    except OSError:
        return ()
    lines = [re.sub(r"(?<!\\) +$", "", line) for line in split_lines(text)]
    patterns = [line for line in lines if line.strip("!/") and not line.startswith("#")]
    if not patterns:
        return ()
    for_files = _compile([pattern for pattern in patterns if not pattern.endswith("/")])
    return (_IgnoreFile(len(os.path.join(folder, "")), for_files, _compile(patterns)),)


def _compile(patterns: list[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # Slow to import, and many trees have no rules.

    def is_valid(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):
            return False  # Git passes over a malformed pattern.
        return True

    # A banner such as "****** data ******" would take pathspec's expression for ever.
    patterns = [re.sub(r"(?<!\\)\*{3,}", "**", pattern) for pattern in patterns]
    lines = [re.sub(r"/\*\*$", "/**/*", pattern.rstrip("/")) + _END for pattern in patterns]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # `re` remarks on "[[" and "||" in a set.
        return GitIgnoreSpec.from_lines(list(filter(is_valid, lines)))
