"""Lists the files of a project without opening them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from .contents import is_source
from .foreign import has_skipped_name, is_foreign
from .ignoring import IgnoreRules


def walk(top: Path, *, recursive: bool = True) -> Iterator[os.DirEntry[str]]:
    """Yield the files under `top` that are not skipped.

    Like Git, this does not enter links to folders: they tend to lead to data sets, or in circles.
    """
    start = str(top)
    pending = [(start, IgnoreRules())]
    while pending:
        folder, outer_rules = pending.pop()
        entries = _entries(folder)
        if folder != start and is_foreign(folder, entries):
            continue
        rules = outer_rules.inside(folder, entries)
        for name, entry in entries.items():
            if has_skipped_name(name):
                continue
            if entry.is_dir(follow_symlinks=False):
                if recursive and not rules.ignores(entry.path, is_folder=True):
                    pending.append((entry.path, rules))
            elif _is_file(entry) and not rules.ignores(entry.path, is_folder=False):
                yield entry


def reaches(top: Path, folder: Path) -> bool:
    """Whether a walk from `top` enters `folder`."""
    if not folder.is_relative_to(top):
        return False
    current = str(top)
    names = _entries(current)
    rules = IgnoreRules()
    for name in folder.relative_to(top).parts:
        rules = rules.inside(current, names)
        current = os.path.join(current, name)
        if has_skipped_name(name) or rules.ignores(current, is_folder=True):
            return False
        names = _entries(current)
        if is_foreign(current, names):
            return False
    return True


def _entries(folder: str) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry for entry in entries}
    except OSError:
        return {}


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        # A pipe with a Python name is listed, so that it can be named as unreadable.
        return entry.is_file() or (is_source(entry.name) and not entry.is_symlink())
    except OSError:  # a link that leads to itself
        return False
