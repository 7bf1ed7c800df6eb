"""Code without its layout, for the searches that spare us parsing a file."""

import re

from ...sources.lexing import STRING_OR_COMMENT

_NEEDLESS_SPACE = re.compile(
    r"\s(?:(?<!from )(?=[.,:()\[\]])|(?<=[(\[@]\s)|(?<=\. )(?!import\b)|(?<=[^\d.]\.\n))"
)


def plain_text(text: str) -> str:
    """No comments, long strings, indents or continued lines; `a . b (c)` becomes `a.b(c)`."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = "".join(filter(None, STRING_OR_COMMENT.split(text))).replace("\\\n", " ")
    lines = map(" ".join, filter(None, map(str.split, text.split("\n"))))
    return _NEEDLESS_SPACE.sub("", "\n".join(lines).replace(",\n", ", "))


class Around:
    """What stands next to a word. Unlike a pattern that holds the word, it is compiled once."""

    def __init__(self, *sides: tuple[str, str], after: str = "") -> None:
        """One pair must fit: lookbehinds and a pattern, around the word and the text `after`."""
        self._after = after
        self._sides = [(re.compile(back).match, re.compile(on).match) for back, on in sides]

    def is_in(self, text: str, word: str) -> bool:
        at, word = -1, self._after + word
        while (at := text.find(word, at + 1)) >= 0:
            for behind, ahead in self._sides:
                if behind(text, at) and ahead(text, at + len(word)):
                    return True
        return False
