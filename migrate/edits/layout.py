"""The habits of a file's author, which new code follows."""

import ast
import re
import unicodedata
from collections import Counter
from functools import cached_property

from ..analysis.python.modules import Module
from ..analysis.python.syntax import blocks
from ..sources.lexing import CONTINUATION, LINE_END, STRING_OR_COMMENT, bare_code

# Python counts an indent from the last form feed.
_INDENT = re.compile(r"([ \t\f]*\f|)([ \t]*)")


class Layout:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.text = module.source.text

    @cached_property
    def newline(self) -> str:
        return _commonest(LINE_END.findall(self.text), "\n")

    @cached_property
    def quote(self) -> str:
        tokens = [token[0] for token in STRING_OR_COMMENT.finditer(self.text)]
        quotes = Counter(token[0] for token in tokens if token[:3] != token[0] * 3)
        return "'" if quotes["'"] > quotes['"'] else '"'

    @cached_property
    def indent_unit(self) -> str:
        steps, lines = [], self.module.lines
        pending: list[ast.stmt] = list(self.module.tree.body)
        for statement in pending:
            for block in blocks(statement):
                pending += block
                outer, inner = self.indent_of(statement), self.indent_of(block[0])
                is_continued = CONTINUATION.search(bare_code(lines[block[0].lineno - 2]))
                if len(inner) > len(outer) and inner.startswith(outer) and not is_continued:
                    steps.append(inner[len(outer) :])
        return _commonest(steps, "    ")

    def indent_of(self, statement: ast.stmt) -> str:
        return split_indent(self.module.lines[statement.lineno - 1])[1]

    def respelled(self, text: str) -> str:
        """`ast` normalises names: it reads a micro sign as a Greek mu, which latin-1 lacks."""
        for written in () if self.text.isascii() else sorted(set(bare_code(self.text))):
            read = unicodedata.normalize("NFKC", written)
            if not read.isascii() and read not in self.text:
                text = text.replace(read, written)
        return text


def layout_of(module: Module) -> Layout:
    # Kept on the tree, so that it lives exactly as long as the module.
    layout: Layout = module.tree.__dict__.setdefault("layout", Layout(module))
    return layout


def split_indent(line: str) -> tuple[str, str, str]:
    """Any form feeds, the indent, and the rest."""
    match = _INDENT.match(line)
    assert match
    return match[1], match[2], line[match.end() :]


def _commonest(items: list[str], default: str) -> str:
    return Counter(items).most_common(1)[0][0] if items else default
