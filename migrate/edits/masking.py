"""Hides from LibCST what it need not parse, cannot parse or would alter, and puts it back.

Each thing is swapped for a mark that the file does not contain. A mark travels with its node, so
the text comes back wherever an edit has moved it.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from itertools import count

from ..analysis.python.modules import Module
from ..analysis.python.syntax import Definition, Loop, blocks
from ..sources.lexing import LINE, STRAY_BYTE, bare_code, line_end
from ..sources.old_syntax import with_stand_ins
from ..sources.parsing import old_syntax_in
from .layout import layout_of, split_indent

FEED_MARK = "#\f"
"""Opens the comment that stands for the form feed at the start of the line below it."""

_MAY_BE_OLD = re.compile(r"""[uU][rR]('''|\"\"\"|'|")|\w+|<>|[`,]""")
# LibCST takes a form feed for part of an indent, and drops the space in `except E :`.
_FORM_FEED = re.compile(r"(?<![^\r\n])(?<!\\[\r\n])(?<!\\\r\n)([ \t\f]*\f)(?=[ \t]*\S)")
_LOOSE_COLON = re.compile(r"\bexcept\b(?:(?!\bas\b)[^:])*[^\s\\:]([\s\\]+:)")


class Mask:
    def __init__(self, module: Module, touched: set[ast.AST], moving: set[ast.AST]) -> None:
        self.module = module
        self.layout = layout_of(module)
        self._hidden: dict[str, str] = {}
        self._name = self._unused("_hidden", "_")
        self._gap = self._unused("\f\t\f", "\t\f")

        untouched = map(self._extent, _untouched(module.tree.body, touched, moving))
        text = self._hide_all(module.source.text, untouched, "{name}")
        if old_syntax_in(module.tree):
            text = self._without_old_syntax(text)
        forms = {_LOOSE_COLON: " as {name}:", _FORM_FEED: f"{{gap}}{FEED_MARK}{{name}}\n"}
        for quirk, form in forms.items():
            found = quirk.finditer(bare_code(text))
            text = self._hide_all(text, (match.span(1) for match in found), form)
        lines = LINE.findall(text if line_end(text) else text + self.layout.newline)
        # LibCST would indent blank lines along with the code around them.
        self.text = "".join(line if line.strip() else self._gap + line for line in lines)

    def removed(self, text: str) -> str:
        text = re.sub(rf"(?<![^\r\n])[ \t]+(?={self._gap}[ \t\f]*[#\r\n])", "", text)
        plain = rf"{self._name}\d+_"
        others = (re.escape(mark) for mark in self._hidden if not re.fullmatch(plain, mark))
        marks = "|".join([*others, plain, re.escape(self._gap)])
        return re.sub(marks, lambda mark: self._hidden.get(mark[0], ""), text)

    def _unused(self, start: str, more: str) -> str:
        marks = (start + more * times for times in count())
        return next(mark for mark in marks if mark not in self.module.source.text)

    def _hide(self, text: str, form: str = "{name}") -> str:
        mark = form.format(name=f"{self._name}{len(self._hidden)}_", gap=self._gap)
        self._hidden[mark] = text
        return mark

    def _hide_all(self, text: str, spans: Iterable[tuple[int, int]], form: str) -> str:
        pieces, cursor = [], 0
        for first, last in spans:
            pieces += [text[cursor:first], self._hide(text[first:last], form)]
            cursor = last
        return "".join(pieces) + text[cursor:]

    def _extent(self, statement: ast.stmt) -> tuple[int, int]:
        """With its decorators, and the comments that close its last block."""
        first, last = self.module.span(statement)
        lines, offsets = self.module.lines, self.module.line_offsets
        if isinstance(statement, Definition) and statement.decorator_list:
            above = reversed(range(statement.decorator_list[0].lineno))
            row = next(row for row in above if lines[row].lstrip().startswith("@"))
            first = offsets[row] + lines[row].index("@")
        for row in range(statement.end_lineno or 0, len(lines)) if blocks(statement) else ():
            _, indent, code = split_indent(lines[row])
            if code.startswith("#") and len(indent) > len(self.layout.indent_of(statement)):
                last = offsets[row + 1] - len(line_end(code))
            elif code.strip():
                break
        return first, last

    def _without_old_syntax(self, text: str) -> str:
        """Each mark parses to the shape of the stand-in from which `ast` made its tree."""
        read, _ = with_stand_ins(text.replace("\r\n", "\n ").replace("\r", "\n"))

        def marked(token: re.Match[str]) -> str:
            stand_in = read[token.start() : token.end()]
            if stand_in == token[0]:
                return stand_in
            if token[1]:
                return self._hide(token[0], f"r{token[1]}{{name}}")
            if stand_in in ("|", "!=", "(", ")"):
                form = {"(": "({gap}", ")": "{gap})"}.get(stand_in, f"{{gap}}{stand_in}{{gap}}")
                return self._hide(token[0], form)
            return self._hide(token[0], "{name}," if stand_in.endswith(",") else "{name}")

        return STRAY_BYTE.sub(lambda byte: self._hide(byte[0]), _MAY_BE_OLD.sub(marked, text))


def _untouched(
    block: list[ast.stmt], touched: set[ast.AST], moving: set[ast.AST], stays: bool = True
) -> Iterator[ast.stmt]:
    """Statements that keep their text, and their indent unless they have just one line."""
    for statement in block:
        inner = blocks(statement)
        is_one_line = not inner and statement.lineno == statement.end_lineno
        if statement not in touched and (stays or is_one_line):
            yield statement
        else:
            # An `if` or a `try` may lose its header.
            is_fixed = (
                stays and statement not in moving and isinstance(statement, Definition | Loop)
            )
            for each in inner:
                yield from _untouched(each, touched, moving, is_fixed)
