"""How a file is written: where its strings and comments are, and the habits of its author."""

import ast
import re
import unicodedata
from collections import Counter
from functools import cached_property

from ..analysis.modules import LINE, Module
from ..analysis.syntax import blocks
from ..sources.lexing import STRING_OR_COMMENT

# Line ends inside strings are hidden from re-indentation as surrogates, which no file can hold.
_HIDE = str.maketrans("\n\r", "\ud800\ud801")
_REVEAL = str.maketrans("\ud800\ud801", "\n\r")
# Python counts an indent from the last form feed.
_INDENT = re.compile(r"([ \t\f]*\f|)([ \t]*)")
_CONTINUATION = re.compile(r"\\(?:\r\n|\r|\n)")
_REST_OF_LOGICAL_LINE = re.compile(rf"(?:{_CONTINUATION.pattern}|[^\r\n])*(?:\r\n|\r|\n)?")


class Layout:
    def __init__(self, module: Module) -> None:
        self.tree = module.tree
        text = module.source.text
        ends = Counter(re.findall(r"\r\n|\r|\n", text))
        self.newline: str = ends.most_common(1)[0][0] if ends else "\n"
        quotes: Counter[str] = Counter()
        hidden, code, cursor = [], [], 0
        for match in STRING_OR_COMMENT.finditer(text):
            token, between = match[0], text[cursor : match.start()]
            hidden += [between, token.translate(_HIDE)]
            code += [between, (" " if token[0] == "#" else "_") * len(token)]
            if token[0] != "#" and token[:3] != token[0] * 3:
                quotes[token[0]] += 1
            cursor = match.end()
        self.text = "".join(hidden) + text[cursor:]
        self.code = "".join(code) + text[cursor:]
        """The text with comments blanked and strings filled in, offset for offset."""
        self.quote = "'" if quotes["'"] > quotes['"'] else '"'
        self._lines = module.lines

    @cached_property
    def indent_unit(self) -> str:
        steps: Counter[str] = Counter()
        pending: list[ast.stmt] = list(self.tree.body)
        for statement in pending:
            for block in blocks(statement):
                pending += block
                outer = indent_of(self._lines[statement.lineno - 1])
                inner = indent_of(self._lines[block[0].lineno - 1])
                if len(inner) > len(outer) and inner.startswith(outer):
                    steps[inner[len(outer) :]] += 1
        return steps.most_common(1)[0][0] if steps else "    "

    def respelled(self, text: str) -> str:
        """`ast` normalises names: it reads a micro sign as a Greek mu, which latin-1 lacks."""
        for written in () if self.code.isascii() else sorted(set(self.code)):
            read = unicodedata.normalize("NFKC", written)
            if not read.isascii() and read not in self.text:
                text = text.replace(read, written)
        return text

    def line_start(self, offset: int) -> int:
        return max(self.text.rfind("\n", 0, offset), self.text.rfind("\r", 0, offset)) + 1

    def line_end(self, offset: int) -> int:
        """Just past the end of the line, its line break included."""
        match = LINE.match(self.text, offset)
        return match.end() if match else len(self.text)

    def logical_end(self, offset: int) -> int:
        """The same, past any lines that a backslash joins to it."""
        match = _REST_OF_LOGICAL_LINE.match(self.code, offset)
        return match.end() if match else len(self.text)

    def indent_at(self, offset: int) -> str:
        return indent_of(self.text[self.line_start(offset) : offset])

    def is_one_logical_line(self, first: int, last: int) -> bool:
        between = _CONTINUATION.sub("", self.code[first:last])
        return "\n" not in between and "\r" not in between

    def items(self, opening: int) -> list[tuple[int, int]]:
        """The comma-separated items in the brackets that open at this offset."""
        found, depth, first = [], 0, opening + 1
        for offset in range(opening, len(self.code)):
            character = self.code[offset]
            depth += (character in "([{") - (character in ")]}")
            if depth == 0 or (depth == 1 and character == ","):
                item = self.code[first:offset]
                if item.strip():
                    leading = len(item) - len(item.lstrip())
                    found.append((first + leading, first + len(item.rstrip())))
                first = offset + 1
            if depth == 0:
                break
        return found


def layout_of(module: Module) -> Layout:
    # Kept on the tree, so that it lives exactly as long as the module.
    if "layout" not in module.tree.__dict__:
        module.tree.__dict__["layout"] = Layout(module)
    layout: Layout = module.tree.__dict__["layout"]
    return layout


def reveal(text: str) -> str:
    return text.translate(_REVEAL)


def indent_of(line: str) -> str:
    return _split_indent(line)[1]


def _split_indent(line: str) -> tuple[str, str, str]:
    """Any form feeds, the indent, and the rest."""
    match = _INDENT.match(line)
    assert match
    return match[1], match[2], line[match.end() :]


def is_blank(line: str) -> bool:
    return not line.strip()


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def reindent(lines: list[str], old: str, new: str) -> list[str]:
    return [
        feeds + new + indent[len(old) :] + rest
        if indent.startswith(old) and not is_blank(rest)
        else feeds + indent + rest
        for feeds, indent, rest in map(_split_indent, lines)
    ]


def comment_on(line: str) -> str:
    tokens = STRING_OR_COMMENT.findall(line)
    return tokens[-1].rstrip() if tokens and tokens[-1].startswith("#") else ""


def open_brackets(text: str) -> int:
    code = STRING_OR_COMMENT.sub("", text)
    return sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))


def starting_lines(lines: list[str]) -> list[str]:
    """Those that begin a logical line: not blank, a comment, or the rest of an earlier line."""
    found, depth, continued = [], 0, False
    for line in lines:
        if not (depth or continued or is_blank(line) or is_comment(line)):
            found.append(line)
        depth += open_brackets(line)
        continued = line.rstrip("\r\n").endswith("\\") and not comment_on(line)
    return found
