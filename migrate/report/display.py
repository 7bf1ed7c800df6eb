"""Makes paths and users' text fit to show."""

from __future__ import annotations

import os
import unicodedata
from pathlib import Path
from typing import TextIO

# Controls, format characters (bidirectional overrides), line separators and undecodable bytes.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def display_path(path: Path, cwd: Path) -> str:
    return (path.relative_to(cwd) if path.is_relative_to(cwd) else path).as_posix()


def neutralise(text: str) -> str:
    """Escape what a terminal would obey rather than print. Tabs stay."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if char != "\t" and unicodedata.category(char) in _UNSAFE_CATEGORIES
        else char
        for char in text
    )


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
