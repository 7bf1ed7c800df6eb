"""Judges a rewritten file without any of the engine's own analysis or checks."""

from __future__ import annotations

import ast
import json
import re
import warnings

from pyflakes import messages
from pyflakes.checker import Checker

_UNDEFINED = (
    messages.UndefinedName,
    messages.UndefinedLocal,
    messages.UndefinedExport,
    messages.ImportStarUsage,  # what an undefined name becomes after `from x import *`
)


def as_python(notebook: bytes) -> bytes:
    """Its code cells. A magic or shell line becomes `pass`, and a cell that is not Python keeps
    only its imports."""
    try:
        cells = [each for each in json.loads(notebook)["cells"] if each["cell_type"] == "code"]
    except (ValueError, KeyError):
        return b""
    pieces = []
    for cell in cells:
        code = "".join(cell["source"]).encode(errors="replace")
        if not compiles(code):
            code = re.sub(rb"(?m)^([ \t]*)[!%].*", rb"\1pass", code)
        if not compiles(code):
            code = b"\n".join(b"import " + name.encode() for name in imported_packages(code))
        pieces.append(code + b"\n")
    return b"".join(pieces)


def compiles(source: bytes) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            compile(source, "<source>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError, RecursionError):
            return False
    return True


def imported_packages(source: bytes) -> set[str]:
    """The top-level packages that a file imports by absolute name, anywhere in it."""
    module = _parse(source)
    if module is None:
        found = re.findall(rb"(?m)^[ \t]*(?:from|import)[ \t]+(\w+)", source)
        return {name.decode() for name in found}
    names = []
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def new_undefined_names(before: bytes, after: bytes) -> set[str]:
    return _undefined_names(after) - _undefined_names(before)


def _undefined_names(source: bytes) -> set[str]:
    module = _parse(source)
    if module is None:
        return set()
    reported = Checker(module).messages
    return {str(each.message_args[0]) for each in reported if isinstance(each, _UNDEFINED)}


def _parse(source: bytes) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return None
