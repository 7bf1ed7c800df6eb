"""Splits Python text into logical lines with `tokenize`, which the product does not use for it."""

import io
import itertools
import re
import tokenize
from dataclasses import dataclass

_SPACING = {tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


@dataclass
class Token:
    text: str
    start: int
    end: int
    bracketed: bool
    """Whether a bracket is open after it."""


@dataclass
class LogicalLine:
    tokens: list[Token]
    depth: int
    rows: range
    start: int
    end: int
    """Past its line break."""

    @property
    def opens_block(self):
        return self.tokens[-1].text == ":"


def physical_lines(text):
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def logical_lines(text):
    offsets = [0, *itertools.accumulate(map(len, physical_lines(text))), len(text)]
    found, tokens, depth, brackets, strings, first_row = [], [], 0, 0, 0, 0
    for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
        kind = tokenize.tok_name[token.type]
        depth += (kind == "INDENT") - (kind == "DEDENT")
        if token.type in _SPACING or (kind == "NEWLINE" and not tokens):
            continue
        start, end = (offsets[row - 1] + column for row, column in (token.start, token.end))
        if kind == "NEWLINE":
            rows = range(first_row, token.start[0])
            found.append(LogicalLine(tokens, depth, rows, offsets[first_row], offsets[rows.stop]))
            tokens = []
        elif strings:  # From Python 3.12 an f-string is many tokens.
            tokens[-1].end = end
        else:
            first_row = first_row if tokens else token.start[0] - 1
            if kind == "OP":
                brackets += (token.string in "([{") - (token.string in ")]}")
            tokens.append(Token(token.string, start, end, brackets > 0))
        strings += kind.endswith("STRING_START") - kind.endswith("STRING_END")
    return found
