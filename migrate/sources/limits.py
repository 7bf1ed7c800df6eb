"""The most that is read. docs/files.md states these limits."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

MEBIBYTE = 1 << 20
MAX_FILE_BYTES = 128 * MEBIBYTE
MAX_CODE_BYTES = 2 * MEBIBYTE
"""Of a Python file, or of all of a notebook's code cells."""
MAX_DEPTH = 200
"""Of a syntax tree, or of a notebook's JSON."""

_FRAMES_PER_LEVEL = 20


def over(limit: int, subject: str = "it") -> str:
    return f"{subject} is over the limit of {limit // MEBIBYTE} MiB"


def too_deep(subject: str) -> str:
    return f"{subject} is nested more than {MAX_DEPTH} levels deep"


@contextmanager
def room_to_recurse() -> Iterator[None]:
    """Lets recursive code reach the bottom of the deepest tree that is accepted."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(before + MAX_DEPTH * _FRAMES_PER_LEVEL)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
