"""Tells code from strings and comments, in text that Python's own tokenizer may reject."""

import re

LINE_END = re.compile(r"\r\n|\r|\n")
LINE = re.compile(rf"[^\r\n]*(?:{LINE_END.pattern})|[^\r\n]+")
CONTINUATION = re.compile(rf"\\(?:{LINE_END.pattern})")
# Every string matches even if it is never closed, which keeps a search linear.
# The group is a string in single quotes.
STRING_OR_COMMENT = re.compile(
    r"#[^\r\n]*"
    r'|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*(?:""")?'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*(?:''')?"
    r'|("[^"\\\r\n]*(?:\\(?:\r\n|.)[^"\\\r\n]*)*"?'
    r"|'[^'\\\r\n]*(?:\\(?:\r\n|.)[^'\\\r\n]*)*'?)",
    re.DOTALL,
)
STRAY_BYTE = re.compile("[\udc80-\udcff]")
"""What a byte that does not decode is kept as."""


def bare_code(text: str) -> str:
    """Offset for offset, with spaces for comments and a run of quotes for each string."""

    def blanked(match: re.Match[str]) -> str:
        token = match[0]
        if token[:3] in ('"""', "'''") and not token[3:].endswith(token[:3]):
            return token  # Never closed, so there is no telling where code resumes.
        return (" " if token[0] == "#" else '"') * len(token)

    return STRING_OR_COMMENT.sub(blanked, text)


def split_lines(text: str) -> list[str]:
    """Without their ends. `str.splitlines` also breaks at form feeds, and Python does not."""
    return LINE_END.split(text)


def line_at(text: str, offset: int) -> int:
    return len(LINE_END.findall(text, 0, offset)) + 1


def line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]
