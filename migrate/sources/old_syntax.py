"""Stand-ins for syntax that today's Python rejects. Each is as long as what it stands for.

A tree parsed from the stand-in has the positions of the real text, so edits made by position
leave the old syntax alone.
"""

import ast
import re
from collections.abc import Callable
from typing import NamedTuple

from .lexing import bare_code

_STATEMENT = r"(?:^|(?<=[;:]))[ \t\f]*"
_OPERAND_FOLLOWS = r"""(?=[ \t]*["`{]|[ \t]+(?!(?:in|is|if|or|and|for|else)\b)[\w\[\\~+-](?!=))"""
_PRINT = "0.00,"
_ASYNC = "asynk"


class OldSyntax(NamedTuple):
    line: int
    description: str


class _Form(NamedTuple):
    description: str
    pattern: str
    """Its group is replaced."""
    stand_in: Callable[[str], str]


_FORMS = (
    _Form(
        "`async` as a name", r"\b(async)\b(?!(?:[ \t]|\\\n)*(?:def|for|with)\b)", lambda _: _ASYNC
    ),
    _Form("a `print` statement", rf"{_STATEMENT}(print){_OPERAND_FOLLOWS}", lambda _: _PRINT),
    _Form("an `exec` statement", rf"{_STATEMENT}(exec){_OPERAND_FOLLOWS}", lambda _: "0  ,"),
    _Form(
        "`except X, name`",
        r"^[ \t]*except\b(?:[ \t\w.]+|[ \t]*\([^()]*\)[ \t]*)(,)[ \t]*[a-z_]\w*[ \t]*:",
        lambda _: "|",
    ),
    _Form("`raise X, message`", rf"{_STATEMENT}raise[ \t]+[\w.]+[ \t]*(,)", lambda _: "|"),
    _Form("the operator `<>`", r"(<>)", lambda _: "!="),
    _Form("backticks", r"(`[^`\n]+`)", lambda old: f"({old[1:-1]})"),
    _Form("a `ur` string", r'\b([uU])[rR]"', lambda _: " "),
    _Form("an integer with `L`", r"(?<![\w.])(?:\d+|0[xX][\da-fA-F]+)([lL])\b", lambda _: " "),
    _Form(
        "an octal number without `0o`",
        r"(?<![\w.])(?<![\d.][eE][+-])(0+[1-7][0-7]{0,30})[lL]?(?![\w.])",
        lambda old: str(int(old, 8)).ljust(len(old)),
    ),
)


def with_stand_ins(text: str) -> tuple[str, list[OldSyntax]]:
    """`text` has only LF line ends."""
    code = bare_code(text)
    found = sorted(
        (match.span(1), index)
        for index, form in enumerate(_FORMS)
        for match in re.finditer(form.pattern, code, re.M)
    )
    pieces, old, cursor, line = [], [], 0, 1
    for (first, last), index in found:
        if first >= cursor:
            line += text.count("\n", cursor, first)
            pieces += [text[cursor:first], _FORMS[index].stand_in(text[first:last])]
            old.append(OldSyntax(line, _FORMS[index].description))
            line += text.count("\n", first, last)
            cursor = last
    return "".join(pieces) + text[cursor:], old


def restore_meaning(tree: ast.Module, text: str) -> None:
    """Make the nodes of stand-ins say what `text` says."""
    lines = text.split("\n")
    for node in ast.walk(tree):
        for field in ("id", "arg", "attr"):
            if getattr(node, field, None) == _ASYNC:
                setattr(node, field, "async")
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Tuple):
            written = lines[node.lineno - 1].encode(errors="replace")[node.col_offset :]
            items = node.value.elts
            if written.startswith(b"print") and isinstance(items[0], ast.Constant):
                name = ast.copy_location(ast.Name("print", ast.Load()), items[0])
                name.end_col_offset = name.col_offset + len("print")
                node.value = ast.copy_location(ast.Call(name, items[1:], []), node.value)
