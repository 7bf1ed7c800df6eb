"""Code without its layout, for the searches that spare us parsing a file."""

import re

# Splitting at this keeps the group, a short string, and drops long strings and comments.
_SKIPPED = re.compile(
    r'''(?=["'#])(?:"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'''
    r"""|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''|#[^\n]*"""
    r"""|("[^"\\\n]*(?:\\.[^"\\\n]*)*"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'))""",
    re.DOTALL,
)
_NEEDLESS_SPACE = re.compile(
    r"\s(?:(?<!from )(?=[.,:()\[\]])|(?<=[(\[@]\s)|(?<=\. )(?!import\b)|(?<=[^\d.]\.\n))"
)


def plain_text(text: str) -> str:
    """No comments, indents or continued lines, and `a . b (c)` is spelled `a.b(c)`."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = "".join(filter(None, _SKIPPED.split(text))).replace("\\\n", " ")
    lines = (" ".join(words) for words in map(str.split, text.split("\n")) if words)
    return _NEEDLESS_SPACE.sub("", "\n".join(lines).replace(",\n", ", "))
