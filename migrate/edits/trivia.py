"""Comments and blank lines: which go with a deleted statement, and which outlive it.

LibCST hangs them on the statement below. Here they are items of a block in their own right.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

import libcst as cst

from .masking import FEED_MARK
from .pairing import descendants, in_any_order

BlockItem = cst.SimpleStatementLine | cst.BaseCompoundStatement | cst.EmptyLine

_CLAUSES = cst.BaseStatement | cst.BaseSuite | cst.Else | cst.ExceptHandler | cst.Finally
ABOUT_APEX = re.compile(
    r"apex|\bamp\b|fp16|float16|mixed.precision|noqa|noinspection|pylint|type:|pragma", re.I
)
_HEADING = re.compile(r"# Initialization *")  # Copied from Apex's manual with the lines below it.
_DISABLED_CODE = re.compile(r"#[#\s]*([\w.\[\]', ]+ [-+*/]?= |[\w.]+\(|(if|elif|else|for)\b.*:$)")
_LOOKS_LIKE_CODE = re.compile(rf"\w\(|\w\.\w| = |^{FEED_MARK}")


def flattened(block: cst.Module | cst.IndentedBlock) -> list[BlockItem]:
    lines: list[BlockItem] = list(block.header) if isinstance(block, cst.Module) else []
    for statement in block.body:
        lines += detached(statement)
    return [*lines, *block.footer]


def detached(statement: Any) -> list[Any]:
    """The lines above a statement or clause, and then that itself."""
    return [*statement.leading_lines, statement.with_changes(leading_lines=())]


def refilled(block: cst.IndentedBlock, lines: Iterable[BlockItem]) -> cst.IndentedBlock:
    """The reverse of `flattened`. LibCST writes `pass` if there is no statement."""
    body, above = [], []
    for line in lines:
        if isinstance(line, cst.EmptyLine):
            above.append(line)
        else:
            body.append(line.with_changes(leading_lines=above))
            above = []
    return block.with_changes(body=body, footer=above)


def has_code(lines: Iterable[BlockItem]) -> bool:
    return not all(isinstance(line, cst.EmptyLine) for line in lines)


def blank_run(lines: Iterable[BlockItem]) -> int:
    return len(list(takewhile(lambda x: isinstance(x, cst.EmptyLine) and not x.comment, lines)))


def attached(trivia: Sequence[BlockItem]) -> list[str]:
    """The comments directly above a statement."""
    comments = (line.comment if isinstance(line, cst.EmptyLine) else None for line in trivia[::-1])
    return [comment.value for comment in takewhile(bool, comments) if comment][::-1]


def ends_in_form_feed(trivia: Sequence[BlockItem]) -> bool:
    return any(comment.startswith(FEED_MARK) for comment in attached(trivia[-1:]))


def without_apex_comments(trivia: list[BlockItem]) -> list[BlockItem]:
    """Above a statement that is deleted. A longer comment is likely to be about more."""
    comments = attached(trivia)
    text = "\n".join(comments)
    is_about_it = len(comments) <= 3 and (ABOUT_APEX.search(text) or _HEADING.fullmatch(text))
    cut = len(trivia) - len(comments) if is_about_it else len(trivia)
    return trivia[:cut] + list(filter(is_disabled_code, trivia[cut:]))


def is_disabled_code(line: BlockItem) -> bool:
    """Commented out by the author, and not Apex's."""
    text = line.comment.value if isinstance(line, cst.EmptyLine) and line.comment else ""
    return bool(_DISABLED_CODE.match(text)) and not ABOUT_APEX.search(text)


def _below(node: cst.CSTNode, unit: str) -> list[cst.EmptyLine]:
    """The lines that end its last block, from the first comment that is indented less."""
    parts = node.body if isinstance(node, cst.IndentedBlock) else node.children
    last = [each for each in parts if isinstance(each, _CLAUSES)][-1:]
    lines = [line for each in last for line in _below(each, unit)]
    if not isinstance(node, cst.IndentedBlock):
        return lines
    lines += node.footer
    first = next((i for i, line in enumerate(lines) if line.comment and not line.indent), None)
    return [
        line.with_changes(whitespace=cst.SimpleWhitespace(margin + line.whitespace.value))
        for line in ([] if first is None else lines[first - blank_run(lines[:first][::-1]) :])
        for margin in [(node.indent or unit) * line.indent]
    ]


def left_behind(statement: cst.CSTNode, lines: list[BlockItem], unit: str) -> list[BlockItem]:
    """The comments of a compound statement that must not go when `lines` take its place.

    LibCST gives a block the comments that follow it, up to the last that is indented as it is.
    """
    below = _below(statement, unit)
    disabled = list(filter(is_disabled_code, in_any_order([statement], cst.EmptyLine)))
    known = {each.value for each in in_any_order(lines if below or disabled else (), cst.Comment)}

    def is_lost(line: cst.EmptyLine) -> bool:
        return not (line.comment and line.comment.value in known)

    outside = [line.comment for line in below]
    lost = {line for line in disabled if is_lost(line) and line.comment not in outside}
    inner = filter(lost.__contains__, descendants(statement, cst.EmptyLine) if lost else ())
    kept = [*inner, *filter(is_lost, below)]
    return [*kept] if any(line.comment for line in kept) else []


def remarks(comments: Iterable[cst.Comment], kept: Sequence[BlockItem]) -> list[BlockItem]:
    """Those comments on deleted code that may still describe what is kept."""
    known = "".join(map(cst.Module([]).code_for_node, kept))
    lines: list[BlockItem] = []
    for remark in (comment.value.rstrip() for comment in comments):
        if not (remark in known or _LOOKS_LIKE_CODE.search(remark) or ABOUT_APEX.search(remark)):
            lines.append(cst.EmptyLine(comment=cst.Comment(remark)))
            known += remark + "\n"
    return lines
