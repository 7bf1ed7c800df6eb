"""Git's ignore rules, as they apply inside one folder."""

from __future__ import annotations

import os
import re
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class IgnoreRules:
    """Each spec is paired with the length of its folder's path. The nearest comes first."""

    specs: tuple[tuple[int, GitIgnoreSpec], ...] = ()

    def inside(self, folder: str, names: Container[str]) -> IgnoreRules:
        """The rules in a subfolder that holds `names`."""
        specs = self.specs
        if ".git" in names:
            # A nested repository is not subject to the rules of the one around it.
            specs = _load(folder, ".git/info/exclude")
        if ".gitignore" in names:
            specs = _load(folder, ".gitignore") + specs
        return IgnoreRules(specs)

    def ignores(self, path: str, *, is_folder: bool) -> bool:
        for prefix_length, spec in self.specs:
            relative = path[prefix_length:].replace(os.sep, "/") + ("/" if is_folder else "")
            verdict = spec.check_file(relative).include
            if verdict is not None:
                return verdict
        return False


def _load(folder: str, name: str) -> tuple[tuple[int, GitIgnoreSpec], ...]:
    try:
        text = Path(folder, name).read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError:
        return ()
    # pathspec lets "data/**" match data/ itself, which would defeat a later "!data/keep.py".
    lines = [
        line + "/*" if line.endswith("/**") else line
        for line in text.split("\n")
        if line.strip() and not line.startswith("#")
    ]
    spec = _compile(lines) or _compile([line for line in lines if _compile([line])])
    return ((len(os.path.join(folder, "")), spec),) if spec else ()


def _compile(lines: list[str]) -> GitIgnoreSpec | None:
    """None for a malformed pattern, which Git passes over."""
    if not lines:
        return None
    from pathspec import GitIgnoreSpec  # Slow to import, and many trees have no rules.

    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error):
        return None
