"""Turns a file's bytes into text, and edited text back into bytes."""

from __future__ import annotations

import codecs
import re
import tokenize
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..results import Cell


class UnreadableSource(Exception):
    """A file that cannot be read, or not written back without changing its other bytes."""

    def __init__(self, path: Path, line: int, reason: str) -> None:
        super().__init__(path, line, reason)
        self.path = path
        self.line = line
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.reason}"


class Place(NamedTuple):
    """A position in a file on disk."""

    line: int
    column: int
    cell: Cell | None
    excerpt: str


@dataclass(frozen=True)
class SourceFile:
    """`text` has no BOM, and its line ends are those on disk."""

    path: Path
    text: str
    encoding: str = "utf-8"
    bom: bool = False

    def encode(self, text: str) -> bytes:
        return (codecs.BOM_UTF8 if self.bom else b"") + text.encode(self.encoding)

    def place(self, line: int, column: int) -> Place:
        """Where a position in `text` is."""
        return Place(line, column, None, self.lines[line - 1] if line <= len(self.lines) else "")

    @cached_property
    def lines(self) -> list[str]:
        # Not str.splitlines, which also breaks at form feeds and so counts lines unlike Python.
        return re.split(r"\r\n|\r|\n", self.text)


def decode_source(path: Path, data: bytes) -> SourceFile:
    bom = data.startswith(codecs.BOM_UTF8)
    body = data.removeprefix(codecs.BOM_UTF8)
    encoding = _declared_encoding(path, body)
    if bom and encoding != "utf-8":
        raise UnreadableSource(path, 1, f"it declares {encoding} but starts with a UTF-8 BOM")
    try:
        source = SourceFile(path, body.decode(encoding), encoding, bom)
        round_trips = source.encode(source.text) == data
    except UnicodeDecodeError as error:
        line = len(body[: error.start + 1].splitlines())
        reason = f"byte 0x{body[error.start]:02x} is not valid {encoding}"
        raise UnreadableSource(path, line, reason) from None
    except (LookupError, UnicodeError):
        raise UnreadableSource(path, 1, f"it cannot be decoded as {encoding}") from None
    if not round_trips:
        raise UnreadableSource(path, 1, f"writing it back as {encoding} would change its bytes")
    return source


def _declared_encoding(path: Path, body: bytes) -> str:
    # Masking non-ASCII bytes leaves them to the real decoder, which can name their line.
    lines = (line.decode("ascii", "replace").encode() for line in body.splitlines(keepends=True))
    try:
        encoding, _ = tokenize.detect_encoding(lambda: next(lines, b""))
    except SyntaxError as error:
        raise UnreadableSource(path, 1, error.msg) from None
    return encoding
